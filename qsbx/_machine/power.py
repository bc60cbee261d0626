"""The steps that give a machine a running guest and take it away.

The manifest always errs on the safe side: saved memory is marked as used up before the guest runs,
and as saved only once it is complete.
"""

import contextlib
import math
import time
from collections.abc import AsyncIterator, Callable

import attrs
import trio

from .._model.errors import BootError, Error, NotRunning, OutcomeUnknown, StaleHandle, StorageError
from .._model.names import new_id
from .._model.records import Manifest
from .._model.states import Phase, State
from .._qemu import control, launcher
from .._store import memory
from .._store.folders import Folder
from .._store.home import blocking, verify
from . import bridging, capacity, configuring, hardware
from .machine import Machine, Transition
from .stopwatch import Stopwatch
from .vm import BOOT_SECONDS, Vm

GREETING_SECONDS = 60.0
_SILENT_GREETING_SECONDS = 5.0  # For a guest that had already stopped answering.
_WATCHDOG_GRACE, _WATCHDOG_GRACE_WITH_VOLUMES = 2, 30
_UNSYNCED = "its guest did not write out its caches, so recent writes may be lost"


def watchdog_deadline(manifest: Manifest) -> float | None:
    """Return when the watchdog kills the VM: late enough for a live owner to end it cleanly."""
    if manifest.expires_at is None or not manifest.has_leases:
        return manifest.expires_at and manifest.expires_at + _WATCHDOG_GRACE
    # One that has expired asleep is woken to write out its volumes.
    return max(manifest.expires_at, time.time()) + _WATCHDOG_GRACE_WITH_VOLUMES


def is_flushed(manifest: Manifest, folder: Folder) -> bool:
    """Whether the disks of a sandbox with no QEMU have all that its guest wrote to its volumes."""
    if manifest.state is State.ASLEEP:
        return bool(manifest.flushed)
    if manifest.state is State.STOPPED:
        return not manifest.reason
    return manifest.state is State.CREATING or launcher.was_flushed(folder.path)


def not_running(manifest: Manifest) -> NotRunning:
    state = "has failed" if manifest.state is State.FAILED else f"is {manifest.state}"
    return NotRunning(
        f"the sandbox {manifest.name} {state}" + (manifest.reason and f": {manifest.reason}"),
        hint="its disk is kept, and `start` boots from it",
    )


async def unpause(t: Transition) -> None:
    await thaw(t)
    await t.note(state=State.RUNNING)


async def boot(t: Transition) -> None:
    """Boot from the disk. Any saved memory is given up, once QEMU is known to start."""
    folder, before = t.machine.folder, t.manifest
    fitted = await hardware.for_reboot(before.hardware, before.accel)
    await verify(folder, fitted.files())
    fitted = await blocking(hardware.with_current_agent, fitted, folder)
    if before.durable:
        await blocking(folder.sync, [fitted.initrd])
    blank = memory.new(folder, fitted.memory)
    booting = attrs.evolve(before, hardware=fitted, memory=blank, saved=None, memory_digest=None)
    try:
        vm = await launch(t, booting, incoming=False)
        async with vm.step("start QEMU"):
            await vm.connect(booting.disks)
        t.machine.channel.fail_all(StaleHandle("the sandbox was rebooted"))
        await t.commit(booting, state=State.RUNNING, epoch=new_id())
    except BaseException:
        await t.drop_vm()
        folder.remove(blank)
        raise
    await thaw(t, "boot the guest", BOOT_SECONDS, is_new=True)


async def launch(t: Transition, manifest: Manifest, *, incoming: bool) -> Vm:
    """Start a QEMU for `manifest`, whose guest does not run yet. With `incoming` it is loaded."""
    assert manifest.memory is not None
    machine, context = t.machine, t.machine.context
    layers = [layer for disk in manifest.disks for layer in disk.layers]
    await verify(machine.folder, [*manifest.hardware.files(), *layers])
    plan = await context.confiner.plan()
    async with bridging.open_tap(manifest.network, context.host_network) as tap:
        if machine.is_ending and not t.is_final:
            raise machine.refusal()
        vm = Vm.launch(
            *(context, plan, machine.channel, machine.folder),
            *(manifest.hardware, manifest.disks, manifest.memory),
            incoming=incoming,
            durable=manifest.persistent,
            outlives_owner=manifest.persistent and machine.phase is not Phase.SPARE,
            deadline=watchdog_deadline(manifest),
            tap=tap,
        )
        return t.set_vm(vm)


async def thaw(
    t: Transition,
    what: str = "resume the guest",
    seconds: float = 0,
    watch: Stopwatch | None = None,
    *,
    is_new: bool = False,
) -> None:
    """Let the guest run and bring it up to date.

    One that `is_new` has failed if it does not answer. Any other lives on, and its reason says so.
    """
    vm, health, watch = t.vm, t.machine.health, watch or Stopwatch()
    greeting_seconds = _SILENT_GREETING_SECONDS if health.is_silent else GREETING_SECONDS
    vm.process.set_flush(t.manifest.has_leases)
    try:
        async with vm.step(what, seconds):
            answers = await vm.thaw(t.manifest.epoch, math.inf if is_new else greeting_seconds)
            watch.lap("greet the agent")
            if is_new:
                await configuring.set_up(t)
        if not is_new:
            silent = attrs.evolve(health, is_silent=True)
            await (configuring.catch_up(t) if answers else t.report(silent))
            async with vm.step(what):  # Which raises if QEMU has ended meanwhile.
                await trio.lowlevel.checkpoint_if_cancelled()
        watch.lap("configure")
    except Error as error:
        await fail(t, error.message)
        raise


@contextlib.asynccontextmanager
async def frozen(t: Transition) -> AsyncIterator[Vm]:
    """Stop the guest for the block. If the block fails, the guest is left as it was before."""
    vm, was_running = t.vm, t.manifest.state is State.RUNNING
    try:
        if was_running:
            async with vm.step("stop the guest"):
                await vm.freeze()
        yield vm
    except Exception:
        if was_running and not vm.ended.is_set():
            await thaw(t)
        raise


async def pause(t: Transition, reason: str) -> None:
    async with frozen(t):
        await t.note(state=State.PAUSED, reason=reason)


async def save(t: Transition, reason: str = "") -> None:
    """Put a guest that has a process to sleep."""
    machine, manifest, watch = t.machine, t.manifest, Stopwatch()
    assert manifest.memory is not None
    digest, flushed = None, False
    if manifest.durable:
        # Frozen, its volumes stay whole until it wakes, so it can be destroyed without a wake.
        can_freeze = manifest.has_leases and machine.channel.agent.version >= 2
        flushed = await flush(t) and can_freeze and await flush(t, "freeze_volumes")
        watch.lap("sync the guest")
    try:
        async with frozen(t) as vm:
            watch.lap("stop the guest")
            async with vm.step("save the guest"):
                saved = await vm.save(machine.folder)
            watch.lap("save devices")
            if manifest.persistent:
                digest = await blocking(memory.seal, machine.folder, manifest.memory, saved)
                watch.lap("sync memory")
            vm.process.set_flush(False)  # Running again would spoil the saved memory.
            await t.commit(
                state=State.ASLEEP,
                reason=reason,
                saved=saved,
                memory_digest=digest,
                flushed=flushed or None,
            )
    except BaseException:
        # After a save, QEMU takes no other until the guest has run again.
        if machine.state is State.PAUSED and machine.vm and not machine.vm.ended.is_set():
            with contextlib.suppress(Error):
                capacity.require_floor(machine.context.home)
                await unpause(t)
        raise
    watch.lap("record")
    await t.drop_vm()
    watch.lap("end QEMU")
    machine.context.emit(watch.event(manifest.id, "sleep"))


async def flush(t: Transition, op: str = "sync") -> bool:
    """Have a guest that has a process write out its caches, if it can. Return whether it did."""
    if t.manifest.state is State.PAUSED:
        # Even below the floor of free space: this is what the floor is kept for.
        with contextlib.suppress(Error):
            await unpause(t)
    vm = t.machine.vm
    return t.manifest.state is State.RUNNING and vm is not None and await vm.flush(op)


async def halt(t: Transition) -> None:
    """End the guest's processes and memory in good order, and keep its disks."""
    machine = t.machine
    if machine.vm is None:
        synced = not t.manifest.has_leases or is_flushed(t.manifest, machine.folder)
    else:
        synced = await flush(t, "shut_down")
    if machine.vm is not None:
        await machine.vm.quit()
        await t.drop_vm()
    machine.channel.fail_all(StaleHandle("the sandbox was stopped"))
    reason = "" if synced else _UNSYNCED
    await t.note(
        state=State.STOPPED,
        reason=reason,
        epoch=new_id(),
        memory=None,
        saved=None,
        memory_digest=None,
    )


async def fail(t: Transition, why: str, state: State = State.FAILED) -> None:
    """Record that the guest has been lost. Its disk, and after a failure its memory, are kept."""
    machine = t.machine
    await t.drop_vm()
    evidence = launcher.evidence(machine.folder.path) if state is State.FAILED else {}
    kept = machine.manifest.memory if state is State.FAILED else None
    await t.note(state=state, reason=why, memory=kept)
    hint = not_running(machine.manifest).hint
    lost = OutcomeUnknown(f"the sandbox ended during the call: {why}", hint=hint, **evidence)
    machine.channel.fail_all(machine.refusal() if machine.is_ending else lost)


async def hold(t: Transition) -> None:
    """Mark a sandbox as waiting for the outcome of its move. Any QEMU has stopped its guest."""
    manifest = t.manifest
    assert manifest.leaving is not None
    t.machine.context.audit.divert(manifest.id, manifest.leaving.side_chain(manifest.id))
    state = State.PAUSED if manifest.state.has_process else manifest.state
    reason = f"it may have been handed over to {manifest.leaving.to.url}, which has not said"
    await t.note(state=state, reason=reason)


class MemoryUnusable(BootError):
    """The saved memory cannot be resumed. The disk can still be booted."""


async def resume(t: Transition) -> None:
    """Make a guest that has memory run."""
    if t.manifest.state is State.PAUSED:
        capacity.require_floor(t.machine.context.home)
        await unpause(t)
    elif t.manifest.state is State.ASLEEP:
        await from_saved(t)
    elif t.manifest.state is not State.RUNNING:
        raise not_running(t.manifest)


async def from_saved(t: Transition, fill_memory: Callable[[], None] | None = None) -> None:
    """Launch QEMU and load the saved guest. `fill_memory` runs on a thread while QEMU starts."""
    manifest, watch = t.manifest, Stopwatch()
    assert manifest.memory is not None and manifest.saved is not None
    await _check_saved(t.machine, manifest.memory, manifest.saved)
    vm = await launch(t, manifest, incoming=True)
    watch.lap("check and launch")
    try:
        if fill_memory is not None:
            await blocking(fill_memory)
            watch.lap("copy memory")
        if manifest.memory_digest is not None:
            # Loading may write to memory, as KVM's clock does. This overlaps with QEMU's start.
            await t.commit(memory_digest=None)
        async with vm.step("start QEMU"):
            await vm.connect(manifest.disks)
        watch.lap("start QEMU")
        try:
            async with vm.step("load it"):
                await control.load_state(vm.monitor, t.machine.folder.read_bytes(manifest.saved))
                await bridging.unplug(vm, manifest)
        except BootError as error:
            raise _unusable(manifest, error.message, stderr=error.stderr) from None
        watch.lap("load devices")
        resumed = hardware.as_resumed(manifest.hardware)
        await t.commit(state=State.RUNNING, saved=None, hardware=resumed)
        watch.lap("record")
    except BaseException:
        await t.drop_vm()
        raise
    await thaw(t, watch=watch, is_new=manifest.state is State.CREATING)
    t.note_wake(watch)


async def from_spare(t: Transition, spare: Machine) -> None:
    """Take over a guest that is running already, and tell it what its options have changed."""
    manifest, watch = t.manifest, Stopwatch()
    t.take_guest(spare)
    t.vm.process.set_deadline(watchdog_deadline(manifest), outlive_owner=manifest.persistent)
    await t.commit(state=State.RUNNING)
    watch.lap("record")
    async with t.vm.step("set up the guest"):
        await configuring.set_up(t)
    watch.lap("configure")
    t.note_wake(watch)


async def _check_saved(machine: Machine, name: str, saved: str) -> None:
    manifest = machine.manifest
    if problem := await hardware.why_not_resumable(manifest.hardware):
        raise _unusable(manifest, problem)
    expected = (machine.folder, name, manifest.memory_digest, manifest.hardware.memory)
    try:
        await verify(machine.folder, [saved])
        if not memory.looks_intact(*expected):
            await blocking(memory.verify, *expected)
    except StorageError as error:
        raise _unusable(manifest, error.message) from None


def _unusable(manifest: Manifest, why: str, stderr: str = "") -> MemoryUnusable:
    return MemoryUnusable(
        f"the saved memory of {manifest.name} cannot be used: {why}",
        stderr=stderr,
        hint="nothing was deleted; `reboot` gives up the memory and boots from the disk",
    )

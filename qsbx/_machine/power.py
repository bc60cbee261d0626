"""The steps that give a machine a running guest and take it away.

The manifest always errs on the safe side: saved memory is marked as used up before the guest runs,
and as saved only once it is complete.
"""

import contextlib
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

import attrs
import trio

from .. import _tasks
from .._model.errors import Error, NotRunning, OutcomeUnknown, StaleHandle, StorageError
from .._model.names import new_id
from .._model.records import Manifest
from .._model.states import Phase, State
from .._qemu import launcher
from .._store import memory
from .._store.folders import Folder
from .._store.home import blocking, verify
from . import bridging, capacity, configuring, hardware
from .machine import Machine, Transition
from .saving import Interrupted, Saving
from .stopwatch import Stopwatch
from .vm import BOOT_SECONDS, MemoryUnusable, Vm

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
    booting = attrs.evolve(before.without_memory(), hardware=fitted)
    try:
        vm = await launch(t, booting, incoming=False)
        async with vm.step("start QEMU"):
            await vm.attach(folder, booting.disks, durable=booting.persistent)
        t.machine.channel.fail_all(StaleHandle("the sandbox was rebooted"))
        await t.commit(booting, state=State.RUNNING, epoch=new_id())
    except BaseException:
        await t.drop_vm()
        raise
    await thaw(t, "boot the guest", BOOT_SECONDS, is_new=True)
    await configuring.start_entrypoint(t)


async def launch(t: Transition, manifest: Manifest, *, incoming: bool) -> Vm:
    """Get a QEMU for `manifest`, with no guest yet. With `incoming` it awaits a saved one."""
    machine, context = t.machine, t.machine.context
    folder, fitted, base = machine.folder, manifest.hardware, manifest.memory
    layers = [layer for disk in manifest.disks for layer in disk.layers]
    await verify(folder, [*fitted.files(), *layers])
    if (vm := await context.standbys.take(folder, manifest)) is None:
        plan = await context.confiner.plan()
        async with bridging.open_tap(manifest.network, context.host_network) as tap:
            guest = (folder, fitted, base, manifest.disks)
            vm = Vm.launch_for(context, plan, *guest, incoming=incoming, tap=tap)
    t.set_vm(vm)
    try:
        if machine.is_ending and not t.is_final:
            raise machine.refusal()
        vm.assign(machine.channel)
    except BaseException:
        await t.drop_vm()
        raise
    outlives_owner = manifest.persistent and machine.phase is not Phase.SPARE
    vm.process.set_deadline(watchdog_deadline(manifest), outlive_owner=outlives_owner)
    return vm


async def thaw(
    t: Transition,
    what: str = "resume the guest",
    seconds: float = 0,
    watch: Stopwatch | None = None,
    *,
    is_new: bool = False,
    meanwhile: Callable[[], Awaitable[None]] = trio.lowlevel.checkpoint,
) -> None:
    """Let the guest run and bring it up to date. `meanwhile` runs as the agent is greeted.

    One that `is_new` has failed if it does not answer. Any other lives on, and its reason says so.
    """
    vm, health, watch = t.vm, t.machine.health, watch or Stopwatch()
    greeting_seconds = _SILENT_GREETING_SECONDS if health.is_silent else GREETING_SECONDS
    vm.process.set_flush(t.manifest.has_leases)
    try:
        async with vm.step(what, seconds):
            longest = math.inf if is_new else greeting_seconds
            await vm.run()
            watch.lap("run the guest")
            async with _tasks.open_nursery() as nursery:
                nursery.start_soon(meanwhile)
                answers = await vm.greet(t.manifest.epoch, longest)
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


async def save(t: Transition, reason: str = "", *, gives_way: bool = False) -> None:
    """Put a guest that has a process to sleep. If it `gives_way`, a caller's wake undoes that."""
    watch, saving, flushed = Stopwatch(), Saving(t, gives_way=gives_way), False
    with contextlib.suppress(Interrupted), saving.cleaning_up():
        await saving.begin()
        watch.lap("prepare")
        if t.manifest.durable:
            flushed = await _flush_for_sleep(t, saving)
            watch.lap("sync the guest")
        await _store_and_end(t, saving, watch, reason=reason, flushed=flushed or None)
        t.machine.context.emit(watch.event(t.manifest.id, "sleep"))


async def _flush_for_sleep(t: Transition, saving: Saving) -> bool:
    """Flush the guest, and return whether its volumes are frozen too.

    They then stay whole until it wakes, so it can be destroyed without a wake.
    """
    if not await _runs_for_flush(t):
        return False
    can_freeze = t.manifest.has_leases and t.machine.channel.agent.version >= 2
    return await saving.unless_woken(t.vm.flush) and can_freeze and await flush(t, "freeze_volumes")


async def _store_and_end(t: Transition, saving: Saving, watch: Stopwatch, **changes: Any) -> None:
    async with frozen(t) as vm:
        watch.lap("stop the guest")
        asleep = await saving.finish(watch.lap)
        vm.process.set_flush(False)  # Running again would spoil the saved memory.
        await t.store(asleep, state=State.ASLEEP, **changes)
    watch.lap("record")
    t.machine.context.standbys.prepare(t.machine.folder, t.manifest, at_once=True)
    await t.drop_vm()
    await blocking(t.machine.folder.prune, t.manifest)
    watch.lap("end QEMU")


@contextlib.asynccontextmanager
async def rebased(t: Transition, watch: Stopwatch) -> AsyncIterator[None]:
    """Have a running guest asleep for the block, unannounced, and then run it on the saved base.

    That is the only way for its QEMU to give up the pages that have been merged into a base.
    """
    saving = Saving(t, gives_way=False)
    with t.unannounced():
        with saving.cleaning_up():
            await saving.begin()
            watch.lap("copy the base")
            stopped_at = watch.seconds
            await _store_and_end(t, saving, watch)
        try:
            yield
        finally:
            await _resume_saved(t, watch)
    watch.paused = watch.seconds - stopped_at


async def _runs_for_flush(t: Transition) -> bool:
    if t.manifest.state is State.PAUSED:
        # Even below the floor of free space: this is what the floor is kept for.
        with contextlib.suppress(Error):
            await unpause(t)
    return t.manifest.state is State.RUNNING and t.machine.vm is not None


async def flush(t: Transition, op: str = "sync") -> bool:
    """Have a guest that has a process write out its caches, if it can. Return whether it did."""
    return await _runs_for_flush(t) and await t.vm.flush(op)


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
    await t.note(t.manifest.without_memory(), state=State.STOPPED, reason=reason, epoch=new_id())


async def fail(t: Transition, why: str, state: State = State.FAILED) -> None:
    """Record that the guest has been lost. Its disk is kept."""
    machine = t.machine
    await t.drop_vm()
    evidence = launcher.evidence(machine.folder.path) if state is State.FAILED else {}
    await t.note(t.manifest.without_memory(), state=state, reason=why)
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


async def resume(t: Transition) -> None:
    """Make a guest that has memory run."""
    if t.manifest.state is State.PAUSED:
        capacity.require_floor(t.machine.context.home)
        await unpause(t)
    elif t.manifest.state is State.ASLEEP:
        await from_saved(t)
    elif t.manifest.state is not State.RUNNING:
        raise not_running(t.manifest)


async def from_saved(t: Transition) -> None:
    """Get a QEMU, load the saved guest, and let it run."""
    await _resume_saved(t, watch := Stopwatch())
    t.note_wake(watch)


async def _resume_saved(t: Transition, watch: Stopwatch) -> None:
    folder, before = t.machine.folder, t.manifest
    assert before.memory is not None and before.saved is not None
    await _check_base(t.machine, before.memory)
    vm = await launch(t, before, incoming=True)
    watch.lap("check and launch")
    try:
        try:
            guest = (folder, before.disks, before.changes, before.saved)
            await vm.load(*guest, durable=before.persistent, lap=watch.lap)
        except MemoryUnusable as error:
            raise _unusable(before, error.message, stderr=error.stderr) from None
        async with vm.step("unplug its network card"):
            await bridging.unplug(vm, before)
        resumed = attrs.evolve(before.without_memory(), memory=before.memory)
        await t.store(resumed, state=State.RUNNING, hardware=hardware.as_resumed(before.hardware))
        watch.lap("record")
    except BaseException:
        await t.drop_vm()
        raise

    async def while_greeting() -> None:
        t.machine.context.standbys.prepare(folder, attrs.evolve(t.manifest, changes=before.changes))
        await t.remove_files_of(before)

    await thaw(t, watch=watch, is_new=before.state is State.CREATING, meanwhile=while_greeting)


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


async def _check_base(machine: Machine, name: str) -> None:
    manifest = machine.manifest
    if problem := await hardware.why_not_resumable(manifest.hardware):
        raise _unusable(manifest, problem)
    expected = (machine.folder, name, manifest.memory_digest, manifest.hardware.memory)
    try:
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

"""The steps that give a machine a running guest and take it away. Each runs inside a transition.

The manifest always errs on the safe side: saved memory is marked as consumed before the guest
runs, and as saved only once it is complete.
"""

import contextlib
import math
import time
from collections.abc import AsyncIterator
from pathlib import Path

import attrs
import trio

from .._model.errors import Error, NotRunning, OutcomeUnknown, StaleHandle
from .._model.names import new_id
from .._model.records import Manifest
from .._model.states import State
from .._qemu import launcher
from .._store import files
from .._store.home import blocking
from . import bridging, capacity, configuring, hardware
from .machine import Machine
from .stopwatch import Stopwatch
from .vm import BOOT_SECONDS, Vm, new_memory, verify_files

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


def is_flushed(manifest: Manifest, folder: Path) -> bool:
    """Whether the disks of a sandbox with no QEMU have all that its guest wrote to its volumes."""
    if manifest.state is State.ASLEEP:
        return bool(manifest.flushed)
    if manifest.state is State.STOPPED:
        return not manifest.reason
    return manifest.state is State.CREATING or launcher.was_flushed(folder)


def not_running(manifest: Manifest) -> NotRunning:
    state = "has failed" if manifest.state is State.FAILED else f"is {manifest.state}"
    return NotRunning(
        f"the sandbox {manifest.name} {state}" + (manifest.reason and f": {manifest.reason}"),
        hint="its disk is kept, and `start` boots from it",
    )


async def unpause(machine: Machine) -> None:
    await thaw(machine)
    await machine.note(state=State.RUNNING)


async def boot(machine: Machine) -> None:
    """Boot from the disk. Any saved memory is given up, once QEMU is known to start."""
    fitted = await hardware.for_reboot(machine.manifest.hardware, machine.manifest.accel)
    await verify_files(machine.folder, fitted.files())
    fitted = await blocking(hardware.with_current_agent, fitted, machine.folder)
    if machine.manifest.durable:
        await blocking(files.sync, machine.folder / fitted.initrd)
    memory = new_memory(machine.folder, fitted.memory)
    changes = {"hardware": fitted, "memory": memory, "saved": None, "memory_digest": None}
    try:
        vm = await launch(machine, attrs.evolve(machine.manifest, **changes), incoming=False)  # type: ignore[arg-type]
        async with vm.step("start QEMU"):
            await vm.connect(machine.manifest.disks)
        machine.channel.fail_all(StaleHandle("the sandbox was rebooted"))
        await machine.commit(state=State.RUNNING, epoch=new_id(), **changes)
    except BaseException:
        await drop_vm(machine)
        (machine.folder / memory).unlink()
        raise
    await thaw(machine, "boot the guest", BOOT_SECONDS, is_new=True)


async def launch(machine: Machine, manifest: Manifest, *, incoming: bool) -> Vm:
    assert manifest.memory is not None
    layers = [layer for disk in manifest.disks for layer in disk.layers]
    await verify_files(machine.folder, [*manifest.hardware.files(), *layers])
    machine.vm = await launch_in(machine.folder, machine, manifest, incoming=incoming)
    return machine.vm


async def launch_in(folder: Path, machine: Machine, manifest: Manifest, *, incoming: bool) -> Vm:
    assert manifest.memory is not None
    plan = await machine.context.confiner.plan()
    async with bridging.open_tap(manifest.network, machine.context.host_network) as tap:
        if machine.ending is not None and not machine.flushing:
            raise machine.gone()
        return Vm.launch(
            *(machine.context, plan, machine.channel, folder),
            *(manifest.hardware, manifest.disks, manifest.memory),
            incoming=incoming,
            durable=manifest.persistent,
            outlives_owner=manifest.persistent and not machine.is_spare,
            deadline=watchdog_deadline(manifest),
            tap=tap,
        )


async def thaw(
    machine: Machine,
    what: str = "resume the guest",
    seconds: float = 0,
    watch: Stopwatch | None = None,
    *,
    is_new: bool = False,
) -> None:
    """Let the guest run and bring it up to date.

    One that `is_new` has failed if it does not answer. Any other lives on, and is told of.
    """
    vm, manifest, watch = machine.vm, machine.manifest, watch or Stopwatch()
    assert vm is not None
    patience = _SILENT_GREETING_SECONDS if machine.is_silent else GREETING_SECONDS
    vm.process.set_flush(manifest.has_leases)
    try:
        async with vm.step(what, seconds):
            answers = await vm.thaw(manifest.epoch, math.inf if is_new else patience)
            watch.lap("greet the agent")
            if is_new:
                await configuring.set_up(machine)
        if not is_new:
            await (configuring.catch_up(machine) if answers else machine.report(silent=True))
            async with vm.step(what):  # Which raises if QEMU has ended meanwhile.
                await trio.lowlevel.checkpoint_if_cancelled()
        watch.lap("configure")
    except Error as error:
        await fail(machine, error.message)
        raise


@contextlib.asynccontextmanager
async def frozen(machine: Machine) -> AsyncIterator[Vm]:
    """Stop the guest for the block. If the block fails, the guest is left as it was before."""
    vm, was_running = machine.vm, machine.state is State.RUNNING
    assert vm is not None
    try:
        if was_running:
            async with vm.step("stop the guest"):
                await vm.freeze()
        yield vm
    except Exception:
        if was_running and not vm.ended.is_set():
            await thaw(machine)
        raise


async def pause(machine: Machine, reason: str) -> None:
    async with frozen(machine):
        await machine.note(state=State.PAUSED, reason=reason)


async def save(machine: Machine, reason: str = "") -> None:
    """Put a guest that has a process to sleep."""
    manifest = machine.manifest
    assert manifest.memory is not None and machine.vm is not None
    memory, digest, watch = machine.folder / manifest.memory, None, Stopwatch()
    flushed = False
    if manifest.durable:
        # Frozen, its volumes stay whole until it wakes, so it can be destroyed without a wake.
        can_freeze = manifest.has_leases and machine.channel.agent.version >= 2
        flushed = await flush(machine) and can_freeze and await flush(machine, "freeze_volumes")
        watch.lap("sync the guest")
    try:
        async with frozen(machine) as vm:
            watch.lap("stop the guest")
            async with vm.step("save the guest"):
                saved = await vm.save(machine.folder)
            watch.lap("save devices")
            if manifest.persistent:
                digest = await blocking(_make_durable, memory, machine.folder / saved)
                watch.lap("sync memory")
            vm.process.set_flush(False)  # Saved memory must never run on.
            await machine.commit(
                state=State.ASLEEP,
                reason=reason,
                saved=saved,
                memory_digest=digest,
                flushed=flushed or None,
            )
    except BaseException:
        await _recover_paused(machine)
        raise
    watch.lap("record")
    await drop_vm(machine)
    watch.lap("end QEMU")
    machine.context.emit(watch.event(manifest.id, "sleep"))


async def _recover_paused(machine: Machine) -> None:
    """After a save, QEMU takes no other until the guest has run again."""
    if machine.state is State.PAUSED and machine.vm and not machine.vm.ended.is_set():
        with contextlib.suppress(Error):
            capacity.require_floor(machine.context.home)
            await unpause(machine)


def _make_durable(memory: Path, saved: Path) -> str:
    digest = files.digest(memory)
    files.mark_sealed(memory)
    files.sync(memory, saved)
    return digest


async def flush(machine: Machine, op: str = "sync") -> bool:
    """Have a guest that has a process write out its caches, if it can. Return whether it did."""
    if machine.state is State.PAUSED:
        # Even below the floor of free space: this is what the floor is kept for.
        with contextlib.suppress(Error):
            await unpause(machine)
    return machine.state is State.RUNNING and machine.vm is not None and await machine.vm.flush(op)


async def halt(machine: Machine) -> None:
    """End the guest's processes and memory in good order, and keep its disks."""
    if machine.vm is None:
        synced = not machine.manifest.has_leases or is_flushed(machine.manifest, machine.folder)
    else:
        synced = await flush(machine, "shut_down")
    if machine.vm is not None:
        await machine.vm.quit()
        await drop_vm(machine)
    machine.channel.fail_all(StaleHandle("the sandbox was stopped"))
    reason = "" if synced else _UNSYNCED
    without_memory = {"memory": None, "saved": None, "memory_digest": None}
    await machine.note(state=State.STOPPED, reason=reason, epoch=new_id(), **without_memory)


async def drop_vm(machine: Machine) -> None:
    if machine.vm is not None:
        await machine.vm.kill()
        machine.vm = None
    machine.is_silent, machine.refused, machine.awake_for = False, {}, ()


async def fail(machine: Machine, why: str, state: State = State.FAILED) -> None:
    """Record that the guest has been lost. Its disk, and after a failure its memory, are kept."""
    await drop_vm(machine)
    evidence = launcher.evidence(machine.folder) if state is State.FAILED else {}
    memory = machine.manifest.memory if state is State.FAILED else None
    await machine.note(state=state, reason=why, memory=memory)
    hint = not_running(machine.manifest).hint
    lost = OutcomeUnknown(f"the sandbox ended during the call: {why}", hint=hint, **evidence)
    machine.channel.fail_all(machine.gone() if machine.ending else lost)


async def hold(machine: Machine) -> None:
    """Record that a sandbox whose move is unsettled waits. Its QEMU, if any, has stopped it."""
    manifest = machine.manifest
    assert manifest.leaving is not None
    machine.context.audit.divert(manifest.id, manifest.leaving.side_chain(manifest.id))
    state = State.PAUSED if manifest.state.has_process else manifest.state
    reason = f"it may have been handed over to {manifest.leaving.to.url}, which has not said"
    await machine.note(state=state, reason=reason)

"""The steps that give a machine a running guest and take it away. Each runs inside a transition.

The manifest always errs on the safe side: saved memory is marked as consumed before the guest
runs, and as saved only once it is complete.
"""

import contextlib
import hashlib
import time
from collections.abc import AsyncIterator
from pathlib import Path

import attrs

from .._model.errors import BootError, Error, NotRunning, OutcomeUnknown, StaleHandle, StorageError
from .._model.guest import Configuration, Greeting, GuestDisk
from .._model.names import new_id
from .._model.records import Manifest
from .._model.states import State
from .._net.settings import guest_authorities, guest_defaults
from .._qemu import command, control, launcher, moving
from .._store import files, folders
from .._store.home import blocking
from . import bridging, hardware, room
from .machine import Machine
from .vm import BOOT_SECONDS, Vm, new_memory, verify_files

_KEEPER_GRACE, _KEEPER_GRACE_WITH_VOLUMES = 2, 30


class MemoryUnusable(BootError):
    """The saved memory cannot be resumed. The disk can still be booted."""


def keeper_deadline(manifest: Manifest) -> float | None:
    """Return when the keeper kills the VM: late enough for a live owner to end it in good order."""
    grace = _KEEPER_GRACE_WITH_VOLUMES if manifest.has_leases else _KEEPER_GRACE
    return manifest.expires_at and manifest.expires_at + grace


def not_running(manifest: Manifest) -> NotRunning:
    state = "has failed" if manifest.state is State.FAILED else f"is {manifest.state}"
    return NotRunning(
        f"the sandbox {manifest.name} {state}" + (manifest.reason and f": {manifest.reason}"),
        hint="its disk is kept, and `start` boots from it",
    )


async def resume(machine: Machine) -> None:
    """Make a guest that has memory run."""
    if machine.state is State.PAUSED:
        room.require_disk(machine.context.home, 0)
        await _unpause(machine)
    elif machine.state in (State.ASLEEP, State.CREATING):
        began = time.monotonic()
        await _wake(machine)
        machine.woke_at, machine.wake_seconds = time.time(), time.monotonic() - began
    elif machine.state is not State.RUNNING:
        raise not_running(machine.manifest)


async def _unpause(machine: Machine) -> None:
    await thaw(machine)
    await machine.note(state=State.RUNNING)


async def _wake(machine: Machine) -> None:
    manifest = machine.manifest
    assert manifest.memory is not None and manifest.saved is not None
    await _check_saved_memory(machine, manifest.memory, manifest.saved)
    vm = await _launch(machine, manifest, incoming=True)
    try:
        if manifest.memory_digest is not None:
            # Loading may write to memory, as KVM's clock does. This overlaps with QEMU's start.
            await machine.commit(memory_digest=None)
        async with vm.step("start QEMU"):
            await vm.connect()
        try:
            async with vm.step("load it"):
                await control.load_state(vm.monitor, (machine.folder / manifest.saved).read_bytes())
                await bridging.unplug(vm, manifest)
        except BootError as error:
            raise _unusable(manifest, error.message, stderr=error.stderr) from None
        await machine.commit(state=State.RUNNING, saved=None)
    except BaseException:
        await drop_vm(machine)
        raise
    await thaw(machine)


async def _check_saved_memory(machine: Machine, memory: str, saved: str) -> None:
    manifest, path = machine.manifest, machine.folder / memory
    if problem := await hardware.why_not_resumable(manifest.hardware):
        raise _unusable(manifest, problem)
    try:
        await verify_files(machine.folder, [saved])
        if not files.looks_intact(path, manifest.memory_digest):
            await blocking(files.verify, path, manifest.memory_digest)
    except StorageError as error:
        raise _unusable(manifest, error.message) from None
    if path.stat().st_size != manifest.hardware.memory:
        raise _unusable(manifest, f"{path} has the wrong size")


def _unusable(manifest: Manifest, why: str, stderr: str = "") -> MemoryUnusable:
    return MemoryUnusable(
        f"the saved memory of {manifest.name} cannot be used: {why}",
        stderr=stderr,
        hint="nothing was deleted; `reboot` gives up the memory and boots from the disk",
    )


async def boot(machine: Machine) -> None:
    """Boot from the disk. Any saved memory is given up, once QEMU is known to start."""
    fitted = await hardware.for_reboot(machine.manifest.hardware, machine.manifest.accel)
    memory = new_memory(machine.folder, fitted.memory)
    changes = {"hardware": fitted, "memory": memory, "saved": None, "memory_digest": None}
    try:
        vm = await _launch(machine, attrs.evolve(machine.manifest, **changes), incoming=False)  # type: ignore[arg-type]
        async with vm.step("start QEMU"):
            await vm.connect()
        machine.channel.fail_all(StaleHandle("the sandbox was rebooted"))
        await machine.commit(state=State.RUNNING, epoch=new_id(), **changes)
    except BaseException:
        await drop_vm(machine)
        (machine.folder / memory).unlink()
        raise
    await thaw(machine, "boot the guest", BOOT_SECONDS)


async def _launch(machine: Machine, manifest: Manifest, *, incoming: bool) -> Vm:
    assert manifest.memory is not None
    layers = [layer for disk in manifest.disks for layer in disk.layers]
    await verify_files(machine.folder, [*manifest.hardware.files(), *layers])
    in_use = files.allocated([machine.folder / manifest.memory])
    room.require_disk(machine.context.home, manifest.hardware.memory - in_use)
    machine.vm = await launch_in(machine.folder, machine, manifest, incoming=incoming)
    return machine.vm


async def launch_in(folder: Path, machine: Machine, manifest: Manifest, *, incoming: bool) -> Vm:
    assert manifest.memory is not None
    async with bridging.open_tap(manifest.network, machine.context.world) as tap:
        if machine.ending is not None:
            raise machine.gone()
        return Vm.launch(
            *(machine.context, machine.channel, folder),
            *(manifest.hardware, manifest.disks, manifest.memory),
            incoming=incoming,
            persistent=manifest.persistent,
            deadline=keeper_deadline(manifest),
            tap=tap,
        )


async def thaw(machine: Machine, what: str = "resume the guest", seconds: float = 0) -> None:
    """Let the guest run and bring it up to date. A guest that does not answer has failed."""
    vm, manifest = machine.vm, machine.manifest
    assert vm is not None
    try:
        async with vm.step(what, seconds):
            await configure(machine, await vm.thaw(manifest.epoch))
            await bridging.plug(vm, manifest)
    except Error as error:
        await fail(machine, error.message)
        raise


async def configure(machine: Machine, greeting: Greeting) -> None:
    manifest = machine.manifest
    assert machine.vm is not None
    wanted = Configuration(
        hostname=manifest.name,
        machine_id=hashlib.sha256(manifest.id.encode()).hexdigest()[:32],
        defaults=guest_defaults(manifest.network, manifest.defaults),
        authorities=guest_authorities(manifest.network, machine.context.world),
        disks=tuple(
            GuestDisk(slot=disk.slot, size=disk.size, path=disk.path, read_only=disk.read_only)
            for disk in manifest.disks
        ),
    )
    await machine.vm.configure(greeting, wanted, manifest.disks)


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
    memory, digest = machine.folder / manifest.memory, None
    if manifest.durable:
        await flush(machine)
    try:
        async with frozen(machine) as vm:
            async with vm.step("save the guest"):
                saved = await vm.save(machine.folder)
            if manifest.persistent:
                digest = await blocking(_make_durable, memory, machine.folder / saved)
            await machine.commit(
                state=State.ASLEEP, reason=reason, saved=saved, memory_digest=digest
            )
    except BaseException:
        await _recover_paused(machine)
        raise
    await drop_vm(machine)


async def _recover_paused(machine: Machine) -> None:
    """After a save, QEMU takes no other until the guest has run again."""
    if machine.state is State.PAUSED and machine.vm and not machine.vm.ended.is_set():
        with contextlib.suppress(Error):
            await resume(machine)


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
            await _unpause(machine)
    return machine.state is State.RUNNING and machine.vm is not None and await machine.vm.flush(op)


async def halt(machine: Machine) -> None:
    """End the guest's processes and memory in good order, and keep its disks."""
    await flush(machine, "shut_down")
    if machine.vm is not None:
        await machine.vm.quit()
        await drop_vm(machine)
    machine.channel.fail_all(StaleHandle("the sandbox was stopped"))
    await machine.note(
        state=State.STOPPED, epoch=new_id(), memory=None, saved=None, memory_digest=None
    )


async def drop_vm(machine: Machine) -> None:
    if machine.vm is not None:
        await machine.vm.kill()
        machine.vm = None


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


async def adopt(machine: Machine) -> None:
    """Take over whatever a dead owner left: a running QEMU, a stray one, or none."""
    process = await launcher.find(machine.folder)
    if process is not None:
        machine.vm = Vm(machine.context, process, machine.channel)
    if not machine.state.has_process:
        await drop_vm(machine)
    elif machine.vm is None:
        await fail(machine, UNSAVED)
    else:
        machine.ticket = machine.context.room.count_in(machine.manifest.hardware.memory)
        machine.vm.process.set_deadline(keeper_deadline(machine.manifest))
        await _reconcile(machine, machine.vm)
    if machine.manifest.leaving is not None:
        await hold(machine)
    await blocking(folders.prune, machine.folder, machine.manifest)


UNSAVED = "its VM ended unsaved while it had no owner, as in a power loss, so its memory is lost"


async def _reconcile(machine: Machine, vm: Vm) -> None:
    """Undo or finish what the dead owner was doing in QEMU."""
    try:
        async with vm.step("take over the VM"):
            await vm.connect()
            # Only a guest that QEMU has sent whole can have been handed over.
            if machine.manifest.leaving is not None and await moving.has_sent(vm.monitor):
                return
            await moving.undo(vm.monitor)
            chains = await control.open_chains(vm.monitor)
            merging = await vm.monitor.execute("query-block-jobs")
    except BootError as error:
        await fail(machine, error.message)
        return
    # The manifest names a new, empty layer just before QEMU starts to use it.
    disks = tuple(
        disk
        if command.node_name(disk.slot, disk.layers[-1]) in chains
        else attrs.evolve(disk, layers=disk.layers[:-1])
        for disk in machine.manifest.disks
    )
    await machine.commit(state=State.RUNNING, disks=disks, leaving=None)
    await thaw(machine)
    lengths = [chains.get(command.node_name(disk.slot, disk.layers[-1])) for disk in disks]
    if merging or lengths != [len(disk.layers) for disk in disks]:
        await save(machine)  # The next wake opens the chains as the manifest has them.

"""Making a guest run from the memory that it has. This runs inside a transition."""

import time
from collections.abc import Callable

from .._model.errors import BootError, StorageError
from .._model.records import Manifest
from .._model.states import State
from .._qemu import control
from .._store import files
from .._store.home import blocking
from . import bridging, capacity, configuring, hardware, power
from .machine import Machine
from .stopwatch import Stopwatch
from .vm import verify_files


class MemoryUnusable(BootError):
    """The saved memory cannot be resumed. The disk can still be booted."""


async def resume(machine: Machine) -> None:
    """Make a guest that has memory run."""
    if machine.state is State.PAUSED:
        capacity.require_floor(machine.context.home)
        await power.unpause(machine)
    elif machine.state in (State.ASLEEP, State.CREATING):
        watch = Stopwatch()
        await (machine.first_wake or from_saved)(machine, watch)
        machine.first_wake = None
        machine.woke_at, machine.wake_seconds = time.time(), watch.seconds
        machine.context.emit(watch.event(machine.manifest.id, "wake"))
    elif machine.state is not State.RUNNING:
        raise power.not_running(machine.manifest)


async def from_saved(
    machine: Machine, watch: Stopwatch, *, fill_memory: Callable[[], None] | None = None
) -> None:
    """Launch QEMU and load the saved guest. `fill_memory` runs on a thread while QEMU starts."""
    manifest = machine.manifest
    assert manifest.memory is not None and manifest.saved is not None
    await _check_saved_memory(machine, manifest.memory, manifest.saved)
    vm = await power.launch(machine, manifest, incoming=True)
    watch.lap("check and launch")
    try:
        if fill_memory is not None:
            await blocking(fill_memory)
            watch.lap("copy memory")
        if manifest.memory_digest is not None:
            # Loading may write to memory, as KVM's clock does. This overlaps with QEMU's start.
            await machine.commit(memory_digest=None)
        async with vm.step("start QEMU"):
            await vm.connect(manifest.disks)
        watch.lap("start QEMU")
        try:
            async with vm.step("load it"):
                await control.load_state(vm.monitor, (machine.folder / manifest.saved).read_bytes())
                await bridging.unplug(vm, manifest)
        except BootError as error:
            raise _unusable(manifest, error.message, stderr=error.stderr) from None
        watch.lap("load devices")
        resumed = hardware.as_resumed(manifest.hardware)
        await machine.commit(state=State.RUNNING, saved=None, hardware=resumed)
        watch.lap("record")
    except BaseException:
        await power.drop_vm(machine)
        raise
    await power.thaw(machine, watch=watch, is_new=manifest.state is State.CREATING)


async def from_spare(spare: Machine, machine: Machine, watch: Stopwatch) -> None:
    """Take over a guest that is running already, and tell it what its options have changed."""
    machine.take_guest(spare)
    vm, manifest = machine.vm, machine.manifest
    assert vm is not None
    vm.process.set_deadline(power.watchdog_deadline(manifest), outlive_owner=manifest.persistent)
    await machine.commit(state=State.RUNNING)
    watch.lap("record")
    async with vm.step("set up the guest"):
        await configuring.set_up(machine)
    watch.lap("configure")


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

"""Making a guest run from the memory that it has, or that a new sandbox starts with."""

from collections.abc import Callable

from .._model.errors import BootError, StorageError
from .._model.records import Manifest
from .._model.states import State
from .._qemu import control
from .._store import memory
from .._store.home import blocking, verify
from . import bridging, capacity, configuring, hardware, power
from .machine import Machine, Transition
from .stopwatch import Stopwatch


class MemoryUnusable(BootError):
    """The saved memory cannot be resumed. The disk can still be booted."""


async def resume(t: Transition) -> None:
    """Make a guest that has memory run."""
    if t.manifest.state is State.PAUSED:
        capacity.require_floor(t.machine.context.home)
        await power.unpause(t)
    elif t.manifest.state is State.ASLEEP:
        await from_saved(t)
    elif t.manifest.state is not State.RUNNING:
        raise power.not_running(t.manifest)


async def from_saved(t: Transition, fill_memory: Callable[[], None] | None = None) -> None:
    """Launch QEMU and load the saved guest. `fill_memory` runs on a thread while QEMU starts."""
    manifest, watch = t.manifest, Stopwatch()
    assert manifest.memory is not None and manifest.saved is not None
    await _check_saved(t.machine, manifest.memory, manifest.saved)
    vm = await power.launch(t, manifest, incoming=True)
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
    await power.thaw(t, watch=watch, is_new=manifest.state is State.CREATING)
    _tell_of_wake(t, watch)


async def from_spare(t: Transition, spare: Machine) -> None:
    """Take over a guest that is running already, and tell it what its options have changed."""
    manifest, watch = t.manifest, Stopwatch()
    t.take_guest(spare)
    t.vm.process.set_deadline(power.watchdog_deadline(manifest), outlive_owner=manifest.persistent)
    await t.commit(state=State.RUNNING)
    watch.lap("record")
    async with t.vm.step("set up the guest"):
        await configuring.set_up(t)
    watch.lap("configure")
    _tell_of_wake(t, watch)


def _tell_of_wake(t: Transition, watch: Stopwatch) -> None:
    t.note_wake(watch.seconds)
    t.machine.context.emit(watch.event(t.manifest.id, "wake"))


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

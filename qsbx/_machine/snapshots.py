"""Taking a snapshot of a machine, and making a sandbox of one."""

import contextlib
import math
import time

import attrs

from .._model.errors import InvalidOption, StaleHandle
from .._model.names import new_checkpoint_id, new_id
from .._model.records import Disk, Manifest, Snapshot
from .._model.states import State
from .._model.transport import Migrated
from .._qemu import control
from .._store import memory
from .._store.folders import Folder
from .._store.home import blocking, verify
from . import bridging, capacity, hardware, layers, lifecycle, power, saving
from .machine import Machine, Transition
from .stopwatch import Stopwatch
from .vm import MemoryUnusable

_MERGE_SECONDS = 3600


def instantiate(manifest: Manifest, snapshot: Snapshot, source: Folder, folder: Folder) -> Manifest:
    """Give `folder` links to a snapshot's files, and top layers of its own."""
    folder.link(snapshot.files(), source)
    return attrs.evolve(
        manifest,
        epoch=new_id(),
        image=snapshot.image,
        hardware=snapshot.hardware,
        disks=layers.with_new_tops(folder, snapshot.disks),
        memory=snapshot.memory,
        changes=snapshot.changes,
        memory_digest=None,
        saved=snapshot.saved,
    )


def without_leases(snapshot: Snapshot) -> Snapshot:
    """Return the snapshot with its writable volumes as private copies."""
    disks = (attrs.evolve(d, volume=None, keep=True) if d.leased else d for d in snapshot.disks)
    return attrs.evolve(snapshot, disks=tuple(disks))


async def require_resumable(snapshot: Snapshot, folder: Folder) -> None:
    await verify(folder, snapshot.files())
    if problem := await hardware.why_not_resumable(snapshot.hardware):
        raise MemoryUnusable(f"the checkpoint cannot run on this host: {problem}")


async def capture(machine: Machine, staging: Folder, name: str | None) -> Snapshot:
    """Put a snapshot's files in `staging`. A cancelled caller waits for the work to end.

    The guest ends in the state that it was in, though one paused or asleep may run briefly.
    """

    def must_wake() -> bool:
        return machine.state is State.ASLEEP and bool(_long_chains(machine))

    async def work(t: Transition) -> Snapshot:
        if not machine.state.has_memory:
            raise power.not_running(machine.manifest)
        before, watch = machine.manifest, Stopwatch()
        if before.state is State.PAUSED or must_wake():
            await power.resume(t)  # Merging layers or memory starts from a running guest.
        await shorten_chains(t)
        snapshot = await _capture(t, staging, name, watch)
        machine.context.emit(watch.event(before.id, "checkpoint"))
        if machine.state is not before.state and not machine.activity.has_calls:
            await (power.pause if before.state is State.PAUSED else power.save)(t, before.reason)
        return snapshot

    return await machine.transition(work, launches=must_wake, wait_out=True)


async def _capture(t: Transition, staging: Folder, name: str | None, watch: Stopwatch) -> Snapshot:
    home, folder = t.machine.context.home, t.machine.folder
    if t.manifest.state is State.ASLEEP:
        capacity.require_disk(home, 0)
        return await _of_sleeper(t, staging, name)
    runs = [] if t.vm.writes_its_base else await saving.changed(t)
    base = t.manifest.memory
    if t.vm.writes_its_base or memory.should_merge(folder, base, runs, in_place=False):
        capacity.require_disk(home, saving.room_to_merge(t, runs))
        try:
            async with power.rebased(t, watch):
                return await _of_sleeper(t, staging, name)
        finally:
            if t.machine.vm is None:  # It could not be woken.
                lifecycle.wake_for_waiting_calls(t.machine)
    capacity.require_disk(home, memory.total(runs))
    return await _of_running(t, staging, name, watch)


async def _of_sleeper(t: Transition, staging: Folder, name: str | None) -> Snapshot:
    before = t.manifest
    await t.commit(disks=await _new_tops(t))
    return _link_snapshot(t, before, staging, name)


async def _of_running(
    t: Transition, staging: Folder, name: str | None, watch: Stopwatch
) -> Snapshot:
    before, changes = t.manifest, memory.new_name("pages")
    # An empty layer changes nothing, so the manifest can name it before QEMU writes to it.
    disks = await _new_tops(t)
    async with t.vm.step("open new disk layers"):
        folder = t.machine.folder.path
        await control.add_layers(t.vm.monitor, folder, disks, durable=before.persistent)
    watch.lap("add layers")
    stopped_at = watch.seconds
    async with power.frozen(t) as vm:
        await t.commit(disks=disks)
        try:
            async with vm.step("snapshot the disks"):
                await control.switch_to_new_layers(vm.monitor, disks)
        except Exception:
            # Whether QEMU switched is unknown, and going on could change a frozen layer.
            await power.fail(t, "its disks could not be snapshotted")
            raise
        watch.lap("stop, and switch layers")
        async with vm.step("save the guest"):
            saved = await vm.save_devices(staging, close_disks=False)
        watch.lap("save devices")
        async with vm.step("save the guest's memory", math.inf):
            ram = vm.ram
            await blocking(lambda: memory.pack(ram, ram.changed(), staging, changes, lambda: None))
        async with vm.step("save the guest's memory"):
            await vm.require_alive()
        watch.lap("save memory")
    await power.thaw(t)
    watch.lap("resume")
    watch.paused = watch.seconds - stopped_at
    return _link_snapshot(t, attrs.evolve(before, changes=changes, saved=saved), staging, name)


async def _new_tops(t: Transition) -> tuple[Disk, ...]:
    disks = layers.with_new_tops(t.machine.folder, t.manifest.disks)
    if t.manifest.durable:
        await blocking(t.machine.folder.sync, [disk.layers[-1] for disk in disks])
    return disks


def _link_snapshot(t: Transition, of: Manifest, staging: Folder, name: str | None) -> Snapshot:
    assert of.memory is not None and of.saved is not None
    snapshot = Snapshot(
        id=new_checkpoint_id(of.id),
        name=name,
        sandbox=of.id,
        created_at=time.time(),
        image=of.image,
        defaults=of.defaults,
        hardware=of.hardware,
        disks=of.disks,
        memory=of.memory,
        changes=of.changes,
        saved=of.saved,
        tenant=of.tenant,
    )
    staging.link(snapshot.files(), t.machine.folder)
    return snapshot


def _long_chains(machine: Machine) -> list[Disk]:
    return [disk for disk in machine.manifest.disks if layers.is_long(disk)]


async def shorten_chains(t: Transition) -> None:
    """Merge the long chains of a running guest."""
    machine = t.machine
    for disk in _long_chains(machine):
        sizes = [machine.folder.allocated([layer]) for layer in disk.layers]
        beneath = layers.count_shared(disk) - 1
        keep = beneath + layers.layers_to_keep(sizes[beneath:])
        capacity.require_disk(machine.context.home, min(disk.size, sum(sizes[keep:-1])))
        async with t.vm.step("merge disk layers", _MERGE_SECONDS):
            await control.merge_into_top(t.vm.monitor, disk, keep)
        # The copies are only in QEMU's cache until it flushes, and stopping is how QMP asks that.
        async with power.frozen(t):
            pass
        await power.thaw(t)
        merged = attrs.evolve(disk, layers=(*disk.layers[:keep], disk.layers[-1]))
        await t.commit(disks=tuple(merged if d == disk else d for d in machine.manifest.disks))


async def restore(machine: Machine, snapshot: Snapshot, source: Folder) -> None:
    """Roll a machine back to a snapshot whose files are in `source`, and wake it."""
    if snapshot.sandbox != machine.id:
        snapshot = without_leases(snapshot)
    bridging.require_card(machine.manifest.network, snapshot.hardware)
    await require_resumable(snapshot, source)

    def leases(disks: tuple[Disk, ...]) -> set[str | None]:
        return {disk.volume for disk in disks if disk.leased}

    async def work(t: Transition) -> None:
        if leases(snapshot.disks) != leases(machine.manifest.disks):
            raise InvalidOption(
                "a sandbox with a writable volume can be restored only to its own checkpoints",
                hint="create a sandbox from the checkpoint instead",
            )
        reserved = machine.manifest.hardware.memory if machine.vm else 0
        capacity.require_disk(machine.context.home, snapshot.hardware.memory - reserved)
        before = t.manifest
        try:
            new = instantiate(before, snapshot, source, folder := machine.folder)
            if new.durable:
                await blocking(folder.sync, new.files())
            await t.store(new, state=State.ASLEEP, defaults=snapshot.defaults)
        except BaseException:
            await blocking(machine.folder.prune, machine.manifest)
            raise
        await t.drop_vm()
        machine.channel.fail_all(StaleHandle("the sandbox was restored to a checkpoint"))
        await t.remove_files_of(before)

    await machine.transition(work, wait_out=True)
    with contextlib.suppress(Migrated):  # Which would have the caller restore it again.
        await lifecycle.wake(machine)

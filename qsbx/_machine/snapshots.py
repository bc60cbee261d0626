"""Taking a snapshot of a machine, and giving a folder its own copy of one."""

import contextlib
import functools
import os
import time
from pathlib import Path
from typing import Any

import attrs

from .._model.errors import InvalidOption, StaleHandle
from .._model.names import new_checkpoint_id, new_id
from .._model.records import Disk, Snapshot
from .._model.states import State
from .._model.transport import Migrated
from .._qemu import control
from .._store import files, folders
from .._store.home import blocking
from . import bridging, capacity, hardware, layers, lifecycle, power, waking
from .machine import Machine
from .stopwatch import Stopwatch
from .vm import verify_files

_MERGE_SECONDS = 3600


def instantiate(snapshot: Snapshot, source: Path, folder: Path) -> dict[str, Any]:
    """Give `folder` its own top layers and a blank memory, and return the manifest's fields."""
    memory = f"memory-{new_id()}"
    files.link_all(set(snapshot.files()) - {snapshot.memory}, source, folder)
    files.write_new(folder / memory, size=(source / snapshot.memory).stat().st_size)
    return {
        "epoch": new_id(),
        "image": snapshot.image,
        "hardware": snapshot.hardware,
        "disks": layers.with_new_tops(folder, snapshot.disks),
        "memory": memory,
        "memory_digest": None,
        "saved": snapshot.saved,
    }


def start_from(machine: Machine, snapshot: Snapshot, source: Path, *, consume: bool) -> None:
    """Have a new machine's first wake copy the snapshot's memory, which QEMU's start then hides.

    With `consume`, nothing else needs that file, so the machine takes it in place of a copy.
    """
    assert machine.manifest.memory is not None
    paths = (source / snapshot.memory, machine.folder / machine.manifest.memory)
    if consume:
        os.replace(*paths)
    else:
        fill = functools.partial(files.fill, *paths)
        machine.first_wake = functools.partial(waking.from_saved, fill_memory=fill)


def without_leases(snapshot: Snapshot) -> Snapshot:
    """Return the snapshot with its writable volumes as private copies."""
    disks = (attrs.evolve(d, volume=None, keep=True) if d.leased else d for d in snapshot.disks)
    return attrs.evolve(snapshot, disks=tuple(disks))


async def require_resumable(snapshot: Snapshot, folder: Path) -> None:
    await verify_files(folder, snapshot.files())
    if problem := await hardware.why_not_resumable(snapshot.hardware):
        raise waking.MemoryUnusable(f"the checkpoint cannot run on this host: {problem}")


async def capture(machine: Machine, draft: Path, name: str | None) -> Snapshot:
    """Put a snapshot's files in `draft`. A cancelled caller waits for the work to end.

    The guest ends in the state that it was in, though one at rest may run for a moment.
    """

    def must_wake() -> bool:
        return machine.state is State.ASLEEP and bool(_long_chains(machine))

    async def work() -> Snapshot:
        if not machine.state.has_memory:
            raise power.not_running(machine.manifest)
        before, watch = machine.manifest, Stopwatch()
        if before.state is State.PAUSED or must_wake():
            await waking.resume(machine)  # Merging needs QEMU, and it saves only a guest that ran.
        await shorten_chains(machine)
        snapshot = await _capture(machine, draft, name, watch)
        machine.context.emit(watch.event(before.id, "checkpoint"))
        if machine.state is not before.state and not machine.users:
            await (power.pause if before.state is State.PAUSED else power.save)(
                machine, before.reason
            )
        return snapshot

    return await lifecycle.run_transition(machine, work, needs_room=must_wake, wait_out=True)


async def _capture(machine: Machine, draft: Path, name: str | None, watch: Stopwatch) -> Snapshot:
    before, folder, memory = machine.manifest, machine.folder, f"memory-{new_id()}"
    assert before.memory is not None
    capacity.require_disk(machine.context.home, files.allocated([folder / before.memory]))
    # A guest that runs meanwhile is then stopped only for long enough to find what it changed.
    await blocking(files.copy_sparse, folder / before.memory, draft / memory)
    watch.lap("copy memory")
    # An empty layer changes nothing, so the manifest can name it before QEMU writes to it.
    disks = layers.with_new_tops(folder, before.disks)
    if before.durable:
        await blocking(files.sync, *(folder / disk.layers[-1] for disk in disks))
    if before.saved is not None:
        await machine.commit(disks=disks)
        saved = before.saved
        files.link_all([saved], folder, draft)
    else:
        assert machine.vm is not None
        async with machine.vm.step("open new disk layers"):
            await control.add_layers(machine.vm.monitor, folder, disks, durable=before.persistent)
        watch.lap("add layers")
        stopped_at = watch.seconds
        async with power.frozen(machine) as vm:
            await machine.commit(disks=disks)
            try:
                async with vm.step("snapshot the disks"):
                    await control.switch_to_new_layers(vm.monitor, disks)
            except Exception:
                # Whether QEMU switched is unknown, and going on could change a frozen layer.
                await power.fail(machine, "its disks could not be snapshotted")
                raise
            watch.lap("stop, and switch layers")
            async with vm.step("save the guest"):
                saved = await vm.save(draft)
            watch.lap("save devices")
            await blocking(files.refresh, folder / before.memory, draft / memory)
            watch.lap("copy changes")
        await power.thaw(machine)
        watch.lap("resume")
        watch.paused = watch.seconds - stopped_at
    snapshot = Snapshot(
        id=new_checkpoint_id(before.id),
        name=name,
        sandbox=before.id,
        created_at=time.time(),
        image=before.image,
        defaults=before.defaults,
        hardware=before.hardware,
        disks=before.disks,
        memory=memory,
        saved=saved,
        tenant=before.tenant,
    )
    files.link_all(snapshot.files(), folder, draft)
    return snapshot


def _long_chains(machine: Machine) -> list[Disk]:
    return [disk for disk in machine.manifest.disks if layers.is_long(disk)]


async def shorten_chains(machine: Machine) -> None:
    """Merge the long chains of a running guest. This runs inside a transition."""
    for disk in _long_chains(machine):
        assert machine.vm is not None
        sizes = [files.allocated([machine.folder / layer]) for layer in disk.layers]
        beneath = layers.count_shared(disk) - 1
        keep = beneath + layers.layers_to_keep(sizes[beneath:])
        capacity.require_disk(machine.context.home, min(disk.size, sum(sizes[keep:-1])))
        async with machine.vm.step("merge disk layers", _MERGE_SECONDS):
            await control.merge_into_top(machine.vm.monitor, disk, keep)
        # The copies are only in QEMU's cache until it flushes, and stopping is how QMP asks that.
        async with power.frozen(machine):
            pass
        await power.thaw(machine)
        merged = attrs.evolve(disk, layers=(*disk.layers[:keep], disk.layers[-1]))
        await machine.commit(
            disks=tuple(merged if d == disk else d for d in machine.manifest.disks)
        )


async def restore(machine: Machine, snapshot: Snapshot, source: Path) -> None:
    """Roll a machine back to a snapshot whose files are in `source`, and wake it."""
    if snapshot.sandbox != machine.manifest.id:
        snapshot = without_leases(snapshot)
    bridging.require_card(machine.manifest.network, snapshot.hardware)
    await require_resumable(snapshot, source)

    def leases(disks: tuple[Disk, ...]) -> set[str | None]:
        return {disk.volume for disk in disks if disk.leased}

    async def work() -> None:
        if leases(snapshot.disks) != leases(machine.manifest.disks):
            raise InvalidOption(
                "a sandbox with a writable volume can be restored only to its own checkpoints",
                hint="create a sandbox from the checkpoint instead",
            )
        capacity.require_disk(machine.context.home, snapshot.hardware.memory)
        try:
            fields = instantiate(snapshot, source, machine.folder)
            await blocking(files.fill, source / snapshot.memory, machine.folder / fields["memory"])
            if machine.manifest.durable:
                names = attrs.evolve(machine.manifest, **fields).files()
                await blocking(files.sync, *(machine.folder / name for name in names))
            await machine.commit(state=State.ASLEEP, defaults=snapshot.defaults, **fields)
        except BaseException:
            await blocking(folders.prune, machine.folder, machine.manifest)
            raise
        await power.drop_vm(machine)
        machine.channel.fail_all(StaleHandle("the sandbox was restored to a checkpoint"))

    await lifecycle.run_transition(machine, work, wait_out=True)
    with contextlib.suppress(Migrated):  # Which would have the caller restore it again.
        await lifecycle.wake(machine)

"""Turning a sandbox's root disk into the layers of an image."""

from .._model.errors import NotRunning
from .._model.records import Disk, Runtime
from .._store.folders import Folder
from . import builder_vm, layers, lifecycle, snapshots
from .machine import Machine, Transition

_MAX_SHARED = 16  # Commits of commits would otherwise lengthen the chain for ever.


async def freeze_root(machine: Machine, runtime: Runtime, folder: Folder) -> Disk:
    """Put a sealed copy of the root disk in `folder`, which has the runtime's files."""
    if machine.state.has_memory:
        async with lifecycle.in_use(machine):
            if machine.vm is None or not await machine.vm.flush():
                raise NotRunning("the guest did not write out its caches", hint="`stop` it first")
            snapshot = await snapshots.capture(machine, folder, None)
        return await _merged(machine, runtime, folder, snapshot.disks[0])

    async def while_stopped(_: Transition) -> Disk | None:
        if machine.state.has_memory:
            return None
        disk = machine.manifest.disks[0]
        folder.link(disk.layers, machine.folder)
        return await _merged(machine, runtime, folder, disk)

    merged = await machine.transition(while_stopped, wait_out=True)
    return merged or await freeze_root(machine, runtime, folder)


async def _merged(machine: Machine, runtime: Runtime, folder: Folder, disk: Disk) -> Disk:
    keep = min(layers.count_shared(disk), _MAX_SHARED)
    top = await builder_vm.merge(machine.context, runtime, folder, disk, keep)
    return Disk(slot=0, size=disk.size, layers=(*disk.layers[:keep], top))

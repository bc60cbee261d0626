"""Turning a sandbox's root disk into the layers of an image."""

from pathlib import Path

from .._model.errors import NotRunning
from .._model.records import Disk, Runtime
from .._store import files
from . import builder_vm, layers, lifecycle, snapshots
from .machine import Machine

_MAX_SHARED = 16  # Commits of commits would otherwise lengthen the chain for ever.


async def freeze_root(machine: Machine, runtime: Runtime, folder: Path) -> Disk:
    """Put a sealed copy of the root disk in `folder`, which has the runtime's files."""
    if machine.state.has_memory:
        async with lifecycle.in_use(machine):
            if machine.vm is None or not await machine.vm.flush():
                raise NotRunning("the guest did not write out its caches", hint="`stop` it first")
            snapshot = await snapshots.capture(machine, folder, None)
        return await _merged(machine, runtime, folder, snapshot.disks[0])

    async def while_stopped() -> Disk | None:
        if machine.state.has_memory:
            return None
        disk = machine.manifest.disks[0]
        files.link_all(disk.layers, machine.folder, folder)
        return await _merged(machine, runtime, folder, disk)

    merged = await machine.transition(while_stopped, wait_out=True)
    return merged or await freeze_root(machine, runtime, folder)


async def _merged(machine: Machine, runtime: Runtime, folder: Path, disk: Disk) -> Disk:
    keep = min(layers.count_shared(disk), _MAX_SHARED)
    top = await builder_vm.merge(machine.context, runtime, folder, disk, keep)
    return Disk(slot=0, size=disk.size, layers=(*disk.layers[:keep], top))

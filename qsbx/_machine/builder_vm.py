"""Making an image's layers, in a VM that serves only that. It has no network and is no sandbox."""

import contextlib
from collections.abc import AsyncIterator, Sequence

import attrs

from .._model.errors import BuildError, InvalidOption
from .._model.guest import Unpacked
from .._model.names import new_id
from .._model.records import Disk, Runtime
from .._model.units import GiB, MiB
from .._qemu import control
from .._store.folders import Folder
from .._store.home import blocking, verify
from . import capacity, hardware, layers
from .context import Context
from .vm import BOOT_SECONDS, Vm, open_temporary

MAX_UNPACKED = 256 * GiB

_MEMORY = 512 * MiB
_WORK_SECONDS = 4 * 3600  # A large layer, under emulation.


@attrs.define
class Unpacker:
    """Applies OCI layers to a filesystem of `size` bytes."""

    _vm: Vm
    _folder: Folder
    _target: Disk
    size: int

    async def apply(self, start: int, end: int, what: str) -> None:
        """Apply the tar archive that lies between two offsets of the source."""
        args = {"size": self.size, "limit": MAX_UNPACKED, "start": start, "end": end}
        try:
            async with self._vm.step(f"unpack {what}", _WORK_SECONDS):
                done = await self._vm.channel.call("unpack", args, Unpacked)
        except InvalidOption as error:
            raise BuildError(f"cannot unpack {what}: {error.message}") from None
        if not self.size <= done.size <= MAX_UNPACKED:
            raise BuildError(f"cannot unpack {what}: the filesystem has an impossible size")
        self.size = done.size

    async def cut(self) -> str:
        """Return a disk layer with all since the last cut. Seal it once the VM has ended."""
        (self._target,) = layers.with_new_tops(self._folder, [self._target])
        async with self._vm.step("finish a disk layer"):
            await control.add_layers(
                self._vm.monitor, self._folder.path, [self._target], durable=False
            )
            await control.switch_to_new_layers(self._vm.monitor, [self._target])
        return self._target.layers[-2]


@contextlib.asynccontextmanager
async def open_unpacker(
    context: Context, runtime: Runtime, folder: Folder, chain: Sequence[str], size: int, source: str
) -> AsyncIterator[Unpacker]:
    """Boot a VM to unpack from the file `source` onto `chain`, whose first is an empty filesystem.

    All of these files, and the runtime's, are in `folder`.
    """
    await verify(folder, chain)
    disks = layers.with_new_tops(
        folder,
        [
            Disk(slot=0, size=folder.size(chain[0]), layers=(chain[0],)),
            Disk(slot=1, size=MAX_UNPACKED, layers=tuple(chain)),
            Disk(slot=2, size=folder.size(source), layers=(source,)),
        ],
    )
    (reservation,) = await context.capacity.take(1, _MEMORY)
    try:
        capacity.require_disk(context.home, _MEMORY + disks[2].size)
        async with _open_vm(context, runtime, folder, disks) as vm:
            async with vm.step("boot the VM that unpacks layers", BOOT_SECONDS):
                await vm.thaw(new_id())
            yield Unpacker(vm, folder, disks[1], size)
    finally:
        reservation.give_back()


async def merge(context: Context, runtime: Runtime, folder: Folder, disk: Disk, keep: int) -> str:
    """Return one sealed layer that stands for all of `disk`'s but the first `keep`."""
    capacity.require_disk(context.home, folder.allocated(disk.layers[keep:]))
    (disk,) = layers.with_new_tops(folder, [disk])
    async with (
        _open_vm(context, runtime, folder, [disk]) as vm,
        vm.step("merge disk layers", _WORK_SECONDS),
    ):
        await control.merge_into_top(vm.monitor, disk, keep)
    return await blocking(folder.seal, disk.layers[-1], "layer")


@contextlib.asynccontextmanager
async def _open_vm(
    context: Context, runtime: Runtime, folder: Folder, disks: Sequence[Disk]
) -> AsyncIterator[Vm]:
    """Yield a VM that has yet to run. If the block ends well, its disks are written out."""
    await verify(folder, runtime.files())
    fitted = await hardware.for_boot(accel="auto", cpus=1, memory=_MEMORY, files=runtime.files())
    fitted = hardware.with_current_agent(fitted, folder)
    async with open_temporary(context, folder, fitted, disks) as vm:
        vm.on_disk_full = lambda: vm.abort("the host's disk is full")
        async with vm.step("start QEMU"):
            await vm.attach(folder, disks)
        yield vm
        async with vm.step("write out the disks"):
            await vm.freeze()

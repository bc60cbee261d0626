"""Making an image's layers, in a VM that serves only that. It has no network and is no sandbox."""

import contextlib
from collections.abc import AsyncIterator, Sequence

import attrs

from .._model.errors import BuildError, CapacityError, InvalidOption
from .._model.guest import Unpacked
from .._model.names import new_id
from .._model.options import DEFAULT_MEMORY, MIN_MEMORY
from .._model.records import Disk, Hardware, Runtime
from .._model.units import GiB
from .._qemu import control
from .._store.folders import Folder
from .._store.home import blocking, verify
from . import blanks, capacity, hardware, layers
from .context import Context
from .vm import BOOT_SECONDS, Vm, open_temporary

MAX_UNPACKED = 256 * GiB

_WORK_SECONDS = 4 * 3600  # A large layer, under emulation.


class TooLarge(Exception):
    """The filesystem would have to grow beyond its limit."""


@attrs.define
class Unpacker:
    """Applies OCI layers to a filesystem of `size` bytes."""

    _vm: Vm
    _folder: Folder
    _target: Disk
    size: int

    async def apply(self, spans: Sequence[tuple[str, int, int]]) -> None:
        """Apply tar archives, each given by its name and by two offsets of the source."""
        args = {"size": self.size, "limit": self._target.size, "layers": spans}
        try:
            async with self._vm.step(f"unpack {spans[-1][0]}", _WORK_SECONDS):
                done = await self._vm.channel.call("unpack", args, Unpacked)
        except InvalidOption as error:
            raise BuildError(f"cannot unpack {error.message}") from None
        except CapacityError:
            raise TooLarge from None
        if not self.size <= done.size <= self._target.size:
            raise BuildError(f"cannot unpack {spans[-1][0]}: the filesystem has an impossible size")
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
    context: Context,
    runtime: Runtime,
    folder: Folder,
    *,
    root: str,
    target: Disk,
    size: int,
    source: str,
) -> AsyncIterator[Unpacker]:
    """Start a VM to unpack from the file `source` onto the filesystem of `size` on `target`.

    `root` is an empty filesystem for the VM's own use. `folder` has all, and the runtime.
    """
    await verify(folder, target.layers)
    own = Disk(slot=0, size=folder.size(root), layers=(root,))
    given = Disk(slot=2, size=folder.size(source), layers=(source,))
    disks = layers.with_new_tops(folder, [own, attrs.evolve(target, slot=1), given])
    # With a sandbox's usual hardware, so that one blank serves this and the image's first sandbox.
    fitted = await _fit(runtime, folder, DEFAULT_MEMORY)
    (reservation,) = await context.capacity.take(1, fitted.memory)
    try:
        capacity.require_disk(context.home, fitted.memory + given.size)
        async with blanks.open_booted(context, fitted, folder, disks) as (vm, _), _writing(vm):
            async with vm.step("start the VM that unpacks layers", BOOT_SECONDS):
                await vm.greet(new_id())
            yield Unpacker(vm, folder, disks[1], size)
    finally:
        reservation.give_back()


async def merge(context: Context, runtime: Runtime, folder: Folder, disk: Disk, keep: int) -> str:
    """Return one sealed layer that stands for all of `disk`'s but the first `keep`."""
    capacity.require_disk(context.home, folder.allocated(disk.layers[keep:]))
    (disk,) = layers.with_new_tops(folder, [disk])
    fitted = await _fit(runtime, folder, MIN_MEMORY)  # Its guest never runs.
    async with open_temporary(context, folder, fitted, [disk]) as vm, _writing(vm):
        async with vm.step("start QEMU"):
            await vm.attach(folder, [disk])
        async with vm.step("merge disk layers", _WORK_SECONDS):
            await control.merge_into_top(vm.monitor, disk, keep)
    return await blocking(folder.seal, disk.layers[-1], "layer")


async def _fit(runtime: Runtime, folder: Folder, memory: int) -> Hardware:
    await verify(folder, runtime.files())
    return await hardware.for_boot(accel="auto", cpus=1, memory=memory, files=runtime.files())


@contextlib.asynccontextmanager
async def _writing(vm: Vm) -> AsyncIterator[None]:
    """If the block ends well, the VM's disks are written out."""
    vm.on_disk_full = lambda: vm.abort("the host's disk is full")
    yield
    async with vm.step("write out the disks"):
        await vm.freeze()

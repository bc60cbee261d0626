"""Templates: each image and hardware boots once, and every create resumes the result.

That boot has a small disk. The template for any larger one is the first, resumed and grown.
"""

import contextlib
import functools
import hashlib
import time
from collections.abc import Awaitable, Callable

import attrs
import trio

from .._images import initrd
from .._images.catalogue import Catalogue, progress
from .._model import options as defaults
from .._model.errors import InvalidOption, StorageError
from .._model.guest import Configuration, GuestDisk
from .._model.names import new_id
from .._model.options import Options
from .._model.records import Disk, Hardware, Image, Snapshot
from .._model.units import GiB, MiB, format_size
from .._qemu import probe
from .._store import memory
from .._store.folders import Folder
from .._store.home import Home, blocking, verify
from . import hardware as fitting
from .context import Context
from .vm import BOOT_SECONDS, MemoryUnusable, Vm, open_temporary

DEFAULT_LIMIT = 2 * GiB  # About fifteen shapes, with any number of disk sizes.
BOOT_ROOM = 256 * MiB  # What the first boot's disk has beyond its image, for services that write.
_SETTLE_SECONDS = 0.5  # For work that the kernel has put off, which every clone would inherit.


@attrs.frozen(kw_only=True)
class Shape:
    """All that a create's options say about which template it starts from."""

    image: Image
    accel: str
    cpus: int
    memory: int
    disk: int
    cpu_model: str | None
    nested: bool
    card: bool


class Templates:
    def __init__(self, context: Context, images: Catalogue) -> None:
        self._context = context
        self._home = context.home
        self._images = images

    async def shape_of(self, options: Options) -> Shape:
        """Fill in the defaults, and build the image if need be."""
        await self._context.confiner.plan()  # Which may refuse; a build would take a minute.
        accel = probe.choose_accel(options.accel or "auto")
        image = await self._images.get(options.image or defaults.DEFAULT_IMAGE)
        fitting.require_native(image.arch)
        least = image.size if options.tenant is None else 0  # A quota has counted the default.
        disk = options.disk or max(defaults.DEFAULT_DISK, least)
        if disk < image.size:
            needed = format_size(-(-image.size // MiB) * MiB)
            raise InvalidOption(f"disk is {format_size(disk)}, and {image.name} needs {needed}")
        return Shape(
            image=image,
            accel=accel,
            cpus=options.cpus or defaults.DEFAULT_CPUS,
            memory=options.memory or defaults.DEFAULT_MEMORY,
            disk=disk,
            cpu_model=options.cpu_model,
            nested=bool(options.nested),
            card=options.bridge is not None,
        )

    async def link(self, shape: Shape, into: Folder) -> Snapshot:
        """Link a template's files into a folder, making the template first if there is none."""
        image, disk = shape.image, shape.disk
        runtime, runtime_folder = await self._images.runtime_for(image)
        hardware = await fitting.for_boot(
            accel=shape.accel,
            cpus=shape.cpus,
            memory=shape.memory,
            files=runtime.files(),
            cpu_model=shape.cpu_model,
            nested=shape.nested,
            card=shape.card,
        )
        inputs = repr((image.name, image.chain(), image.defaults, hardware, disk)).encode()
        key = hashlib.sha256(inputs + initrd.agent_part()).hexdigest()[:32]
        folder = self._home.templates.folder(key)
        if (snapshot := _link(folder, into)) is not None:
            return snapshot
        first = next(size for size in (image.size + BOOT_ROOM, image.size) if size <= disk)

        async def boot(staging: Folder) -> Snapshot:
            staging.link(runtime.files(), runtime_folder)
            staging.link(image.chain(), self._home.images.folder(image.name))
            return await self._boot(key, image, hardware, disk, staging)

        async def grow(smaller: Snapshot, source: Folder, staging: Folder) -> Snapshot:
            staging.link(smaller.files(), source)
            return await self._grow(key, image, smaller, disk, staging)

        async def from_smaller() -> Snapshot:
            async with self._home.staging() as source:
                smaller = await self.link(attrs.evolve(shape, disk=first), source)
                try:
                    make = functools.partial(grow, smaller, source)
                    return await self._make(key, image, into, "growing its disk", make)
                except MemoryUnusable:
                    await self.discard(smaller)
                    raise

        if disk == first:
            return await self._make(key, image, into, "booting it once", boot)
        with contextlib.suppress(MemoryUnusable):
            return await from_smaller()
        return await from_smaller()  # With a new boot.

    async def discard(self, snapshot: Snapshot) -> None:
        """Remove a template that no longer loads, unless it has been made again already."""
        async with self._home.lock(f"template-{snapshot.id}"):
            if self._home.templates.read(snapshot.id) == snapshot:
                await self._home.discard(self._home.templates.folder(snapshot.id))

    async def _make(
        self,
        key: str,
        image: Image,
        into: Folder,
        step: str,
        make: Callable[[Folder], Awaitable[Snapshot]],
    ) -> Snapshot:
        """Store and link what `make` puts in a folder, unless another process is first."""
        home, folder = self._home, self._home.templates.folder(key)
        with progress(self._context.emit, f"Preparing a template of {image.name}") as report:
            async with home.lock(f"template-{key}", lambda: report("waiting for it")):
                while (snapshot := _link(folder, into)) is None:
                    report(step)
                    async with home.staging() as staging:
                        await home.discard(folder)
                        await blocking(staging.publish, await make(staging), folder)
        await trim(home, DEFAULT_LIMIT, spare=folder)
        return snapshot

    async def _boot(
        self, key: str, image: Image, hardware: Hardware, size: int, staging: Folder
    ) -> Snapshot:
        await verify(staging, [*hardware.files(), *image.chain()])
        hardware = fitting.with_current_agent(hardware, staging)
        disk = Disk(slot=0, size=size, layers=(*image.chain(), staging.new_layer(size)))
        async with (
            open_temporary(self._context, staging, hardware, [disk]) as vm,
            vm.step(f"boot the image {image.name}", BOOT_SECONDS),
        ):
            await vm.attach(staging, [disk])
            return await _run_and_save(vm, key, image, hardware, disk, None, staging)

    async def _grow(
        self, key: str, image: Image, smaller: Snapshot, size: int, staging: Folder
    ) -> Snapshot:
        hardware, base, (small,) = smaller.hardware, smaller.memory, smaller.disks
        await verify(staging, [*hardware.files(), *image.chain()])
        try:
            await verify(staging, [base])
        except StorageError as error:
            raise MemoryUnusable(error.message) from None
        top = await blocking(staging.copy_layer, small.layers[-1])
        disk = attrs.evolve(small, size=size, layers=(*image.chain(), top))
        async with open_temporary(self._context, staging, hardware, [disk], base) as vm:
            await vm.load(staging, [disk], smaller.changes, smaller.saved)
            async with vm.step(f"grow the disk of the image {image.name}", BOOT_SECONDS):
                return await _run_and_save(vm, key, image, hardware, disk, base, staging)


async def _run_and_save(
    vm: Vm, key: str, image: Image, hardware: Hardware, disk: Disk, base: str | None, into: Folder
) -> Snapshot:
    """Run a template's guest until it is ready for any clone."""
    root = GuestDisk(slot=0, size=disk.size, path="/", read_only=False)
    wanted = Configuration(
        hostname="sandbox", machine_id="1" * 32, defaults=image.defaults, disks=(root,)
    )
    await vm.thaw(new_id())
    for why in (await vm.configure(wanted, [disk])).values():
        raise InvalidOption(why)
    await vm.warm_up()
    await vm.channel.call("sync", {}, type(None))
    await trio.sleep(_SETTLE_SECONDS)
    await vm.freeze()
    saved = await vm.save_devices(into, close_disks=True)
    base, changes = await blocking(memory.save, vm.ram, into, base)
    await vm.require_alive()
    return Snapshot(
        id=key,
        name=None,
        sandbox=None,
        created_at=time.time(),
        image=image.name,
        defaults=image.defaults,
        hardware=hardware,
        disks=(disk,),
        memory=base,
        changes=changes,
        saved=saved,
    )


def _link(folder: Folder, into: Folder) -> Snapshot | None:
    if (snapshot := into.link_all(Snapshot, folder)) is not None:
        folder.note_use()
    return snapshot


async def trim(home: Home, limit: int, *, spare: Folder | None = None) -> tuple[list[str], int]:
    """Remove templates whose image has gone, then the least recently used beyond `limit` bytes.

    Returns their descriptions and the bytes freed. Sandboxes made from them are not affected.
    """
    current = {image.chain() for image in home.images.all()}
    removed, freed, kept, counted = [], 0, 0, set[str | None]()
    for folder, snapshot in sorted(home.templates.items(), key=lambda each: -each[0].last_use()):
        names = {snapshot.memory, snapshot.changes, snapshot.disks[0].layers[-1]}
        size = folder.allocated(filter(None, names - counted))
        if folder == spare or (snapshot.disks[0].layers[:-1] in current and kept + size <= limit):
            kept, counted = kept + size, counted | names
        else:
            freed += await home.discard(folder)
            removed.append(f"template of {snapshot.image}")
    return removed, freed

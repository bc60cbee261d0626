"""Templates: each image starts once on each hardware, and every create resumes the result.

That start is a blank's, with a small disk. The template for any larger one is the first, resumed
and grown.
"""

import contextlib
import functools
import hashlib
import time

import attrs
import trio

from .._images import initrd
from .._images.catalogue import Catalogue
from .._model import options as defaults
from .._model.errors import InvalidOption, NotFound, StorageError
from .._model.guest import Configuration, GuestDefaults, GuestDisk
from .._model.names import new_id
from .._model.options import Options
from .._model.records import Disk, Hardware, Image, Snapshot
from .._model.units import MiB, format_size
from .._qemu import probe
from .._store import memory
from .._store.folders import Folder
from .._store.home import blocking, verify
from . import blanks, template_cache
from . import hardware as fitting
from .context import Context
from .vm import BOOT_SECONDS, MemoryUnusable, Vm, open_temporary

BOOT_ROOM = 256 * MiB  # What the first boot's disk has beyond its image, for services that write.
_SETTLE_SECONDS = 0.5  # For work that an init's services have put off.


class ImageReplaced(NotFound):
    """An image was replaced or removed while a sandbox was being made of it."""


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
        image = await self._images.get(options.image or defaults.DEFAULT_IMAGE, options.tenant)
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
        # Not by its name, so that all of an image's names have one template.
        inputs = repr((image.chain(), GuestDefaults.of(image.defaults), hardware, disk)).encode()
        key = hashlib.sha256(inputs + initrd.agent_part()).hexdigest()[:32]
        first = next(size for size in (image.size + BOOT_ROOM, image.size) if size <= disk)
        task = f"Preparing a template of {image.name}"
        make = functools.partial(template_cache.make, self._context, key, into, task)

        async def start(staging: Folder) -> Snapshot:
            try:
                staging.link(runtime.files(), runtime_folder)
                staging.link(image.chain(), self._home.images.folder_of(image))
            except FileNotFoundError:
                if self._home.images.named(image.name, image.tenant) == image:
                    raise
                raise ImageReplaced(f"the image {image.name} has just been replaced") from None
            return await self._start(key, image, hardware, disk, staging)

        async def grow(smaller: Snapshot, source: Folder, staging: Folder) -> Snapshot:
            staging.link(smaller.files(), source)
            return await self._grow(key, image, smaller, disk, staging)

        async def from_smaller() -> Snapshot:
            async with self._home.staging() as source:
                smaller = await self.link(attrs.evolve(shape, disk=first), source)
                try:
                    return await make("growing its disk", functools.partial(grow, smaller, source))
                except MemoryUnusable:
                    await self.discard(smaller)
                    raise

        async def new() -> Snapshot:
            if disk == first:
                return await make("starting it once", start)
            with contextlib.suppress(MemoryUnusable):
                return await from_smaller()
            return await from_smaller()  # With a new start.

        snapshot = template_cache.link(self._home, key, into) or await new()
        return attrs.evolve(snapshot, image=image.name, defaults=image.defaults)

    async def discard(self, snapshot: Snapshot) -> None:
        await template_cache.discard(self._home, snapshot)

    async def _start(
        self, key: str, image: Image, hardware: Hardware, size: int, staging: Folder
    ) -> Snapshot:
        await verify(staging, [*hardware.files(), *image.chain()])
        disk = Disk(slot=0, size=size, layers=(*image.chain(), staging.new_layer(size)))
        async with (
            blanks.open_booted(self._context, hardware, staging, [disk]) as (vm, blank),
            vm.step(f"boot the image {image.name}", BOOT_SECONDS),
        ):
            return await _run_and_save(vm, key, image, blank, disk, staging)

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
                await vm.run()
                return await _run_and_save(vm, key, image, smaller, disk, staging)


async def _run_and_save(
    vm: Vm, key: str, image: Image, origin: Snapshot, disk: Disk, into: Folder
) -> Snapshot:
    """Make a guest that runs on from `origin` ready for any clone."""
    root = GuestDisk(slot=0, size=disk.size, path="/", read_only=False)
    wanted = Configuration(
        hostname="sandbox",
        machine_id="1" * 32,
        defaults=GuestDefaults.of(image.defaults),
        disks=(root,),
    )
    await vm.greet(new_id())
    for why in (await vm.configure(wanted, [disk])).values():
        raise InvalidOption(why)
    await vm.warm_up()
    await vm.channel.call("sync", {}, type(None))
    if vm.channel.agent.init:
        await trio.sleep(_SETTLE_SECONDS)
    await vm.freeze()
    saved = await vm.save_devices(into, close_disks=True)
    is_first = not origin.image
    base, changes = await blocking(
        lambda: memory.save(vm.ram, into, origin.memory, as_base=is_first)
    )
    await vm.require_alive()
    return Snapshot(
        id=key,
        name=None,
        sandbox=None,
        created_at=time.time(),
        image=image.name,
        defaults=image.defaults,
        hardware=origin.hardware,
        disks=(disk,),
        memory=base,
        changes=changes,
        saved=saved,
    )

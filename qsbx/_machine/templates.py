"""Templates: each image and hardware shape boots once, and every create resumes the result."""

import hashlib
import time

import attrs
import trio

from .._images import initrd
from .._images.catalogue import Catalogue, progress
from .._model import options as defaults
from .._model.errors import InvalidOption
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
from .vm import BOOT_SECONDS, Vm, open_temporary

DEFAULT_LIMIT = 2 * GiB  # About fifteen shapes.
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
        """Link a template's files into a folder, booting the template first if there is none."""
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
        with progress(self._context.emit, f"Preparing a template of {image.name}") as report:
            async with self._home.lock(f"template-{key}", lambda: report("waiting for its boot")):
                while (snapshot := _link(folder, into)) is None:
                    report("booting it once")
                    async with self._home.staging() as staging:
                        staging.link(runtime.files(), runtime_folder)
                        staging.link(image.chain(), self._home.images.folder(image.name))
                        await self._home.discard(folder)
                        await self._make(key, image, hardware, disk, staging)
        await trim(self._home, DEFAULT_LIMIT, spare=folder)
        return snapshot

    async def discard(self, snapshot: Snapshot) -> None:
        """Remove a template that no longer loads, unless it has been made again already."""
        async with self._home.lock(f"template-{snapshot.id}"):
            if self._home.templates.read(snapshot.id) == snapshot:
                await self._home.discard(self._home.templates.folder(snapshot.id))

    async def _make(
        self, key: str, image: Image, hardware: Hardware, size: int, staging: Folder
    ) -> None:
        await verify(staging, [*hardware.files(), *image.chain()])
        hardware = fitting.with_current_agent(hardware, staging)
        disks = (Disk(slot=0, size=size, layers=(*image.chain(), staging.new_layer(size))),)
        booted = memory.new(staging, hardware.memory)
        async with (
            open_temporary(self._context, staging, hardware, disks, booted) as vm,
            vm.step(f"boot the image {image.name}", BOOT_SECONDS),
        ):
            await _boot(vm, image, disks[0])
            saved = await vm.save(staging)
        compact = await blocking(lambda: memory.copy(staging, booted, staging, skip_zeros=True))
        snapshot = Snapshot(
            id=key,
            name=None,
            sandbox=None,
            created_at=time.time(),
            image=image.name,
            defaults=image.defaults,
            hardware=hardware,
            disks=disks,
            memory=compact,
            saved=saved,
        )
        await blocking(staging.publish, snapshot, self._home.templates.folder(key))


async def _boot(vm: Vm, image: Image, disk: Disk) -> None:
    """Boot a template's guest, and stop it once it is ready to be saved."""
    root = GuestDisk(slot=0, size=disk.size, path="/", read_only=False)
    wanted = Configuration(
        hostname="sandbox", machine_id="1" * 32, defaults=image.defaults, disks=(root,)
    )
    await vm.connect([disk])
    await vm.thaw(new_id())
    for why in (await vm.configure(wanted, [disk])).values():
        raise InvalidOption(why)
    await vm.warm_up()
    await vm.channel.call("sync", {}, type(None))
    await trio.sleep(_SETTLE_SECONDS)
    await vm.freeze()


def _link(folder: Folder, into: Folder) -> Snapshot | None:
    if (snapshot := into.link_all(Snapshot, folder)) is not None:
        folder.note_use()
    return snapshot


async def trim(home: Home, limit: int, *, spare: Folder | None = None) -> tuple[list[str], int]:
    """Remove templates whose image has gone, then the least recently used beyond `limit` bytes.

    Returns their descriptions and the bytes freed. Sandboxes made from them are not affected.
    """
    current = {image.chain() for image in home.images.all()}
    removed, freed, kept = [], 0, 0
    for folder, snapshot in sorted(home.templates.items(), key=lambda each: -each[0].last_use()):
        size = folder.allocated([snapshot.memory, snapshot.disks[0].layers[-1]])
        if folder == spare or (snapshot.disks[0].layers[:-1] in current and kept + size <= limit):
            kept += size
        else:
            freed += await home.discard(folder)
            removed.append(f"template of {snapshot.image}")
    return removed, freed

"""Templates: each image and hardware shape boots once, and every create resumes the result."""

import hashlib
import os
import time
from pathlib import Path

import attrs
import trio

from .._channel.channel import Channel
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
from .._store import files, folders, qcow2
from .._store.home import Home, blocking
from . import hardware as fitting
from .context import Context
from .vm import BOOT_SECONDS, Vm, new_memory, verify_files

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

    async def borrow(self, shape: Shape, into: Path) -> Snapshot:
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
        folder = self._home.templates / key
        if (snapshot := _borrow(folder, into)) is not None:
            return snapshot
        with progress(self._context.emit, f"Preparing a template of {image.name}") as report:
            async with self._home.lock(f"template-{key}", lambda: report("waiting for its boot")):
                while (snapshot := _borrow(folder, into)) is None:
                    report("booting it once")
                    async with self._home.draft() as draft:
                        files.link_all(runtime.files(), runtime_folder, draft)
                        files.link_all(image.chain(), self._images.folder(image.name), draft)
                        await self._home.discard(folder)
                        await self._make(key, image, hardware, disk, draft)
        await trim(self._home, DEFAULT_LIMIT, spare=folder)
        return snapshot

    async def discard(self, snapshot: Snapshot) -> None:
        """Remove a template that no longer loads, unless it has been made again already."""
        async with self._home.lock(f"template-{snapshot.id}"):
            if folders.read(Snapshot, folder := self._home.templates / snapshot.id) == snapshot:
                await self._home.discard(folder)

    async def _make(
        self, key: str, image: Image, hardware: Hardware, size: int, draft: Path
    ) -> None:
        await verify_files(draft, [*hardware.files(), *image.chain()])
        hardware = attrs.evolve(hardware, initrd=initrd.with_agent(draft, hardware.initrd))
        disks = (Disk(slot=0, size=size, layers=(*image.chain(), qcow2.new_layer(draft, size))),)
        booted = new_memory(draft, hardware.memory)
        saved = await self._boot(image, hardware, disks, booted, draft)
        memory = f"memory-{new_id()}"
        await blocking(lambda: files.copy_sparse(draft / booted, draft / memory, skip_zeros=True))
        snapshot = Snapshot(
            id=key,
            name=None,
            sandbox=None,
            created_at=time.time(),
            image=image.name,
            defaults=image.defaults,
            hardware=hardware,
            disks=disks,
            memory=memory,
            saved=saved,
        )
        await blocking(folders.publish, draft, snapshot, self._home.templates / key)

    async def _boot(
        self, image: Image, hardware: Hardware, disks: tuple[Disk], memory: str, draft: Path
    ) -> str:
        channel = Channel(self._context.spawn, self._home.owner, lambda why: vm.abort(why))
        plan = await self._context.confiner.plan()
        vm = Vm.launch(self._context, plan, channel, draft, hardware, disks, memory, incoming=False)
        root = GuestDisk(slot=0, size=disks[0].size, path="/", read_only=False)
        wanted = Configuration(
            hostname="sandbox", machine_id="1" * 32, defaults=image.defaults, disks=(root,)
        )
        try:
            async with vm.step(f"boot the image {image.name}", BOOT_SECONDS):
                await vm.connect(disks)
                await vm.thaw(new_id())
                for why in (await vm.configure(wanted, disks)).values():
                    raise InvalidOption(why)
                await vm.warm_up()
                await channel.call("sync", {}, type(None))
                await trio.sleep(_SETTLE_SECONDS)
                await vm.freeze()
                return await vm.save(draft)
        finally:
            await vm.kill()


def _borrow(folder: Path, into: Path) -> Snapshot | None:
    if (snapshot := folders.borrow(Snapshot, folder, into)) is not None:
        folders.touch(folder)
    return snapshot


async def trim(home: Home, limit: int, *, spare: Path | None = None) -> tuple[list[str], int]:
    """Remove templates whose image has gone, then the least recently used beyond `limit` bytes.

    Returns their descriptions and the bytes freed. Sandboxes made from them are not affected.
    """
    current = {image.chain() for _, image in folders.read_all(Image, home.images)}
    found = []
    for folder, snapshot in folders.read_all(Snapshot, home.templates):
        try:
            size = files.allocated(
                [folder / snapshot.memory, folder / snapshot.disks[0].layers[-1]]
            )
            found.append((os.stat(folder).st_mtime, folder, snapshot, size))
        except FileNotFoundError:
            continue
    removed, freed, kept = [], 0, 0
    for _, folder, snapshot, size in sorted(found, reverse=True):
        if folder == spare or (snapshot.disks[0].layers[:-1] in current and kept + size <= limit):
            kept += size
        else:
            freed += await home.discard(folder)
            removed.append(f"template of {snapshot.image}")
    return removed, freed

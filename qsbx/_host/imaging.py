"""Making images: of a sandbox's disk, or of OCI layers on top of those that other images have."""

import platform
import time
from collections.abc import Sequence

import attrs

from .._images import blobs, debian
from .._images.catalogue import Catalogue, progress
from .._images.tools import Report
from .._machine import builder_vm, capacity, layers, lifecycle, snapshots, templates
from .._machine.context import Context
from .._machine.machine import Machine, Transition
from .._model import imaging as r
from .._model.errors import InvalidOption, NotFound, NotRunning
from .._model.info import ImageInfo, image_info
from .._model.options import DEFAULT_DISK
from .._model.records import Disk, Image, ImageLayer, Runtime
from .._model.units import GiB, MiB
from .._qemu import probe
from .._store.folders import Folder
from .._store.home import blocking

_FREE_ROOM = 4 * GiB  # What a sandbox of a large OCI image has on its disk, at least.
_EMPTY_SIZE = 256 * MiB
_LAYERS_FILE = "raw-" + "0" * 64

# Images can share only whole disk layers, but each layer slows a wake. So the first layer is cut
# at this size, the next at twice that, and so on. The last ends with the image.
_FIRST_CUT = 2 * MiB
_MAX_SHARED = 13

_MAX_KEPT_BY_COMMIT = 16  # Commits of commits would otherwise lengthen the chain for ever.


class Imaging:
    def __init__(self, context: Context, images: Catalogue) -> None:
        self._context = context
        self._home = context.home
        self._images = images

    async def remove(self, name: str) -> None:
        await self._images.remove(name)
        await templates.trim(self._home, templates.DEFAULT_LIMIT)

    def plan(self, request: r.PlanImage) -> r.ImagePlan:
        self._images.require_free(request.name)
        ids = blobs.chain_ids(request.diff_ids)
        return r.ImagePlan(present=find_parent(self._home.images.all(), ids)[0])

    async def commit(self, machine: Machine, request: r.CommitImage) -> ImageInfo:
        self._images.require_free(request.name)
        manifest = machine.manifest
        async with self._home.staging() as staging:
            runtime = await self._images.link_runtime(staging, manifest.hardware.runtime)
            with progress(self._context.emit, f"Making the image {request.name}") as report:
                report(f"copying the disk of {manifest.name}")
                disk = await _copy_root(machine, runtime, staging)
            image = Image(
                name=request.name,
                arch=manifest.hardware.arch,
                disk=disk.layers[0],
                layers=tuple(ImageLayer(file=file) for file in disk.layers[1:]),
                size=disk.size,
                recipe=None,
                created_at=time.time(),
                defaults=manifest.defaults,
                runtime=runtime,
            )
            await self._images.add(staging, image)
        return image_info(image)

    async def assemble(self, request: r.AssembleImage) -> ImageInfo:
        self._images.require_free(request.name)
        if request.arch != platform.machine():
            raise InvalidOption(
                f"the image is for {request.arch}, and this host is {platform.machine()}"
            )
        await probe.find()

        with progress(self._context.emit, f"Making the image {request.name}") as report:
            # Images with one parent take turns, so that only the first unpacks it.
            lock = f"unpack-{request.diff_ids[0][-32:]}"
            async with (
                self._home.lock(lock, lambda: report("waiting for one with the same layers")),
                self._home.staging() as staging,
            ):
                runtime = await self._images.link_runtime(staging)
                assembly = _Assembly(self._context, request, staging, report)
                disk, made = await assembly.unpack(runtime)
                size = made[-1].size
                image = Image(
                    name=request.name,
                    arch=request.arch,
                    disk=disk,
                    layers=made,
                    size=size + _FREE_ROOM if size + _FREE_ROOM > DEFAULT_DISK else size,
                    recipe=None,
                    created_at=time.time(),
                    defaults=request.defaults,
                    runtime=runtime,
                )
                await self._images.add(staging, image)
                return image_info(image)


def find_parent(images: Sequence[Image], ids: Sequence[str]) -> tuple[int, Image | None, int]:
    """Return the most OCI layers that an image shares, that image, and its disk layers for them."""
    counts = {id: count for count, id in enumerate(ids, start=1)}
    found = (
        (counts[layer.chain_id], image, depth)
        for image in images
        for depth, layer in enumerate(image.layers[:_MAX_SHARED], start=1)
        if layer.chain_id is not None and layer.chain_id in counts
    )
    return max(found, key=lambda each: each[0], default=(0, None, 0))


@attrs.frozen
class _Assembly:
    """Unpacks a request's OCI layers into `folder`, which has the runtime's files."""

    _context: Context
    _request: r.AssembleImage
    _folder: Folder
    _report: Report

    async def unpack(self, runtime: Runtime) -> tuple[str, tuple[ImageLayer, ...]]:
        """Return the empty filesystem, and the disk layers on it."""
        ids = blobs.chain_ids(diff_ids := self._request.diff_ids)
        count, disk, made = await self._start(ids)
        if count == len(ids):
            return disk, made
        pile = blobs.Pile(
            self._folder.file(_LAYERS_FILE), builder_vm.MAX_UNPACKED, capacity.DISK_FLOOR
        )
        spans = {}
        for index in range(count, len(ids)):
            if (upload := self._request.uploads[index]) is None:
                raise NotFound("an image that shares layers with this one was removed meanwhile")
            self._report(f"checking {self._name(index)}")
            spans[index] = await pile.add(
                self._context.home.owners.upload(upload), diff_ids[index], self._name(index)
            )
        self._report("booting a VM to unpack it in")
        chain = (disk, *(layer.file for layer in made))
        size, uncut = made[-1].size if made else _EMPTY_SIZE, 0
        cuts: list[tuple[str, int, str]] = []
        async with builder_vm.open_unpacker(
            self._context, runtime, self._folder, chain, size, _LAYERS_FILE
        ) as unpacker:
            for index, (start, end) in spans.items():
                self._report(f"unpacking {self._name(index)}")
                await unpacker.apply(start, end, self._name(index))
                uncut, depth = uncut + end - start, len(made) + len(cuts)
                if index == len(ids) - 1 or (depth < _MAX_SHARED and uncut >= _FIRST_CUT << depth):
                    cuts.append((await unpacker.cut(), unpacker.size, ids[index]))
                    uncut = 0
        for name, size, id in cuts:
            file = await blocking(self._folder.seal, name, "layer")
            made += (ImageLayer(file=file, size=size, chain_id=id),)
        return disk, made

    async def _start(self, ids: Sequence[str]) -> tuple[int, str, tuple[ImageLayer, ...]]:
        """Link the layers of the best parent, or make an empty disk."""
        images = self._context.home.images
        while True:
            count, parent, depth = find_parent(images.all(), ids)
            if parent is None:
                await debian.format_empty(self._folder.file("disk"), _EMPTY_SIZE, journal=64 * MiB)
                return 0, await blocking(self._folder.seal, "disk", "raw"), ()
            if self._folder.link_all(Image, images.folder(parent.name)) == parent:
                return count, parent.disk, parent.layers[:depth]

    def _name(self, index: int) -> str:
        return f"layer {index + 1} of {len(self._request.diff_ids)}"


async def _copy_root(machine: Machine, runtime: Runtime, folder: Folder) -> Disk:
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
    return merged or await _copy_root(machine, runtime, folder)


async def _merged(machine: Machine, runtime: Runtime, folder: Folder, disk: Disk) -> Disk:
    keep = min(layers.count_shared(disk), _MAX_KEPT_BY_COMMIT)
    top = await builder_vm.merge(machine.context, runtime, folder, disk, keep)
    return Disk(slot=0, size=disk.size, layers=(*disk.layers[:keep], top))

"""Making an image of OCI layers, on top of what the home's images already have of them."""

from collections.abc import Sequence

from .._images import blobs, debian
from .._images.tools import Report
from .._machine import builder_vm, capacity
from .._machine.context import Context
from .._model.errors import NotFound
from .._model.records import Image, ImageLayer, Runtime
from .._model.units import MiB
from .._store.folders import Folder
from .._store.home import blocking

_EMPTY_SIZE = 256 * MiB
_PILE = "raw-" + "0" * 64

# Another image can share all up to the end of a disk layer, but each one slows a wake. So one ends
# when it has this much, the next at twice that, and so on, and the last with the image.
_FIRST_CUT = 2 * MiB
_MAX_SHARED = 13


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


class Assembly:
    """The files go into `folder`, which has the runtime's. `uploads` are the layers sent."""

    def __init__(
        self,
        context: Context,
        diff_ids: Sequence[str],
        uploads: Sequence[str | None],
        folder: Folder,
        report: Report,
    ) -> None:
        self._context = context
        self._images = context.home.images
        self._diff_ids = diff_ids
        self._ids = blobs.chain_ids(diff_ids)
        self._uploads = uploads
        self._folder = folder
        self._report = report

    async def unpack(self, runtime: Runtime) -> tuple[str, tuple[ImageLayer, ...]]:
        """Return the empty filesystem, and the disk layers on it."""
        count, disk, made = await self._start()
        if count == len(self._ids):
            return disk, made
        pile = blobs.Pile(self._folder.file(_PILE), builder_vm.MAX_UNPACKED, capacity.DISK_FLOOR)
        spans = {}
        for index in range(count, len(self._ids)):
            if (upload := self._uploads[index]) is None:
                raise NotFound("an image that shares layers with this one was removed meanwhile")
            self._report(f"checking {self._name(index)}")
            spans[index] = await pile.add(
                self._context.home.owners.upload(upload), self._diff_ids[index], self._name(index)
            )
        self._report("booting a VM to unpack it in")
        chain = (disk, *(layer.file for layer in made))
        size, uncut = made[-1].size if made else _EMPTY_SIZE, 0
        cuts: list[tuple[str, int, str]] = []
        async with builder_vm.open_unpacker(
            self._context, runtime, self._folder, chain, size, _PILE
        ) as unpacker:
            for index, (start, end) in spans.items():
                self._report(f"unpacking {self._name(index)}")
                await unpacker.apply(start, end, self._name(index))
                uncut, depth = uncut + end - start, len(made) + len(cuts)
                if index == len(self._ids) - 1 or (
                    depth < _MAX_SHARED and uncut >= _FIRST_CUT << depth
                ):
                    cuts.append((await unpacker.cut(), unpacker.size, self._ids[index]))
                    uncut = 0
        for name, size, id in cuts:
            file = await blocking(self._folder.seal, name, "layer")
            made += (ImageLayer(file=file, size=size, chain_id=id),)
        return disk, made

    async def _start(self) -> tuple[int, str, tuple[ImageLayer, ...]]:
        while True:
            count, parent, depth = find_parent(self._images.all(), self._ids)
            if parent is None:
                await debian.format_empty(self._folder.file("disk"), _EMPTY_SIZE, journal=64 * MiB)
                return 0, await blocking(self._folder.seal, "disk", "raw"), ()
            if self._folder.link_all(Image, self._images.folder(parent.name)) == parent:
                return count, parent.disk, parent.layers[:depth]

    def _name(self, index: int) -> str:
        return f"layer {index + 1} of {len(self._ids)}"

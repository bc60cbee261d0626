"""Turning OCI layers into disk layers, on top of those that another image has already."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import attrs

from .._images import blobs, debian
from .._images.tools import Report
from .._machine import builder_vm, capacity
from .._machine.builder_vm import MAX_UNPACKED
from .._machine.context import Context
from .._model.errors import BuildError, CapacityError, Error, NotFound
from .._model.imaging import AssembleImage
from .._model.options import DEFAULT_DISK
from .._model.records import Disk, Image, ImageLayer, Runtime
from .._model.units import GiB, MiB, format_size
from .._store.folders import Folder
from .._store.home import blocking

_FREE_ROOM = 4 * GiB  # What a sandbox of a large OCI image has on its disk, at least.
_EMPTY_SIZE = 256 * MiB
_LAYERS_FILE, _ROOT_FILE = "raw-" + "0" * 64, "raw-" + "1" * 64

# Images can share only whole disk layers, but each layer slows a wake. So the first layer is cut
# at this size, the next at twice that, and so on. The last ends with the image.
_FIRST_CUT = 2 * MiB
_MAX_CUTS = 13
MAX_DEPTH = 24  # Of the disk layers that an image may build on.

_Span = tuple[str, int, int]


class Parent(NamedTuple):
    """The first `depth` disk layers of `image` stand for the first `present` OCI layers."""

    present: int
    image: Image | None
    depth: int


def find_parent(images: Sequence[Image], ids: Sequence[str]) -> Parent:
    """Return the image that has the most of the stack of layers with these chain ids."""
    counts = {id: count for count, id in enumerate(ids, start=1)}

    def shared(image: Image) -> Iterator[Parent]:
        if ids[0] == f"sha256:{image.digest}" and len(image.layers) <= MAX_DEPTH:
            yield Parent(1, image, len(image.layers))
        for depth, layer in enumerate(image.layers[:MAX_DEPTH], start=1):
            if layer.chain_id is not None and layer.chain_id in counts:
                yield Parent(counts[layer.chain_id], image, depth)

    found = (parent for image in images for parent in shared(image))
    return max(found, key=lambda parent: parent.present, default=Parent(0, None, 0))


def over_quota(tenant: str | None, room: int) -> CapacityError:
    return CapacityError(
        f"the tenant {tenant} has {format_size(room)} of its max_disk left, "
        "and the image needs more"
    )


@attrs.frozen
class Stack:
    """Disk layers on a `disk`, which together hold a filesystem of `size`."""

    disk: str
    layers: tuple[ImageLayer, ...]
    size: int

    def smallest_disk(self, folder: Folder) -> int:
        stored = folder.allocated([self.disk, *(layer.file for layer in self.layers)])
        wanted = min(self.size, -(-stored // GiB) * GiB) + _FREE_ROOM
        return max(self.size, wanted) if wanted > DEFAULT_DISK else self.size


@attrs.frozen
class Assembly:
    """Unpacks a request's OCI layers into `folder`, which has the runtime's files."""

    _context: Context
    _request: AssembleImage
    _folder: Folder
    _report: Report

    async def of(self, runtime: Runtime) -> Stack:
        ids = blobs.chain_ids(self._request.diff_ids)
        count, start = await self._start(ids)
        if count == len(ids):
            return start
        limit, too_large = self._limit()
        if start.size > limit:
            raise too_large
        spans = await self._gather(count, limit, too_large)
        self._report("starting a VM to unpack it in")
        await debian.format_empty(self._folder.file(_ROOT_FILE), 16 * MiB)
        target = Disk(slot=1, size=limit, layers=(start.disk, *(x.file for x in start.layers)))
        files = {"root": _ROOT_FILE, "source": _LAYERS_FILE}
        cuts: list[tuple[str, int, str]] = []
        async with builder_vm.open_unpacker(
            self._context, runtime, self._folder, target=target, size=start.size, **files
        ) as unpacker:
            for group in _groups(spans, len(start.layers)):
                self._report(f"unpacking up to {group[-1][0]}")
                try:
                    await unpacker.apply(group)
                except builder_vm.TooLarge:
                    raise too_large from None
                count += len(group)
                cuts.append((await unpacker.cut(), unpacker.size, ids[count - 1]))
        made = [
            ImageLayer(
                file=await blocking(self._folder.seal, name, "layer"), size=size, chain_id=id
            )
            for name, size, id in cuts
        ]
        return Stack(start.disk, (*start.layers, *made), made[-1].size)

    def _limit(self) -> tuple[int, Error]:
        room = self._request.room
        if room is not None and room < MAX_UNPACKED:
            return room // MiB * MiB, over_quota(self._request.tenant, room)
        return MAX_UNPACKED, BuildError(f"an image holds at most {format_size(MAX_UNPACKED)}")

    async def _start(self, ids: Sequence[str]) -> tuple[int, Stack]:
        """Link the layers of the best parent, or make an empty disk."""
        images = self._context.home.images
        seen = await blocking(images.seen_by, self._request.tenant)
        while True:
            count, parent, depth = find_parent(seen, ids)
            if parent is None:
                await debian.format_empty(self._folder.file("disk"), _EMPTY_SIZE, journal=64 * MiB)
                return 0, Stack(await blocking(self._folder.seal, "disk", "raw"), (), _EMPTY_SIZE)
            if self._folder.link_all(Image, images.folder_of(parent)) == parent:
                shared = attrs.evolve(parent, layers=parent.layers[:depth])
                return count, Stack(shared.disk, shared.layers, shared.filesystem_size)
            seen.remove(parent)  # It has just been replaced.

    async def _gather(self, first: int, limit: int, too_large: Error) -> list[_Span]:
        """Check the layers from `first` on, and put them in one file."""
        pile = blobs.Pile(self._folder.file(_LAYERS_FILE), limit, too_large, capacity.DISK_FLOOR)
        spans, diff_ids = [], self._request.diff_ids
        for index in range(first, len(diff_ids)):
            if (upload := self._request.uploads[index]) is None:
                raise NotFound("an image that shares layers with this one was removed meanwhile")
            self._report(f"checking {(name := f'layer {index + 1} of {len(diff_ids)}')}")
            blob = self._context.home.owners.upload(upload)
            spans.append((name, *await pile.add(blob, diff_ids[index], name)))
        return spans


def _groups(spans: Sequence[_Span], depth: int) -> Iterator[list[_Span]]:
    """Yield the OCI layers of each new disk layer, of which there are `depth` already."""
    group: list[_Span] = []
    for span in spans:
        group.append(span)
        is_full = depth < _MAX_CUTS and span[2] - group[0][1] >= _FIRST_CUT << depth
        if is_full or span is spans[-1]:
            yield group
            group, depth = [], depth + 1

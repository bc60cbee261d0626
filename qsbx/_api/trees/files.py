"""Moving regular files from one side to the other, the small ones many to a request."""

import functools
from collections.abc import Awaitable, Callable, Iterator, Sequence

import attrs
import trio

from qsbx_agent.scanning import Stamp
from qsbx_agent.wire import CHUNK, FIRST_CHUNK

from ..._model.errors import LimitExceeded
from ..._model.results import Transfer
from ..._model.transport import Items
from ..._model.trees import Inspected
from ..._model.units import format_size
from .. import contents
from ..local import ProgressCallback
from ..sources import check_callback, deliver
from .planning import Named
from .sides import Change, Entry, Side

BATCH = 256  # Entries in a request: as many as the audit log names.
_BATCH_BYTES = 256 << 10  # Of their paths and details.
_STREAMS_AT_ONCE = 4


class Progress:
    """How far a copy has come, and how much it may yet write."""

    def __init__(self, callback: ProgressCallback | None, max_size: int | None) -> None:
        check_callback("on_progress", callback)
        self._callback = callback
        self._max_size = max_size
        self._reporting = trio.Lock()
        self._reserved = 0
        self.done = Transfer()

    def reserve(self, size: int) -> None:
        self._reserved += size
        if self._max_size is not None and self._reserved > self._max_size:
            raise LimitExceeded(
                f"the download is larger than {format_size(self._max_size)}", hint="raise max_size"
            )

    async def add(self, **counts: int) -> None:
        if any(counts.values()):
            totals = {name: getattr(self.done, name) + count for name, count in counts.items()}
            self.done = attrs.evolve(self.done, **totals)
            if self._callback is not None:
                async with self._reporting:
                    await deliver(self._callback, self.done)


def batches(changes: Sequence[Change]) -> Iterator[Sequence[Change]]:
    """Cut changes into runs that each fit in a request."""
    start = size = 0
    for index, (path, detail) in enumerate(changes):
        size += (own := len(path) + len(repr(detail)))
        if index > start and (index - start == BATCH or size > _BATCH_BYTES):
            yield changes[start:index]
            start, size = index, own
    if changes:
        yield changes[start:]


def attribute_bytes(xattrs: dict[bytes, bytes]) -> int:
    return sum(len(name) + len(value) for name, value in xattrs.items())


class Mover:
    """Copies files, which get the bits of their modes that are in `mask`."""

    def __init__(self, source: Side, target: Side, mask: int, progress: Progress) -> None:
        self._source = source
        self._target = target
        self._mask = mask
        self._progress = progress

    def jobs(self, files: Sequence[Named]) -> Iterator[Callable[[], Awaitable[None]]]:
        """Yield jobs that between them copy `files`, and may run at once."""
        small: list[Named] = []
        total = 0
        for path, entry in files:
            if entry.size > FIRST_CHUNK:
                yield functools.partial(self.stream, path, entry)
                continue
            if len(small) == BATCH or total + len(path) + entry.size > CHUNK:
                yield functools.partial(self._copy_small, small)
                small, total = [], 0
            small.append((path, entry))
            total += len(path) + entry.size
        if small:
            yield functools.partial(self._copy_small, small)

    async def stream(self, path: bytes, entry: Entry) -> None:
        """Copy one file of any size."""
        (layout,) = await self._source.inspect([path], digests=False)
        self._progress.reserve(entry.size + attribute_bytes(layout.xattrs))
        async with self._source.open(path, layout.extents) as parts:
            unread, reserved = aiter(parts), entry.size

            async def counted() -> tuple[int, bytes]:
                nonlocal reserved
                offset, data = await anext(unread)
                self._progress.reserve(grown := max(0, offset + len(data) - reserved))
                reserved += grown
                await self._progress.add(bytes=len(data))
                return offset, data

            await self._target.write(path, Items(counted), self._stamp(entry, layout))
        await self._progress.add(files=1)

    def _stamp(self, entry: Entry, layout: Inspected) -> Stamp:
        # Unless it has holes, a file is as long as what could be read, whatever it claimed.
        size = 0 if layout.extents is None else entry.size
        return Stamp(entry.mode & self._mask, size, entry.atime, entry.mtime, layout.xattrs)

    async def _copy_small(self, files: Sequence[Named]) -> None:
        read = await self._source.read([path for path, _ in files], [e.size for _, e in files])
        self._progress.reserve(len(read.data))
        missed, mask = set(read.missed), self._mask
        changes = [
            (path, (entry.mode & mask, entry.size, entry.atime, entry.mtime))
            for index, (path, entry) in enumerate(files)
            if index not in missed
        ]
        if changes:
            await self._target.change("write", changes, read.data)
            await self._progress.add(files=len(changes), bytes=len(read.data))
        if missed:
            async with contents.in_parallel(_STREAMS_AT_ONCE) as start:
                for index, file in enumerate(files):
                    if index in missed:
                        await start(functools.partial(self.stream, *file))

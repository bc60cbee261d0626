"""Writing and reading one file's contents, several chunks at a time."""

import contextlib
import functools
import operator
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable

import trio

from qsbx_agent.wire import CHUNK

from .. import _tasks
from .._model import guest
from .._model.errors import ProtocolError
from .._model.transport import R
from .link import FileKey, Link
from .sources import Chunks, deliver

_WINDOW = 4  # Chunks in flight for one file.

_Job = Callable[[], Awaitable[None]]


@contextlib.asynccontextmanager
async def in_parallel(limit: int) -> AsyncIterator[Callable[[_Job], Awaitable[None]]]:
    """Yield a function that starts a job once fewer than `limit` run. The block waits for all."""
    slots = trio.Semaphore(limit)

    async def run(job: _Job) -> None:
        try:
            await job()
        finally:
            slots.release()

    async def start(job: _Job) -> None:
        await slots.acquire()
        nursery.start_soon(run, job)

    async with _tasks.open_nursery() as nursery:
        yield start


async def _call_with_chunk(link: Link, request: guest.FileRequest[R]) -> R:
    async with link.chunk_slots:
        return await link.call(request)


async def write(
    link: Link,
    file: FileKey,
    source: Chunks,
    *,
    mode: int | None,
    sync: bool,
    replace: bool = False,
    sent: Callable[[int], object] | None = None,
) -> None:
    """Replace a file in one step. If this fails or is cancelled, the old contents stay."""
    id, first = link.new_resource_id(), await source.full(CHUNK)
    only, offset = source.exhausted, len(first)
    more = functools.partial(guest.WriteFile, **file, id=id, sync=sync)
    create = guest.CreateFile(
        **file, id=id, data=first, mode=mode, last=only, sync=sync, replace=replace
    )

    async def send(request: guest.CreateFile | guest.WriteFile) -> None:
        await _call_with_chunk(link, request)
        await deliver(sent, len(request.data))

    try:
        await send(create)
        if only:
            return
        async with in_parallel(_WINDOW) as start:
            while data := await source.full(CHUNK):
                await start(functools.partial(send, more(offset=offset, data=data, last=False)))
                offset += len(data)
        await link.call(more(offset=offset, data=b"", last=True))
    except BaseException:
        await link.release(id)
        raise


class FileStream(trio.abc.ReceiveStream):
    """A guest file's contents. It reads the file that was opened, even if that is replaced."""

    def __init__(self, link: Link, file: FileKey, offset: int, length: int | None) -> None:
        self._link = link
        self._file = file
        self._id = link.new_resource_id()
        self._offset = offset
        self._end = 1 << 62 if length is None else offset + length
        self._ready: deque[bytes] = deque()
        self._guard = _tasks.StreamGuard()
        self._held = False  # Whether the agent may have the file open.
        self._size = 0

    @property
    def size(self) -> int:
        """The whole file's size when it was opened."""
        return self._size

    async def _open(self) -> None:
        self._held = True
        first = await self._request(guest.OpenFile, self._offset)
        self._held, self._size = len(first.data) == CHUNK, first.size
        self._accept(first)

    async def receive_some(self, max_bytes: int | None = None) -> bytes:
        if max_bytes is not None and operator.index(max_bytes) < 1:
            raise ValueError("max_bytes must be at least 1")
        with self._guard.using():
            await trio.lowlevel.checkpoint()
            if not self._ready and self._offset < self._end:
                offsets = range(self._offset, self._end, CHUNK)[:_WINDOW]
                jobs = (functools.partial(self._request, guest.ReadFile, at) for at in offsets)
                for chunk in await _tasks.gather(jobs):
                    self._accept(chunk)
        data = self._ready.popleft() if self._ready else b""
        if max_bytes is not None and len(data) > max_bytes:
            self._ready.appendleft(data[max_bytes:])
        return data[:max_bytes]

    async def aclose(self) -> None:
        if self._guard.close() and self._held:
            await self._link.release(self._id)
        await trio.lowlevel.checkpoint()

    async def _request(
        self, kind: type[guest.OpenFile | guest.ReadFile], offset: int
    ) -> guest.FileChunk:
        length = min(CHUNK, self._end - offset)
        request = kind(**self._file, id=self._id, offset=offset, length=length)
        chunk = await _call_with_chunk(self._link, request)
        if len(chunk.data) > length:
            raise ProtocolError("the agent sent more of a file than was asked for")
        return chunk

    def _accept(self, chunk: guest.FileChunk) -> None:
        if self._offset < self._end and chunk.data:
            self._ready.append(chunk.data)
            self._offset += len(chunk.data)
        if len(chunk.data) < CHUNK:
            self._end = self._offset


@contextlib.asynccontextmanager
async def reading(
    link: Link, file: FileKey, offset: int = 0, length: int | None = None
) -> AsyncIterator[FileStream]:
    async with FileStream(link, file, offset, length) as stream:
        await stream._open()
        yield stream

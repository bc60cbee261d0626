"""Writing and reading one file's contents, several chunks at a time."""

import contextlib
import functools
import operator
from collections import deque
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable

import trio

from qsbx_agent.wire import CHUNK, FIRST_CHUNK

from .. import _tasks
from .._model import guest
from .._model.errors import ProtocolError
from .._model.transport import Items, R
from .link import FileKey, Link
from .sources import Chunks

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


class NewContents:
    """A file's next contents, which the agent holds open as `id` until they are put in place."""

    def __init__(self, link: Link, file: FileKey, mode: int | None, *, replace: bool) -> None:
        self.id = link.new_resource_id()
        self.size = 0
        self._link = link
        self._create = functools.partial(
            guest.CreateFile, **file, id=self.id, mode=mode, replace=replace
        )
        self._write = functools.partial(guest.WriteFile, **file, id=self.id)
        self._is_open = False

    async def send_whole(self, data: bytes, *, sync: bool) -> None:
        """Send contents of one chunk, and put them in place."""
        await _call_with_chunk(self._link, self._create(data=data, last=True, sync=sync))

    async def send_all(self, parts: AsyncIterable[tuple[int, bytes]]) -> None:
        """Send chunks, each with its offset."""
        async with in_parallel(_WINDOW) as start:
            async for offset, data in parts:
                if self._is_open:
                    await start(functools.partial(self.send, offset, data))
                else:
                    await self._open(b"" if offset else data)
                    if offset:
                        await self.send(offset, data)
        if not self._is_open:
            await self._open(b"")

    async def send(self, offset: int, data: bytes) -> None:
        self.size = max(self.size, offset + len(data))
        request = self._write(offset=offset, data=data, last=False, sync=False)
        await _call_with_chunk(self._link, request)

    async def commit(self, *, sync: bool) -> None:
        await self._link.call(self._write(offset=self.size, data=b"", last=True, sync=sync))

    async def _open(self, data: bytes) -> None:
        await _call_with_chunk(self._link, self._create(data=data, last=False, sync=False))
        self._is_open, self.size = True, len(data)


@contextlib.asynccontextmanager
async def writing(
    link: Link, file: FileKey, mode: int | None, *, replace: bool = False
) -> AsyncIterator[NewContents]:
    """If the block fails or is cancelled, the file keeps its old contents."""
    new = NewContents(link, file, mode, replace=replace)
    try:
        yield new
    except BaseException:
        await link.release(new.id)
        raise


async def write(link: Link, file: FileKey, source: Chunks, mode: int | None) -> None:
    """Replace a file in one step, and sync it."""
    first, offset = [await source.full(CHUNK)], 0

    async def next_part() -> tuple[int, bytes]:
        nonlocal offset
        if not (data := first.pop() if first else await source.full(CHUNK)):
            raise StopAsyncIteration
        offset += len(data)
        return offset - len(data), data

    async with writing(link, file, mode) as new:
        if source.exhausted:
            await new.send_whole(first[0], sync=True)
        else:
            await new.send_all(Items(next_part))
            await new.commit(sync=True)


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
        self._chunk = FIRST_CHUNK

    @property
    def size(self) -> int:
        """The whole file's size when it was opened."""
        return self._size

    async def _open(self) -> None:
        self._held = True
        first = await self._request(guest.OpenFile, self._offset)
        self._held, self._size = len(first.data) == FIRST_CHUNK, first.size
        self._accept(first)
        self._chunk = max(FIRST_CHUNK, min(first.chunk, CHUNK))

    async def receive_some(self, max_bytes: int | None = None) -> bytes:
        if max_bytes is not None and operator.index(max_bytes) < 1:
            raise ValueError("max_bytes must be at least 1")
        with self._guard.using():
            await trio.lowlevel.checkpoint()
            if not self._ready and self._offset < self._end:
                offsets = range(self._offset, self._end, self._chunk)[: self._window()]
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

    def _window(self) -> int:
        """Ask for no more than the file had, and one more read to find its end."""
        return min(_WINDOW, max(0, self._size - self._offset) // self._chunk + 1)

    async def _request(
        self, kind: type[guest.OpenFile | guest.ReadFile], offset: int
    ) -> guest.FileChunk:
        length = min(self._chunk, self._end - offset)
        request = kind(**self._file, id=self._id, offset=offset, length=length)
        chunk = await _call_with_chunk(self._link, request)
        if len(chunk.data) > length:
            raise ProtocolError("the agent sent more of a file than was asked for")
        return chunk

    def _accept(self, chunk: guest.FileChunk) -> None:
        if self._offset < self._end and chunk.data:
            self._ready.append(chunk.data)
            self._offset += len(chunk.data)
        if len(chunk.data) < self._chunk:
            self._end = self._offset


@contextlib.asynccontextmanager
async def reading(
    link: Link, file: FileKey, offset: int = 0, length: int | None = None
) -> AsyncIterator[FileStream]:
    async with FileStream(link, file, offset, length) as stream:
        await stream._open()
        yield stream

"""Moving one file's contents, several chunks at a time."""

import contextlib
import functools
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable

import trio

from qsbx_agent.wire import CHUNK

from .. import _tasks
from .._model import guest
from .._model.errors import ProtocolError
from .._model.seam import R
from .link import Link
from .sources import Chunks

_WINDOW = 4


async def _bulk(link: Link, request: guest.FileRequest[R]) -> R:
    async with link.bulk:
        return await link.call(request)


async def write(
    link: Link,
    path: bytes,
    source: Chunks,
    *,
    user: str | None,
    mode: int | None,
    sync: bool,
    sent: Callable[[int], None] = lambda count: None,
) -> None:
    """Replace a file in one step. If this fails or is cancelled, the old contents stay."""
    id, data = link.mint(), await source.full(CHUNK)
    common = {"sandbox": link.sandbox, "path": path, "user": user, "id": id, "sync": sync}
    last, offset = source.exhausted, len(data)
    try:
        await _bulk(link, guest.CreateFile(**common, data=data, mode=mode, last=last))  # type: ignore[arg-type]
        sent(offset)
        more = functools.partial(guest.WriteFile, **common)  # type: ignore[arg-type]
        while not source.exhausted:
            batch: list[Callable[[], Awaitable[object]]] = []
            start = offset
            while len(batch) < _WINDOW and (data := await source.full(CHUNK)):
                batch.append(
                    functools.partial(_bulk, link, more(offset=offset, data=data, last=False))
                )
                offset += len(data)
            await _tasks.gather(batch)
            sent(offset - start)
        if not last:
            await link.call(more(offset=offset, data=b"", last=True))
    except BaseException:
        await link.release(id)
        raise


class FileStream(trio.abc.ReceiveStream):
    """A guest file's contents. It reads the file that was opened, even if that is replaced."""

    def __init__(
        self, link: Link, path: bytes, user: str | None, offset: int, length: int | None
    ) -> None:
        self._link = link
        self._path = path
        self._user = user
        self._id = link.mint()
        self._offset = offset
        self._end = 1 << 62 if length is None else offset + length
        self._ready: deque[bytes] = deque()
        self._held = self._closed = False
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
        if self._closed:
            raise trio.ClosedResourceError("the stream is closed")
        if max_bytes is not None and max_bytes < 1:
            raise ValueError("max_bytes must be at least 1")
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
        held, self._held, self._closed = self._held, False, True
        if held:
            await self._link.release(self._id)
        await trio.lowlevel.checkpoint()

    async def _request(
        self, kind: type[guest.OpenFile | guest.ReadFile], offset: int
    ) -> guest.FileChunk:
        link, length = self._link, min(CHUNK, self._end - offset)
        where = {"path": self._path, "user": self._user, "id": self._id}
        chunk = await _bulk(link, kind(sandbox=link.sandbox, offset=offset, length=length, **where))  # type: ignore[arg-type]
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
    link: Link, path: bytes, user: str | None, offset: int = 0, length: int | None = None
) -> AsyncIterator[FileStream]:
    async with FileStream(link, path, user, offset, length) as stream:
        await stream._open()
        yield stream

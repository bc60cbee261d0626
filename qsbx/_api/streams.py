"""A spawned process's standard streams, as trio streams."""

import contextlib
import operator

import trio

from qsbx_agent.wire import CHUNK, STDIN_CHUNK

from .._model import guest, requests
from .._model.errors import Error, OutputLost, ProtocolError
from .._model.results import Output
from .._tasks import StreamGuard
from .link import Link, ProcessKey
from .sources import as_bytes


async def read_output(
    link: Link, process: ProcessKey, index: int, offset: int, *, reader: str | None, wait: bool
) -> Output:
    """Read from stdout, whose `index` is 0, or from stderr. The process waits for a `reader`."""
    offsets = (offset, None) if index == 0 else (None, offset)
    polled = await link.call(guest.Listen(**process, reader=reader, offsets=offsets, wait=wait))
    if (chunk := polled.chunks[index]) is None:
        raise ProtocolError("the agent did not send the output that was asked for")
    lost = max(0, chunk.offset - offset)
    return Output(offset=chunk.offset, data=chunk.data, eof=chunk.eof, lost=lost)


class OutputStream(trio.abc.ReceiveStream):
    """A process's stdout or stderr.

    From its first read until it is closed, the process waits whenever this falls behind. Before
    and after, old output is overwritten, and a read that has missed some raises `OutputLost` once.
    A cancelled read loses nothing.
    """

    def __init__(self, link: Link, process: ProcessKey, index: int, offset: int | None) -> None:
        self._link = link
        self._source = (link, process, index)
        self._reader: str | None = None
        self._guard = StreamGuard()
        self._from_oldest = offset is None
        self._offset = offset or 0
        self._unread = b""
        self._eof = False

    @property
    def offset(self) -> int:
        """The offset in the stream of the next byte that a read returns."""
        return self._offset

    async def receive_some(self, max_bytes: int | None = None) -> bytes:
        if max_bytes is not None and operator.index(max_bytes) < 1:
            raise ValueError("max_bytes must be at least 1")
        with self._guard.using():
            await trio.lowlevel.checkpoint()
            while not self._unread and not self._eof:
                await self._fetch()
        data = self._unread[:max_bytes]
        self._unread = self._unread[len(data) :]
        self._offset += len(data)
        return data

    async def aclose(self) -> None:
        """Stop reading. The process goes on, and no longer waits for this reader."""
        if self._guard.close():
            await self._detach()
        await trio.lowlevel.checkpoint()

    async def _fetch(self) -> None:
        self._reader = self._reader or self._link.new_resource_id()
        chunk = await read_output(*self._source, self._offset, reader=self._reader, wait=True)
        self._offset, self._unread, self._eof = chunk.offset, chunk.data, chunk.eof
        expected, self._from_oldest = self._from_oldest, False
        if chunk.eof:
            await self._detach()
        if chunk.lost and not expected:
            raise OutputLost(f"{chunk.lost} bytes were overwritten before they were read")

    async def _detach(self) -> None:
        if (reader := self._reader) is not None:
            self._reader = None
            await self._link.release(reader)


def next_stdin_size(written: guest.Written) -> int:
    return max(STDIN_CHUNK, min(written.room, CHUNK))


class InputStream(trio.abc.SendStream):
    """A process's stdin. Closing it sends end-of-file, which on a terminal is Ctrl-D."""

    def __init__(self, link: Link, process: ProcessKey) -> None:
        self._link = link
        self._process = process
        self._guard = StreamGuard()
        self._room = STDIN_CHUNK

    async def send_all(self, data: bytes | bytearray | memoryview) -> None:
        """Wait until the process's pipe has taken `data`. If cancelled, some may yet arrive."""
        with self._guard.using():
            await trio.lowlevel.checkpoint()
            view = as_bytes(data)
            while view:
                piece, view = bytes(view[: self._room]), view[self._room :]
                await self._write(piece)

    async def wait_send_all_might_not_block(self) -> None:
        with self._guard.using():
            await self._write(b"")

    async def aclose(self) -> None:
        if self._guard.close():
            await self._link.post(guest.CloseStdin(**self._process))
            with contextlib.suppress(Error):
                await self._link.call(requests.Wake(sandbox=self._link.sandbox))
        await trio.lowlevel.checkpoint()

    async def _write(self, data: bytes) -> None:
        if (written := await self._link.call(guest.Write(**self._process, data=data))).broken:
            raise trio.BrokenResourceError("the process has closed its stdin")
        self._room = next_stdin_size(written)

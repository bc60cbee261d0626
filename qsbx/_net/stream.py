"""A TCP connection inside a guest, as a trio stream."""

import contextlib
import operator
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

import trio

from qsbx_agent.wire import CHUNK, SOCKET_CHUNK

from .._model import traffic
from .._model.errors import Error, ProtocolError
from .._model.guest import GuestRequest
from .._tasks import StreamGuard

Call = Callable[[GuestRequest[Any]], Awaitable[Any]]


class Connection(trio.abc.HalfCloseableStream):
    """A TCP connection to a port in a sandbox.

    It lasts through sleep, pause and checkpoints. While it is silent the sandbox may sleep, and
    sending wakes it. A reset, a restore, a reboot or a new owner raises `BrokenResourceError`.
    A cancelled read loses nothing; of a cancelled send, some may yet arrive.

    Attributes:
        bytes_sent: How many bytes have gone to the guest.
        bytes_received: How many have come from it.
    """

    def __init__(self, call: Call, sandbox: str, epoch: str | None, id: str) -> None:
        self._call = call
        self._id = id
        self._address: dict[str, Any] = {"sandbox": sandbox, "epoch": epoch, "id": id}
        self._sending = StreamGuard("connection", "sending on")
        self._receiving = StreamGuard("connection", "receiving on")
        self._unread = self._unconfirmed = b""
        self._sent_eof = self._got_eof = False
        self._room = SOCKET_CHUNK
        self.bytes_sent: int = 0
        self.bytes_received: int = 0

    async def receive_some(self, max_bytes: int | None = None) -> bytes:
        if max_bytes is not None and operator.index(max_bytes) < 1:
            raise ValueError("max_bytes must be at least 1")
        with _using(self._receiving):
            await trio.lowlevel.checkpoint()
            if not self._unread and not self._got_eof:
                got = await self._call(traffic.Receive(**self._address, offset=self.bytes_received))
                if got.broken:
                    raise trio.BrokenResourceError("the connection was reset in the guest")
                self._unread, self._got_eof = got.data, not got.data
                self.bytes_received += len(got.data)
        data = self._unread[:max_bytes]
        self._unread = self._unread[len(data) :]
        return data

    async def send_all(self, data: bytes | bytearray | memoryview) -> None:
        with _using(self._sending):
            if self._sent_eof:
                raise trio.ClosedResourceError("end-of-file has been sent")
            await self._finish_cancelled_send()
            view = memoryview(data).cast("B")
            while view:
                piece, view = bytes(view[: self._room]), view[self._room :]
                await self._send(piece)

    async def wait_send_all_might_not_block(self) -> None:
        with _using(self._sending):
            await self._finish_cancelled_send()

    async def send_eof(self) -> None:
        with _using(self._sending):
            await self._finish_cancelled_send()
            if not self._sent_eof:
                await self._send(b"", eof=True)
                self._sent_eof = True

    async def aclose(self) -> None:
        """Close it, without waking the sandbox. What was sent is still delivered."""
        await self._close(reset=False)
        await trio.lowlevel.checkpoint()

    async def abort(self) -> None:
        """Close it such that the guest's program sees a reset. This is never cancelled."""
        await self._close(reset=True)

    async def _close(self, *, reset: bool, refusal: str | None = None) -> None:
        self._sending.close()
        if self._receiving.close():
            counts: dict[str, Any] = {"sent": self.bytes_received, "received": self.bytes_sent}
            with trio.CancelScope(shield=True), contextlib.suppress(Error):
                await self._call(
                    traffic.Disconnect(**self._address, reset=reset, refusal=refusal, **counts)
                )

    async def _finish_cancelled_send(self) -> None:
        """Send again a chunk whose send was cancelled: until then, the next offset is unknown."""
        await trio.lowlevel.checkpoint()
        if self._unconfirmed:
            await self._send(self._unconfirmed)

    async def _send(self, data: bytes, *, eof: bool = False) -> None:
        self._unconfirmed = data
        request = traffic.Send(**self._address, offset=self.bytes_sent, data=data, eof=eof)
        if (written := await self._call(request)).broken:
            raise trio.BrokenResourceError("the connection was closed in the guest")
        self._unconfirmed, self._room = b"", max(SOCKET_CHUNK, min(written.room, CHUNK))
        self.bytes_sent += len(data)


@contextlib.contextmanager
def _using(guard: StreamGuard) -> Iterator[None]:
    try:
        with guard.using():
            yield
    except (Error, OSError) as error:
        raise trio.BrokenResourceError(getattr(error, "message", str(error))) from error


def piece_size(source: trio.abc.ReceiveStream, destination: trio.abc.SendStream) -> int:
    """Return how much to read at once for a copy: all that has come, or that a guest takes."""
    if isinstance(source, Connection):
        return CHUNK
    return destination._room if isinstance(destination, Connection) else SOCKET_CHUNK


async def refuse(connection: Connection, refusal: str | None) -> None:
    """Like `abort`, but one that is still held fails as `Disconnect` describes."""
    await connection._close(reset=True, refusal=refusal)


async def is_abandoned(connection: Connection, *, wait: bool) -> bool:
    """Return whether the program has given up on a held connection; with `wait`, once it has."""
    try:
        reply = await connection._call(traffic.WatchAttempt(**connection._address, wait=wait))
    except OSError as error:
        raise ProtocolError(f"the agent could not watch a connection: {error}") from None
    return bool(reply.broken)


def put_back(connection: Connection, data: bytes) -> None:
    """Have the next reads return `data` first."""
    connection._unread = data + connection._unread


async def connect(call: Call, sandbox: str, id: str, port: int) -> Connection:
    """Connect to a port in a sandbox, waking it. If this is cancelled, nothing stays open."""
    try:
        opened = await call(traffic.Connect(sandbox=sandbox, id=id, port=port))
    except BaseException as error:
        if not isinstance(error, Error):
            await Connection(call, sandbox, None, id).abort()
        raise
    return Connection(call, sandbox, opened.epoch, id)

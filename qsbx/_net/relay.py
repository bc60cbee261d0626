"""The one loop that copies bytes both ways between two streams."""

import contextlib
import os
import socket
import struct
import sys
from collections.abc import Awaitable, Callable

import trio

from qsbx_agent.wire import SOCKET_CHUNK

from .. import _tasks
from .stream import Connection, piece_size

Receive = Callable[[], Awaitable[bytes]]

HALF_OPEN_SECONDS = 600  # Of silence, once the client has finished: it may be gone for good.


async def relay(
    client: trio.abc.Stream,
    server: trio.abc.Stream,
    from_client: Receive | None = None,
    from_server: Receive | None = None,
    *,
    half_close: bool = True,
) -> None:
    """Copy until both directions have ended, passing on half-closes. Neither stream is closed.

    Raises BrokenResourceError if either side resets. `from_client` and `from_server` take the
    place of reading from the streams. Without `half_close`, the end of one direction ends both.
    """
    client_done = False

    async def copy(receive: Receive, to: trio.abc.Stream) -> None:
        while data := await receive():
            try:
                await to.send_all(data)
            except trio.BrokenResourceError:
                if to is client or not half_close:
                    raise
                return  # The server may have answered before it hung up.
            if client_done:
                nursery.cancel_scope.relative_deadline = HALF_OPEN_SECONDS
        if half_close and isinstance(to, trio.abc.HalfCloseableStream):
            with contextlib.suppress(trio.BrokenResourceError):
                await to.send_eof()
        else:
            nursery.cancel_scope.cancel()

    async with _tasks.open_nursery() as nursery:
        nursery.start_soon(
            copy, from_server or (lambda: receive_from(server, piece_size(server, client))), client
        )
        await copy(
            from_client or (lambda: receive_from(client, piece_size(client, server))), server
        )
        client_done = True
        nursery.cancel_scope.relative_deadline = HALF_OPEN_SECONDS


async def receive_from(stream: trio.abc.ReceiveStream, limit: int = SOCKET_CHUNK) -> bytes:
    parts = [await stream.receive_some(limit)]
    if limit > SOCKET_CHUNK and isinstance(stream, trio.SocketStream):
        # Each read lets the kernel pass on more. Reading only what is there never takes an error.
        while (
            parts[-1]
            and (limit := limit - len(parts[-1]))
            and _unread(fd := stream.socket.fileno())
        ):
            parts.append(os.read(fd, limit))
    return b"".join(parts)


def _unread(fd: int) -> int:
    if sys.platform != "linux":
        return 0
    import fcntl
    import termios

    return int.from_bytes(fcntl.ioctl(fd, termios.FIONREAD, bytes(4)), sys.byteorder)


async def abort(stream: trio.abc.Stream) -> None:
    """Close a stream with a reset, so that its peer cannot take what it got for the whole."""
    if isinstance(stream, Connection):
        await stream.abort()
    elif isinstance(stream, trio.SocketStream):
        with contextlib.suppress(OSError):
            stream.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    await trio.aclose_forcefully(stream)

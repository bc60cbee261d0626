"""Plain byte streams through a server's port, for QEMU's own migration traffic."""

import contextlib
import functools
from collections.abc import AsyncIterator, Callable

import h11
import trio

from .. import _http
from .._net import relay
from . import messages
from .wire import Dialler

PROTOCOL = b"qsbx-tunnel"
_CHUNK = 256 << 10
_UPGRADE = [(b"Connection", b"Upgrade"), (b"Upgrade", PROTOCOL)]


@contextlib.asynccontextmanager
async def open_tunnel(dialler: Dialler, path: str) -> AsyncIterator[tuple[trio.abc.Stream, bytes]]:
    """Yield the stream, and what has been read of it already. Raise OSError if it is refused."""
    headers = [(b"Host", dialler.host.encode()), *dialler.headers, *_UPGRADE]
    async with contextlib.AsyncExitStack() as stack:
        with trio.fail_after(messages.HANDSHAKE_SECONDS):
            stream = await dialler.connect()
            stack.push_async_callback(trio.aclose_forcefully, stream)
            server = _http.Connection(h11.CLIENT, stream)
            await server.send(h11.Request(method="GET", target=path, headers=headers))
            await server.send(h11.EndOfMessage())
            try:
                answer = await server.next()
            except h11.ProtocolError:
                raise ConnectionError("it closed the connection") from None
        if server.http.their_state is not h11.SWITCHED_PROTOCOL:
            raise ConnectionError(f"it answered with status {getattr(answer, 'status_code', 0)}")
        yield stream, server.http.trailing_data[0]


async def accept_tunnel(stream: trio.abc.Stream, target: trio.abc.Stream) -> None:
    await stream.send_all(b"HTTP/1.1 101 Switching Protocols\r\n" + _http.header_block(_UPGRADE))
    await splice(stream, target)


async def splice(
    first: trio.abc.Stream, second: trio.abc.Stream, count: Callable[[int], None] = lambda _: None
) -> None:
    """Copy both ways until either ends. `count` is given the size of each read from `first`."""

    async def from_first() -> bytes:
        count(len(data := await relay.receive_from(first, _CHUNK)))
        return data

    from_second = functools.partial(relay.receive_from, second, _CHUNK)
    await relay.relay(first, second, from_first, from_second, half_close=False)

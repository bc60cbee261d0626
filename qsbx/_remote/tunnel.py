"""Plain byte streams through a server's port, for QEMU's own migration traffic."""

import contextlib
from collections.abc import AsyncIterator, Callable

import h11
import trio

from .. import _http, _tasks
from . import messages
from .wire import Dialler

PROTOCOL = b"qsbx-tunnel"
_CHUNK = 256 << 10
_UPGRADE = [(b"Connection", b"Upgrade"), (b"Upgrade", PROTOCOL)]


@contextlib.asynccontextmanager
async def open_tunnel(dialler: Dialler, path: str) -> AsyncIterator[tuple[trio.abc.Stream, bytes]]:
    """Yield the stream, and what has been read of it already. Raise OSError if it is refused."""
    parser = h11.Connection(h11.CLIENT, _http.MAX_HEAD)
    headers = [(b"Host", dialler.host.encode()), *dialler.headers, *_UPGRADE]
    async with contextlib.AsyncExitStack() as stack:
        with trio.fail_after(messages.HANDSHAKE_SECONDS):
            stream = await dialler.connect()
            stack.push_async_callback(trio.aclose_forcefully, stream)
            for event in (
                h11.Request(method="GET", target=path, headers=headers),
                h11.EndOfMessage(),
            ):
                await stream.send_all(parser.send(event) or b"")
            try:
                while (answer := parser.next_event()) is h11.NEED_DATA:
                    parser.receive_data(bytes(await stream.receive_some()))
            except h11.ProtocolError:
                raise ConnectionError("it closed the connection") from None
        if parser.their_state is not h11.SWITCHED_PROTOCOL:
            raise ConnectionError(f"it answered with status {getattr(answer, 'status_code', 0)}")
        yield stream, parser.trailing_data[0]


async def accept_tunnel(stream: trio.abc.Stream, target: trio.abc.Stream) -> None:
    await stream.send_all(
        b"HTTP/1.1 101 Switching Protocols\r\n%s\r\n"
        % b"".join(b"%s: %s\r\n" % h for h in _UPGRADE)
    )
    await splice(stream, target)


async def splice(
    first: trio.abc.Stream, second: trio.abc.Stream, count: Callable[[int], None] = lambda _: None
) -> None:
    """Copy both ways until either ends. `count` hears of the bytes from `first`."""

    async def copy(source: trio.abc.Stream, target: trio.abc.Stream) -> None:
        while data := await source.receive_some(_CHUNK):
            await target.send_all(data)
            if source is first:
                count(len(data))
        nursery.cancel_scope.cancel()

    async with _tasks.open_nursery() as nursery:
        nursery.start_soon(copy, second, first)
        await copy(first, second)

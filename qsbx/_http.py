"""The little of HTTP that the server and the gateway share: heads, plain answers, listening."""

import http
import logging
from collections.abc import Awaitable, Callable, Iterable

import h11
import trio

Headers = list[tuple[bytes, bytes]]

MAX_HEAD = 64 << 10
_ACCEPT_AGAIN_SECONDS = 0.1

_log = logging.getLogger("qsbx")


class Refusal(Exception):
    """A request is answered with `status`, and `text` for the reason."""

    def __init__(self, status: int, text: str, headers: Iterable[tuple[bytes, bytes]] = ()) -> None:
        super().__init__(text)
        self.status, self.text, self.headers = status, text, list(headers)


def values(headers: Iterable[tuple[bytes, bytes]], name: bytes) -> list[bytes]:
    return [value for key, value in headers if key.lower() == name]


def bearer(headers: Iterable[tuple[bytes, bytes]]) -> str | None:
    for value in values(headers, b"authorization"):
        scheme, _, token = value.decode("latin-1").partition(" ")
        if scheme.lower() == "bearer":
            return token.strip()
    return None


async def answer(
    stream: trio.abc.Stream,
    status: int,
    text: str,
    headers: Iterable[tuple[bytes, bytes]] = (),
    *,
    method: bytes = b"GET",
) -> None:
    """Send a whole response in plain text, as the last on its connection."""
    body = text.encode(errors="replace") + (b"" if text.endswith("\n") else b"\n")
    fields = [
        (b"Content-Type", b"text/plain; charset=utf-8"),
        (b"Content-Length", b"%d" % len(body)),
        (b"X-Content-Type-Options", b"nosniff"),
        (b"Cache-Control", b"no-store"),
        (b"Connection", b"close"),
        *headers,
    ]
    response = h11.Response(
        status_code=status, headers=fields, reason=http.HTTPStatus(status).phrase
    )
    head = h11.Connection(h11.SERVER).send(response) or b""
    await stream.send_all(head + (b"" if method == b"HEAD" else body))


async def accept_forever(
    listener: trio.SocketListener,
    handle: Callable[[trio.SocketStream], Awaitable[None]],
    limit: int,
) -> None:
    """Handle up to `limit` connections at once, and close each. None can end the others."""
    room = trio.Semaphore(limit)

    async def serve(stream: trio.SocketStream) -> None:
        try:
            await handle(stream)
        except* (trio.BrokenResourceError, trio.ClosedResourceError, trio.TooSlowError):
            pass
        except* Exception:
            _log.exception("a connection failed")
        finally:
            room.release()
            await trio.aclose_forcefully(stream)

    async with trio.open_nursery() as nursery:
        while True:
            await room.acquire()
            try:
                nursery.start_soon(serve, await listener.accept())
            except OSError:  # Out of descriptors, for now.
                room.release()
                await trio.sleep(_ACCEPT_AGAIN_SECONDS)

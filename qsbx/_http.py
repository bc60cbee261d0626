"""The pieces of HTTP/1.1 that the server, the gateway and the network's filters share."""

import http
from collections.abc import Iterable
from typing import Any

import h11
import trio

Headers = list[tuple[bytes, bytes]]

MAX_HEAD = 64 << 10


class Refusal(Exception):
    """A request is answered with `status`, and `text` for the reason."""

    def __init__(self, status: int, text: str, headers: Iterable[tuple[bytes, bytes]] = ()) -> None:
        super().__init__(text)
        self.status, self.text, self.headers = status, text, list(headers)


class Connection:
    """An h11 state machine on a stream, in the `role` of h11.CLIENT or h11.SERVER."""

    def __init__(self, role: Any, stream: trio.abc.Stream, receive_size: int | None = None) -> None:
        self.http = h11.Connection(role, MAX_HEAD)
        self.stream = stream
        self._receive_size = receive_size

    async def next(self) -> Any:
        while (event := self.http.next_event()) is h11.NEED_DATA:
            self.http.receive_data(bytes(await self.stream.receive_some(self._receive_size)))
        return event

    async def send(self, event: h11.Event) -> None:
        if data := self.http.send(event):
            await self.stream.send_all(data)


def header_block(headers: Iterable[tuple[bytes, bytes]]) -> bytes:
    """Return headers as they are sent, with the blank line that ends them."""
    return b"".join(b"%s: %s\r\n" % header for header in headers) + b"\r\n"


def chunk(data: bytes) -> bytes:
    return b"%x\r\n%s\r\n" % (len(data), data)


def without(headers: Headers, *names: bytes) -> Headers:
    return [(key, value) for key, value in headers if key.lower() not in names]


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

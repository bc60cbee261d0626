"""Dialling a server, and noticing when the stream under a WebSocket ends or falls silent."""

import contextlib
import re
import ssl
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import attrs
import trio
import trio_websocket

from .. import _listening, _sockets
from .._model.address import Endpoint, parse_endpoint
from .._model.errors import CapacityError, Error, InvalidOption, PermissionDenied, ProtocolError
from .._model.records import Route
from . import messages

PING_SECONDS = 10.0
_SILENT_PINGS = 3
_TOKEN = re.compile(r"[!-~]{0,200}")

# The exceptions that mean only that the connection is over.
BROKEN = (
    OSError,
    trio.TooSlowError,
    trio.BrokenResourceError,
    trio.ClosedResourceError,
    trio_websocket.ConnectionClosed,
    trio_websocket.HandshakeError,
)


class Wire(trio.abc.Stream):
    """The stream under a WebSocket. Reads return `unread` first.

    Until `opened` is set, the end of the stream is an error: trio-websocket would otherwise
    wait for ever for a handshake that cannot come.
    """

    def __init__(self, stream: trio.abc.Stream, unread: bytes = b"") -> None:
        self._stream = stream
        self._unread = unread
        self._silent = 0
        self.opened = False

    async def receive_some(self, max_bytes: int | None = None) -> bytes:
        if data := self._unread:
            self._unread = b""
            return data
        try:
            data = bytes(await self._stream.receive_some(max_bytes))
        except trio.BrokenResourceError as error:
            if self.opened:
                raise
            raise ConnectionError(describe(error)) from None
        if not (data or self.opened):
            raise ConnectionError("it closed the connection")
        self._silent = 0
        return data

    async def send_all(self, data: bytes | bytearray | memoryview) -> None:
        try:
            await self._stream.send_all(data)
        except trio.BrokenResourceError as error:
            if self.opened:
                raise
            raise ConnectionError(describe(error)) from None

    async def wait_send_all_might_not_block(self) -> None:
        await self._stream.wait_send_all_might_not_block()

    async def aclose(self) -> None:
        await trio.aclose_forcefully(self._stream)

    async def keep_alive(self, connection: trio_websocket.WebSocketConnection) -> None:
        """Raise TimeoutError once the other end has fallen silent.

        This counts pings rather than time, so a pause of this process is not held against it.
        """

        async def ping() -> None:
            while True:
                await trio.sleep(PING_SECONDS)
                await connection.ping()

        async with trio.open_nursery() as nursery:
            nursery.start_soon(ping)
            while self._silent <= _SILENT_PINGS:
                self._silent += 1
                await trio.sleep(PING_SECONDS)
            raise TimeoutError("it has stopped answering")


@attrs.frozen
class Dialler:
    """Where a server is, and how to authenticate to it."""

    endpoint: Endpoint
    token: str = attrs.field(default="", repr=False)
    tls: ssl.SSLContext | None = None

    @classmethod
    def of(cls, route: Route) -> "Dialler":
        endpoint = parse_endpoint(route.url, "url")
        if not _TOKEN.fullmatch(route.token):
            raise InvalidOption("that is not a token", hint="give the `secret`, which starts qsbx_")
        tls = _listening.client_context(route.ca_certs) if endpoint.encrypted else None
        return cls(endpoint, route.token, tls)

    @property
    def host(self) -> str:
        return "qsbx" if self.endpoint.scheme == "unix" else self.endpoint.authority

    @property
    def headers(self) -> list[tuple[bytes, bytes]]:
        return [(b"Authorization", f"Bearer {self.token}".encode())] if self.token else []

    @contextlib.asynccontextmanager
    async def dial(self) -> AsyncIterator[trio_websocket.WebSocketConnection]:
        """Yield a connection that is kept alive. Its failures come in an ExceptionGroup."""
        host, headers = self.host, self.headers
        async with contextlib.AsyncExitStack() as stack:
            with trio.fail_after(messages.HANDSHAKE_SECONDS):
                wire: Any = await stack.enter_async_context(Wire(await self.connect()))
            nursery = await stack.enter_async_context(trio.open_nursery())
            with trio.fail_after(messages.HANDSHAKE_SECONDS):
                connection = await trio_websocket.wrap_client_stream(
                    nursery, wire, host, "/", extra_headers=headers, **messages.SOCKET_OPTIONS
                )
            wire.opened = True
            nursery.start_soon(wire.keep_alive, connection)
            yield connection
            nursery.cancel_scope.cancel()

    async def connect(self) -> trio.abc.Stream:
        endpoint = self.endpoint
        if endpoint.scheme == "unix":
            plain = await _sockets.connect_in_turn(Path(endpoint.host))
            return trio.SocketStream(trio.socket.from_stdlib_socket(plain))
        stream = await trio.open_tcp_stream(endpoint.host, endpoint.port)
        if self.tls is None:
            return stream
        return trio.SSLStream(
            stream, self.tls, server_hostname=endpoint.host, https_compatible=True
        )


def refusal(error: BaseException) -> Error | None:
    """Return the error that a server's refusal of a connection stands for, if it is one."""
    if not isinstance(error, trio_websocket.ConnectionRejected) or error.status_code > 500:
        return None
    text = (error.body or b"")[:500].decode(errors="replace").strip()
    if error.status_code in (401, 403):
        return PermissionDenied(text)
    if error.status_code == 429:
        return CapacityError(text)
    return ProtocolError(f"that is no qsbx server: it answered with status {error.status_code}")


def describe(error: BaseException) -> str:
    """Return the deepest cause of a connection's failure, in words."""
    while True:
        if isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        elif error.__cause__ is not None and not isinstance(error, trio.TooSlowError):
            error = error.__cause__
        elif isinstance(error, ssl.SSLCertVerificationError):
            return f"its certificate is not trusted ({error.verify_message})"
        elif isinstance(error, trio.TooSlowError):
            return "it does not answer"
        elif isinstance(error, trio_websocket.ConnectionRejected):
            return f"it answered with status {error.status_code}"
        elif isinstance(error, trio_websocket.ConnectionClosed):
            return "it closed the connection"
        else:
            return getattr(error, "strerror", None) or str(error) or "the connection broke"

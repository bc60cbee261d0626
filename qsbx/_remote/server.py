"""The owner's end: a private Unix socket that answers requests about its sandboxes."""

import contextlib
import functools
import logging
import math
import socket
import struct
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path
from typing import Any, Protocol

import trio
import trio_websocket

from .. import _sockets
from .._model import codec
from .._model.errors import Error, InvalidOption, ProtocolError
from .._model.names import check_name
from .._model.requests import SandboxRequest
from .._model.seam import REQUESTS, Principal, R, Request
from . import messages

_log = logging.getLogger("qsbx")


class Answering(Protocol):
    async def call(self, principal: Principal, request: Request[R]) -> R: ...

    async def release(self, client: str) -> None: ...


@contextlib.asynccontextmanager
async def serving(
    path: Path, host: Answering, spawn: Callable[[Callable[[], Awaitable[object]]], None]
) -> AsyncIterator[None]:
    """Serve during the block. The folder of `path` keeps other users out."""
    scope, stopped = trio.CancelScope(), trio.Event()

    async def serve() -> None:
        with scope:
            await trio.serve_listeners(functools.partial(_serve_one, host=host), [listener])
        stopped.set()

    with trio.socket.from_stdlib_socket(_sockets.listen(path)) as sock:
        listener = trio.SocketListener(sock)
        spawn(serve)
        try:
            yield
        finally:
            scope.cancel()
            with trio.CancelScope(shield=True):
                await stopped.wait()


async def _serve_one(stream: trio.SocketStream, host: Answering) -> None:
    credentials = stream.socket.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    name = "uid {1}, pid {0}".format(*struct.unpack("3i", credentials))
    try:
        async with trio.open_nursery() as nursery:
            with trio.fail_after(messages.HANDSHAKE_SECONDS):
                opening = await trio_websocket.wrap_server_stream(
                    nursery, stream, **messages.SOCKET_OPTIONS
                )
                connection = await opening.accept()
                client = _read_hello(messages.unpack(await connection.get_message()))
            try:
                await _Session(connection, host, Principal(name, client)).run()
            finally:
                await host.release(client)
    except* (Error, trio.TooSlowError, trio.BrokenResourceError, trio_websocket.ConnectionClosed):
        pass  # The peer has left or misbehaved, which ends its connection and nothing else.


def _read_hello(message: Any) -> str:
    match message:
        case [messages.HELLO, int(), str(client)]:
            return check_name(client, "client")
    raise ProtocolError("the first message is not a hello")


class _Session:
    def __init__(
        self, connection: trio_websocket.WebSocketConnection, host: Answering, principal: Principal
    ) -> None:
        self._connection = connection
        self._host = host
        self._principal = principal
        self._calls: dict[int, trio.CancelScope] = {}
        # Bounded by MAX_CALLS, since a call counts until its reply has been sent.
        self._replies, self._unsent = trio.open_memory_channel[tuple[int, bytes]](math.inf)

    async def run(self) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._send)
            while True:
                match messages.unpack(await self._connection.get_message()):
                    case [messages.CALL, int(n), str(op), args] if n not in self._calls:
                        if len(self._calls) >= messages.MAX_CALLS:
                            raise ProtocolError("too many calls at once")
                        self._calls[n] = trio.CancelScope()
                        nursery.start_soon(self._answer, n, op, args)
                    case [messages.CANCEL, int(n)]:
                        self._calls.get(n, trio.CancelScope()).cancel()
                    case _:
                        raise ProtocolError("a message has no known shape")

    async def _answer(self, number: int, op: str, args: object) -> None:
        with self._calls[number]:
            try:
                result = await self._host.call(self._principal, _load_request(op, args))
                reply = messages.pack(messages.RESULT, number, codec.dump(result))
            except (Error, OSError) as error:
                reply = messages.pack(messages.ERROR, number, messages.dump_error(error))
            except Exception as error:  # A fault in one request must not end this host.
                _log.exception("the %s request of %s failed", op, self._principal.name)
                fault = Error(f"the sandbox's owner failed in {op}: {error!r}")
                reply = messages.pack(messages.ERROR, number, messages.dump_error(fault))
            self._replies.send_nowait((number, reply))
            return
        del self._calls[number]

    async def _send(self) -> None:
        async for number, reply in self._unsent:
            await self._connection.send_message(reply)
            del self._calls[number]


def _load_request(op: str, args: object) -> Request[Any]:
    kind = REQUESTS.get(op)
    if kind is None or not issubclass(kind, SandboxRequest):
        raise InvalidOption(f"the sandbox's owner does not know the request {op!r}")
    try:
        return codec.load(kind, args)
    except ValueError as error:
        raise InvalidOption(f"the {op} request is wrong: {error}") from None

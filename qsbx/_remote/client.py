"""The caller's end of a connection to another owner."""

import itertools
import math
from pathlib import Path
from typing import Any

import trio
import trio_websocket

from .. import _sockets
from .._model import codec
from .._model.errors import CapacityError, ProtocolError
from .._model.seam import R, Request, Use
from . import messages


class Disconnected(Exception):
    """The connection ended. Unless `sent`, the request never left."""

    def __init__(self, *, sent: bool) -> None:
        self.sent = sent


class Peer:
    """One connection. `run` makes it and carries it until it ends, and `closed` is then true."""

    def __init__(self, path: Path, client: str) -> None:
        self._path = path
        self._client = client
        self._numbers = itertools.count()
        self._waiting: dict[int, trio.MemorySendChannel[list[Any]]] = {}
        self._outbox, self._unsent = trio.open_memory_channel[bytes](math.inf)
        self._connected = False
        self.closed = False

    async def call(self, request: Request[R]) -> R:
        if self.closed:
            raise Disconnected(sent=False)
        if len(self._waiting) >= messages.MAX_CALLS // 2:
            raise CapacityError("too many calls are waiting for the sandbox's owner")
        number = next(self._numbers)
        self._outbox.send_nowait(
            messages.pack(messages.CALL, number, request.op, codec.dump(request))
        )
        if request.use is Use.POSTED:
            return request.reply()  # type: ignore[no-any-return]
        self._waiting[number], answers = trio.open_memory_channel[list[Any]](1)
        try:
            kind, _, value = await answers.receive()
        except trio.EndOfChannel:
            raise Disconnected(sent=self._connected) from None
        finally:
            if self._waiting.pop(number, None) is not None:
                self._outbox.send_nowait(messages.pack(messages.CANCEL, number))
        try:
            if kind == messages.RESULT:
                return codec.load(request.reply, value)  # type: ignore[no-any-return]
            error = messages.load_error(value)
        except (ValueError, KeyError, TypeError) as cause:
            raise ProtocolError(f"the owner's reply to {request.op} is wrong: {cause}") from None
        raise error

    async def run(self) -> None:
        try:
            sock = trio.socket.from_stdlib_socket(_sockets.connect(self._path))
            with sock:
                async with trio.open_nursery() as nursery:
                    with trio.fail_after(messages.HANDSHAKE_SECONDS):
                        connection = await trio_websocket.wrap_client_stream(
                            nursery, trio.SocketStream(sock), "qsbx", "/", **messages.SOCKET_OPTIONS
                        )
                    self._connected = True
                    nursery.start_soon(self._send, connection)
                    await self._receive(connection)
        except* (
            OSError,
            ProtocolError,
            trio.TooSlowError,
            trio.BrokenResourceError,
            trio_websocket.ConnectionClosed,
            trio_websocket.HandshakeError,
        ):
            pass  # The calls that are waiting hear of it below.
        finally:
            self.closed = True
            while self._waiting:
                self._waiting.popitem()[1].close()

    async def _send(self, connection: trio_websocket.WebSocketConnection) -> None:
        await connection.send_message(messages.pack(messages.HELLO, messages.VERSION, self._client))
        async for message in self._unsent:
            await connection.send_message(message)

    async def _receive(self, connection: trio_websocket.WebSocketConnection) -> None:
        while True:
            match messages.unpack(await connection.get_message()):
                case [messages.RESULT | messages.ERROR, int(number), _] as message:
                    if (waiting := self._waiting.pop(number, None)) is not None:
                        waiting.send_nowait(message)
                case _:
                    raise ProtocolError("a message has no known shape")

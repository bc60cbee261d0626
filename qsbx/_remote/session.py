"""The server's side of one client: its calls and streams, which outlast its connections."""

import contextlib
import logging
from collections import OrderedDict, deque
from collections.abc import Awaitable, Callable, Collection, Iterator
from typing import Any

import attrs
import trio
import trio_websocket

from .. import _notices
from .._model import codec
from .._model.errors import CapacityError, Error, InvalidOption, OutcomeUnknown, ProtocolError
from .._model.names import new_id
from .._model.transport import REQUESTS, Request, Transport, Use
from . import messages

_MAX_HELD = 256 << 20  # Of requests in progress, and again of replies that wait to be sent.
_MAX_KEPT, _MAX_KEPT_BYTES = 1024, 4 << 20  # Replies for a client that may have missed them.
_MAX_STREAMS = 64
_MAX_POSTED = 4 << 10  # Thousands can wait for a sleeping guest, and count against no client.
_BATCH, _BATCH_BYTES = 256, 1 << 20

_log = logging.getLogger("qsbx")


@attrs.define
class _Stream:
    """An open stream. `last` is its newest reply, the only one that a client can have missed."""

    items: trio.MemoryReceiveChannel[object]
    failure: Exception | None = None
    last: tuple[int, bytes] | None = None


class Session:
    """Runs one client's calls in `nursery`. They go on while no connection is attached."""

    def __init__(self, transport: Transport, nursery: trio.Nursery) -> None:
        self._transport = transport
        self._nursery = nursery
        self._calls: dict[int, trio.CancelScope] = {}
        self._streams: dict[int, _Stream] = {}
        self._kept: OrderedDict[int, bytes] = OrderedDict()
        self._unsent: deque[bytes] = deque()
        self._to_send = trio.Event()
        self._kept_bytes = self._unsent_bytes = self._request_bytes = 0
        self._id, self._received = new_id(), 0
        self._attached: trio.CancelScope | None = None
        self._takes_warnings = False

    async def attach(
        self,
        connection: trio_websocket.WebSocketConnection,
        waiting: Collection[int],
        *,
        takes_warnings: bool,
    ) -> bool:
        """Serve a connection in place of any other. Return whether the client said goodbye."""
        self.detach()
        self._takes_warnings = takes_warnings
        self._attached = scope = trio.CancelScope()
        try:
            with scope:
                self._welcome(waiting)
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(self._send, connection)
                    while await self._handle(await connection.get_message(), scope):
                        pass
                    nursery.cancel_scope.cancel()
                return not scope.cancel_called
            return False
        finally:
            if self._attached is scope:
                self.detach()

    def detach(self) -> None:
        if self._attached is not None:
            self._attached.cancel()
        self._attached, self._unsent, self._unsent_bytes = None, deque(), 0

    def _welcome(self, waiting: Collection[int]) -> None:
        for number in self._calls.keys() - waiting:
            self._calls[number].cancel()
        kept = {**self._kept, **dict(s.last for s in self._streams.values() if s.last)}
        known = [number for number in waiting if number in self._calls or number in kept]
        body = {"session": self._id, "received": self._received, "known": known}
        self._enqueue(messages.pack(messages.WELCOME, messages.VERSION, body))
        for number in filter(kept.__contains__, known):
            self._enqueue(kept[number])
        for number in self._streams.keys() & known:
            self._enqueue(messages.pack(messages.RESULT, number, None))

    async def _handle(self, data: bytes | str, scope: trio.CancelScope) -> bool:
        if scope.cancel_called:
            return False
        match messages.unpack(data):
            case [messages.CALL, int(number), str(op), args] if number not in self._calls:
                self._received = max(number, self._received)
                await self._start(number, op, args, len(data))
            case [messages.CANCEL, int(number)]:
                self._calls.get(number, trio.CancelScope()).cancel()
            case [messages.BYE]:
                return False
            case _:
                raise ProtocolError("a message has no known shape, or reuses a call's number")
        return True

    async def _start(self, number: int, op: str, args: Any, size: int) -> None:
        try:
            if len(self._calls) >= messages.MAX_CALLS or self._request_bytes + size > _MAX_HELD:
                raise CapacityError("this client has too many calls in progress")
            if op == messages.NEXT:
                return self._begin(number, size, self._next, self._stream_for(args))
            request = _load_request(op, args)
            if request.use is Use.POSTED:  # At once, so that it comes before the calls after it.
                if size > _MAX_POSTED:
                    raise InvalidOption(f"the {op} request is larger than {_MAX_POSTED} bytes")
                return await self._call(number, request)
            return self._begin(number, size, self._open if request.stream else self._call, request)
        except Error as error:
            return self._enqueue(_failure(number, error))

    def _begin(
        self, number: int, size: int, work: Callable[[int, Any], Awaitable[None]], subject: object
    ) -> None:
        async def run() -> None:
            with scope:
                await work(number, subject)
            del self._calls[number]
            self._request_bytes -= size
            if scope.cancelled_caught:
                self._enqueue(messages.pack(messages.CANCELLED, number))

        self._calls[number] = scope = trio.CancelScope()
        self._request_bytes += size
        self._nursery.start_soon(run)

    async def _call(self, number: int, request: Request[Any]) -> None:
        warned: list[object] = []
        try:
            with self._collecting_warnings(warned):
                result = codec.dump(await self._transport.call(request))
            reply = messages.pack(messages.RESULT, number, result, *warned)
            if len(reply) > messages.MAX_MESSAGE:
                raise CapacityError(f"the reply to {request.op} is too large: ask for less")
        except Exception as error:
            reply = _failure(number, error, *warned)
        if request.audited is not None or not request.repeatable:
            self._keep_for_resume(number, reply)
        self._enqueue(reply)

    async def _open(self, number: int, request: Request[Any]) -> None:
        sender, receiver = trio.open_memory_channel[object](1 if request.reply is bytes else _BATCH)
        stream, warned = _Stream(receiver), list[object]()
        try:
            with sender:
                async with contextlib.AsyncExitStack() as stack:
                    with self._collecting_warnings(warned):
                        opening = self._transport.open_stream(request)
                        items = await stack.enter_async_context(opening)
                    if len(self._streams) >= _MAX_STREAMS:
                        raise CapacityError(f"a client can have {_MAX_STREAMS} streams open")
                    self._streams[number] = stream
                    self._enqueue(messages.pack(messages.RESULT, number, None, *warned))
                    async for item in items:
                        await sender.send(messages.dump_item(item))
            await trio.sleep_forever()
        except Exception as error:
            if number not in self._streams:
                return self._enqueue(_failure(number, error, *warned))
            stream.failure = error
            await trio.sleep_forever()
        finally:
            self._streams.pop(number, None)

    @contextlib.contextmanager
    def _collecting_warnings(self, extra: list[object]) -> Iterator[None]:
        """Add the block's warnings to `extra`, if it has any, as the last item for a reply.

        A client that did not ask for warnings would refuse that reply, so they are issued here.
        """
        if not self._takes_warnings:
            yield
            return
        with _notices.collecting() as warnings:
            try:
                yield
            finally:
                if warnings:
                    extra.append([messages.dump_warning(each) for each in warnings])

    def _stream_for(self, args: Any) -> _Stream:
        match args:
            case {"stream": int(number)} if number in self._streams:
                return self._streams[number]
        raise OutcomeUnknown("the stream has ended, as when its server restarts")

    async def _next(self, number: int, stream: _Stream) -> None:
        batch: list[object] = []
        try:
            batch.append(await stream.items.receive())
            size = 0
            while len(batch) < _BATCH and size < _BATCH_BYTES:
                size += len(messages.pack(batch[-1]))
                batch.append(stream.items.receive_nowait())
        except (trio.WouldBlock, trio.EndOfChannel):
            pass
        failed = not batch and stream.failure
        reply = (
            _failure(number, failed) if failed else messages.pack(messages.RESULT, number, batch)
        )
        stream.last = (number, reply)
        self._enqueue(reply)

    def _keep_for_resume(self, number: int, reply: bytes) -> None:
        self._kept_bytes += len(reply) - len(self._kept.get(number, b""))
        self._kept[number] = reply
        while len(self._kept) > _MAX_KEPT or self._kept_bytes > _MAX_KEPT_BYTES:
            self._kept_bytes -= len(self._kept.popitem(last=False)[1])

    def _enqueue(self, message: bytes) -> None:
        if self._attached is not None:
            self._unsent.append(message)
            self._unsent_bytes += len(message)
            self._to_send.set()
            if self._unsent_bytes > _MAX_HELD:
                self.detach()  # A client that does read connects again, and loses nothing.

    async def _send(self, connection: trio_websocket.WebSocketConnection) -> None:
        unsent = self._unsent
        while unsent is self._unsent:
            if unsent:
                self._unsent_bytes -= len(unsent[0])
                await connection.send_message(unsent.popleft())
            else:
                self._to_send = trio.Event()
                await self._to_send.wait()


def _failure(number: int, error: Exception, *extra: object) -> bytes:
    if not isinstance(error, Error | OSError):  # A fault in one request must not end this host.
        _log.error("a client's request failed", exc_info=error)
        error = Error(f"the host failed: {error!r}")
    return messages.pack(messages.ERROR, number, messages.dump_error(error), *extra)


def _load_request(op: str, args: object) -> Request[Any]:
    if (kind := REQUESTS.get(op)) is None:
        raise InvalidOption(f"the host does not know the request {op[:80]!r}", hint="upgrade it")
    try:
        return codec.load(kind, args, strict=True)
    except InvalidOption:
        raise
    except (ValueError, TypeError) as error:
        raise InvalidOption(f"the {op} request is wrong: {error}") from None

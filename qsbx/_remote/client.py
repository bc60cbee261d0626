"""The caller's end: calls and streams that outlast the connections which carry them."""

import contextlib
import copy
import math
from collections import deque
from collections.abc import AsyncIterator, Callable
from typing import Any

import trio
import trio_websocket

from .. import _notices, _tasks
from .._model import codec
from .._model.errors import CapacityError, Error, InvalidOption, ProtocolError
from .._model.guest import FileRequest
from .._model.transport import R, Request, Use
from . import messages, wire
from .ledger import Call, Disconnected, Ledger

_CANCEL_SECONDS = 60  # For the server to undo what a cancelled call had begun.
_FIRST_RETRY, _LONGEST_RETRY = 0.02, 1.0


class Client:
    """`run` connects, and after a break connects again for up to `reconnect_timeout` seconds.

    With a timeout of 0, or if the first attempt fails, `run` ends and `closed` says why.

    Args:
        name: Whom it speaks for, which only the private socket of an owner believes.
    """

    def __init__(
        self,
        dialler: wire.Dialler,
        client: str,
        *,
        reconnect_timeout: float = 0,
        name: str | None = None,
    ) -> None:
        self.dialler = dialler
        self.client = client
        self.closed: Error | str | None = None
        self.tried = trio.Event()
        self.reconnect_timeout = reconnect_timeout
        self._name = name
        self._abandoned: Error | None = None
        self._ledger = Ledger()
        self._to_send = trio.Event()
        self.connected = self._leaving = False
        self._running = trio.CancelScope()
        self._ended = trio.Event()

    async def call(self, request: Request[R]) -> R:
        """Raise the server's error, or Disconnected."""
        await trio.lowlevel.checkpoint_if_cancelled()
        call = self._submit(request.op, codec.dump(request), repeatable=request.repeatable)
        if request.use is Use.POSTED:
            return request.reply()  # type: ignore[no-any-return]
        try:
            await call.done.wait()
        except trio.Cancelled:
            if call.repeatable or not await self._outlasted_cancel(call):
                raise
        finally:
            self._drop(call)
        of_a_file = isinstance(request, FileRequest)
        return _value(call, lambda data: codec.load(request.reply, data), of_a_file)  # type: ignore[no-any-return]

    @contextlib.asynccontextmanager
    async def open_stream(self, request: Request[R]) -> AsyncIterator[AsyncIterator[R]]:
        opening = self._submit(request.op, codec.dump(request), repeatable=True)
        items = _Items(self, opening.number, request.reply)
        try:
            self._ledger.streams.add(opening.number)
            await opening.done.wait()
            _value(opening, lambda _: None)
            yield items
        finally:
            self._ledger.streams.discard(opening.number)
            for call in filter(None, [items.asking, opening]):
                self._ledger.waiting.pop(call.number, None)
                self._cancel(call)

    async def leave(self, seconds: float) -> None:
        """Have the server clear up after this client now, if it can be told, and end `run`."""
        self._leaving = True
        with trio.move_on_after(seconds, shield=True):
            if self.connected:
                self._ledger.outbox.append(messages.pack(messages.BYE))
                self._to_send.set()
                await self._ended.wait()
        self._running.cancel()

    def abandon(self, why: Error) -> None:
        """End `run` with no word to the server, and have every call raise `why`."""
        self._abandoned, self.connected = why, False
        self._running.cancel()

    async def run(self) -> None:
        why: Error | str = "the connection was closed"
        try:
            with self._running:
                why = await self._keep_connected()
        finally:
            self.closed = why = self._abandoned or why
            if isinstance(why, Error):
                for number in list(self._ledger.waiting):
                    self._ledger.settle(number, why)
            self._ledger.give_up(str(why), began_before=math.inf)
            self.tried.set()
            self._ended.set()

    async def _keep_connected(self) -> Error | str:
        lost_at, delay = 0.0, _FIRST_RETRY
        while True:
            why = await self._converse()
            if self.connected:
                self.connected, lost_at, delay = False, trio.current_time(), _FIRST_RETRY
            if self._leaving or not (self.reconnect_timeout and self.tried.is_set()):
                return why
            if isinstance(why, Error) and not why.retryable:
                return why
            if lost_at <= (long_ago := trio.current_time() - self.reconnect_timeout):
                self._ledger.give_up(str(why), began_before=long_ago)
            await trio.sleep(delay)
            delay = min(2 * delay, _LONGEST_RETRY)

    async def _converse(self) -> Error | str:
        """Make one connection, carry it to its end, and return why it ended."""
        why: Error | str = ""
        try:
            async with self.dialler.dial() as connection, trio.open_nursery() as nursery:
                await self._greet(connection)
                nursery.start_soon(self._send, connection)
                while True:
                    self._receive(messages.unpack(await connection.get_message()))
        except* Exception as group:  # Whatever the far end says must not end this process.
            first = _tasks.first_error(group)
            why = first if isinstance(first, Error) else wire.refusal(first) or wire.describe(first)
        return why

    async def _greet(self, connection: trio_websocket.WebSocketConnection) -> None:
        body = {
            "client": self.client,
            "waiting": self._ledger.hello(),
            "name": self._name,
            "warnings": True,
        }
        with trio.fail_after(messages.HANDSHAKE_SECONDS):
            await connection.send_message(messages.pack(messages.HELLO, messages.VERSION, body))
            welcome = messages.unpack(await connection.get_message())
        match welcome:
            case [
                messages.WELCOME,
                int(),
                {"session": str(id), "received": int(n), "known": [*known]},
            ]:
                self._ledger.resume(id, n, {each for each in known if isinstance(each, int)})
            case [messages.ERROR, None, error]:
                raise _checked(messages.load_error, error)
            case _:
                raise ProtocolError("that is no qsbx server: its first message is not a welcome")
        self.connected = True
        self.tried.set()

    async def _send(self, connection: trio_websocket.WebSocketConnection) -> None:
        while True:
            if (message := self._ledger.take()) is None:
                self._to_send = trio.Event()
                await self._to_send.wait()
            else:
                await connection.send_message(message)

    def _receive(self, message: Any) -> None:
        match message:
            case [messages.RESULT | messages.ERROR | messages.CANCELLED, int(number), *_]:
                self._ledger.settle(number, message)
            case [messages.ERROR, None, error]:
                raise _checked(messages.load_error, error)
            case _:
                raise ProtocolError("a message from the server has no known shape")

    def _submit(self, op: str, args: object, *, repeatable: bool) -> Call:
        if isinstance(self.closed, Error):
            raise copy.copy(self.closed)
        if self.closed is not None or self._leaving:
            raise Disconnected(self.closed or "the connection was closed", sent=False)
        if len(self._ledger.waiting) >= messages.MAX_CALLS // 2:
            raise CapacityError("too many calls are waiting for the host")
        try:
            call = self._ledger.add(op, args, repeatable=repeatable, now=trio.current_time())
        except (ValueError, OverflowError, TypeError) as error:
            raise InvalidOption(f"cannot send the {op} request: {error}") from None
        if len(call.message) > messages.MAX_MESSAGE:
            del self._ledger.waiting[call.number]
            raise InvalidOption(f"the {op} request is larger than {messages.MAX_MESSAGE} bytes")
        self._to_send.set()
        return call

    async def _outlasted_cancel(self, call: Call) -> bool:
        """Cancel a call that makes something, and return whether it had succeeded all the same."""
        if call.sent and self.connected and not call.done.is_set():
            self._cancel(call)
            with trio.move_on_after(_CANCEL_SECONDS, shield=True):
                await call.done.wait()
        return isinstance(call.outcome, list) and call.outcome[0] == messages.RESULT

    def _drop(self, call: Call) -> None:
        if self._ledger.waiting.pop(call.number, None) is not None:
            self._cancel(call)

    def _cancel(self, call: Call) -> None:
        if call.sent:
            self._ledger.cancel(call.number)
            self._to_send.set()


class _Items:
    """A stream's items. A cancelled read loses none: its request stays out, as `asking`."""

    def __init__(self, client: Client, number: int, kind: Any) -> None:
        self._client, self._number, self._kind = client, number, kind
        self._ready: deque[Any] = deque()
        self._ended = False
        self.asking: Call | None = None

    def __aiter__(self) -> "_Items":
        return self

    async def __anext__(self) -> Any:
        await trio.lowlevel.checkpoint()
        if not self._ready and not self._ended:
            args = {"stream": self._number}
            call = self.asking = self.asking or self._client._submit(
                messages.NEXT, args, repeatable=False
            )
            await call.done.wait()
            self.asking = None
            self._ready += _value(
                call, lambda items: [messages.load_item(self._kind, item) for item in items]
            )
            self._ended = not self._ready
        if self._ended:
            raise StopAsyncIteration
        return self._ready.popleft()


class Translated:
    """A stream whose loss is raised as one of the public errors."""

    def __init__(
        self, items: AsyncIterator[Any], translate: Callable[[Disconnected], Error]
    ) -> None:
        self._items, self._translate = items, translate

    def __aiter__(self) -> "Translated":
        return self

    async def __anext__(self) -> Any:
        try:
            return await anext(self._items)
        except Disconnected as lost:
            raise self._translate(lost) from None


def _value(call: Call, load: Callable[[Any], Any], of_a_file: bool = False) -> Any:
    match call.outcome:
        case [messages.RESULT | messages.ERROR, _, _, [*warnings]]:
            for warning in warnings:
                _notices.warn(_checked(messages.load_warning, warning))
    match call.outcome:
        case [messages.RESULT, _, value, *_]:
            return _checked(load, value)
        case [messages.ERROR, _, error, *_]:
            failure = _checked(messages.load_error, error)
            if isinstance(failure, OSError) and not of_a_file:
                raise ProtocolError(f"the server failed: {failure}")
            raise failure
        case Error() as error:
            raise copy.copy(error)
        case Disconnected() as lost:
            raise lost
    raise ProtocolError("the server cancelled a call that was still wanted")


def _checked(load: Callable[[Any], Any], data: object) -> Any:
    try:
        return load(data)
    except (ValueError, KeyError, TypeError, AttributeError) as cause:
        raise ProtocolError(f"the server's reply is wrong: {cause}") from None

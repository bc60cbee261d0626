"""The client's end of a WebSocket: calls and streams that survive a broken connection."""

import contextlib
import copy
import functools
import math
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any

import attrs
import trio
import trio_websocket

from .. import _notices, _tasks
from .._model import codec
from .._model.errors import (
    CapacityError,
    Error,
    HostUnreachable,
    InvalidOption,
    OutcomeUnknown,
    ProtocolError,
    SandboxGone,
)
from .._model.guest import FileRequest
from .._model.names import new_id
from .._model.records import Route
from .._model.transport import Items, R, Request, Use
from . import messages, wire
from .pending import Call, Disconnected, PendingCalls

_LEAVE_SECONDS = 120  # The server first destroys the client's sandboxes.
_CANCEL_SECONDS = 60  # For the server to undo what a cancelled call had begun.
_FIRST_RETRY, _LONGEST_RETRY = 0.02, 1.0


@attrs.define
class _Stream:
    """An open stream. A cancelled read loses no item: its request stays out, as `asking`."""

    number: int
    request: Request[Any]
    ready: deque[Any] = attrs.Factory(deque)
    ended: bool = False
    asking: Call | None = None


class Remote:
    """A transport to a server. After a break, calls wait up to `reconnect_timeout` seconds for it.

    Args:
        name: The caller's name for the audit log. Only an owner's private socket accepts it.

    Attributes:
        closed: Why it has stopped connecting, once it has.
        busy: The number of calls in flight.
    """

    def __init__(
        self, dialler: wire.Dialler, client: str, reconnect_timeout: float, name: str | None = None
    ) -> None:
        self.dialler = dialler
        self.client = client
        self.closed: Error | str | None = None
        self.busy = 0
        self._tried = trio.Event()
        self._reconnect_timeout = reconnect_timeout
        self._name = name
        self._abandoned: Error | None = None
        self._pending = PendingCalls()
        self._to_send = trio.Event()
        self.connected = self._leaving = False
        self._running = trio.CancelScope()
        self._ended = trio.Event()

    def start(self, spawn: _tasks.Spawn) -> None:
        """Connect in a task of `spawn`'s, until `aclose`. A first attempt is not repeated."""
        spawn(self._run)

    def take_over(self, calls: int, unanswered: Request[Any] | None) -> None:
        """Before `start`: go on with a session that has had so many calls, as after a break.

        `unanswered` is the last of them. Making it again waits for the reply to that one.
        """
        self._pending.skip(calls - (unanswered is not None))
        if unanswered is not None:
            self._pending.inherit(unanswered.op, codec.dump(unanswered), trio.current_time())
        self._tried.set()

    async def connect(self, spawn: _tasks.Spawn) -> None:
        """Like `start`, but wait for the first attempt, and raise its failure."""
        self.start(spawn)
        await self._tried.wait()
        if isinstance(self.closed, Error):
            raise copy.copy(self.closed)
        if self.closed is not None:
            raise self.error_for("connect", Disconnected(self.closed, sent=False))

    async def call(self, request: Request[R]) -> R:
        self.busy += 1
        try:
            with self._translating(request.op):
                return await self.send(request)
        finally:
            self.busy -= 1

    async def send(self, request: Request[R]) -> R:
        """Like `call`, but raise Disconnected for lost contact, so that the caller can retry."""
        await trio.lowlevel.checkpoint_if_cancelled()
        call = self._submit(request.op, codec.dump(request), repeatable=request.repeatable)
        if request.use is Use.POSTED:
            return request.reply()  # type: ignore[no-any-return]
        try:
            await call.done.wait()
        except trio.Cancelled:
            if call.repeatable or not await self._succeeded_despite_cancel(call):
                raise
        finally:
            if self._pending.waiting.pop(call.number, None) is not None:
                self._cancel(call)
        is_file_request = isinstance(request, FileRequest)
        return _value(call, lambda data: codec.load(request.reply, data), is_file_request)  # type: ignore[no-any-return]

    @contextlib.asynccontextmanager
    async def open_stream(self, request: Request[R]) -> AsyncIterator[AsyncIterator[R]]:
        with self._translating(request.op):
            opening = self._submit(request.op, codec.dump(request), repeatable=True)
        stream = _Stream(opening.number, request)
        try:
            self._pending.streams.add(opening.number)
            await opening.done.wait()
            with self._translating(request.op):
                _value(opening, lambda _: None)
            yield Items(functools.partial(self._next_item, stream))
        finally:
            self._pending.streams.discard(opening.number)
            for call in filter(None, [stream.asking, opening]):
                self._pending.waiting.pop(call.number, None)
                self._cancel(call)

    async def aclose(self, seconds: float = _LEAVE_SECONDS) -> None:
        """Say goodbye, and wait up to `seconds` for the server to clean up. Never cancelled."""
        self._leaving = True
        with trio.move_on_after(seconds, shield=True):
            if self.connected:
                self._pending.outbox.append(messages.pack(messages.BYE))
                self._to_send.set()
                await self._ended.wait()
        self._running.cancel()

    def abandon(self, reason: str) -> None:
        """Disconnect with no word to the server, and have every call raise SandboxGone."""
        self._abandoned, self.connected = SandboxGone(reason), False
        self._running.cancel()

    @property
    def is_abandoned(self) -> bool:
        return self._abandoned is not None

    def stop_reconnecting(self) -> None:
        self._reconnect_timeout = 0

    def error_for(self, op: str, lost: Disconnected) -> Error:
        """Return the public error for a loss of contact."""
        url = self.dialler.endpoint
        if self._leaving:
            return SandboxGone("the host has closed")
        if lost.sent:
            return OutcomeUnknown(f"contact with {url} was lost during {op}: {lost.why}")
        hint = "give its authority in ca_certs" if "certificate" in lost.why else ""
        return HostUnreachable(
            f"cannot reach {url}: {lost.why}", hint=hint or "is `qsbx serve` running there?"
        )

    @contextlib.contextmanager
    def _translating(self, op: str) -> Iterator[None]:
        try:
            yield
        except Disconnected as lost:
            raise self.error_for(op, lost) from None

    async def _run(self) -> None:
        why: Error | str = "the connection was closed"
        try:
            with self._running:
                why = await self._keep_connected()
        finally:
            self.closed = why = self._abandoned or why
            if isinstance(why, Error):
                for number in list(self._pending.waiting):
                    self._pending.settle(number, why)
            self._pending.give_up(str(why), began_before=math.inf)
            self._tried.set()
            self._ended.set()

    async def _next_item(self, stream: _Stream) -> Any:
        await trio.lowlevel.checkpoint()
        if not stream.ready and not stream.ended:
            args, kind = {"stream": stream.number}, stream.request.reply
            with self._translating(stream.request.op):
                stream.asking = stream.asking or self._submit(messages.NEXT, args, repeatable=False)
                await (call := stream.asking).done.wait()
                stream.asking = None
                stream.ready += _value(call, lambda got: [messages.load_item(kind, x) for x in got])
            stream.ended = not stream.ready
        if stream.ended:
            raise StopAsyncIteration
        return stream.ready.popleft()

    async def _keep_connected(self) -> Error | str:
        lost_at, delay = 0.0, _FIRST_RETRY
        while True:
            why = await self._run_connection()
            if self.connected:
                self.connected, lost_at, delay = False, trio.current_time(), _FIRST_RETRY
            if self._leaving or not (self._reconnect_timeout and self._tried.is_set()):
                return why
            if isinstance(why, Error) and not why.retryable:
                return why
            if lost_at <= (long_ago := trio.current_time() - self._reconnect_timeout):
                self._pending.give_up(str(why), began_before=long_ago)
            await trio.sleep(delay)
            delay = min(2 * delay, _LONGEST_RETRY)

    async def _run_connection(self) -> Error | str:
        """Make one connection, use it until it ends, and return why it ended."""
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
            "waiting": self._pending.hello(),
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
                self._pending.resume(id, n, {each for each in known if isinstance(each, int)})
            case [messages.ERROR, None, error]:
                raise _checked(messages.load_error, error)
            case _:
                raise ProtocolError("that is no qsbx server: its first message is not a welcome")
        self.connected = True
        self._tried.set()

    async def _send(self, connection: trio_websocket.WebSocketConnection) -> None:
        while True:
            if (message := self._pending.take()) is None:
                self._to_send = trio.Event()
                await self._to_send.wait()
            else:
                await connection.send_message(message)

    def _receive(self, message: Any) -> None:
        match message:
            case [messages.RESULT | messages.ERROR | messages.CANCELLED, int(number), *_]:
                self._pending.settle(number, message)
            case [messages.ERROR, None, error]:
                raise _checked(messages.load_error, error)
            case _:
                raise ProtocolError("a message from the server has no known shape")

    def _submit(self, op: str, args: object, *, repeatable: bool) -> Call:
        if isinstance(self.closed, Error):
            raise copy.copy(self.closed)
        if self.closed is not None or self._leaving:
            raise Disconnected(self.closed or "the connection was closed", sent=False)
        if len(self._pending.waiting) >= messages.MAX_CALLS // 2:
            raise CapacityError("too many calls are waiting for the host")
        try:
            call = self._pending.add(op, args, repeatable=repeatable, now=trio.current_time())
        except (ValueError, OverflowError, TypeError) as error:
            raise InvalidOption(f"cannot send the {op} request: {error}") from None
        if len(call.message) > messages.MAX_MESSAGE:
            del self._pending.waiting[call.number]
            raise InvalidOption(f"the {op} request is larger than {messages.MAX_MESSAGE} bytes")
        self._to_send.set()
        return call

    async def _succeeded_despite_cancel(self, call: Call) -> bool:
        """Cancel a call that makes something, and return whether it had succeeded all the same."""
        if call.sent and self.connected and not call.done.is_set():
            self._cancel(call)
            with trio.move_on_after(_CANCEL_SECONDS, shield=True):
                await call.done.wait()
        return isinstance(call.outcome, list) and call.outcome[0] == messages.RESULT

    def _cancel(self, call: Call) -> None:
        if call.sent:
            self._pending.outbox.append(messages.pack(messages.CANCEL, call.number))
            self._to_send.set()


@contextlib.asynccontextmanager
async def visit(route: Route, spawn: _tasks.Spawn) -> AsyncIterator[Remote]:
    """Yield a connection for a few calls, which is not made again if it breaks."""
    remote = Remote(wire.Dialler.of(route), new_id(), reconnect_timeout=0)
    try:
        await remote.connect(spawn)
        yield remote
    finally:
        await remote.aclose(1.0)


def _value(call: Call, load: Callable[[Any], Any], is_file_request: bool = False) -> Any:
    """Pass on a finished call's warnings, and return its result or raise its failure."""
    match call.outcome:
        case [messages.RESULT | messages.ERROR, _, _, [*warnings]]:
            for warning in warnings:
                _notices.warn(_checked(messages.load_warning, warning))
    match call.outcome:
        case [messages.RESULT, _, value, *_]:
            return _checked(load, value)
        case [messages.ERROR, _, error, *_]:
            failure = _checked(messages.load_error, error)
            if isinstance(failure, OSError) and not is_file_request:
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

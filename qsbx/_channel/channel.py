"""Calls to one agent, which outlast the connections that carry them."""

import copy
import logging
import os
import socket
import time
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any

import attrs
import trio

from qsbx_agent import wire

from .._model import codec, errors, packed
from .._model.guest import Failure, Greeting
from .._model.names import new_id
from .._model.transport import R
from .._tasks import Spawn, open_nursery
from .lanes import Carrier, Dial
from .waste import WasteLimit

_HELLO_AGAIN_SECONDS = 2.0
_CLOCK_TOLERANCE = 0.5
_RECEIVE_SIZE = 256 << 10
_OWNER_RESERVE = 16  # Of the pending calls, for the owner's own: it must be able to sync and stop.
_MAX_DEFERRED = 4096  # Posts that wait for a place among the pending calls.
_MAX_UNSENT = 8192  # Frames: twice the limit on calls, so half or more are for cancelled calls.
_MAX_ABANDONED = 16 << 20  # Bytes of ended calls' data that the guest has not read.
_LAZY_OPS = ("forget",)  # Sent with the next request, which spares the agent a wake-up.
_COALESCE_BYTES = 4096
_REBOOT = "`reboot` it, which gives it the current agent and ends its processes"
_REFUSALS = {
    "invalid": errors.InvalidOption,
    "missing": errors.NotFound,
    "exists": errors.AlreadyExists,
    "stale": errors.StaleHandle,
    "capacity": errors.CapacityError,
    "refused": errors.ConnectionRefused,
}

_log = logging.getLogger("qsbx")


class _Waiter:
    def __init__(self, op: str, args: object) -> None:
        self.op, self.args = op, args
        self.done = trio.Event()
        self.reply: wire.Reply | None = None
        self.error: errors.Error | None = None
        self.then: Callable[[], None] = self.done.set


class Channel:
    """While attached it has tasks, of `spawn`'s. Otherwise it has none, and calls wait.

    Attributes:
        owner: The owner's id, as the agent is told it. At a change the agent resets connections.
        last_heard: When the agent last answered, by trio's clock.
        agent: Its newest greeting.
    """

    def __init__(self, spawn: Spawn, owner: str, on_violation: Callable[[str], None]) -> None:
        self._spawn = spawn
        self.owner = owner
        self.on_violation = on_violation
        self._caller = wire.Caller(packed.from_guest)
        self._waiters: dict[str, _Waiter] = {}
        self._deferred: deque[tuple[str, str, object]] = deque()
        self._dropping = False
        self._clock_is_stale = False
        self._connection: trio.CancelScope | None = None
        self._socket: trio.socket.SocketType | None = None
        self._dial_bulk: Dial | None = None
        self._carrier: Carrier | None = None
        self._waste = WasteLimit(0, 0)
        self._discarded = 0  # By the carrier's lane, as far as that has been counted.
        self._to_send = trio.Event()
        self._welcomed = trio.Event()
        self._greeting: Greeting | None = None
        self._session = self._epoch = ""
        self.last_heard = 0.0
        self.agent = Greeting(configured="", disk_sizes={})
        self._attached_at = self._seconds_before = 0.0

    def seconds_attached(self) -> float:
        """Read a clock that runs only while the guest does."""
        attached = self._socket is not None
        return self._seconds_before + attached * (trio.current_time() - self._attached_at)

    async def attach(self, connected: socket.socket, epoch: str, dial_bulk: Dial) -> Greeting:
        """Take over a socket, greet the agent, set its clock, and resume the waiting calls.

        If this is cancelled, all of that still happens once the agent answers.
        """
        self.detach()
        self._socket = sock = trio.socket.from_stdlib_socket(connected)
        self._connection = scope = trio.CancelScope()
        self._epoch, self._dial_bulk = epoch, dial_bulk
        began = self._attached_at = trio.current_time()
        self._waste = WasteLimit(self._caller.waste, began)
        self._start_session()
        self._spawn(lambda: self._guarded(self._run_connection(sock, scope)))
        try:
            while (greeting := self._greeting) is None:  # A new session may have begun meanwhile.
                await self._welcomed.wait()
        except trio.Cancelled:
            self._clock_is_stale = True
            raise
        if trio.current_time() - began > _CLOCK_TOLERANCE:
            await self.call("set_clock", {"now": time.time()}, type(None), own=True)
        return greeting

    def detach(self) -> None:
        if self._connection is not None and self._socket is not None:
            self._seconds_before = self.seconds_attached()
            self._connection.cancel()
            self._socket.close()
        self._connection = self._socket = None
        self._caller.disconnect()
        self._carry()

    def post(self, op: str, args: object) -> None:
        """Have a request delivered when the agent next runs, and do not wait for it.

        If too many calls are waiting, it takes the first place that comes free. If too many posts
        wait for that, it is dropped with a warning.
        """
        if self._has_room():
            self._submit(new_id(), op, args)
        elif len(self._deferred) < _MAX_DEFERRED:
            self._deferred.append((new_id(), op, args))
        elif not self._dropping:
            self._dropping = True
            _log.warning("a guest is too far behind, so %s and later clean-ups are dropped", op)

    def post_for_reply(
        self,
        op: str,
        args: object,
        reply: type[R],
        then: Callable[[R | errors.Error | OSError], None],
    ) -> None:
        """Like `post`, but give the reply or the failure to `then`. No task waits meanwhile."""
        if not self._has_room():
            then(errors.CapacityError("too many calls are waiting for this sandbox"))
            return
        waiter = self._submit(new_id(), op, args)

        def deliver() -> None:
            try:
                outcome = self._outcome(op, waiter, reply)
            except (errors.Error, OSError) as error:
                then(error)
            else:
                then(outcome)

        waiter.then = deliver

    async def call(
        self, op: str, args: object, reply: type[R], *, id: str | None = None, own: bool = False
    ) -> R:
        """Return the agent's reply, or raise its failure. If cancelled, it may yet take effect."""
        id = id or new_id()
        if id in self._waiters:
            raise errors.InvalidOption(f"a call with the id {id} is already waiting")
        if not self._has_room(own=own):
            raise errors.CapacityError(f"{len(self._waiters)} calls are waiting for this sandbox")
        waiter = self._submit(id, op, args)
        try:
            await waiter.done.wait()
        finally:
            if self._waiters.pop(id, None) is not None:
                self._cancel(id)
                self._submit_deferred()
        return self._outcome(op, waiter, reply)

    def unanswered(self) -> list[tuple[str, str, Any]]:
        """Return the id, operation and arguments of each request that waits, oldest first."""
        sent = [(id, waiter.op, waiter.args) for id, waiter in self._waiters.items()]
        return [*sent, *self._deferred]

    def fail_all(self, error: errors.Error) -> None:
        """Make every waiting call raise `error`."""
        self._deferred.clear()
        while self._waiters:
            id, waiter = self._waiters.popitem()
            self._cancel(id)
            waiter.error = error
            waiter.then()
        self._to_send.set()

    def _has_room(self, *, own: bool = False) -> bool:
        return len(self._waiters) < wire.MAX_PENDING - (0 if own else _OWNER_RESERVE)

    def _cancel(self, id: str) -> None:
        self._caller.cancel(id)
        self._drop_backlog()
        self._to_send.set()

    def _drop_backlog(self) -> None:
        """Let go of what a guest leaves unread, though its calls have ended."""
        if len(self._caller.outbox) > _MAX_UNSENT or self._caller.abandoned > _MAX_ABANDONED:
            # A new session cancels them all at once. Its hello may wait long to be read.
            self._start_session()
            self._clock_is_stale = True

    def _submit_deferred(self) -> None:
        while self._deferred and self._has_room():
            try:
                self._submit(*self._deferred.popleft())
            except errors.InvalidOption as error:
                _log.warning("%s", error)
        self._dropping = self._dropping and bool(self._deferred)

    def _submit(self, id: str, op: str, args: object) -> _Waiter:
        try:
            self._caller.request(id, op, args)
        except (ValueError, OverflowError) as error:
            raise errors.InvalidOption(f"cannot send the {op} request: {error}") from None
        if op not in _LAZY_OPS:
            self._to_send.set()
        self._carry()
        return self._waiters.setdefault(id, _Waiter(op, args))

    def _outcome(self, op: str, waiter: _Waiter, kind: type[R]) -> R:
        if (reply := waiter.reply) is None:
            raise copy.copy(waiter.error) or AssertionError
        try:
            if reply.ok and kind is type(None):
                return codec.load(kind, None)
            if reply.ok:
                return codec.load(kind, {**reply.value, "epoch": self._epoch})
            failure = codec.load(Failure, reply.value)
        except (ValueError, TypeError) as error:
            raise errors.ProtocolError(f"the agent's reply to {op} is wrong: {error}") from None
        if failure.kind == "os":
            name = None if failure.filename is None else os.fsdecode(failure.filename)
            raise OSError(failure.errno, failure.message, name)
        if failure.kind in _REFUSALS:
            is_old = failure.message.startswith("this sandbox's agent is too old")
            raise _REFUSALS[failure.kind](failure.message, hint=_REBOOT if is_old else "")
        raise errors.ProtocolError(f"the agent failed in {op}: {failure.message}")

    def _start_session(self) -> None:
        self._session, self._greeting = new_id(), None
        if self._welcomed.is_set():
            self._welcomed = trio.Event()
        self._say_hello()

    def _say_hello(self) -> None:
        body = {"now": time.time(), "entropy": os.urandom(64), "owner": self.owner}
        self._caller.hello(self._session, self._epoch, body)
        self._to_send.set()
        self._carry()

    def _carry(self) -> None:
        """See to it that the session's lane has a carrier if it is used, and no other lane has."""
        lane = self._caller.lane
        if self._carrier is not None and self._carrier.lane is not lane:
            self._carrier.close()
            self._carrier = None
        if self._carrier is not None:
            self._carrier.nudge()
        elif lane.is_used and (dial := self._dial_bulk) is not None:
            self._carrier = carrier = Carrier(lane)
            self._discarded = 0
            self._spawn(lambda: self._guarded(carrier.run(dial, self._take_completed)))

    def _take_completed(self) -> None:
        for reply in self._caller.completed():
            self._handle(reply)
        discarded = self._caller.lane.discarded
        self._caller.waste += max(0, discarded - self._discarded)
        self._discarded = discarded
        self._waste.check(self._caller.waste, trio.current_time())

    async def _guarded(self, work: Awaitable[None]) -> None:
        try:
            await work
        except wire.Violation as error:
            self.on_violation(str(error))
        except Exception as error:  # No call would ever be answered.
            self.on_violation(f"what it sent made qsbx fail with {error!r}")
            raise

    async def _run_connection(self, sock: trio.socket.SocketType, scope: trio.CancelScope) -> None:
        with scope:
            async with open_nursery() as nursery:
                nursery.start_soon(self._send, sock)
                await self._receive(sock)
                scope.cancel()

    async def _send(self, sock: trio.socket.SocketType) -> None:
        outbox = self._caller.outbox
        try:
            while sock is self._socket:
                if outbox:
                    data = outbox.popleft()
                    while outbox and len(data) + len(outbox[0]) <= _COALESCE_BYTES:
                        data += outbox.popleft()
                    unsent = memoryview(data)
                    while unsent:
                        unsent = unsent[await sock.send(unsent) :]
                    continue
                self._to_send = trio.Event()
                if self._greeting is not None:
                    await self._to_send.wait()
                    continue
                with trio.move_on_after(_HELLO_AGAIN_SECONDS) as waited:
                    await self._to_send.wait()
                is_overdue = waited.cancelled_caught and self._greeting is None
                if is_overdue and not outbox and sock is self._socket:
                    self._say_hello()
        except (OSError, trio.ClosedResourceError):
            return  # QEMU has gone, and whoever watches the process says why.

    async def _receive(self, sock: trio.socket.SocketType) -> None:
        try:
            while (data := await sock.recv(_RECEIVE_SIZE)) and sock is self._socket:
                for event in self._caller.receive(data):
                    self._handle(event)
                self._drop_backlog()
                self._carry()
                self._waste.check(self._caller.waste, trio.current_time())
        except (OSError, trio.ClosedResourceError):
            return

    def _handle(self, event: wire.Welcome | wire.Reply | wire.OutOfStep) -> None:
        if isinstance(event, wire.OutOfStep):
            self._start_session()
            return
        self.last_heard = trio.current_time()
        if isinstance(event, wire.Welcome):
            self._greeting = self.agent = _read_greeting(event.version, event.body)
            self._welcomed.set()
            self._to_send.set()
            if self._clock_is_stale:
                self._clock_is_stale = False
                self.post("set_clock", {"now": time.time()})
        elif (waiter := self._waiters.pop(event.id, None)) is not None:
            self._submit_deferred()
            waiter.reply = event
            waiter.then()


def _read_greeting(version: int, body: Any) -> Greeting:
    if version > wire.VERSION:
        raise wire.Violation(f"the agent speaks version {version}, so it needs a newer qsbx")
    try:
        return attrs.evolve(codec.load(Greeting, body), version=version)
    except ValueError as error:
        raise wire.Violation(f"the agent's greeting is wrong: {error}") from None

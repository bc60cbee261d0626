"""Requests and replies over a byte stream that breaks, with no I/O. See docs/protocol.md.

The host is the `Caller` and the agent the `Responder`. A session starts with a hello; after any
loss the caller starts another and repeats what is unanswered, and the responder makes sure that
nothing takes effect twice.
"""

import functools
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import msgpack

from . import bulk, frames

VERSION = 3
CHUNK = 1 << 20  # The most data of one stream in a message, so that other streams get a turn.
FIRST_CHUNK = 256 << 10  # Of a file: what an agent of any version reads at once.
# Smaller, as the agent holds one for as long as a program does not read, unless it offers room.
STDIN_CHUNK, SOCKET_CHUNK = 64 << 10, 128 << 10
_BULK_VERSION = 3
_BULK_FROM = 16 << 10  # Less data than this stays in its message.
BLANK_DISK = 1 << 20  # A root disk of this size is none: the guest waits for its image.
MAX_ATTRIBUTES = 4096  # Bytes of a described file's, which is about what ext4 holds.
MAX_PENDING = 4096  # Unanswered requests. The responder remembers this many replies.
_MAX_REQUEST = frames.MAX_PAYLOAD - 64  # It must still fit with any session and number.
_FRAME_WASTE = 4 << 10  # A small frame costs its reader as much as this many bytes of a large one.
_SESSION_WASTE = 1 << 20  # And a new session more, since every unanswered request is sent again.

HELLO, WELCOME, REQUEST, REPLY, CANCEL, LOST = range(6)


class Violation(Exception):
    """The other end sent an intact frame that the protocol does not allow."""


class Hello(NamedTuple):
    new_epoch: bool
    body: Any


class Welcome(NamedTuple):
    version: int
    body: Any


class Request(NamedTuple):
    id: str
    op: str
    args: Any


class Reply(NamedTuple):
    id: str
    ok: bool
    value: Any


class Cancel(NamedTuple):
    id: str


class OutOfStep(NamedTuple):
    """Bytes were lost. The caller must say hello again."""


def _holders(body: Any) -> list[dict[str, Any]]:
    """Return the maps of a request's arguments or a reply's value that have `data`."""
    if type(body) is not dict:
        return []
    chunks = body.get("chunks")
    maps = chunks[:2] if type(chunks) is list else [body]
    return [each for each in maps if type(each) is dict and "data" in each]


def _detach(body: Any) -> tuple[Any, list[bytes | memoryview]]:
    """Return `body` with its size in the place of each large `data`, and those data."""
    large = [each for each in _holders(body) if len(each["data"]) >= _BULK_FROM]
    if not large:
        return body, []

    def sized(each: Any) -> Any:
        is_large = any(each is other for other in large)
        return {**each, "data": len(each["data"])} if is_large else each

    light = sized(body) if large[0] is body else {**body, "chunks": [*map(sized, body["chunks"])]}
    return light, [each["data"] for each in large]


class _End:
    def __init__(
        self,
        unpack: Callable[[bytes], Any] = msgpack.unpackb,
        allocate: bulk.Allocate = bulk.plain_buffer,
    ) -> None:
        self._unpack = unpack
        self._allocate = allocate
        self.lane = bulk.Lane("")
        self._arriving: dict[str, tuple[object, deque[dict[str, Any]], Callable[[], None]]] = {}
        self.outbox: deque[bytes] = deque()
        self._decoder = frames.Decoder()
        self._session: str | None = None
        self._in_step = False
        self._sent = self._received = 0

    def _begin(self, session: str) -> None:
        self._session, self._sent, self._received = session, 0, 0
        self.outbox.clear()
        self.lane = bulk.Lane(session, self._allocate)
        self._arriving.clear()

    def _announced(self, body: Any) -> list[dict[str, Any]]:
        """Return the maps of `body` that have a size in the place of their data."""
        holders = [each for each in _holders(body) if type(each["data"]) is int]
        if not all(0 < holder["data"] <= frames.MAX_PAYLOAD for holder in holders):
            raise Violation("a message announces an impossible amount of data")
        return holders

    def _expect(self, id: str, holders: list[dict[str, Any]], then: Callable[[], None]) -> None:
        """Fill `holders` from the lane and call `then`, unless `id` leaves `_arriving` first."""
        self._arriving[id] = (key := object(), deque(holders), then)
        for holder in holders:
            self.lane.expect(holder["data"], functools.partial(self._fill, id, key))

    def _fill(self, id: str, key: object, data: memoryview) -> None:
        if id in self._arriving and self._arriving[id][0] is key:
            _, holders, then = self._arriving[id]
            holders.popleft()["data"] = data
            if not holders:
                del self._arriving[id]
                then()

    def _post(self, kind: int, *fields: object) -> None:
        self.outbox.append(frames.encode(msgpack.packb((kind, self._session, *fields))))

    def _post_numbered(self, kind: int, *fields: object) -> None:
        if self._in_step:
            self._post(kind, self._sent + 1, *fields)
            self._sent += 1

    def _messages(self, data: bytes | memoryview) -> list[tuple[Any, int]]:
        """Return each message with its size, and None wherever bytes were discarded."""
        try:
            return [
                (None, 0) if payload is None else (self._unpack(payload), len(payload))
                for payload in self._decoder.feed(data)
            ]
        except (ValueError, msgpack.UnpackException) as error:
            raise Violation(f"a frame is not valid msgpack: {error}") from None

    def _is_next(self, session: object, number: int) -> bool | None:
        """Return True for the next message, False for an old one, and None after a gap."""
        if not self._in_step or session != self._session or number <= self._received:
            return False
        if number > self._received + 1:
            return None
        self._received = number
        return True


class Caller(_End):
    """The host's end. Bytes to send gather in `outbox`, and are taken from its left.

    Attributes:
        waste: A running total, in bytes, of what was received and answered no request.
    """

    def __init__(self, unpack: Callable[[bytes], Any] = msgpack.unpackb) -> None:
        super().__init__(unpack)
        self._pending: dict[str, tuple[str, object]] = {}
        self._numbers: dict[str, int] = {}  # Of the pending requests, in this session.
        self._excused = 0  # Replies to cancelled requests that may yet come.
        self._has_lane = False
        self._completed: list[Reply] = []
        self.waste = self._pending_bytes = 0

    @property
    def abandoned(self) -> int:
        """At least how many of the lane's unsent bytes are of requests that have ended."""
        return sum(map(len, self.lane.outbox)) - self._pending_bytes

    def hello(self, session: str, epoch: str, body: object) -> None:
        """Start a session, or repeat its unanswered hello. `session` must never be reused later."""
        self._in_step = False
        self._begin(session)
        self._post(HELLO, VERSION, epoch, body)

    def disconnect(self) -> None:
        self._begin("")
        self._in_step, self._session = False, None
        self._decoder = frames.Decoder()

    def request(self, id: str, op: str, args: object) -> None:
        """Send a request now if there is a session, and again in each new one until answered.

        Raises ValueError or OverflowError for one that cannot be sent, session or no session.
        """
        light, data = _detach(args)
        size = len(msgpack.packb((REQUEST, id, op, light))) + sum(map(len, data))
        if size > _MAX_REQUEST:
            raise ValueError(f"a message of {size} bytes exceeds the limit of {_MAX_REQUEST}")
        self._pending[id] = (op, args)
        self._pending_bytes += sum(map(len, data))
        if self._in_step:
            self._send(id, op, args)

    def cancel(self, id: str) -> None:
        """Stop repeating a request, and stop the agent waiting on its behalf."""
        number = self._numbers.pop(id, 0)
        if id not in self._pending:
            return
        in_lane = self._end(id) * self._has_lane
        self._arriving.pop(id, None)
        if not self._in_step:
            return
        # A guest that does not read must not make the host hold requests that nobody wants.
        if not in_lane and (age := self._sent - number) < len(self.outbox):
            self.outbox[-1 - age] = frames.encode(
                msgpack.packb((CANCEL, self._session, number, id))
            )
        else:
            self._post_numbered(CANCEL, id)
            self._excused = min(self._excused + 1, MAX_PENDING)

    def receive(self, data: bytes) -> list[Welcome | Reply | OutOfStep]:
        events: list[Welcome | Reply | OutOfStep] = []
        discarded = self._decoder.discarded
        for message, size in self._messages(data):
            lost, waste = False, size + _FRAME_WASTE
            match message:
                case None:
                    lost = True
                case [int(kind), session, int(version), body] if kind == WELCOME:
                    if session == self._session and session and not self._in_step:
                        self._resume(version)
                        events.append(Welcome(version, body))
                case [int(kind), session, int(n), str(id), bool(ok), value] if kind == REPLY:
                    is_next = self._is_next(session, n)
                    lost = is_next is None
                    if is_next:
                        waste = self._accept(Reply(id, ok, value), size)
                        events += self.completed()
                case [int(kind), session] if kind == LOST:
                    lost = session == self._session
                case _:
                    raise Violation("a message has no known shape")
            if lost and self._in_step:
                self._in_step, self._session = False, None
                self._arriving.clear()
                events.append(OutOfStep())
                waste += _SESSION_WASTE
            self.waste += waste
        self.waste += self._decoder.discarded - discarded
        return events

    def completed(self) -> list[Reply]:
        """Return the replies whose data the lane has brought since the last call."""
        replies, self._completed = self._completed, []
        return replies

    def _accept(self, reply: Reply, size: int) -> int:
        """Take the next reply of the session, from a message of `size`. Return what it wasted."""

        def complete() -> None:
            del self._numbers[reply.id]
            self._end(reply.id)
            for holder in _holders(reply.value):
                if isinstance(holder["data"], memoryview):
                    holder["data"] = bytes(holder["data"])
            self._completed.append(reply)

        holders = self._announced(reply.value)
        if holders and (size > 2 * _BULK_FROM or self.lane.expecting > 4 * MAX_PENDING):
            raise Violation("it announces data in a large message, or far more than it sends")
        if reply.id in self._pending and reply.id not in self._arriving:
            self._expect(reply.id, holders, complete) if holders else complete()
            return 0
        for holder in holders:
            self.lane.expect(holder["data"], lambda _: None)
        if self._excused:
            self._excused -= 1
            return 0
        return size + _FRAME_WASTE + sum(holder["data"] for holder in holders)

    def _end(self, id: str) -> int:
        """Forget a pending request, and return the size of its large data."""
        size = sum(map(len, _detach(self._pending.pop(id)[1])[1]))
        self._pending_bytes -= size
        return size

    def _resume(self, version: int) -> None:
        self._in_step, self._has_lane = True, version >= _BULK_VERSION
        for id, (op, args) in self._pending.items():
            self._send(id, op, args)

    def _send(self, id: str, op: str, args: object) -> None:
        light, data = _detach(args) if self._has_lane else (args, [])
        self._post_numbered(REQUEST, id, op, light)
        self._numbers[id] = self._sent
        for each in data:
            self.lane.send(each)


class Responder(_End):
    """The agent's end. Bytes to send gather in `outbox`."""

    def __init__(self, allocate: bulk.Allocate = bulk.plain_buffer) -> None:
        super().__init__(allocate=allocate)
        self.epoch = ""
        self._completed: deque[Request] = deque()
        self._running: set[str] = set()
        self._answered: OrderedDict[str, tuple[bool, object]] = OrderedDict()
        self._old_sessions: deque[str | None] = deque(maxlen=64)

    def receive(self, data: bytes | memoryview) -> Iterator[Hello | Request | Cancel]:
        """Yield what to act on. A `Hello` needs a `welcome`; a `Request`, a `reply` or `drop`."""
        for message, _ in self._messages(data):
            if message is None:
                self._report_loss()
            elif message[0] == HELLO:
                yield from self._greet(message[1], message[3], message[4])
            elif is_next := self._is_next(message[1], message[2]):
                yield from self._take(message[0], *message[3:])
            elif is_next is None or not self._in_step:
                self._report_loss()

    def completed(self) -> Iterator[Request]:
        """Yield the requests whose data the lane has brought since the last call."""
        while self._completed:
            yield from self._admit(self._completed.popleft())

    def welcome(self, body: object) -> None:
        self._post(WELCOME, VERSION, body)

    def reply(self, id: str, ok: bool, value: object, *, remember: bool) -> None:
        """Answer a request. `remember` is for one that must not run again if it is repeated."""
        if id in self._running:
            self._post_reply(id, ok, value)
            self._running.remove(id)
            if remember:
                self._answered[id] = (ok, value)
                if len(self._answered) > MAX_PENDING:
                    self._answered.popitem(last=False)

    def drop(self, id: str) -> None:
        """Give up on a request that is safe to run again."""
        self._running.discard(id)

    def _report_loss(self) -> None:
        self._in_step = False
        if not self.outbox:
            self._post(LOST)

    def _greet(self, session: str, epoch: str, body: object) -> Iterator[Hello]:
        if session in self._old_sessions or (session == self._session and self._received):
            return
        if session != self._session:
            self._old_sessions.append(self._session)
            self._begin(session)
        self._in_step = True
        if new_epoch := epoch != self.epoch:
            self.epoch = epoch
            self._running.clear()
            self._answered.clear()
        yield Hello(new_epoch, body)

    def _take(self, kind: int, id: str, *rest: Any) -> Iterator[Request | Cancel]:
        if kind == CANCEL:
            self._arriving.pop(id, None)  # Or a later request could overtake it.
            yield Cancel(id)
            return
        request = Request(id, *rest)
        if holders := self._announced(request.args):
            self._expect(id, holders, lambda: self._completed.append(request))
        else:
            yield from self._admit(request)

    def _admit(self, request: Request) -> Iterator[Request]:
        if request.id in self._answered:
            self._post_reply(request.id, *self._answered[request.id])
        elif request.id not in self._running:
            self._running.add(request.id)
            yield request

    def _post_reply(self, id: str, ok: bool, value: object) -> None:
        if self._in_step:
            light, data = _detach(value)
            self._post_numbered(REPLY, id, ok, light)
            for each in data:
                self.lane.send(each)

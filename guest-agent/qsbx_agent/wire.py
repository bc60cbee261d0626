"""Requests and replies over a byte stream that breaks, with no I/O. See docs/protocol.md.

The host is the `Caller` and the agent the `Responder`. A session starts with a hello; after any
loss the caller starts another and repeats what is unanswered, and the responder makes sure that
nothing takes effect twice.
"""

from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import msgpack

from . import frames

VERSION = 2
CHUNK = 256 << 10  # The most data of one stream in a message, so that other streams get a turn.
STDIN_CHUNK = 64 << 10  # Smaller, as the agent holds it for as long as the process does not read.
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


class _End:
    def __init__(self, unpack: Callable[[bytes], Any] = msgpack.unpackb) -> None:
        self._unpack = unpack
        self.outbox: deque[bytes] = deque()
        self._decoder = frames.Decoder()
        self._session: str | None = None
        self._in_step = False
        self._sent = self._received = 0

    def _begin(self, session: str) -> None:
        self._session, self._sent, self._received = session, 0, 0
        self.outbox.clear()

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
        self.waste = 0

    def hello(self, session: str, epoch: str, body: object) -> None:
        """Start a session, or repeat its unanswered hello. `session` must never be reused later."""
        self._in_step = False
        self._begin(session)
        self._post(HELLO, VERSION, epoch, body)

    def disconnect(self) -> None:
        self._in_step, self._session = False, None
        self._decoder = frames.Decoder()
        self.outbox.clear()

    def request(self, id: str, op: str, args: object) -> None:
        """Send a request now if there is a session, and again in each new one until answered.

        Raises ValueError or OverflowError for one that cannot be sent, session or no session.
        """
        payload = msgpack.packb((REQUEST, self._session, self._sent + 1, id, op, args))
        if len(payload) > _MAX_REQUEST:
            raise ValueError(
                f"a message of {len(payload)} bytes exceeds the limit of {_MAX_REQUEST}"
            )
        if self._in_step:
            self.outbox.append(frames.encode(payload))
            self._numbers[id] = self._sent = self._sent + 1
        self._pending[id] = (op, args)

    def cancel(self, id: str) -> None:
        """Stop repeating a request, and stop the agent waiting on its behalf."""
        number = self._numbers.pop(id, 0)
        if self._pending.pop(id, None) is None or not self._in_step:
            return
        # A guest that does not read must not make the host hold requests that nobody wants.
        if (age := self._sent - number) < len(self.outbox):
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
                        self._resume()
                        events.append(Welcome(version, body))
                case [int(kind), session, int(n), str(id), bool(ok), value] if kind == REPLY:
                    is_next = self._is_next(session, n)
                    lost = is_next is None
                    if is_next and self._pending.pop(id, None) is not None:
                        del self._numbers[id]
                        events.append(Reply(id, ok, value))
                        waste = 0
                    elif is_next and self._excused:
                        self._excused, waste = self._excused - 1, 0
                case [int(kind), session] if kind == LOST:
                    lost = session == self._session
                case _:
                    raise Violation("a message has no known shape")
            if lost and self._in_step:
                self._in_step, self._session = False, None
                events.append(OutOfStep())
                waste += _SESSION_WASTE
            self.waste += waste
        self.waste += self._decoder.discarded - discarded
        return events

    def _resume(self) -> None:
        self._in_step = True
        for id, (op, args) in self._pending.items():
            self._post_numbered(REQUEST, id, op, args)
            self._numbers[id] = self._sent


class Responder(_End):
    """The agent's end. Bytes to send gather in `outbox`."""

    def __init__(self) -> None:
        super().__init__()
        self.epoch = ""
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
                yield from self._admit(message[0], *message[3:])
            elif is_next is None or not self._in_step:
                self._report_loss()

    def welcome(self, body: object) -> None:
        self._post(WELCOME, VERSION, body)

    def reply(self, id: str, ok: bool, value: object, *, remember: bool) -> None:
        """Answer a request. `remember` is for one that must not run again if it is repeated."""
        if id in self._running:
            self._post_numbered(REPLY, id, ok, value)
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

    def _admit(self, kind: int, id: str, *request: Any) -> Iterator[Request | Cancel]:
        if kind == CANCEL:
            yield Cancel(id)
        elif id in self._answered:
            self._post_numbered(REPLY, id, *self._answered[id])
        elif id not in self._running:
            self._running.add(id)
            yield Request(id, *request)

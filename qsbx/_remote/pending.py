"""A client's unanswered calls, and what a new connection does with each. No I/O."""

import itertools
from collections import deque
from collections.abc import Container

import attrs
import trio

from .._model.errors import Error
from . import messages


class Disconnected(Exception):
    """Contact was lost for good. Unless `sent`, the request never left."""

    def __init__(self, why: str, *, sent: bool) -> None:
        super().__init__(why)
        self.why, self.sent = why, sent


@attrs.define(eq=False)
class Call:
    """`outcome` is the server's message, or why there will be none."""

    number: int
    message: bytes
    repeatable: bool
    began: float
    sent: bool = False
    outcome: list[object] | Error | Disconnected | None = None
    done: trio.Event = attrs.Factory(trio.Event)


class PendingCalls:
    """The calls that await an answer, across connections.

    Attributes:
        waiting: The calls, by number.
        outbox: What is still to be sent, in order.
        streams: The numbers of the calls that opened a stream which is still wanted.
    """

    def __init__(self) -> None:
        self._numbers = itertools.count(1)
        self._session = ""
        self._inherited: tuple[str, object, Call] | None = None
        self.waiting: dict[int, Call] = {}
        self.streams: set[int] = set()
        self.outbox: deque[Call | bytes] = deque()

    def skip(self, numbers: int) -> None:
        """Leave out the first numbers, which the session has used already."""
        self._numbers = itertools.count(numbers + 1)

    def inherit(self, op: str, args: object, now: float) -> None:
        """Await a repeatable call that was sent under the next number. `add` gives it out, once."""
        call = self.add(op, args, repeatable=True, now=now)
        call.sent, self._inherited = True, (op, args, call)

    def add(self, op: str, args: object, *, repeatable: bool, now: float) -> Call:
        if self._inherited is not None and self._inherited[:2] == (op, args):
            call, self._inherited = self._inherited[2], None
            return call
        number = next(self._numbers)
        call = Call(number, messages.pack(messages.CALL, number, op, args), repeatable, now)
        self.waiting[number] = call
        self.outbox.append(call)
        return call

    def take(self) -> bytes | None:
        """Return the next message to send."""
        while self.outbox:
            if isinstance(item := self.outbox.popleft(), bytes):
                return item
            if item.number in self.waiting:
                item.sent = True
                return item.message
        return None

    def settle(self, number: int, outcome: list[object] | Error | Disconnected) -> None:
        if (call := self.waiting.pop(number, None)) is not None:
            call.outcome = outcome
            call.done.set()

    def give_up(self, why: str, *, began_before: float) -> None:
        """Fail the calls that have waited since before that time."""
        for call in [call for call in self.waiting.values() if call.began <= began_before]:
            self.settle(call.number, Disconnected(why, sent=call.sent))
        self.outbox = deque(each for each in self.outbox if isinstance(each, Call))

    def hello(self) -> list[int]:
        """Return the calls that are still wanted. The server cancels all others by itself."""
        self.outbox = deque(each for each in self.outbox if isinstance(each, Call))
        return sorted({*self.streams, *(n for n, call in self.waiting.items() if call.sent)})

    def resume(self, session: str, received: int, known: Container[int]) -> None:
        """Queue again what the server lacks, unless that could make it happen twice.

        Args:
            session: Differs from the last if the server has forgotten this client.
            received: The highest number that the server has seen in it.
            known: The calls that it is working on, or has kept the answer to.
        """
        forgotten, self._session = session != self._session, session
        cancels = [each for each in self.outbox if isinstance(each, bytes)]
        self.outbox.clear()
        for call in [call for call in self.waiting.values() if call.number not in known]:
            if call.sent and not call.repeatable and (forgotten or call.number <= received):
                self.settle(call.number, Disconnected("the server has no record of it", sent=True))
            else:
                self.outbox.append(call)
        self.outbox.extend(cancels)

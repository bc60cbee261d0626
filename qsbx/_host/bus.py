"""Handing events to subscribers, none of whom can hold up the host."""

import contextlib
import logging
from collections import deque
from collections.abc import Callable, Iterator

import trio

from .._model.events import Emit, Event, EventsLost, Progress
from .._model.transport import Items

_MAX_QUEUED = 4096  # For each subscriber. Beyond this its oldest events are dropped, and counted.

_log = logging.getLogger("qsbx")


class Bus:
    def __init__(self, record: Emit) -> None:
        self.listeners = [record]  # Each is called at once, and never raises.
        self._subscribers: set[Emit] = set()

    def emit(self, event: Event) -> None:
        for listener in self.listeners:
            listener(event)
        if isinstance(event, Progress) and not event.done:
            _log.info("%s: %s", event.task, event.step)
        for offer in self._subscribers:
            offer(event)

    @contextlib.contextmanager
    def subscribe(self, wants: Callable[[Event], bool]) -> Iterator[Items[Event]]:
        """Yield the events that `wants`, which must not raise, chooses."""
        queue: deque[Event] = deque(maxlen=_MAX_QUEUED)
        waiting = trio.lowlevel.ParkingLot()
        lost = 0

        def offer(event: Event) -> None:
            nonlocal lost
            if wants(event):
                lost += len(queue) == _MAX_QUEUED
                queue.append(event)
                waiting.unpark_all()

        async def take() -> Event:
            nonlocal lost
            await trio.lowlevel.checkpoint()
            while not queue:
                await waiting.park()
            count, lost = lost, 0
            return EventsLost(count=count) if count else queue.popleft()

        self._subscribers.add(offer)
        try:
            yield Items(take)
        finally:
            self._subscribers.remove(offer)

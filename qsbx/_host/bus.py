"""Handing events to subscribers, none of whom can hold up the host."""

import contextlib
import logging
from collections import deque
from collections.abc import Callable, Iterator

import trio

from .._model.events import Emit, Event, EventsLost, Progress

_MAX_QUEUED = 4096  # For each subscriber. Beyond this its oldest events are dropped, and counted.

_log = logging.getLogger("qsbx")


class Subscription:
    def __init__(self, wants: Callable[[Event], bool]) -> None:
        self._wants = wants
        self._queue: deque[Event] = deque(maxlen=_MAX_QUEUED)
        self._lost = 0
        self._arrived = trio.Event()

    def offer(self, event: Event) -> None:
        if self._wants(event):
            self._lost += len(self._queue) == _MAX_QUEUED
            self._queue.append(event)
            self._arrived.set()

    def __aiter__(self) -> "Subscription":
        return self

    async def __anext__(self) -> Event:
        await trio.lowlevel.checkpoint()
        while not self._queue:
            self._arrived = trio.Event()
            await self._arrived.wait()
        if self._lost:
            lost, self._lost = self._lost, 0
            return EventsLost(count=lost)
        return self._queue.popleft()


class Bus:
    def __init__(self, record: Emit) -> None:
        self.listeners = [record]  # Each is called at once, and never raises.
        self._subscriptions: set[Subscription] = set()

    def emit(self, event: Event) -> None:
        for listener in self.listeners:
            listener(event)
        if isinstance(event, Progress) and not event.done:
            _log.info("%s: %s", event.task, event.step)
        for subscription in self._subscriptions:
            subscription.offer(event)

    @contextlib.contextmanager
    def subscribe(self, wants: Callable[[Event], bool]) -> Iterator[Subscription]:
        """Yield the events that `wants`, which must not raise, chooses."""
        self._subscriptions.add(subscription := Subscription(wants))
        try:
            yield subscription
        finally:
            self._subscriptions.remove(subscription)

"""A readiness loop: descriptors, timers, and callbacks from other threads."""

import os
import select
import time
import traceback
from collections import deque
from collections.abc import Callable

Callback = Callable[[], object]

READ, WRITE, EDGE = select.EPOLLIN, select.EPOLLOUT, select.EPOLLET


class Timer:
    def __init__(self, timers: set["Timer"], delay: float, callback: Callback) -> None:
        self._timers = timers
        self.when = time.monotonic() + delay
        self.callback = callback
        timers.add(self)

    def cancel(self) -> None:
        self._timers.discard(self)


class Loop:
    def __init__(self) -> None:
        self._epoll = select.epoll()
        self._watched: dict[int, Callback] = {}
        self._fresh: set[int] = set()  # Watched since the last poll.
        self._timers: set[Timer] = set()
        self._is_hurried = False
        self._posted: deque[Callback] = deque()
        self._wakeup = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        self.watch(self._wakeup, READ, self._run_posted)

    def watch(self, fd: int, events: int, callback: Callback) -> None:
        """Call `callback` when `fd` may be ready. It must cope with a false alarm."""
        if fd not in self._watched:
            self._fresh.add(fd)
            self._epoll.register(fd, events)
        self._watched[fd] = callback

    def unwatch(self, fd: int) -> None:
        if self._watched.pop(fd, None) is not None:
            self._epoll.unregister(fd)

    def close(self, fd: int) -> None:
        self.unwatch(fd)
        os.close(fd)

    def later(self, delay: float, callback: Callback) -> Timer:
        return Timer(self._timers, delay, callback)

    def post(self, callback: Callback) -> None:
        """Have the loop's thread call `callback`. Any thread may do this."""
        self._posted.append(callback)
        os.eventfd_write(self._wakeup, 1)

    def hurry(self) -> None:
        """Have the next turn come without waiting for an event."""
        self._is_hurried = True

    def run(self, after_each_turn: Callback) -> None:
        while True:
            timeout = -1.0
            if self._is_hurried:
                timeout, self._is_hurried = 0, False
            elif self._timers:
                soonest = min(timer.when for timer in self._timers)
                timeout = min(max(0.0, soonest - time.monotonic()), 3600)
            self._fresh.clear()
            for fd, _ in self._epoll.poll(timeout, 64):
                # An event for a descriptor number that was just reused is stale. A FIFO
                # that is read before its writer has come would seem to have ended.
                if fd not in self._fresh and (callback := self._watched.get(fd)) is not None:
                    _guarded(callback)
            if self._timers:
                self._run_timers()
            after_each_turn()

    def _run_timers(self) -> None:
        now = time.monotonic()
        for timer in [timer for timer in self._timers if timer.when <= now]:
            if timer in self._timers:
                timer.cancel()
                _guarded(timer.callback)

    def _run_posted(self) -> None:
        os.eventfd_read(self._wakeup)
        while self._posted:
            _guarded(self._posted.popleft())


def _guarded(callback: Callback) -> None:
    # A fault in one callback goes to the console. It must not end every other command.
    try:
        callback()
    except Exception:
        traceback.print_exc()

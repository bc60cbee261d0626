"""Whether one sandbox is in use: by its callers, or by what goes on in its guest."""

import contextlib
import math
from collections.abc import Iterator

import trio

from .._channel.channel import Channel
from .._model.errors import Error
from .._model.guest import Status, Work

BUSY_SHARE = 0.15  # Of one core, averaged between two checks of the guest.
MAX_REASONS, _MAX_REASON = 8, 200
_LONGEST_TICK, _SHORTEST_TICK = 5.0, 0.25
_WORK_UNKNOWN = ("the guest has not said what its processes wait for",)


class Activity:
    def __init__(self) -> None:
        self._calls = self._waking = 0
        self._until_woken: trio.CancelScope | None = None
        self._last_use = trio.current_time()
        self._last_status: tuple[float, Status] | None = None
        self._busy_reasons: tuple[str, ...] = ()
        self._work: tuple[float, tuple[str, ...]] = (-math.inf, ())
        self._limits_changed = trio.Event()

    @property
    def has_calls(self) -> bool:
        return self._calls > 0

    @property
    def is_waking(self) -> bool:
        return self._waking > 0

    @property
    def unused_seconds(self) -> float:
        return 0 if self._calls else trio.current_time() - self._last_use

    def touch(self) -> None:
        self._last_use = trio.current_time()

    @contextlib.contextmanager
    def in_call(self) -> Iterator[None]:
        self._calls += 1
        try:
            yield
        finally:
            self._calls -= 1
            self.touch()

    @contextlib.contextmanager
    def waking(self) -> Iterator[None]:
        """Say, for the block, that a caller is waiting for the guest to run."""
        self._waking += 1
        if self._until_woken is not None:
            self._until_woken.cancel()
        try:
            yield
        finally:
            self._waking -= 1

    @contextlib.contextmanager
    def until_woken(self) -> Iterator[None]:
        """Cancel the block, which is a transition's, once a caller is `waking` the guest."""
        try:
            with trio.CancelScope() as self._until_woken:
                if self._waking:
                    self._until_woken.cancel()
                yield
        finally:
            self._until_woken = None

    def note_new_limits(self) -> None:
        self.touch()
        self._limits_changed.set()

    async def wait_for_next_check(self, shortest_limit: float) -> None:
        self._limits_changed = trio.Event()
        with trio.move_on_after(min(_LONGEST_TICK, max(_SHORTEST_TICK, shortest_limit / 4))):
            await self._limits_changed.wait()

    def observe(self, status: Status | None) -> bool:
        """Record the guest's status. Return whether there was an earlier one to compare it with."""
        now, last = trio.current_time(), self._last_status
        self._last_status, self._busy_reasons = None, ()
        if status is None:
            return False
        then, before = last or (now, status)
        used = status.cpu_seconds - before.cpu_seconds
        signs = {
            "a process was spawned with keep_awake": status.keep_awake,
            "it is using CPU": used > BUSY_SHARE * max(now - then, _SHORTEST_TICK),
            "a command is printing": status.output != before.output,
        }
        self._last_status, self._busy_reasons = (now, status), tuple(filter(signs.get, signs))
        if self._busy_reasons:
            self.touch()
        return last is not None

    async def kept_awake_by(self, channel: Channel, seconds: float) -> tuple[str, ...]:
        """Say what keeps a running guest from being idle. It is asked at most once in a tick."""
        if trio.current_time() - self._work[0] > _LONGEST_TICK:
            self._work = trio.current_time(), await pending_work(channel, seconds)
        calls = "a call is waiting for it" if self._calls == 1 else "calls are waiting for it"
        return (*[calls] * self.has_calls, *self._busy_reasons, *self._work[1])


async def pending_work(channel: Channel, seconds: float) -> tuple[str, ...]:
    """Ask a running guest for work that uses no CPU now, but that a sleep would delay."""
    if channel.agent.version < 2:
        return ()
    with trio.move_on_after(seconds), contextlib.suppress(Error, OSError):
        found = await channel.call("work", {}, Work, own=True)
        return tuple(reason[:_MAX_REASON] for reason in found.reasons[:MAX_REASONS])
    return _WORK_UNKNOWN

"""A token bucket, for limits on rates."""

from collections.abc import Callable

import trio


class Bucket:
    """Allows `rate` units a second, and `burst` or else `rate` at once. A rate of 0 is no limit."""

    def __init__(
        self, rate: int, burst: int = 0, clock: Callable[[], float] = trio.current_time
    ) -> None:
        self.rate, self._burst, self._clock = rate, burst or rate, clock
        self._level, self._filled_at = float(self._burst), clock()

    def take(self) -> bool:
        """Use one unit, if there is one."""
        self._fill()
        if self._level < 1:
            return not self.rate
        self._level -= 1
        return True

    @property
    def delay(self) -> float:
        """For how many seconds it is overdrawn."""
        self._fill()
        return max(0, -self._level / self.rate) if self.rate else 0

    async def spend(self, units: int) -> None:
        """Use `units`, and wait if that overdraws the bucket."""
        if self.rate:
            self._fill()
            self._level -= units
            if self._level < 0:
                await trio.sleep(-self._level / self.rate)

    def _fill(self) -> None:
        now = self._clock()
        self._level = min(self._burst, self._level + (now - self._filled_at) * self.rate)
        self._filled_at = now

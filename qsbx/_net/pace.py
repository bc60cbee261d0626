"""A token bucket, for limits on rates."""

import trio


class Bucket:
    """Allows `rate` units a second, and one second's worth at once. A rate of 0 is no limit."""

    def __init__(self, rate: int) -> None:
        self.rate = rate
        self._level = float(rate)
        self._filled_at = trio.current_time()

    def take(self) -> bool:
        """Use one unit, if there is one."""
        self._fill()
        if self._level < 1:
            return not self.rate
        self._level -= 1
        return True

    async def spend(self, units: int) -> None:
        """Use `units`, and wait if that overdraws the bucket."""
        if self.rate:
            self._fill()
            self._level -= units
            if self._level < 0:
                await trio.sleep(-self._level / self.rate)

    def _fill(self) -> None:
        now = trio.current_time()
        self._level = min(self.rate, self._level + (now - self._filled_at) * self.rate)
        self._filled_at = now

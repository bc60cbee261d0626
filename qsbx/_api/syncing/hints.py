"""The paths that may have changed, and when to look at each.

A hint is a path, and whether to look at the guest's side even if the host's is as it was.
"""

import math
import os

import trio

from qsbx_agent import inotify, syncing

Paths = dict[bytes, bool]

_LATER_SECONDS, _LONGEST_HOLD = 0.5, 10.0
_REMOVAL = inotify.DELETE | inotify.MOVED_FROM
_UNFINISHED = (inotify.CREATE, inotify.MODIFY)
_MAX_HINTS, _LONGEST_HINT = 65536, 1024  # Beyond either, everything is looked at.


class Hints:
    def __init__(self) -> None:
        self._now: Paths = {}
        self._later: Paths = {}
        self._removed: Paths = {}
        self._later_at = self._removed_at = self._held_until = math.inf
        self._nudged = trio.Event()

    def __bool__(self) -> bool:
        return bool(self._now or self._later or self._removed)

    def add(self, paths: Paths, *, later: bool = False) -> None:
        hints = self._later if later else self._now
        for path, asks_guest in paths.items():
            hints[path] = asks_guest or hints.get(path, False)
        if later and paths:
            self._later_at = min(self._later_at, trio.current_time() + _LATER_SECONDS)
        if len(self._now) + len(self._later) + len(self._removed) > _MAX_HINTS:
            self._now = {b"": any(self.take(everything=True).values())}
        self._nudged.set()

    def add_event(self, mask: int, path: bytes, *, is_guests: bool) -> None:
        """A file is given time to be finished, unless it has been closed.

        A guest's removals wait until they stop, in case they end with the whole folder's.
        """
        path = b"" if len(path) > _LONGEST_HINT else path
        if is_guests and mask & _REMOVAL:
            now, self._removed[path] = trio.current_time(), True
            self._held_until = min(self._held_until, now + _LONGEST_HOLD)
            self._removed_at = min(self._held_until, now + _LATER_SECONDS)
            self.add({})
        else:
            self.add({path: is_guests}, later=mask in _UNFINISHED)

    def take(self, *, everything: bool) -> Paths:
        taken, self._now, now = self._now, {}, trio.current_time()
        if everything or self._removed_at <= now:
            taken, self._removed = taken | self._removed, {}
            self._removed_at = self._held_until = math.inf
        is_later = everything or self._later_at <= now
        for path in [*self._later] if is_later else self._later.keys() & taken.keys():
            taken[path] = self._later.pop(path) or taken.get(path, False)
        if not self._later:
            self._later_at = math.inf
        return taken

    async def wait(self, deadline: float) -> None:
        """Wait until some are due, or until `deadline`."""
        await trio.lowlevel.checkpoint()
        while not self._now:
            self._nudged = trio.Event()
            with trio.move_on_at(min(deadline, self._later_at, self._removed_at)) as waiting:
                await self._nudged.wait()
            if waiting.cancelled_caught:
                return


class LocalWatch:
    """Gives hints about the host's folder. Where the kernel cannot tell of changes, it `polls`."""

    def __init__(self, hints: Hints) -> None:
        self._hints = hints
        self._watches: inotify.Watches | None = None
        self._devices: set[int] = set()
        self.polls = False
        try:
            self._watches = inotify.Watches()
        except OSError:  # This user has all that the kernel allows.
            self.polls = True

    def close(self) -> None:
        if self._watches is not None:
            self._watches.close()

    def add(self, folder: int, path: bytes) -> None:
        """For any thread."""
        try:
            if self._watches is not None:
                self._watches.add(folder, path)
            if (device := os.fstat(folder).st_dev) not in self._devices:
                self._devices.add(device)
                self.polls |= syncing.is_shared(folder)
        except OSError:
            self.polls = True

    def drain(self) -> None:
        is_all = False
        while self._watches is not None and not is_all:
            events, is_all = self._watches.read()
            for mask, _, path in events:
                self._hints.add_event(mask, path, is_guests=False)

    async def listen(self) -> None:
        while self._watches is not None:
            await trio.lowlevel.wait_readable(self._watches.fd)
            self.drain()

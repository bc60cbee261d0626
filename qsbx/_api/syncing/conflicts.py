"""The list of a sync's conflicts."""

import os
from collections import deque

import trio

from ..._model.syncing import Conflict
from ..link import guest_text
from .ignoring import CONFLICT

MAX_CONFLICTS = 10_000
_BOTH = "both sides changed it"
_ONE_DELETED = "one side changed it and the other deleted it, so it was kept"


class Conflicts:
    """One that has a copy lasts as long as that does. Any other lasts until the path next moves."""

    def __init__(self) -> None:
        self._listed: dict[bytes, Conflict] = {}
        self._retried: set[bytes] = set()
        self.unreported: deque[Conflict] = deque(maxlen=MAX_CONFLICTS)
        self.added = trio.Event()

    def all(self) -> list[Conflict]:
        return sorted(self._listed.copy().values(), key=lambda each: (each.path, each.copy or ""))

    def begin_retry(self) -> list[bytes]:
        """Return the paths that differ. Those that are not added again go at `end_retry`."""
        self._retried = {path for path, each in self._listed.items() if each.differs}
        return [*self._retried]

    def end_retry(self) -> None:
        while self._retried:
            self._listed.pop(self._retried.pop(), None)

    def add(self, path: bytes, reason: str) -> None:
        self._add(path, Conflict(path=guest_text(path) or ".", reason=reason, differs=True))

    def add_error(self, path: bytes, error: int, *, is_guests: bool) -> None:
        why = os.strerror(error) if 0 < error < 4096 else "it failed"
        self.add(path, f"{'in the guest' if is_guests else 'on the host'}: {why}")

    def add_deletion(self, path: bytes) -> None:
        self._add(path, Conflict(path=guest_text(path), reason=_ONE_DELETED))

    def settle(self, path: bytes, *, exists: bool, has_moved: bool) -> None:
        """Note that nothing is left to do about a path."""
        folder, _, name = path.rpartition(b"/")
        if exists and CONFLICT.search(name):
            original = guest_text(os.path.join(folder, CONFLICT.sub(b"", name)))
            self._add(path, Conflict(path=original, reason=_BOTH, copy=guest_text(path)))
        elif (old := self._listed.get(path)) and (has_moved or not exists or old.differs):
            del self._listed[path]

    def _add(self, key: bytes, conflict: Conflict) -> None:
        self._retried.discard(key)
        has_room = key in self._listed or len(self._listed) < MAX_CONFLICTS
        if has_room and self._listed.get(key) != conflict:
            self._listed[key] = conflict
            self.unreported.append(conflict)
            self.added.set()

"""Telling, with no reading, that two files of one name, size and time have the same contents.

Sizes and times alone are not enough: a copy keeps them, and archives give all files one date. But
nothing can set a file's `ctime`. So after a folder is copied, the guest remembers which of the
caller's folders it was, and a time by each side's clock. Files that neither side has changed since
are known to be the same. Any others are compared by their digests.
"""

import hashlib
import os
from collections.abc import Callable

from qsbx_agent.scanning import PAIRING

from .sides import Entry, Folder


class Pairing:
    """`scope` tells apart the copies that leave out different files."""

    def __init__(self, scope: str, *, is_upload: bool) -> None:
        self._prefix = f"{os.uname().nodename}\0{scope}\0".encode(errors="surrogateescape")
        self._is_upload = is_upload
        self._has_scope = bool(scope)

    def name_of(self, path: bytes, local: Entry) -> bytes:
        """Return what the guest knows a folder as. It learns nothing of the folder from this."""
        place = path * self._has_scope  # What patterns leave out depends on it.
        return hashlib.sha256(self._prefix + repr((local.identity, place)).encode()).digest()[:16]

    def test_for(
        self, path: bytes, source: Folder, target: Folder | None
    ) -> Callable[[Entry, Entry], bool]:
        """Return a test of whether a file of `source` and one of `target` are as they were."""
        source_time = target_time = 0
        if target is not None:
            local, guest = (source, target) if self._is_upload else (target, source)
            for name, *times in PAIRING.iter_unpack(guest.pairings):
                if name == self.name_of(path, local.own):
                    source_time, target_time = times if self._is_upload else times[::-1]
        return lambda one, other: 0 < one.ctime < source_time and 0 < other.ctime < target_time

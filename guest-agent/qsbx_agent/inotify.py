"""The kernel's reports of changes in some folders of a tree. The host uses this too."""

import contextlib
import os
import re
import struct
import threading
from typing import NamedTuple

from . import linux

MODIFY, ATTRIB, CLOSE_WRITE, MOVED_FROM, MOVED_TO, CREATE, DELETE = 2, 4, 8, 64, 128, 256, 512
OVERFLOW, IS_FOLDER = 0x4000, 0x40000000
_DELETE_SELF, _MOVE_SELF, _IGNORED = 0x400, 0x800, 0x8000
_ONLY_FOLDER, _NOT_UNLINKED = 1 << 24, 1 << 26
GONE = _DELETE_SELF | _MOVE_SELF | _IGNORED
_CONTENTS = MODIFY | ATTRIB | CLOSE_WRITE | MOVED_FROM | MOVED_TO | CREATE | DELETE

TEMPORARY = re.compile(rb"\.qsbx-[0-9a-f]+")  # The names under which qsbx prepares files.
_NAMELESS = re.compile(rb"#\d+\Z")  # How the kernel names a file that has no name yet.
_HEADER = struct.Struct("iIII")
_READ_SIZE, _LONGEST_EVENT = 64 << 10, _HEADER.size + 256


class Event(NamedTuple):
    """The halves of a rename share a `cookie`. `path` is b"" for the top, and for an overflow."""

    mask: int
    cookie: int
    path: bytes


class Watches:
    """Any thread may use it."""

    def __init__(self) -> None:
        self.fd = linux.inotify_open()
        self._folders: dict[int, bytes] = {}
        self._lock = threading.Lock()
        # The last temporary name that a file left, with the rename's cookie and where it led.
        self._left, self._placed = b"", Event(0, 0, b"")

    def close(self) -> None:
        with self._lock:
            os.close(self.fd)
            self.fd = -1

    def add(self, folder: int, path: bytes, *, contents: bool = True) -> None:
        """Watch an open folder, which is at `path` in the tree."""
        mask = _CONTENTS * contents | _DELETE_SELF | _MOVE_SELF | _ONLY_FOLDER | _NOT_UNLINKED
        with self._lock:
            self._folders[linux.inotify_add(self.fd, b"/proc/self/fd/%d" % folder, mask)] = path

    def read(self) -> tuple[list[Event], bool]:
        """Return some events without waiting, and whether they are all that there were."""
        raw, data, offset = [], b"", 0
        with self._lock:
            with contextlib.suppress(BlockingIOError):
                data = os.read(self.fd, _READ_SIZE)
            while offset < len(data):
                number, mask, cookie, size = _HEADER.unpack_from(data, offset)
                offset += _HEADER.size + size
                raw.append((number, mask, cookie, data[offset - size : offset].rstrip(b"\0")))
            events, arrivals = [], {each[2]: each for each in raw if each[1] & MOVED_TO}
            for number, mask, cookie, name in raw:
                if (path := self._path_of(number, mask, name)) is not None:
                    events.append(Event(mask, cookie, path))
                    if mask & MOVED_FROM and mask & IS_FOLDER:
                        to = arrivals.get(cookie)
                        self._move(path, self._path_of(to[0], to[1], to[3]) if to else None)
                if mask & (MOVED_FROM | MOVED_TO):
                    self._mend_exchange(events, Event(mask, cookie, path or b""), name)
        return events, len(data) + _LONGEST_EVENT <= _READ_SIZE

    def _mend_exchange(self, events: list[Event], half: Event, name: bytes) -> None:
        """An exchange with a temporary name is two renames, which would end on a removal."""
        if half.mask & MOVED_FROM:
            if TEMPORARY.fullmatch(name):
                self._left, self._placed = name, half
        elif half.cookie == self._placed.cookie:
            self._placed = half
        elif name == self._left and self._placed.path:
            if events and events[-1].cookie == half.cookie:
                events.pop()
            else:  # The removal was in the last read.
                events.append(self._placed)

    def _path_of(self, number: int, mask: int, name: bytes) -> bytes | None:
        if mask & OVERFLOW:
            return b""
        folder = self._folders.pop(number, None) if mask & _IGNORED else self._folders.get(number)
        if not name:  # Any folder's own events but the top's are reported by its parent too.
            return b"" if folder == b"" and mask & GONE else None
        if (
            folder is None
            or TEMPORARY.fullmatch(name)
            or (mask == ATTRIB and _NAMELESS.match(name))
        ):
            return None
        return os.path.join(folder, name)

    def _move(self, old: bytes, new: bytes | None) -> None:
        """Follow a folder that was renamed, or stop watching one that has left the tree."""
        for number, path in list(self._folders.items()):
            if path == old or path.startswith(old + b"/"):
                if new:
                    self._folders[number] = new + path[len(old) :]
                else:
                    del self._folders[number]
                    linux.libc.inotify_rm_watch(self.fd, number)

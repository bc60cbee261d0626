"""Appending to one chain: rotation, and taking over from another process. All calls block."""

import contextlib
import fcntl
import os
import time
from collections.abc import Mapping
from pathlib import Path

import attrs

from .._linux import closing
from .._model.units import MiB
from .._store import files
from . import folder, lines
from .folder import Head, Tip
from .syslog import Syslog


@attrs.frozen
class Rotation:
    """A lane keeps `segments` files, and starts a new one when the last has `segment_bytes`."""

    segment_bytes: int = 4 * MiB  # Small enough to read in one go, on taking a chain over.
    segments: int = 16


class Chain:
    """One chain's writer. It holds no descriptor between calls, and others may write meanwhile."""

    def __init__(self, path: Path, rotation: Rotation, syslog: Syslog | None) -> None:
        self.id = path.name
        self.head = Head()
        self._path = path
        self._prefix = f"{path}/"
        self._rotation = rotation
        self._syslog = syslog
        self._stored: bytes | None = None  # The head as this left it; None to look afresh.
        self._sizes = dict.fromkeys(folder.LANES, 0)

    def append(
        self, lane: str, type: str, at: float, data: Mapping[str, object], *, name: str, wait: bool
    ) -> None:
        """Add an entry, or raise OSError or TooNew and leave no part of it.

        Args:
            name: The sandbox's name, or "" to keep the one it has.
            wait: Whether to wait a moment for another process that holds the lock.
        """
        seconds = folder.LOCK_SECONDS if wait else 0
        with closing(self._open_head()) as fd, folder.locked(fd, fcntl.LOCK_EX, seconds):
            stored = os.pread(fd, folder.HEAD_BYTES, 0)
            known, self._stored = self._stored, None
            if stored != known or self._size(lane) != self._sizes[lane]:
                self._take_over(fd, stored)
            if name and name != self.head.name:
                self.head = attrs.evolve(self.head, name=name)
            if self._sizes[lane] >= self._rotation.segment_bytes:
                self._rotate(fd, lane)
            self._add(lane, type, at, data)
            with contextlib.suppress(OSError):  # The entry stands: a head may lag.
                self._stored = self._save_head(fd)

    def _open_head(self) -> int:
        try:
            return os.open(self._prefix + folder.HEAD, os.O_RDWR)
        except FileNotFoundError:
            self._path.parent.mkdir(0o700, exist_ok=True)
            self._path.mkdir(0o700, exist_ok=True)
            return os.open(self._prefix + folder.HEAD, os.O_RDWR | os.O_CREAT, 0o600)

    def _save_head(self, fd: int) -> bytes:
        files.write_at(fd, stored := self.head.to_bytes(), 0)
        return stored

    def _segment(self, lane: str) -> str:
        return self._prefix + folder.segment_name(lane, self.head.tip(lane).segment)

    def _size(self, lane: str) -> int:
        try:
            return os.stat(self._segment(lane)).st_size
        except FileNotFoundError:
            return 0

    def _add(
        self, lane: str, type: str, at: float, data: Mapping[str, object], before: bytes = b""
    ) -> None:
        last, tip = self.head.last, self.head.tip(lane)
        line, hash = lines.seal(
            {"chain": self.id, "seq": last.seq + 1, "at": float(at), "type": type, "data": data}
            | {"prev_main": self.head.main.hash, "prev_guest": self.head.guest.hash}
        )
        with closing(os.open(self._segment(lane), os.O_WRONLY | os.O_CREAT, 0o600)) as fd:
            try:
                files.write_at(fd, before + line, self._sizes[lane])
            except OSError:
                os.ftruncate(fd, self._sizes[lane])
                raise
        self._sizes[lane] += len(before) + len(line)
        self.head = self.head.moved(lane, Tip(tip.segment, last.seq + 1, hash))
        if self._syslog is not None:
            self._syslog.send(self.id, self.head.last, line.rstrip())

    def _rotate(self, fd: int, lane: str) -> None:
        tip = self.head.tip(lane)
        number = tip.segment + 1
        oldest = max(1, number - self._rotation.segments + 1)
        self.head = self.head.moved(lane, attrs.evolve(tip, segment=number))
        self._sizes[lane] = 0
        # The chain says what is to go before it goes, so a crash never looks like a deletion.
        self._add(lane, lines.ROTATED, time.time(), {"segment": number, "oldest": oldest})
        self._save_head(fd)
        for old in folder.segments(self._path, lane):
            if old < oldest:
                (self._path / folder.segment_name(lane, old)).unlink(missing_ok=True)

    def _take_over(self, fd: int, stored: bytes) -> None:
        """Find where each lane ends, and record any damage there."""
        was_written, head_is_whole = self.head.last.seq > 0, True
        try:
            # An older head than this process has seen is one that lags, or was put back.
            if (found := folder.parse_head(stored)).last.seq >= self.head.last.seq:
                self.head = found
        except lines.TooNew:
            raise
        except ValueError:
            head_is_whole = False
        torn = {lane: self._find_end(lane) for lane in folder.LANES}
        for lane, rest in torn.items():
            if rest:
                data = {"bytes": len(rest), "sha256": lines.digest(rest)}
                self._add(lane, lines.TORN, time.time(), data, before=lines.TORN_MARK)
        if not head_is_whole and (was_written or self.head.last.seq):
            what = "the head was missing or damaged, so entries before this may have been cut off"
            self._add(folder.MAIN, lines.DAMAGED, time.time(), {"what": what})
        self._save_head(fd)

    def _find_end(self, lane: str) -> bytes:
        """Move the lane's tip to its last entry, and return the unfinished line after it, if any.

        A tip never moves back: if entries were cut off, the next one links to them and shows it.
        """
        tip, content = self.head.tip(lane), b""
        for number in reversed(folder.segments(self._path, lane)):
            if number < tip.segment:
                break
            # An empty segment is a rotation that did not happen, and will be tried again.
            if content := (self._path / folder.segment_name(lane, number)).read_bytes():
                tip = attrs.evolve(tip, segment=number)
                break
        *whole, rest = content.split(b"\n")
        for line in reversed(whole):
            with contextlib.suppress(ValueError):
                if (entry := lines.parse(line + b"\n")).seq > tip.seq:
                    tip = Tip(tip.segment, entry.seq, entry.hash)
                break
        self.head = self.head.moved(lane, tip)
        self._sizes[lane] = len(content)
        return rest

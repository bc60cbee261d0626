"""The files of one chain: numbered segments in two lanes, and a head. All calls block.

A chain's entries share one sequence, but those that a guest causes lie in a lane of their own and
rotate on their own, so no number of them displaces what callers did. The head says where each
lane ends, which shows when the end is cut off. It is also the chain's lock.
"""

import contextlib
import errno
import fcntl
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path

import attrs

from .._linux import closing
from .._model import codec
from .._model.errors import NotFound
from .._model.names import check_name
from . import lines

MAIN, GUEST = LANES = ("main", "guest")
HEAD = "head"
OWNERS_PREFIX = "host-"  # Of the chain for what concerns no one sandbox.

# One sector, overwritten in place: that needs no free space, and a power cut does not tear it.
HEAD_BYTES = 512
# The lock is held for microseconds. A process that holds it this long has been stopped.
LOCK_SECONDS = 0.5

_SEGMENT = re.compile(r"(main|guest)-([0-9]{6}|[1-9][0-9]{6,11})\.jsonl")


@attrs.frozen
class Tip:
    """The last entry of a lane, and the segment that takes the next."""

    segment: int = 1
    seq: int = 0
    hash: str = lines.NO_HASH


@attrs.frozen
class Head:
    """The head file: the sandbox's name, and where each lane ends."""

    name: str = ""
    main: Tip = Tip()
    guest: Tip = Tip()

    def tip(self, lane: str) -> Tip:
        return self.guest if lane == GUEST else self.main

    def moved(self, lane: str, tip: Tip) -> "Head":
        return attrs.evolve(self, guest=tip) if lane == GUEST else attrs.evolve(self, main=tip)

    @property
    def last(self) -> Tip:
        return self.guest if self.guest.seq > self.main.seq else self.main

    def to_bytes(self) -> bytes:
        return lines.seal(attrs.asdict(self))[0].ljust(HEAD_BYTES)


def parse_head(stored: bytes) -> Head:
    """Raise ValueError unless `stored` is a whole head."""
    return codec.load(Head, lines.unseal(stored.rstrip(b" ")))


def name_in(stored: bytes) -> str:
    try:
        return parse_head(stored).name
    except ValueError:
        return ""


def peek_head(folder: Path) -> bytes:
    """Return the stored head, without the lock."""
    try:
        with open(folder / HEAD, "rb", buffering=0) as file:
            return file.read(HEAD_BYTES)
    except FileNotFoundError:
        return b""


def segment_name(lane: str, number: int) -> str:
    return f"{lane}-{number:06}.jsonl"


def segments(folder: Path, lane: str) -> list[int]:
    matches = map(_SEGMENT.fullmatch, os.listdir(folder))
    return sorted(int(match[2]) for match in matches if match and match[1] == lane)


@contextlib.contextmanager
def locked(fd: int, mode: int, seconds: float = LOCK_SECONDS) -> Iterator[None]:
    """Hold the lock on an open head, or raise OSError after `seconds`."""
    deadline = time.monotonic() + seconds
    while True:
        try:
            fcntl.flock(fd, mode | fcntl.LOCK_NB)
            break
        except BlockingIOError:
            if time.monotonic() >= deadline:
                raise OSError(errno.EBUSY, "another process keeps the audit log locked") from None
            time.sleep(0.0005)
    try:
        yield
    finally:
        fcntl.flock(fd, fcntl.LOCK_UN)  # Closing would not do, if a fork has a copy.


@contextlib.contextmanager
def without_writers(folder: Path) -> Iterator[bytes]:
    """Keep writers out during a short block, and yield the stored head."""
    try:
        fd = os.open(folder / HEAD, os.O_RDONLY)
    except FileNotFoundError:
        yield b""
        return
    with closing(fd), locked(fd, fcntl.LOCK_SH):
        yield os.pread(fd, HEAD_BYTES + 1, 0)


def matching(root: Path, key: str | None) -> list[Path]:
    """Return the folder of the chain `key`, else of each that had that name; for None, all."""
    if key is not None and (root / check_name(key, "sandbox")).is_dir():
        return [root / key]
    try:
        with os.scandir(root) as listing:
            found = sorted(root / each.name for each in listing if each.is_dir())
    except FileNotFoundError:
        return []
    return found if key is None else [each for each in found if _is_named(each, key)]


def find(root: Path, key: str | None) -> list[Path]:
    """Like `matching`, but raise NotFound for a key that matches nothing."""
    if not (found := matching(root, key)) and key is not None:
        raise NotFound(
            f"there is no audit log for a sandbox with the name or id {key!r}",
            hint="`qsbx audit --verify` lists the logs of this home",
        )
    return found


def _is_named(folder: Path, name: str) -> bool:
    # Only the start is compared, which is the same in a head that is being written or is damaged.
    return f'"name":"{name}"'.encode() in peek_head(folder)

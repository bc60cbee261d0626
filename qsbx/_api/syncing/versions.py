"""What is known of each path, and deciding from that what to do about it. No I/O."""

import enum
import stat
import struct
from collections.abc import Iterator
from typing import NamedTuple

import attrs

from qsbx_agent.syncing import new_digest

from ..._model.errors import LimitExceeded
from ..listing import MAX_ENTRIES, MAX_PATH_BYTES
from ..trees.sides import Entry

MAX_PAST = 1024  # Versions of one path. The first is kept, and the latest.
VERSION = struct.Struct("<IQ?32s")
KEY_SIZE = 8

Mark = tuple[int, int, int, int, int]
"""What changes whenever a file does: its mode, size, mtime, inode and ctime."""


class Version(NamedTuple):
    """A file has no `digest` until it is read, which can wait if its size tells it from others."""

    kind: int
    size: int = 0
    is_executable: bool = False
    digest: bytes = b""

    def key(self) -> bytes:
        return new_digest(VERSION.pack(*self)).digest()[:KEY_SIZE]


FOLDER = Version(stat.S_IFDIR, digest=bytes(32))


def version_of(entry: Entry) -> Version:
    if entry.kind == stat.S_IFREG:
        return Version(entry.kind, entry.size, bool(entry.mode & stat.S_IXUSR))
    if entry.kind == stat.S_IFLNK:
        return Version(entry.kind, digest=new_digest(entry.target).digest())
    return FOLDER


def mark_of(entry: Entry) -> Mark:
    return entry.mode, entry.size, entry.mtime, entry.inode, entry.ctime


class Seen(NamedTuple):
    """A side's entry. Unless `is_settled` it was so new that it may change and keep its mark."""

    mark: Mark
    version: Version
    is_settled: bool


@attrs.define
class Known:
    """One path.

    Attributes:
        agreed: What both sides last had.
        is_sure: Whether the guest has gone on from there. After a restore it may have gone back.
        past: The keys of the versions that have been on the host, or been kept as copies.
    """

    agreed: Version | None = None
    is_sure: bool = True
    past: bytes = b""
    local: Seen | None = None
    guest: Seen | None = None

    def remember(self, version: Version | None) -> None:
        if version is not None and version.digest and (key := version.key()) not in self.past:
            later = self.past[KEY_SIZE:][(2 - MAX_PAST) * KEY_SIZE :]
            self.past = self.past[:KEY_SIZE] + later + key

    def agree(self, version: Version | None) -> None:
        self.agreed, self.is_sure = version, True
        self.remember(version)

    @property
    def is_gone(self) -> bool:
        return self.is_sure and not (self.agreed or self.local or self.guest)


class Action(enum.Enum):
    AGREE = enum.auto()
    LEAVE = enum.auto()
    SEND = enum.auto()  # Make the guest's like the host's, which may be to remove it.
    FETCH = enum.auto()
    KEEP_BOTH = enum.auto()  # Send, and keep the guest's under another name.


def decide(known: Known, local: Version | None, guest: Version | None, write_back: bool) -> Action:
    """No version is replaced unless it is the agreed one, or the guest's and from the past."""
    if local == guest:
        return Action.AGREE
    if guest is None and (local != known.agreed or not known.is_sure):
        return Action.SEND
    if guest == known.agreed if known.is_sure else guest and guest.key() in known.past:
        return Action.SEND
    if local is None or (known.is_sure and local == known.agreed):
        return Action.FETCH if write_back else Action.LEAVE
    # With one version in all its past, the guest's is an edit of that, unless a crash emptied it.
    is_an_edit = local == known.agreed and len(known.past) == KEY_SIZE and guest and guest.size
    return Action.LEAVE if is_an_edit and not write_back else Action.KEEP_BOTH


class Ledger:
    """What is known of all paths, by folder.

    Attributes:
        unsettled: The host's marks of paths that polling has found, and that could not be settled.
    """

    def __init__(self) -> None:
        self.unsettled: dict[bytes, Mark | None] = {}
        self._folders: dict[bytes, dict[bytes, Known]] = {}
        self._count = self._bytes = 0

    def get(self, path: bytes) -> Known | None:
        folder, _, name = path.rpartition(b"/")
        return self.within(folder).get(name)

    def within(self, folder: bytes) -> dict[bytes, Known]:
        return self._folders.get(folder) or {}

    def add(self, path: bytes, known: Known) -> None:
        folder, _, name = path.rpartition(b"/")
        if name not in (entries := self._folders.setdefault(folder, {})):
            self._count, self._bytes = self._count + 1, self._bytes + len(path)
        entries[name] = known
        if self._count > MAX_ENTRIES or self._bytes > MAX_PATH_BYTES:
            self._forget_the_gone()

    def items(self) -> Iterator[tuple[bytes, Known]]:
        for folder, entries in self._folders.items():
            prefix = folder and folder + b"/"
            yield from ((prefix + name, known) for name, known in entries.items())

    def doubt(self, *, marks_too: bool) -> None:
        """Take it that the guest may have gone back to any earlier state."""
        for _, known in self.items():
            known.is_sure = False
            known.guest = None if marks_too else known.guest

    def _forget_the_gone(self) -> None:
        kept = [(path, known) for path, known in self.items() if not known.is_gone]
        if len(kept) > MAX_ENTRIES or sum(len(path) for path, _ in kept) > MAX_PATH_BYTES:
            raise LimitExceeded(
                f"the folder has over {MAX_ENTRIES} entries, or their paths are too long",
                hint="leave some out with exclude",
            )
        self._folders, self._count, self._bytes = {}, 0, 0
        for path, known in kept:
            self.add(path, known)

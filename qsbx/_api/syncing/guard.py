"""Which of a guest's changes may be made to the host's folder. This blocks."""

import contextlib
import os
import re
import stat
import time

from qsbx_agent.wire import FIRST_CHUNK

from ..._model.units import GiB, format_size
from ..trees.sides import Entry
from . import git
from .ignoring import Ignored, is_git

MIN_FREE, MIN_FREE_INODES = GiB, 10_000
_BLOCK = 4096
_MAX_CHECKED = FIRST_CHUNK  # A larger file is streamed, so its contents cannot be judged.
_ASK_GIT_AGAIN_SECONDS = 2
_HEAD = re.compile(rb"\s*(ref:|[0-9a-fA-F]{40})")
_RUN_BY_GIT = "the host's git would run it, or take settings from it"
_A_REPOSITORY = "it is part of a bare repository, whose settings the host's git would obey"


def _folded(path: bytes) -> str:
    return os.fsdecode(path).casefold()


def _cost(entry: Entry | None) -> int:
    size = entry.size if entry and entry.kind == stat.S_IFREG else 0
    return 0 if entry is None else max(1, -(-size // _BLOCK)) * _BLOCK


class Guard:
    """Each refusal is the reason in words, or None for a change that may be made."""

    def __init__(self, top: bytes, ignored: Ignored, max_size: int) -> None:
        self._top = top
        self._ignored = ignored
        self._max_size = max_size
        self._growth = self._free = self._free_inodes = 0
        self._asked_at = 0.0
        self._protected: dict[bytes, tuple[set[str], set[str]]] = {}
        self._folders: dict[bytes, list[bytes] | None] = {}

    def begin(self) -> None:
        """Look at the disk afresh, before some changes are judged."""
        disk = os.statvfs(self._top)
        self._free = disk.f_bavail * disk.f_frsize
        self._free_inodes = disk.f_favail if disk.f_files else 1 << 62
        self._folders.clear()
        if time.monotonic() - self._asked_at > _ASK_GIT_AGAIN_SECONDS:
            self._protected.clear()

    def refusal(self, path: bytes, new: Entry | None, old: Entry | None) -> str | None:
        """Judge a change by its names and sizes. One that passes counts, until a `refund`."""
        if reason := self._for_git(path, new) or self._for_kind(path, new):
            return reason
        if (growth := _cost(new) - _cost(old)) > 0:
            if self._growth + growth > self._max_size:
                return f"it would add more than max_size, {format_size(self._max_size)}"
            if self._free - _cost(new) < MIN_FREE or self._free_inodes < MIN_FREE_INODES:
                return "the host's disk would be nearly full"
            self._free, self._free_inodes = self._free - growth, self._free_inodes - 1
        self._growth += growth
        return None

    def refund(self, new: Entry | None, old: Entry | None) -> None:
        self._growth -= _cost(new) - _cost(old)

    @staticmethod
    def reads(path: bytes) -> bool:
        """Whether a file of this name is judged by its contents too."""
        return _folded(os.path.basename(path)).rstrip(". ") in ("head", ".gitignore")

    def refusal_of_contents(self, path: bytes, data: bytes) -> str | None:
        folder, _, name = path.rpartition(b"/")
        if _folded(name).startswith("head"):
            return _A_REPOSITORY if _HEAD.match(data) else None
        return self._ignored.admit(folder, data)

    def _for_kind(self, path: bytes, new: Entry | None) -> str | None:
        kind = new and new.kind
        if new and kind == stat.S_IFLNK and not self._stays_inside(path, new.target):
            return "it is a link that may lead outside the folder"
        if not self.reads(path):
            return None
        if new and kind == stat.S_IFREG:
            return "it is too large for a file of that name" if new.size > _MAX_CHECKED else None
        if kind == stat.S_IFLNK:
            return "a file of that name may not be a link"
        return self.refusal_of_contents(path, b"")

    def _stays_inside(self, path: bytes, target: bytes) -> bool:
        """A `..` after a name is refused, since that name may be a link, or later become one."""
        steps = [step for step in target.split(b"/") if step not in (b"", b".")]
        ups = steps.count(b"..")
        if target[:1] in (b"", b"/") or b".." in steps[ups:] or ups > path.count(b"/"):
            return False
        real = os.path.realpath(os.path.join(self._top, os.path.dirname(path), target))
        inside = os.path.relpath(real, self._top).split(b"/")
        return inside[0] != b".." and not any(map(is_git, steps + inside))

    def _for_git(self, path: bytes, new: Entry | None) -> str | None:
        if (repositories := self._repositories(os.path.dirname(path))) is None:
            return _A_REPOSITORY
        steps = _folded(path).split("/")
        lineage = ["/".join(steps[:count]) for count in range(len(steps) + 1)]
        is_a_folder = new is not None and new.kind == stat.S_IFDIR
        for files, folders in map(self._protected_by, repositories):
            if not files.isdisjoint(lineage) or (lineage[-1] in folders and not is_a_folder):
                return _RUN_BY_GIT
        return None

    def _repositories(self, folder: bytes) -> list[bytes] | None:
        """Return the tops of the work trees that a folder may be in, or None for a bare one's."""
        if folder not in self._folders:
            outer = self._repositories(os.path.dirname(folder)) if folder else []
            if outer is None or _is_a_head(os.path.join(self._top, folder, b"HEAD")):
                self._folders[folder] = None
            else:
                is_top = not folder or os.path.lexists(os.path.join(self._top, folder, b".git"))
                self._folders[folder] = [*outer, folder] if is_top else outer
        return self._folders[folder]

    def _protected_by(self, repository: bytes) -> tuple[set[str], set[str]]:
        """Return the paths that git uses, and the folders on the way to them."""
        if repository not in self._protected:
            used = git.run_by_git(os.path.join(self._top, repository))
            inside = (_folded(os.path.relpath(each, self._top)).split("/") for each in used)
            ways = [[] if way == ["."] else way for way in inside if way[0] != ".."]
            folders = {"/".join(way[:count]) for way in ways for count in range(1, len(way))}
            self._protected[repository] = ({"/".join(way) for way in ways}, folders)
            self._asked_at = time.monotonic()
        return self._protected[repository]


def _is_a_head(path: bytes) -> bool:
    if os.path.isfile(path):
        with contextlib.suppress(OSError), open(path, "rb") as file:
            return _HEAD.match(file.read(256)) is not None
    return os.path.islink(path)

"""Which paths a sync leaves out, by the host's files. This blocks.

Patterns that have been replaced also hold, until `uncover`. Editors and git remove a `.gitignore`
for a moment as they write it, and in that moment the files that it names must not be sent.
"""

import contextlib
import errno
import os
import re
import stat
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from qsbx_agent import inotify, syncing

from ... import _linux, _text
from ..._model.errors import LimitExceeded
from ..link import guest_text
from ..patterns import MAX_PATTERNS, Patterns
from . import git

GITIGNORE = b".gitignore"
MAX_IGNORED_LINES = 100_000  # In all of a folder's files.
CONFLICT = re.compile(re.escape(syncing.CONFLICT) + rb"[0-9a-f]{8}(?=/|\Z|\.conflict-)")
# As git has it: filesystems of other systems take all of these for `.git`.
_GIT = re.compile(r"(\.git|git~1)[. ]*([:\\].*)?", re.IGNORECASE | re.DOTALL)
_INVISIBLE = re.compile("[\u200c-\u200f\u202a-\u202e\u206a-\u206f\ufeff]")
_NOT_A_FILE = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ESTALE)

_Outer = list[tuple[list[str], Patterns]]
"""Patterns from around a folder, the strongest first, each after the way down to that folder."""


class _File(NamedTuple):
    digest: bytes
    patterns: Patterns
    weight: int


def is_git(name: bytes) -> bool:
    return _GIT.fullmatch(_INVISIBLE.sub("", os.fsdecode(name))) is not None


def lines_of(data: bytes) -> list[str]:
    try:
        text = _text.decode(data)
    except UnicodeError:  # It may name files whose names are not text.
        text = os.fsdecode(_text.without_bom(data))
    return [line.removesuffix("\r") for line in text.split("\n")]


def _weight(lines: Sequence[str]) -> int:
    """Count patterns, and a long one as several."""
    return sum(1 + len(line) // 64 for line in lines if line and not line.startswith("#"))


def _read_all(files: Iterable[bytes]) -> Iterator[bytes]:
    for file in files:
        try:
            yield _text.read_bytes(os.fsdecode(file))
        except OSError:
            yield b""


class Ignored:
    """`changed` has the folders whose patterns have changed since the last `uncover`."""

    def __init__(self, top: bytes, exclude: Patterns) -> None:
        self._top = top
        self._exclude = exclude
        self._around = _files_around(top)
        self._outer_texts: list[bytes] | None = None
        self._outer: _Outer = []
        self._former_outer: _Outer | None = None
        self._files: dict[bytes, _File] = {}
        self._former: dict[bytes, Patterns] = {}
        self._hosts: dict[bytes, Patterns] = {}  # As they were before the guest changed them.
        self._guests: dict[bytes, bytes] = {}  # The digests of what it changed them to.
        self._nested: dict[bytes, list[bytes]] = {}  # The other files of repositories within.
        self._fresh: set[bytes] = set()
        self._verdicts: dict[tuple[bytes, bool], bool] = {}
        self._weight = self._reserved = 0
        self.changed: set[bytes] = set()
        self.refresh()

    def refresh(self) -> None:
        """Have each file of patterns read again before it is next used."""
        self._fresh.clear()
        self._verdicts.clear()
        self._reserved = 0
        if (texts := [*_read_all(file for _, file in self._around)]) != self._outer_texts:
            if self._outer_texts is not None and self._former_outer is None:
                self._former_outer = self._outer
                self.changed.add(b"")
            ways = (way for way, _ in self._around)
            self._outer_texts, self._outer = texts, _outer_patterns(ways, texts)

    def is_left_out(self, path: bytes, is_folder: bool) -> bool:
        if (verdict := self._verdicts.get((path, is_folder))) is None:
            folder = path.rpartition(b"/")[0]
            if not (verdict := bool(folder) and self.is_left_out(folder, True)):
                self._patterns(folder)
                verdict = self._matches(path, is_folder, {}) or (
                    bool(self._former or self._former_outer)
                    and self._matches(path, is_folder, self._former, self._former_outer)
                )
            self._verdicts[path, is_folder] = verdict
        return verdict

    def hides(self, path: bytes, mode: int | None, *, is_new: bool) -> bool:
        """Like `is_left_out`, given the mode of the host's entry, or None if it has none.

        One that `is_new` to the guest is also hidden by the patterns that the guest has changed.
        """
        if mode is None:
            return self.is_left_out(path, False) and self.is_left_out(path, True)
        return self.is_left_out(path, is_folder := stat.S_ISDIR(mode)) or (
            is_new and bool(self._hosts) and self._matches(path, is_folder, self._hosts)
        )

    def uncover(self) -> set[bytes]:
        """Let today's patterns alone decide. Return the folders in which that may matter.

        Those of a folder that the host no longer has go on hiding what the guest has in it.
        """
        gone = (f for f in self._former if not os.path.isdir(os.path.join(self._top, f)))
        self._former, self._former_outer = {f: self._former[f] for f in gone}, None
        changed, self.changed = self.changed, set()
        self.refresh()
        return changed

    def admit(self, folder: bytes, data: bytes) -> str | None:
        """Say why a guest may not give a folder such a `.gitignore`, or else expect it."""
        lines = lines_of(data)
        room = MAX_IGNORED_LINES // 2 - self._weight - self._reserved  # The rest is the user's.
        if (weight := _weight(lines)) > max(0, min(room, MAX_PATTERNS)):
            return "it has too many patterns"
        texts = self._texts(folder, data)
        if hidden := self._uncovered_by(folder, Patterns(x for t in texts for x in lines_of(t))):
            return f"it would stop {guest_text(hidden)!r} being ignored, and so give it away"
        self._reserved += weight
        self._hosts.setdefault(folder, self._patterns(folder))
        self._guests[folder] = _digest(texts)
        return None

    def _uncovered_by(self, folder: bytes, patterns: Patterns) -> bytes | None:
        folders = [folder]
        while folders:
            where = folders.pop()
            with contextlib.suppress(OSError):
                for entry in list(os.scandir(os.path.join(self._top, where))):
                    path = os.path.join(where, entry.name)
                    if not self._matches(
                        path, is_folder := entry.is_dir(follow_symlinks=False), {}
                    ):
                        folders += [path] * is_folder
                    elif not self._matches(path, is_folder, {folder: patterns}):
                        return path
        return None

    def _matches(
        self,
        path: bytes,
        is_folder: bool,
        instead: Mapping[bytes, Patterns],
        outer: _Outer | None = None,
    ) -> bool:
        steps = path.split(b"/")
        if is_git(steps[-1]) or inotify.TEMPORARY.fullmatch(steps[-1]):
            return True
        names = os.fsdecode(CONFLICT.sub(b"", path)).split("/")  # A copy goes as its original does.
        if (verdict := self._exclude.verdict(names, is_folder)) is not None:
            return verdict
        for depth in reversed(range(len(steps))):
            patterns = self._patterns(folder := b"/".join(steps[:depth]))
            if (
                verdict := instead.get(folder, patterns).verdict(names[depth:], is_folder)
            ) is not None:
                return verdict
        return _outer_verdict(outer or self._outer, names, is_folder)

    def _patterns(self, folder: bytes) -> Patterns:
        if folder not in self._fresh:
            old, texts = self._files.get(folder), self._texts(folder, self._read(folder))
            if old is None or old.digest != _digest(texts):
                lines = [line for text in texts for line in lines_of(text)]
                self._files[folder] = new = _File(_digest(texts), Patterns(lines), _weight(lines))
                self._weight += new.weight - (old.weight if old else 0)
                if self._guests.get(folder) != new.digest:
                    self._hosts.pop(folder, None)
                if old is not None:
                    self._former.setdefault(folder, old.patterns)
                    self.changed.add(folder)
            if self._weight > MAX_IGNORED_LINES:
                raise LimitExceeded(f"the .gitignore files have over {MAX_IGNORED_LINES} patterns")
            self._fresh.add(folder)
        return self._files[folder].patterns

    def _texts(self, folder: bytes, gitignore: bytes) -> list[bytes]:
        """Return a folder's files of patterns, the weakest first."""
        path = os.path.join(self._top, folder)
        if folder and folder not in self._nested and os.path.lexists(path + b"/.git"):
            self._nested[folder] = git.exclude_files(path)
        return [*_read_all(self._nested.get(folder, ())), gitignore]

    def _read(self, folder: bytes) -> bytes:
        """One that cannot be read is taken to name everything: it may be what hides a secret."""
        try:
            with (
                contextlib.closing(syncing.Folders(self._top)) as opener,
                _linux.closing(opener.open_file(os.path.join(folder, GITIGNORE))) as fd,
            ):
                return os.read(fd, min(os.fstat(fd).st_size, _text.MAX_BYTES))
        except OSError as error:  # Nor does git follow a link here.
            return b"" if error.errno in _NOT_A_FILE else b"*"


def _digest(texts: list[bytes]) -> bytes:
    return syncing.new_digest(b"\0".join(texts)).digest()


def _files_around(top: bytes) -> list[tuple[list[str], bytes]]:
    root = git.work_tree(top)
    steps = [step for step in os.fsdecode(os.path.relpath(top, root)).split("/") if step != "."]
    files = [(steps, file) for file in git.exclude_files(root)]
    for depth in range(len(steps)):
        above = os.path.join(root, *map(os.fsencode, steps[:depth]))
        files.append((steps[depth:], os.path.join(above, GITIGNORE)))
    return files[::-1]


def _outer_patterns(ways: Iterable[list[str]], texts: list[bytes]) -> _Outer:
    outer = [(way, Patterns(lines_of(text))) for way, text in zip(ways, texts, strict=True)]
    # A folder that is itself ignored, such as a build's, is wanted whole by whoever names it.
    for cut in range(max((len(way) for way, _ in outer), default=0)):
        shorter = [(way[: len(way) - cut], each) for way, each in outer if len(way) > cut]
        if _outer_verdict(shorter, [], True):
            return []
    return outer


def _outer_verdict(outer: _Outer, names: Sequence[str], is_folder: bool) -> bool:
    verdicts = (patterns.verdict([*way, *names], is_folder) for way, patterns in outer)
    return next((each for each in verdicts if each is not None), False)

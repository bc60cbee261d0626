"""Deciding, from listings of two trees, what makes one like the other. No I/O."""

import os
import stat
from collections.abc import Callable
from typing import NamedTuple

import attrs

from ..link import guest_text
from ..listing import Tally
from .pairing import Pairing
from .sides import Change, Entry, Folder

LeaveOut = Callable[[str, bool], bool]
"""Is given a path from the top of the tree, and whether it is a folder."""

Named = tuple[bytes, Entry]

_KIND = 0o170000


@attrs.frozen(kw_only=True)
class Rules:
    """`file_mask` and `folder_mask` are the bits of a mode that a copy keeps."""

    is_upload: bool
    file_mask: int
    folder_mask: int
    delete: bool
    leave_out: LeaveOut | None
    pairing: Pairing


class Pair(NamedTuple):
    """An entry of the source, and the target's if there is one. A folder may keep its own mode."""

    path: bytes
    source: Entry
    target: Entry | None
    keeps_mode: bool = False


@attrs.define
class Step:
    """What can be done at once in some folders. Only digests can tell about the `uncertain`."""

    in_the_way: list[Named] = attrs.Factory(list)
    uncertain: list[Pair] = attrs.Factory(list)
    symlinks: list[Change] = attrs.Factory(list)
    files: list[Named] = attrs.Factory(list)
    unchanged: int = 0


class Planner:
    """Fills a step for each folder that it is shown, and gathers what must wait for the end.

    Attributes:
        pending: The folders that are yet to be compared.
        extra: What the target has and the source lacks, if that is to go.
        stamps: For folders, parents first.
        changed: The source's folders that were not known to be the same, and when each was listed.
    """

    def __init__(self, rules: Rules, *, has_hard_links: bool) -> None:
        self._rules = rules
        self._has_hard_links = has_hard_links
        self._extra_tally = Tally()
        self._later_names: list[Pair] = []
        # By the source's inode: a file's first name, and the target's inode if that was kept.
        self._first_names: dict[tuple[int, int], tuple[bytes, tuple[int, int] | None]] = {}
        self._kept_inodes: set[tuple[int, int]] = set()
        self.pending: list[Pair] = []
        self.extra: list[Named] = []
        self.stamps: list[Change] = []
        self.changed: list[tuple[bytes, Entry, int]] = []
        self.skipped: list[str] = []

    def compare(self, step: Step, pair: Pair, source: Folder, target: Folder | None) -> None:
        present, prefix = target.entries if target else {}, pair.path and pair.path + b"/"
        is_as_it_was = self._rules.pairing.test_for(pair.path, source, target)
        is_changed = target is None
        for name, entry in source.entries.items():
            each, kind = Pair(prefix + name, entry, present.get(name)), entry.kind
            if self._is_left_out(each.path, entry):
                continue
            if kind == stat.S_IFDIR:
                is_changed |= self._add_folder(step, each)
            elif kind == stat.S_IFREG or entry.target:
                is_changed |= self._add_file(step, each, is_as_it_was)
            else:
                self.skipped.append(guest_text(each.path))
        if self._rules.delete:
            for name in present.keys() - source.entries.keys():
                is_changed |= self.add_extra(self.extra, prefix + name, present[name])
        self._add_stamp(pair, source, target, is_changed=is_changed)
        if is_changed:
            self.changed.append((pair.path, source.own, source.began))

    def looks_the_same(self, file: Pair) -> bool:
        one, other = file.source, file.target
        return (
            other is not None
            and (one.mtime, one.size, one.target) == (other.mtime, other.size, other.target)
            and not (one.mode ^ other.mode) & (self._rules.file_mask | _KIND)
        )

    def settle(self, step: Step, file: Pair, *, is_same: bool) -> bool:
        """Return whether a file is to be copied. So is one that is the same, but wrongly linked."""
        path, entry, other, _ = file
        if is_same and other is not None and other.identity not in self._kept_inodes:
            step.unchanged += 1
            if other.links > 1:
                self._kept_inodes.add(other.identity)
            if entry.links > 1:
                self._first_names[entry.identity] = (path, other.identity)
            return False
        if entry.target:
            step.symlinks.append((path, (entry.target, entry.atime, entry.mtime)))
        else:
            step.files.append((path, entry))
        return True

    def hard_links(self) -> tuple[list[Change], int]:
        """Once all else is settled, return the links to make, and how many are there already."""
        changes = []
        for path, entry, other, _ in self._later_names:
            first, kept = self._first_names[entry.identity]
            if other is None or other.identity != kept:
                changes.append((path, first))
        return changes, len(self._later_names) - len(changes)

    def add_extra(self, found: list[Named], path: bytes, entry: Entry) -> bool:
        """Add an entry of the target's to those that are to go, unless it is left out."""
        if self._is_left_out(path, entry):
            return False
        self._extra_tally.add(path, 1, len(path))
        found.append((path, entry))
        return True

    def _add_folder(self, step: Step, folder: Pair) -> bool:
        """Return whether it is to be made."""
        path, entry, other, _ = folder
        if other is None or stat.S_ISDIR(other.mode):
            self.pending.append(folder)
            return other is None
        if other.target and self._rules.is_upload and not self._rules.delete:
            self.pending.append(folder._replace(keeps_mode=True))  # As /bin is a link in an image.
            return False
        if other.target or self._rules.delete:
            self.add_extra(step.in_the_way, path, other)
        self.pending.append(Pair(path, entry, None))
        return True

    def _add_file(self, step: Step, file: Pair, is_known: Callable[[Entry, Entry], bool]) -> bool:
        """Return False if it is known to be there already."""
        path, entry, other, _ = file
        if self._rules.delete and other and not (stat.S_ISREG(other.mode) or other.target):
            self.add_extra(step.in_the_way, path, other)
        if entry.links > 1 and self._has_hard_links:
            if entry.identity in self._first_names:
                self._later_names.append(file)
                return True
            self._first_names[entry.identity] = (path, None)
        if other is None or not self.looks_the_same(file):
            return self.settle(step, file, is_same=False)
        if entry.target or is_known(entry, other):
            return self.settle(step, file, is_same=True)
        step.uncertain.append(file)
        return True

    def _add_stamp(
        self, pair: Pair, source: Folder, target: Folder | None, *, is_changed: bool
    ) -> None:
        mask, own = self._rules.folder_mask, source.own
        mode, xattrs = own.mode & mask, source.xattrs
        if pair.target is not None and target is not None:
            old = target.own if pair.target.target else pair.target  # Before it was unlocked.
            if pair.keeps_mode or not (old.mode ^ mode) & mask:
                mode = stat.S_IMODE(old.mode)
            if pair.keeps_mode:
                xattrs = target.xattrs | xattrs
            found = stat.S_IMODE(target.own.mode), target.own.mtime, target.xattrs
            is_changed |= found != (mode, own.mtime, xattrs)
        if is_changed:
            self.stamps.append((pair.path, (mode, 0, own.atime, own.mtime, xattrs)))

    def _is_left_out(self, path: bytes, entry: Entry) -> bool:
        leave_out = self._rules.leave_out
        return leave_out is not None and leave_out(os.fsdecode(path), stat.S_ISDIR(entry.mode))

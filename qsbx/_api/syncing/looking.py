"""Finding out what each side has now, at the paths of one depth that may have changed."""

import functools
import os
import stat
from collections.abc import Iterator, Sequence

import attrs
import trio

from ... import _tasks
from ..trees.files import batches
from ..trees.sides import Entry
from .folders import Folder, Listed, Wanted
from .ignoring import Ignored
from .versions import FOLDER, Known, Ledger, Seen, Version, mark_of, version_of

_MAX_NAMED = 256  # With more, a folder is listed whole.
_KINDS = (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK)


@attrs.define
class Hinted:
    """What to look at in a folder: some `names`, and all others unless `whole` is None.

    Each value says whether to ask the guest even if the host's entry is as it was.
    """

    names: dict[bytes, bool] = attrs.Factory(dict)
    whole: bool | None = None


Level = dict[bytes, Hinted]


@attrs.define
class Found:
    """One side of a path. `error` says why it could not be read."""

    entry: Entry | None = None
    seen: Seen | None = None
    error: int = 0

    @property
    def version(self) -> Version | None:
        return self.seen.version if self.seen else None

    @property
    def is_folder(self) -> bool:
        return self.version == FOLDER

    @property
    def is_unread(self) -> bool:
        return self.seen is not None and not self.seen.version.digest

    def read_as(self, digest: bytes, size: int | None = None) -> None:
        assert self.seen is not None
        old = self.seen.version
        version = old._replace(digest=digest, size=old.size if size is None else size)
        self.seen = self.seen._replace(version=version)


@attrs.define
class Item:
    path: bytes
    known: Known
    local: Found
    guest: Found


@attrs.define
class Sight:
    """`unchanged` are the host's folders that need only be looked into, and only on the host."""

    items: list[Item] = attrs.Factory(list)
    unchanged: list[bytes] = attrs.Factory(list)
    unreadable: list[tuple[bytes, int, bool]] = attrs.Factory(list)


def _found(listed: Listed, name: bytes, before: Seen | None) -> Found:
    if (entry := listed.entries.get(name)) is None:
        return Found()
    if before and before.is_settled and before.mark == mark_of(entry) and before.version.digest:
        return Found(entry, before)
    return Found(entry, Seen(mark_of(entry), version_of(entry), entry.ctime < listed.began))


def _wanted(folder: bytes, names: Sequence[bytes], is_whole: bool) -> Wanted:
    return folder, None if is_whole or len(names) > _MAX_NAMED else names


class Looker:
    def __init__(self, local: Folder, guest: Folder, ledger: Ledger, ignored: Ignored) -> None:
        self._local = local
        self._guest = guest
        self._ledger = ledger
        self._ignored = ignored

    async def look(self, level: Level) -> Sight:
        """The guest is asked only about what has changed, so it may sleep through all else."""
        sight = Sight()
        wanted = [_wanted(f, [*each.names], each.whole is not None) for f, each in level.items()]
        ours = dict(zip(level, await self._local.scan(wanted), strict=True))
        asked = await trio.to_thread.run_sync(self._worth_asking, level, ours, sight)
        wanted = [_wanted(f, names, bool(level[f].whole)) for f, names in asked.items()]
        for folder, theirs in zip(asked, await self._guest.scan(wanted), strict=True):
            if theirs.error:
                sight.unreadable.append((folder, theirs.error, True))
            else:
                names = {*asked[folder], *(theirs.entries if level[folder].whole else ())}
                sight.items += self._items(folder, sorted(names), ours[folder], theirs)
        return sight

    def _worth_asking(
        self, level: Level, ours: dict[bytes, Listed], sight: Sight
    ) -> dict[bytes, list[bytes]]:
        asked = {}
        self._ignored.refresh()  # After the listing: what is in that may have come with a pattern.
        for folder, hinted in level.items():
            if (listed := ours[folder]).error:
                sight.unreadable.append((folder, listed.error, False))
                continue
            chosen, names, known = [], {*hinted.names}, self._ledger.within(folder)
            if hinted.whole is not None:
                names.update(listed.entries, (n for n, each in known.items() if not each.is_gone))
            for name in names:
                path, entry = os.path.join(folder, name), listed.entries.get(name)
                if self._hides(path, entry, known.get(name)):
                    continue
                is_asked = hinted.whole or hinted.names.get(name)
                if is_asked or (
                    _has_changed(known.get(name), entry)
                    and (name in hinted.names or self._is_untried(path, entry, listed.began))
                ):
                    chosen.append(name)
                elif entry and entry.kind == stat.S_IFDIR:
                    sight.unchanged.append(path)
            if chosen or hinted.whole:
                asked[folder] = chosen
        return asked

    def _hides(self, path: bytes, entry: Entry | None, known: Known | None) -> bool:
        is_new = known is None or not known.past
        return self._ignored.hides(path, entry.mode if entry else None, is_new=is_new)

    def _is_untried(self, path: bytes, entry: Entry | None, began: int) -> bool:
        """What could not be copied would otherwise wake the guest at every poll."""
        unsettled, mark = self._ledger.unsettled, mark_of(entry) if entry else None
        if path in unsettled and unsettled[path] == mark:
            return False
        if entry is None or entry.ctime < began:
            unsettled[path] = mark
        return True

    def _items(
        self, folder: bytes, names: Sequence[bytes], ours: Listed, theirs: Listed
    ) -> Iterator[Item]:
        within = self._ledger.within(folder)
        for name in names:
            known = within.get(name) or Known()
            local, guest = _found(ours, name, known.local), _found(theirs, name, known.guest)
            if all(side.entry is None or side.entry.kind in _KINDS for side in (local, guest)):
                yield Item(os.path.join(folder, name), known, local, guest)

    def not_left_out(self, items: Sequence[Item]) -> list[Item]:
        """This blocks."""
        return [
            item
            for item in items
            if not self._hides(item.path, item.local.entry, item.known)
            and not (
                item.guest.entry and self._ignored.is_left_out(item.path, item.guest.is_folder)
            )
        ]

    async def read_digests(self, items: Sequence[Item]) -> None:
        """Read the files whose sizes do not tell them from the versions that they may be."""

        def is_needed(own: Found, other: Found, known: Known) -> bool:
            sizes = [x.size for x in (other.version, known.agreed) if x and x.kind == stat.S_IFREG]
            return own.entry is not None and own.is_unread and own.entry.size in sizes

        ours = {i.path: i.local for i in items if is_needed(i.local, i.guest, i.known)}
        theirs = {
            i.path: i.guest
            for i in items
            if is_needed(i.guest, i.local, i.known) or (i.guest.is_unread and not i.known.is_sure)
        }
        sides = ((self._local, ours), (self._guest, theirs))
        await _tasks.gather(functools.partial(_read_digests, *side) for side in sides if side[1])


async def _read_digests(folder: Folder, files: dict[bytes, Found]) -> None:
    for batch in batches([(path, None) for path in files]):
        reply = await folder.digests(paths := [path for path, _ in batch])
        for path, digest, error in zip(paths, reply.digests, reply.errors, strict=True):
            files[path].error = error
            files[path].read_as(digest)


def _has_changed(known: Known | None, entry: Entry | None) -> bool:
    """Whether the host's entry may differ from what it was when the path was last dealt with."""
    if entry is not None and entry.kind not in _KINDS:
        return False
    if known is None or not known.is_sure:
        return entry is not None or known is not None
    if entry is None or known.local is None:
        return entry is not None or known.local is not None
    if entry.kind == stat.S_IFDIR:
        return known.local.version != FOLDER
    return not known.local.is_settled or known.local.mark != mark_of(entry)

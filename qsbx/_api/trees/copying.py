"""Making one tree like another, in a safe order.

Folders are compared a few at a time, from the top down, while files move. Hard links are made once
every file is there, and removals come after that, so that a copy that fails has removed nothing
but what was in its way. Folders get their modes and times last, the deepest first.
"""

import contextlib
import functools
import stat
from collections.abc import Sequence

import trio

from qsbx_agent import scanning

from ... import _tasks
from ..._model.errors import Error, LimitExceeded
from .. import contents
from .files import BATCH, Mover, Progress, attribute_bytes, batches
from .planning import Named, Pair, Planner, Rules, Step
from .sides import Change, Entry, Folder, Side, entry_of

MAX_DEPTH = 128
_UNDO_SECONDS = 15
_JOBS_AT_ONCE = 3
_LISTED_AT_ONCE = 256 << 10  # Of folders' own sizes, which tell roughly how many entries they have.


class Copy:
    def __init__(self, source: Side, target: Side, rules: Rules, progress: Progress) -> None:
        self._source, self._target, self._rules, self._progress = source, target, rules, progress
        self._mover = Mover(source, target, rules.file_mask, progress)
        self._planner = Planner(rules, has_hard_links=target.has_hard_links)

    async def run(self, source: Entry, target: Entry | None) -> list[str]:
        """Copy the top, given as each side describes it. Return what was skipped."""
        if stat.S_ISDIR(source.mode):
            # If something else is there, making the folder fails in the side's own way.
            target = target if target and stat.S_ISDIR(target.mode) else None
            try:
                await self._tree(source, target)
            except BaseException:
                if target is not None and _is_locked(target):  # A later copy would keep it open.
                    with (
                        trio.move_on_after(_UNDO_SECONDS, shield=True),
                        contextlib.suppress(Error, OSError),
                    ):
                        await self._lock_again([(b"", target)])
                raise
        elif await self._is_there(Pair(b"", source, target)):
            await self._progress.add(files=1, unchanged=1)
        else:
            await self._mover.stream(b"", source)
        return sorted(self._planner.skipped)

    async def _is_there(self, file: Pair) -> bool:
        return self._planner.looks_the_same(file) and not await self._differing([file])

    async def _tree(self, source: Entry, target: Entry | None) -> None:
        planner = self._planner
        planner.pending.append(Pair(b"", source, target, keeps_mode=target is not None))
        async with contents.in_parallel(_JOBS_AT_ONCE) as start:
            while planner.pending:
                step = await self._compare(self._take_pending())
                for job in self._mover.jobs(step.files):
                    await start(job)
        links, unchanged = planner.hard_links()
        await self._change("link", links)
        await self._progress.add(files=len(links) + unchanged, unchanged=unchanged)
        await self._remove(planner.extra)
        await self._pair_folders()
        await self._change("stamp", planner.stamps[::-1])

    def _take_pending(self) -> list[Pair]:
        pairs, size = list[Pair](), 0
        while self._planner.pending and size < _LISTED_AT_ONCE and len(pairs) < BATCH:
            pairs.append(pair := self._planner.pending.pop())
            size += pair.source.size + len(pair.path)
            if pair.path.count(b"/") >= MAX_DEPTH and not self._rules.is_upload:
                raise LimitExceeded(f"the tree has over {MAX_DEPTH} levels")
        return pairs

    async def _compare(self, pairs: Sequence[Pair]) -> Step:
        """Make and list some folders, and do all in them but copying files."""

        async def list_targets() -> Sequence[Folder]:
            mask = self._rules.folder_mask
            missing = [(p.path, p.source.mode & mask) for p in pairs if p.target is None]
            await self._change("mkdir", missing)
            return await self._open_targets([(p.path, p.target) for p in pairs if p.target])

        async def list_sources() -> Sequence[Folder]:
            return await self._source.list([pair.path for pair in pairs])

        sources, targets = await _tasks.gather([list_sources, list_targets])
        step, unpaired = Step(), iter(targets)
        for pair, source in zip(pairs, sources, strict=True):
            self._progress.reserve(attribute_bytes(source.xattrs))
            self._planner.compare(step, pair, source, next(unpaired) if pair.target else None)
        differing = await self._differing(step.uncertain)
        for file in step.uncertain:
            self._planner.settle(step, file, is_same=file.path not in differing)
        await self._remove(step.in_the_way)
        await self._change("symlink", step.symlinks)
        await self._progress.add(
            files=step.unchanged + len(step.symlinks), unchanged=step.unchanged
        )
        return step

    async def _open_targets(self, folders: Sequence[Named]) -> Sequence[Folder]:
        """List some of the target's folders, having let their owner change them."""
        locked = [(path, stat.S_IMODE(e.mode)) for path, e in folders if _is_locked(e)]
        await self._change("mkdir", locked)
        return await self._target.list([path for path, _ in folders]) if folders else []

    async def _differing(self, files: Sequence[Pair]) -> set[bytes]:
        found = set[bytes]()
        for batch in batches([(file.path, None) for file in files]):
            paths = [path for path, _ in batch]
            ones, others = await _tasks.gather(
                functools.partial(side.inspect, paths, digests=True)
                for side in (self._source, self._target)
            )
            for path, one, other in zip(paths, ones, others, strict=True):
                if one.digest is None or one.digest != other.digest:
                    found.add(path)
        return found

    async def _remove(self, tops: Sequence[Named]) -> None:
        """Remove entries and all beneath them, but for what is left out and its folders."""
        found, staying, looked_at = list(tops), set[bytes](), 0
        while some := found[looked_at : looked_at + BATCH // 4]:
            looked_at += len(some)
            folders = [(path, entry) for path, entry in some if stat.S_ISDIR(entry.mode)]
            for (path, _), folder in zip(folders, await self._open_targets(folders), strict=True):
                for name, entry in folder.entries.items():
                    if not self._planner.add_extra(found, path + b"/" + name, entry):
                        staying.update(_with_parents(path))
        changes = [(p, stat.S_ISDIR(e.mode)) for p, e in reversed(found) if p not in staying]
        await self._change("remove", changes)
        await self._lock_again(
            [(p, e) for p, e in reversed(found) if p in staying and _is_locked(e)]
        )
        await self._progress.add(deleted=len(changes))

    async def _lock_again(self, folders: Sequence[Named]) -> None:
        await self._change("chmod", [(path, stat.S_IMODE(entry.mode)) for path, entry in folders])

    async def _pair_folders(self) -> None:
        """The source's time is from before it was read, and the target's from after its writing."""
        name_of, changed = self._rules.pairing.name_of, self._planner.changed
        if self._rules.is_upload:
            changes: list[Change] = [
                (path, (name_of(path, own), began, 0, None)) for path, own, began in changed
            ]
        else:
            now = scanning.now()
            local = await self._target.inspect([path for path, _, _ in changed], digests=False)
            changes = [
                (path, (name_of(path, entry_of(folder.stat)), now, began, own.identity))
                for (path, own, began), folder in zip(changed, local, strict=True)
            ]
        for batch in batches(changes):
            await (self._target if self._rules.is_upload else self._source).change("pair", batch)

    async def _change(self, action: str, changes: Sequence[Change]) -> None:
        for batch in batches(changes):
            await self._target.change(action, batch)


def _is_locked(folder: Entry) -> bool:
    return folder.mode & 0o700 != 0o700


def _with_parents(path: bytes) -> list[bytes]:
    steps = path.split(b"/")
    return [b"/".join(steps[: count + 1]) for count in range(len(steps))]

"""Making one side's entries like the other's. None is replaced unless it is as it was seen."""

import errno
import os
import stat
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import attrs
import trio

from qsbx_agent.scanning import Stamp
from qsbx_agent.syncing import new_digest
from qsbx_agent.transfers import temporary_name
from qsbx_agent.wire import CHUNK, FIRST_CHUNK

from ..._model.syncing import Outcome
from ..._model.transport import Items
from ..trees.files import BATCH
from ..trees.sides import Entry
from .folders import Folder
from .guard import Guard
from .looking import Found, Item


@attrs.define
class Move:
    """One path's change. It has an `outcome` unless it is refused, or its source has an error."""

    item: Item
    is_fetch: bool
    keeps_old: bool = False
    outcome: Outcome = attrs.Factory(Outcome)
    refusal: str | None = None

    @property
    def source(self) -> Found:
        return self.item.guest if self.is_fetch else self.item.local

    @property
    def target(self) -> Found:
        return self.item.local if self.is_fetch else self.item.guest

    @property
    def size(self) -> int | None:
        """That of the file which is to move, if it is one."""
        entry = self.source.entry
        return entry.size if entry and entry.kind == stat.S_IFREG else None

    def old(self) -> Any:
        if (seen := self.target.seen) is None:
            return None
        if self.keeps_old or self.target.is_folder:
            return "keep" if self.keeps_old else "folder"
        return seen.mark, b"" if seen.is_settled else seen.version.digest

    def new(self) -> Any:
        if (entry := self.source.entry) is None:
            return None
        if entry.kind == stat.S_IFLNK:
            return "link", entry.target
        if entry.kind == stat.S_IFDIR:
            return "folder", entry.mode & 0o755 | 0o700
        return "file", self.mode(entry), entry.mtime, entry.size

    def mode(self, entry: Entry) -> int:
        """A guest decides only whether a file of the host's is executable."""
        old = self.target.entry
        if not self.is_fetch:
            return entry.mode & 0o777 | 0o400
        if old is None or old.kind != stat.S_IFREG:
            return entry.mode & 0o755 | 0o600
        if not (old.mode ^ entry.mode) & stat.S_IXUSR:
            return old.mode & 0o777
        plain = old.mode & 0o666
        return plain | (plain & 0o444) >> 2 if entry.mode & stat.S_IXUSR else plain


class Mover:
    """`before` is called just before a move may take effect, when its version is known."""

    def __init__(
        self, source: Folder, target: Folder, guard: Guard | None, before: Callable[[Move], None]
    ) -> None:
        self._source = source
        self._target = target
        self._guard = guard
        self._before = before

    async def move(self, moves: Sequence[Move], done: Callable[[Move], None]) -> None:
        for batch in _batches(moves):
            if (batch[0].size or 0) > FIRST_CHUNK:
                await self._stream(batch[0])
            else:
                await self._move_small(batch)
            for move in batch:
                done(move)

    async def _move_small(self, moves: Sequence[Move]) -> None:
        parts: list[bytes] = []
        if files := [move for move in moves if move.size is not None]:
            sizes, start = [move.size or 0 for move in files], 0
            read = await self._source.read([move.item.path for move in files], sizes)
            for move, size, error in zip(files, sizes, read.errors, strict=True):
                move.source.error = error
                if error:
                    continue
                move.source.read_as(new_digest(data := read.data[start : start + size]).digest())
                start += size
                if self._guard is not None and self._guard.reads(move.item.path):
                    check = self._guard.refusal_of_contents
                    move.refusal = await trio.to_thread.run_sync(check, move.item.path, data)
                parts += [] if move.refusal else [data]
        ready = [move for move in moves if not move.source.error and not move.refusal]
        await self._swap(ready, [move.new() for move in ready], b"".join(parts))

    async def _stream(self, move: Move) -> None:
        path, entry, digest, size = move.item.path, move.source.entry, new_digest(), 0
        assert entry is not None
        name, is_open = temporary_name(), False

        async def hashed() -> tuple[int, bytes]:
            nonlocal size
            try:
                offset, data = await anext(unread)
            except OSError as error:
                move.source.error = error.errno or errno.EIO
                raise
            digest.update(data)
            size += len(data)
            return offset, data

        try:
            async with self._source.open(path, entry.size) as parts:
                unread, is_open = aiter(parts), True
                stamp = Stamp(move.mode(entry), 0, entry.mtime, entry.mtime, {})
                beside = os.path.join(os.path.dirname(path), name)
                await self._target.stage(beside, Items(hashed), stamp)
                move.source.read_as(digest.digest(), size)
                await self._swap([move], [("staged", name)], b"")
        except OSError as error:
            move.outcome = Outcome(error=error.errno or errno.EIO)
            move.source.error = move.source.error if is_open else move.outcome.error

    async def _swap(self, moves: Sequence[Move], news: Sequence[Any], data: bytes) -> None:
        if moves:
            for move in moves:
                self._before(move)
            changes = [(m.item.path, (m.old(), new)) for m, new in zip(moves, news, strict=True)]
            for move, outcome in zip(moves, await self._target.swap(changes, data), strict=True):
                move.outcome = outcome


def _batches(moves: Sequence[Move]) -> Iterator[list[Move]]:
    """Cut moves into runs that each fit in a request. A large file is alone in its run."""
    batch: list[Move] = []
    total = 0
    for move in moves:
        entry, size = move.source.entry, move.size or 0
        size += (
            CHUNK if size > FIRST_CHUNK else len(move.item.path + (entry.target if entry else b""))
        )
        if batch and (len(batch) == BATCH or total + size > CHUNK):
            yield batch
            batch, total = [], 0
        batch.append(move)
        total += size
    if batch:
        yield batch

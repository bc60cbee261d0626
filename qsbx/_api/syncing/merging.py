"""One pass over the paths that may have changed, which leaves the two sides agreeing on them.

It goes down a depth at a time: it looks, decides by `versions`, and moves. Folders are removed at
the end, the deepest first. A path that changes meanwhile is left as it is, for another pass.
"""

import errno
import os
import stat
from collections import defaultdict
from collections.abc import Sequence

import trio

from ..listing import checked_name
from ..trees.copying import MAX_DEPTH
from ..trees.sides import entry_of
from .conflicts import Conflicts
from .folders import Folder
from .guard import Guard
from .hints import Paths
from .ignoring import GITIGNORE, Ignored
from .looking import Hinted, Item, Level, Looker
from .moving import Move, Mover
from .versions import FOLDER, Action, Ledger, Seen, decide, mark_of

MAX_TRIES = 8  # In a row, for a path that changes as it is copied.
_LONGEST_PATH = 4000
_CHANGED = (errno.ESTALE, errno.ENOENT, errno.EEXIST, errno.ENOTDIR, errno.EISDIR, errno.ELOOP)


class Merger:
    """`guard` is None without write-back."""

    def __init__(
        self,
        local: Folder,
        ledger: Ledger,
        ignored: Ignored,
        guard: Guard | None,
        conflicts: Conflicts,
    ) -> None:
        self._local = local
        self._ledger = ledger
        self._ignored = ignored
        self._guard = guard
        self._conflicts = conflicts
        self._leftovers: set[bytes] = set()  # Folders that are to go once they are empty.
        self._tries: dict[bytes, int] = {}
        self._levels: defaultdict[int, Level] = defaultdict(dict)
        self._last: list[Move] = []
        self._again: Paths = {}
        self.has_moved = False

    async def merge(self, guest: Folder, hints: Paths) -> Paths:
        """Return the paths that need another pass."""
        self._levels.clear()
        self._last, self._again, self.has_moved = [], {}, False
        for path, asks_guest in hints.items():
            self._hint(path, asks_guest)
        looker = Looker(self._local, guest, self._ledger, self._ignored)
        while self._levels:
            sight = await looker.look(self._levels.pop(min(self._levels)))
            for folder in sight.unchanged:
                self._look_into(folder, asks_guest=False)
            # The guest's patterns come home first, since they decide about what is beside them.
            patterns = [i for i in sight.items if os.path.basename(i.path) == GITIGNORE]
            rest = [i for i in sight.items if os.path.basename(i.path) != GITIGNORE]
            for seen in filter(None, (patterns, rest)):
                items = await trio.to_thread.run_sync(looker.not_left_out, seen)
                await looker.read_digests(items)
                await self._move(guest, moves := [*filter(None, map(self._plan, items))])
                if moves and seen is patterns:
                    await trio.to_thread.run_sync(self._ignored.refresh)
            for folder, error, is_guests in sight.unreadable:
                self._conflicts.add_error(folder, error, is_guests=is_guests)
        await self._move(guest, self._last[::-1])
        return self._again

    def _hint(self, path: bytes, asks_guest: bool) -> None:
        """Look at a path, or at the highest of its folders that is new or due to be removed."""
        if not path:
            self._conflicts.settle(path, exists=True, has_moved=False)
            return self._look_into(path, asks_guest)
        steps = path.split(b"/", MAX_DEPTH)[:MAX_DEPTH]
        for depth in range(len(steps)):
            known = self._ledger.get(path := b"/".join(steps[: depth + 1]))
            if known is None or known.agreed != FOLDER or path in self._leftovers:
                break
        folder, _, name = path.rpartition(b"/")
        names = self._levels[depth].setdefault(folder, Hinted()).names
        names[name] = asks_guest or depth < len(steps) - 1 or names.get(name, False)
        return None

    def _look_into(self, folder: bytes, asks_guest: bool) -> None:
        if (depth := folder.count(b"/") + bool(folder)) >= MAX_DEPTH or len(folder) > _LONGEST_PATH:
            self._conflicts.add(folder, "what is in it is too deep")
        else:
            hinted = self._levels[depth].setdefault(folder, Hinted())
            hinted.whole = asks_guest or bool(hinted.whole)

    def _plan(self, item: Item) -> Move | None:
        """Return the move that is to be made at once, if there is one."""
        path, known, local, guest = item.path, item.known, item.local, item.guest
        if error := local.error or guest.error:
            self._fail(path, error, is_guests=not local.error)
            return None
        action = decide(known, local.version, guest.version, self._guard is not None)
        if action is Action.AGREE and _was_touched(item):
            action = Action.SEND
        if is_done := action in (Action.AGREE, Action.LEAVE):
            known.agree(local.version if action is Action.AGREE else known.agreed)
            self._settle(item, has_moved=False)
        is_new_folder = local.is_folder or (guest.is_folder and action is not Action.LEAVE)
        if is_new_folder or self._ledger.within(path):
            self._look_into(path, asks_guest=True)
        if is_done:
            return None
        move = Move(item, action is Action.FETCH, keeps_old=action is Action.KEEP_BOTH)
        if move.target.is_folder and not move.keeps_old:
            self._last.append(move)
            return None
        return move

    async def _move(self, guest: Folder, moves: Sequence[Move]) -> None:
        def before_sending(move: Move) -> None:
            """If the reply is lost, the guest may have either version."""
            known = move.item.known
            known.is_sure = False
            known.remember(move.source.version)
            self._ledger.add(move.item.path, known)

        def sent(move: Move) -> None:
            move.item.known.is_sure = move.item.path in were_sure
            self._finish(move)

        sends = [move for move in moves if not move.is_fetch]
        were_sure = {move.item.path for move in sends if move.item.known.is_sure}
        await Mover(self._local, guest, None, before_sending).move(sends, sent)
        if self._guard is not None and (fetches := [move for move in moves if move.is_fetch]):
            admitted = await trio.to_thread.run_sync(_admitted, self._guard, fetches)
            for move in fetches:
                if move.refusal:
                    self._refuse(move)
            await Mover(guest, self._local, self._guard, lambda _: None).move(
                admitted, self._finish
            )

    def _refuse(self, move: Move) -> None:
        self._conflicts.add(path := move.item.path, f"it stays in the guest: {move.refusal}")
        if move.source.is_folder:  # Making what is in it would make it too.
            level = self._levels.get(depth := path.count(b"/") + 1, {})
            level.pop(path, None)
            if not level:
                self._levels.pop(depth, None)

    def _finish(self, move: Move) -> None:
        path, known, outcome = move.item.path, move.item.known, move.outcome
        if not (move.refusal or move.source.error or outcome.error):
            return self._succeed(move)
        if move.is_fetch and self._guard is not None:
            self._guard.refund(move.source.entry, move.target.entry)
        if move.refusal:
            self._refuse(move)
        elif move.source.error:
            self._fail(path, move.source.error, is_guests=move.is_fetch)
        elif outcome.error != errno.ENOTEMPTY:
            self._fail(path, outcome.error, is_guests=not move.is_fetch)
        elif move.source.entry is None:  # It holds what is left out, or has just been changed.
            self._settle(move.item, has_moved=False)
            self._leftovers.add(path)
        else:  # So it is a folder on one side and something else on the other, and both count.
            known.agree(None)
            self._fail(path, errno.ESTALE, is_guests=False)
        return None

    def _succeed(self, move: Move) -> None:
        item, version, outcome, known = (
            move.item,
            move.source.version,
            move.outcome,
            move.item.known,
        )
        was_deleted = known.is_sure and known.agreed is not None and move.target.entry is None
        if move.keeps_old:
            known.remember(move.target.version)
        known.agree(version)
        move.target.seen = None
        if version is not None and outcome.stat:
            move.target.seen = Seen(mark_of(entry_of(outcome.stat)), version, True)
        elif version is not None:
            self._again[item.path] = True
        self._settle(item, has_moved=True)
        self.has_moved = True
        if was_deleted and version != FOLDER:
            self._conflicts.add_deletion(item.path)
        if outcome.kept:
            self._again[os.path.join(os.path.dirname(item.path), checked_name(outcome.kept))] = True

    def _settle(self, item: Item, *, has_moved: bool) -> None:
        known = item.known
        known.local, known.guest = item.local.seen, item.guest.seen
        if known.past:
            self._ledger.add(item.path, known)
        self._leftovers.discard(item.path)
        self._tries.pop(item.path, None)
        self._ledger.unsettled.pop(item.path, None)
        exists = bool(known.local or known.guest)
        self._conflicts.settle(item.path, exists=exists, has_moved=has_moved)

    def _fail(self, path: bytes, error: int, *, is_guests: bool) -> None:
        if (tries := self._tries.pop(path, 0) + 1) < MAX_TRIES and error in _CHANGED:
            self._again[path], self._tries[path] = True, tries
        elif error == errno.ESTALE:
            self._conflicts.add(path, "it keeps changing")
        else:
            self._conflicts.add_error(path, error, is_guests=is_guests)


def _admitted(guard: Guard, moves: Sequence[Move]) -> list[Move]:
    guard.begin()
    for move in sorted(moves, key=lambda move: move.source.entry is not None):
        move.refusal = guard.refusal(move.item.path, move.source.entry, move.target.entry)
    return [move for move in moves if move.refusal is None]


def _was_touched(item: Item) -> bool:
    """Whether only the time of the host's file has changed, as it does to set off a build."""
    before, ours, theirs = item.known.local, item.local.entry, item.guest.entry
    if not (before and ours and theirs and ours.kind == stat.S_IFREG):
        return False
    return before.version == item.local.version and ours.mtime not in (before.mark[2], theirs.mtime)

"""Clearing up after owners that died."""

import contextlib
import logging
import time
from collections.abc import AsyncIterator, Container, Sequence
from pathlib import Path

from .. import _tasks
from .._machine import reservations, teardown
from .._machine.context import Context
from .._model.errors import Error
from .._model.events import StateChanged
from .._model.info import Removal
from .._model.names import new_id
from .._model.records import Manifest
from .._model.states import State
from .._qemu import launcher
from .._store import files, folders, locks
from .._store.home import Home, blocking

# Marks a sandbox whose record is not synced, so that a power loss may leave that unreadable.
DISPOSABLE = "disposable"
_MARK = "creating-"

_log = logging.getLogger("qsbx")


@contextlib.asynccontextmanager
async def all_or_nothing(home: Home, ids: Sequence[str], *, durable: bool) -> AsyncIterator[None]:
    """If this process dies inside the block, have the next sweep remove all these sandboxes."""
    mark = home.scratch / f"{_MARK}{new_id()}"
    try:
        files.write_new(mark, " ".join(ids).encode())
        if durable:
            await blocking(files.sync, mark, home.scratch, home.owners)
        yield
    finally:
        mark.unlink(missing_ok=True)
    if durable:
        await blocking(files.sync, home.scratch)


async def sweep(context: Context, own: Container[str] = ()) -> Removal:
    """Remove all that dead owners left, but for persistent sandboxes that are whole and in date.

    `own` has the ids of this host's sandboxes, which need not be read.
    """
    home = context.home
    async with home.lock():
        dead = [folder for folder in home.owners.iterdir() if not locks.is_locked(folder)]
        _condemn_orphans(context, dead, own)
        _condemn_unreadable(home, own)
        trash = {}
        for folder in home.trash.iterdir():
            with contextlib.suppress(FileNotFoundError):
                if (held := locks.try_lock(folder)) is not None:
                    trash[folder.name] = held
        for folder in dead:
            with contextlib.suppress(FileNotFoundError):
                folder.rename(home.scratch / f"dead-{folder.name}")
    return await _tasks.shielded(_clear, home, dead, trash)


async def _clear(home: Home, dead: Sequence[Path], trash: dict[str, int]) -> Removal:
    removed, freed = [], 0
    for folder in dead:
        freed += await home.discard(home.scratch / f"dead-{folder.name}")
    for id, held in trash.items():
        try:
            freed += (await teardown.finish(home, id, held)).freed
            removed.append(f"sandbox {id}")
        except (Error, OSError) as error:
            _log.warning("cannot remove the remains of the sandbox %s yet: %s", id, error)
    reservations.remove_stale(home)
    return Removal(removed=tuple(removed), freed=freed)


def _condemn_orphans(context: Context, dead: Sequence[Path], own: Container[str]) -> None:
    home = context.home
    unfinished = {
        id for owner in dead for mark in owner.glob(f"{_MARK}*") for id in mark.read_text().split()
    }
    alive: dict[str, bool] = {}
    for folder, manifest in folders.read_all(Manifest, home.sandboxes, own):
        if manifest.owner not in alive:
            alive[manifest.owner] = home.is_alive(manifest.owner)
        doomed = manifest.id in unfinished or manifest.expired(time.time())
        if not alive[manifest.owner] and (doomed or not manifest.persistent):
            _condemn(home, folder, unfinished=manifest.id in unfinished)
            why = "its time to live ran out" if manifest.expired(time.time()) else "its owner died"
            context.emit(
                StateChanged(
                    sandbox=manifest.id, name=manifest.name, state=State.DESTROYED, reason=why
                )
            )


def _condemn_unreadable(home: Home, own: Container[str]) -> None:
    for mark in list(home.sandboxes.glob(f"*/{DISPOSABLE}")):
        with contextlib.suppress(Error):
            if (
                mark.parent.name not in own
                and folders.read_if_whole(Manifest, mark.parent) is None
                and not launcher.is_running(mark.parent)
            ):
                _condemn(home, mark.parent, unfinished=False)


def _condemn(home: Home, folder: Path, *, unfinished: bool) -> None:
    if (held := teardown.condemn(home, folder, unfinished=unfinished)) is not None:
        locks.close(held)

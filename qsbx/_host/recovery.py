"""Clearing up after owners that died."""

import contextlib
import functools
import logging
import time
from collections.abc import AsyncIterator, Collection, Mapping, Sequence

import trio

from .. import _tasks
from .._machine import teardown
from .._machine.context import Context
from .._model.errors import Error
from .._model.events import StateChanged
from .._model.info import Removal
from .._model.records import Manifest
from .._model.states import State
from .._qemu import launcher
from .._store.folders import Folder
from .._store.home import Home, blocking
from .._store.sandboxes import Trashed

_log = logging.getLogger("qsbx")


@contextlib.asynccontextmanager
async def all_or_nothing(home: Home, ids: Sequence[str], *, durable: bool) -> AsyncIterator[None]:
    """If this process dies inside the block, have the next sweep remove all these sandboxes."""
    with home.owners.marking_unfinished(ids) as mark:
        if durable:
            await blocking(home.owners.sync, mark)
        yield
    if durable:
        await blocking(home.owners.sync)


async def sweep(context: Context, own: Collection[str] = ()) -> Removal:
    """Remove all that dead owners left, except persistent sandboxes that are whole and unexpired.

    `own` has the ids of this host's sandboxes, which need not be read.
    """
    home, remains = context.home, []
    surveyed = await _survey(home, own)
    async with home.lock():
        dead = home.owners.dead()
        if unread := {id for id in home.sandboxes.list_keys() if id not in own} - surveyed.keys():
            _trash_unreadable(home, unread)
        _trash_orphans(context, dead, own, surveyed)
        trash = list(home.trash.claim_all())
        for owner in dead:
            with contextlib.suppress(FileNotFoundError):
                remains.append(home.owners.take_remains(owner))
    return await _tasks.shielded(_clear, home, remains, trash)


async def _survey(home: Home, own: Collection[str]) -> dict[str, str | None]:
    """Return for each other sandbox the owner whose death would end it, or None if none would.

    Thousands of records take seconds to read, so this holds no lock, and lets other tasks run.
    It also mends the index of labels.
    """
    found, index, is_indexed = {}, home.sandboxes.labels, True
    for folder, manifest in home.sandboxes.items(skip=own):
        is_lasting = manifest.persistent and not manifest.expired(time.time())
        found[folder.name] = None if is_lasting else manifest.owner
        try:
            index.add(manifest.id, manifest.labels.items())
        except OSError:
            is_indexed = False
        await trio.lowlevel.checkpoint()
    index.is_complete = is_indexed
    return found


async def _clear(home: Home, remains: Sequence[Folder], trash: Sequence[Trashed]) -> Removal:
    removed, freed = [], 0
    for folder in remains:
        freed += await home.discard(folder)
    for trashed in trash:
        id = trashed.folder.name
        try:
            freed += (await teardown.finish(home, trashed)).freed
            removed.append(f"sandbox {id}")
        except (Error, OSError) as error:
            _log.warning("cannot remove the remains of the sandbox %s yet: %s", id, error)
    home.reservations.remove_stale()
    return Removal(removed=tuple(removed), freed=freed)


def _trash_orphans(
    context: Context, dead: Sequence[str], own: Collection[str], surveyed: Mapping[str, str | None]
) -> None:
    """The survey may be out of date, so it only says which records need not be read again."""
    home = context.home
    unfinished = {id for owner in dead for id in home.owners.unfinished_of(owner)}
    is_alive = functools.cache(home.owners.is_alive)
    spared = {id for id, owner in surveyed.items() if owner is None or is_alive(owner)}
    for folder, manifest in home.sandboxes.items(skip=(spared - unfinished).union(own)):
        expired, is_unfinished = manifest.expired(time.time()), manifest.id in unfinished
        if not is_alive(manifest.owner) and (expired or is_unfinished or not manifest.persistent):
            home.trash.add(folder, unfinished=is_unfinished).release()
            why = "its time to live ran out" if expired else "its owner died"
            context.emit(
                StateChanged(
                    sandbox=manifest.id, name=manifest.name, state=State.DESTROYED, reason=why
                )
            )


def _trash_unreadable(home: Home, unread: Collection[str]) -> None:
    for folder in home.sandboxes.disposable():
        with contextlib.suppress(Error):
            is_damaged = folder.name in unread and folder.read_if_whole(Manifest) is None
            if is_damaged and not launcher.is_running(folder.path):
                home.trash.add(folder).release()

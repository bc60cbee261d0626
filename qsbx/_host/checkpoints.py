"""Where checkpoints are kept: named ones in the home, the others inside their sandbox's folder."""

import functools
from pathlib import Path

import trio

from .._machine import snapshots
from .._machine.machine import Machine
from .._machine.teardown import CHECKPOINTS
from .._model.errors import AlreadyExists, NotFound
from .._model.names import check_checkpoint_name, looks_like_id, split_key
from .._model.records import Snapshot
from .._store import files, folders
from .._store.home import Home, blocking


def with_id(home: Home, id: str) -> Path | None:
    if not looks_like_id(id):
        return None
    if (folder := home.sandboxes / id.partition(".")[0] / CHECKPOINTS / id).exists():
        return folder
    named = folders.read_all(Snapshot, home.checkpoints)
    return next((folder for folder, snapshot in named if snapshot.id == id), None)


def locate(home: Home, key: str) -> Path | None:
    """Return the folder of the checkpoint that the operator means, to export or remove it."""
    return with_id(home, key) or home.checkpoint_names.look_up_anywhere(key)


def locate_own(home: Home, key: str, tenant: str | None = None) -> Path | None:
    """Return the folder of a checkpoint to run. A bare name is `tenant`'s, or else the operator's.

    So no other tenant can put its own guest in the place of one that is missing.
    """
    names = home.checkpoint_names
    return with_id(home, key) or names.look_up(key, tenant) or names.look_up(key, None)


def borrow(folder: Path | None, key: str, into: Path) -> Snapshot:
    if folder is None or (snapshot := folders.borrow(Snapshot, folder, into)) is None:
        raise not_found(key)
    if looks_like_id(key) and key not in (snapshot.id, snapshot.name):  # It was just replaced.
        raise not_found(key)
    return snapshot


async def remove(home: Home, key: str) -> None:
    if (folder := locate(home, key)) is None:
        raise not_found(key)
    await home.discard(folder)


def list_all(home: Home, sandbox: str | None) -> list[Snapshot]:
    """Return the checkpoints of one sandbox, or of all, oldest first."""
    pattern = "*" if sandbox is None else split_key(sandbox, "sandbox")[1]
    parents = [home.checkpoints, *home.sandboxes.glob(f"{pattern}/{CHECKPOINTS}")]
    found = (each for parent in parents for _, each in folders.read_all(Snapshot, parent))
    return sorted((s for s in found if sandbox in (None, s.sandbox)), key=lambda s: s.created_at)


async def take(home: Home, machine: Machine, name: str | None) -> Snapshot:
    """Checkpoint a machine. If this is cancelled, the sandbox runs on and nothing is listed."""
    if name is not None:
        _require_free(home, machine.manifest.tenant, name)
    async with home.draft() as draft:
        snapshot = await snapshots.capture(machine, draft, name)
        await trio.lowlevel.checkpoint()
        if name is not None:
            return await publish(home, draft, snapshot, name)

        async def keep_with_sandbox() -> None:
            (parent := machine.folder / CHECKPOINTS).mkdir(0o700, exist_ok=True)
            durable = machine.manifest.persistent
            await blocking(
                functools.partial(
                    folders.publish, draft, snapshot, parent / snapshot.id, durable=durable
                )
            )

        await machine.transition(keep_with_sandbox, wait_out=True)
        return snapshot


async def publish(home: Home, draft: Path, snapshot: Snapshot, name: str) -> Snapshot:
    await blocking(files.sync, *(draft / file for file in snapshot.files()))  # Not under the lock.
    async with home.lock():
        _require_free(home, snapshot.tenant, name)
        place = home.checkpoint_names.place(snapshot.tenant, name)
        await blocking(folders.publish, draft, snapshot, place)
    return snapshot


def _require_free(home: Home, tenant: str | None, name: str) -> None:
    is_an_id = tenant is None and with_id(home, check_checkpoint_name(name))  # Of an early import.
    if is_an_id or home.checkpoint_names.find(tenant, check_checkpoint_name(name)):
        raise AlreadyExists(f"there is a checkpoint named {name!r} already")


def not_found(key: str) -> NotFound:
    return NotFound(f"there is no checkpoint with the name or id {key!r}")

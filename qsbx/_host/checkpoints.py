"""Where checkpoints are kept: named ones in the home, the others inside their sandbox's folder."""

import functools
from pathlib import Path

import trio

from .._machine import snapshots
from .._machine.machine import Machine
from .._machine.teardown import CHECKPOINTS
from .._model.errors import AlreadyExists, NotFound
from .._model.names import check_name
from .._model.records import Snapshot
from .._store import folders
from .._store.home import Home, blocking


def locate(home: Home, key: str) -> Path:
    """Return the folder of the checkpoint that has `key` as its name or id."""
    sandbox = check_name(key, "checkpoint").partition(".")[0]
    for folder in (home.checkpoints / key, home.sandboxes / sandbox / CHECKPOINTS / key):
        if folder.exists():
            return folder
    for folder, snapshot in folders.read_all(Snapshot, home.checkpoints):
        if snapshot.id == key:
            return folder
    raise not_found(key)


def borrow(home: Home, key: str, into: Path) -> Snapshot:
    if (snapshot := folders.borrow(Snapshot, locate(home, key), into)) is None:
        raise not_found(key)
    return snapshot


def list_all(home: Home, sandbox: str | None) -> list[Snapshot]:
    """Return the checkpoints of one sandbox, or of all, oldest first."""
    pattern = "*" if sandbox is None else check_name(sandbox, "sandbox")
    parents = [home.checkpoints, *home.sandboxes.glob(f"{pattern}/{CHECKPOINTS}")]
    found = (each for parent in parents for _, each in folders.read_all(Snapshot, parent))
    return sorted((s for s in found if sandbox in (None, s.sandbox)), key=lambda s: s.created_at)


async def take(home: Home, machine: Machine, name: str | None) -> Snapshot:
    """Checkpoint a machine. If this is cancelled, the sandbox runs on and nothing is listed."""
    if name is not None and (home.checkpoints / check_name(name, "checkpoint")).exists():
        raise _taken(name)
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
    try:
        await blocking(folders.publish, draft, snapshot, home.checkpoints / name)
    except FileExistsError:
        raise _taken(name) from None
    return snapshot


def _taken(name: str) -> AlreadyExists:
    return AlreadyExists(f"there is a checkpoint named {name!r} already")


def not_found(key: str) -> NotFound:
    return NotFound(f"there is no checkpoint with the name or id {key!r}")

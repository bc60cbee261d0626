"""Taking, finding and removing checkpoints."""

import contextlib
import functools
from collections.abc import Mapping

import attrs
import trio

from .._machine import snapshots
from .._machine.machine import Machine, Transition
from .._model.errors import AlreadyExists, NotFound, SandboxGone
from .._model.names import check_checkpoint_name, looks_like_id
from .._model.records import Snapshot
from .._store.folders import Folder
from .._store.home import Home, blocking
from .._store.sandboxes import checkpoints_in


def locate(home: Home, key: str) -> Folder | None:
    """Return the folder of the checkpoint that the operator means, to export or remove it."""
    return home.checkpoints.with_id(key) or home.checkpoints.names.look_up_anywhere(key)


def locate_own(home: Home, key: str, tenant: str | None = None) -> Folder | None:
    """Return the folder of a checkpoint to run. A bare name is `tenant`'s, or else the operator's.

    So no other tenant can put its own guest in the place of one that is missing.
    """
    names = home.checkpoints.names
    return home.checkpoints.with_id(key) or names.look_up(key, tenant) or names.look_up(key, None)


def link(folder: Folder | None, key: str, into: Folder) -> Snapshot:
    """Link the files of the checkpoint that `key` was found in, or raise NotFound."""
    if folder is None or (snapshot := into.link_all(Snapshot, folder)) is None:
        raise not_found(key)
    if looks_like_id(key) and key not in (snapshot.id, snapshot.name):  # It was just replaced.
        raise not_found(key)
    return snapshot


async def remove(home: Home, owned: Mapping[str, Machine], key: str) -> None:
    if (folder := locate(home, key)) is None:
        raise not_found(key)
    snapshot = folder.read_if_whole(Snapshot)
    await home.discard_everywhere(folder)
    machine = owned.get(snapshot.sandbox or "") if snapshot and not snapshot.name else None
    if machine is not None and machine.manifest.stored is not None:
        with contextlib.suppress(SandboxGone):
            await machine.transition(_note_change, needs_files=False)
        machine.context.replicas.current.note_change(machine.id)


async def restore(machine: Machine, key: str) -> None:
    home = machine.context.home
    async with home.staging() as source:
        snapshot = link(locate_own(home, key, machine.manifest.tenant), key, source)
        await snapshots.restore(machine, snapshot, source)


async def take(machine: Machine, name: str | None) -> Snapshot:
    """Checkpoint a machine. If this is cancelled, the sandbox runs on and nothing is listed."""
    home = machine.context.home
    if name is not None:
        _require_free(home, machine.manifest.tenant, name)
    async with home.staging() as staging:
        snapshot = await snapshots.capture(machine, staging, name)
        await trio.lowlevel.checkpoint()
        if name is not None:
            return await publish(home, staging, snapshot, name)

        async def keep_with_sandbox(t: Transition) -> None:
            place = checkpoints_in(machine.folder, make=True).folder(snapshot.id)
            durable = t.manifest.persistent
            await blocking(functools.partial(staging.publish, snapshot, place, durable=durable))
            await _note_change(t)

        await machine.transition(keep_with_sandbox, wait_out=True)
        return snapshot


async def _note_change(t: Transition) -> None:
    """Its unnamed checkpoints are part of a sandbox's stored copy."""
    if (stored := t.manifest.stored) is not None:
        await t.commit(stored=attrs.evolve(stored, settings=""))


async def publish(home: Home, staging: Folder, snapshot: Snapshot, name: str) -> Snapshot:
    await blocking(staging.sync, snapshot.files())  # Which is slow, so not under the lock.
    async with home.lock():
        _require_free(home, snapshot.tenant, name)
        place = home.checkpoints.names.place(snapshot.tenant, name)
        await blocking(staging.publish, snapshot, place)
    return snapshot


def _require_free(home: Home, tenant: str | None, name: str) -> None:
    check_checkpoint_name(name)
    is_an_id = tenant is None and home.checkpoints.with_id(name)  # Old imports may be so named.
    if is_an_id or home.checkpoints.names.find(tenant, name):
        raise AlreadyExists(f"there is a checkpoint named {name!r} already")


def not_found(key: str) -> NotFound:
    return NotFound(f"there is no checkpoint with the name or id {key!r}")

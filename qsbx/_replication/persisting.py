"""Storing one sandbox: its state at an instant, and then one conditional write of its entry."""

import time

import attrs

from .._bucket import entries
from .._bucket.collection import Upload
from .._bucket.entries import Entry, Found
from .._machine import capacity, layers, snapshots, volumes
from .._machine.machine import Machine, Transition
from .._model.errors import InvalidOption, StorageError, StoreUnavailable
from .._model.events import Persisted, Progress
from .._model.names import new_id
from .._model.records import Disk, Manifest, Snapshot, Stored
from .._model.states import Phase, State
from .._model.units import MiB
from .._store.folders import Folder
from .._store.home import Home, blocking
from .._store.sandboxes import checkpoints_in
from . import leases
from .link import Link
from .registry import Registry

_TRIES = 3
_SMALL_LAYER = 32 * MiB  # It is copied, so that sleeps do not lengthen the chain.


@attrs.frozen
class _Version:
    """A sandbox whose files are in a staging folder, and never change. `guest` is its key."""

    manifest: Manifest
    guest: str
    at: float
    checkpoints: tuple[Snapshot, ...] = ()


async def persist(link: Link, registry: Registry, machine: Machine) -> Persisted:
    """The caller sees to it that one runs at a time for a sandbox."""
    if not machine.manifest.persistent:
        raise InvalidOption(
            f"{machine.manifest.name} ends with its program, so it is not stored",
            hint="create it with persistent=True, or `fork` it so",
        )
    await link.join()
    for _ in range(_TRIES):
        await _claim(machine, store := link.id)
        async with link.uploading() as upload, link.home.staging() as staging:
            old = await link.run(entries.read, entries.sandbox_key(machine.id))
            if not leases.holds(_stored(machine), old and old.entry, link.host):
                await link.join(check=True)
                if link.id != store:  # A new store has lost it, and no other host has taken it.
                    continue
                await leases.give_up(registry, machine, old and old.entry)
                raise machine.refusal()
            if done := await _try(link, upload, machine, staging, old):
                link.context.emit(done)
                return done
    raise StoreUnavailable(f"the store refused {_TRIES} writes of {machine.manifest.name}")


def _stored(machine: Machine) -> Stored:
    assert machine.manifest.stored is not None
    return machine.manifest.stored


def _require_here(machine: Machine) -> None:
    """A host that is closing still stores its sandboxes, though they are ending."""
    if machine.state is State.DESTROYED or machine.phase is Phase.MOVED or machine.manifest.leaving:
        raise machine.refusal()


async def _claim(machine: Machine, store: str) -> None:
    """Record the lease before the store has it, so that no crash can leave a copy that is lost."""

    async def work(t: Transition) -> None:
        _require_here(machine)
        if t.manifest.evicted:
            raise StorageError(f"the files of {t.manifest.name} are in another store")
        await t.commit(stored=Stored(store=store, leases=(new_id(),)))

    if machine.manifest.stored is None or machine.manifest.stored.store != store:
        await machine.transition(work, final=True)


async def _try(
    link: Link, upload: Upload, machine: Machine, staging: Folder, old: Found | None
) -> Persisted | None:
    version = await _capture(link, machine, staging, old and old.entry)
    manifest, lease = version.manifest, _stored(machine).leases[-1]
    names = set(manifest.files()).union(*(each.files() for each in version.checkpoints))
    shown = Progress(sandbox=machine.id, task=f"Storing {manifest.name}", step="")
    files, sent = await link.send(upload, staging, names, old.entry.files if old else {}, shown)
    entry = Entry(
        host=link.host,
        files=files,
        sandbox=attrs.evolve(manifest, exposures=(), arrived_by=None, stored=None, evicted=None),
        own_checkpoints=version.checkpoints,
        volume_tenants=await blocking(_volume_tenants, link.home, machine.manifest),
        lease=lease,
        guest=version.guest,
        state_at=version.at,
    )
    _require_here(machine)
    key = entries.sandbox_key(machine.id)
    if await link.run(lambda _: upload.commit(key, entry, old)) is None:
        return None

    async def note(t: Transition) -> None:
        _require_here(machine)
        is_whole = set(checkpoints_in(machine.folder).list_keys()) <= {
            each.id for each in version.checkpoints
        }
        settings = manifest.settings_key * is_whole
        stored = Stored(
            store=link.id, leases=(lease,), at=version.at, guest=version.guest, settings=settings
        )
        await t.note(stored=stored)

    await machine.transition(note, final=True)
    return Persisted(sandbox=machine.id, stored_at=version.at, sent=sent)


async def _capture(link: Link, machine: Machine, staging: Folder, old: Entry | None) -> _Version:
    async def while_still(t: Transition) -> _Version | None:
        _require_here(machine)
        if not (key := t.manifest.guest_key):
            return None
        if old and old.sandbox and old.guest == key:
            return _Version(with_files_of(t.manifest, old.sandbox), key, time.time())
        if t.manifest.evicted:
            raise StorageError(f"the store no longer has the files of {t.manifest.name}")
        disks = await _freeze_disks(t, staging)
        return _Version(attrs.evolve(t.manifest, disks=disks), key, time.time())

    if (version := await machine.transition(while_still, final=True, wait_out=True)) is None:
        if machine.is_answering and machine.vm is not None:
            await machine.vm.flush()  # For a host that can only boot from the disk.
        began = time.time()
        if machine.state is State.PAUSED:
            link.capturing.add(machine.id)
        try:
            snapshot = await snapshots.capture(machine, staging, None)
        finally:
            link.capturing.discard(machine.id)
        manifest = attrs.evolve(
            with_files_of(machine.manifest, snapshot), state=State.ASLEEP, reason="", flushed=None
        )
        version = _Version(manifest, "", began)
    own = await blocking(_link_checkpoints, machine.folder, staging)
    return attrs.evolve(version, checkpoints=own)


def with_files_of(manifest: Manifest, guest: Manifest | Snapshot) -> Manifest:
    """Return a sandbox's present settings on another record's guest. A disk may have grown."""
    root = attrs.evolve(guest.disks[0], size=max(manifest.disks[0].size, guest.disks[0].size))
    return attrs.evolve(
        manifest,
        image=guest.image,
        defaults=guest.defaults,
        hardware=guest.hardware,
        disks=(root, *guest.disks[1:]),
        memory=guest.memory,
        changes=guest.changes,
        saved=guest.saved,
    )


async def _freeze_disks(t: Transition, staging: Folder) -> tuple[Disk, ...]:
    """Link a still guest's files, and return its disks with layers that it will never write to."""
    folder, before = t.machine.folder, t.manifest
    staging.link(before.files(), folder)
    size = folder.allocated(before.own_files())
    if size > _SMALL_LAYER and not any(map(layers.is_long, before.disks)):
        disks = layers.with_new_tops(folder, before.disks)
        await blocking(folder.sync, [disk.layers[-1] for disk in disks])
        await t.commit(disks=disks)
        return before.disks
    capacity.require_reserve(t.machine.context.home, size)
    copies = await blocking(lambda: [staging.copy_layer(top) for top in before.own_files()])
    return tuple(
        attrs.evolve(disk, layers=(*disk.layers[:-1], copy))
        for disk, copy in zip(before.disks, copies, strict=True)
    )


def _volume_tenants(home: Home, manifest: Manifest) -> dict[str, str]:
    found = {str(disk.slot): volumes.leased_by(home, manifest, disk) for disk in manifest.disks}
    return {slot: each[1].tenant for slot, each in found.items() if each and each[1].tenant}


def _link_checkpoints(folder: Folder, staging: Folder) -> tuple[Snapshot, ...]:
    own = checkpoints_in(folder)
    linked = (staging.link_all(Snapshot, own.folder(id)) for id in own.list_keys())
    return tuple(filter(None, linked))

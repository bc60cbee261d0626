"""Freeing the disk of sleepers that are safely stored, and fetching them back."""

import attrs

from .._bucket import entries, transfers
from .._machine import layers, snapshots
from .._machine.machine import Machine, Transition
from .._model.errors import SandboxGone, StorageError
from .._model.events import Progress
from .._model.records import Manifest
from .._model.states import State
from .._model.units import GiB
from .._store.folders import Folder
from .._store.home import blocking
from . import leases, persisting
from .link import Link

KEEP_FREE = 2 * GiB  # Besides what is reserved for the memory of guests.


def is_short(link: Link, size: int) -> bool:
    return link.home.free_space() - link.home.reservations.at_most() < size + KEEP_FREE


def may_evict(machine: Machine) -> bool:
    """The writer of a volume stays, since destroying it hands its layers back."""
    manifest = machine.manifest
    is_busy = not machine.is_settled or machine.is_ending or machine.activity.has_calls
    stays = manifest.has_leases or any(map(layers.is_long, manifest.disks))
    return not (is_busy or manifest.evicted or stays) and manifest.is_stored


def keep_chains_short(machine: Machine) -> None:
    """Each eviction and recovery adds a layer, and only a running guest can merge them."""

    async def work(t: Transition) -> None:
        if machine.state is State.RUNNING:
            await snapshots.shorten_chains(t)

    if machine.state is State.RUNNING and any(map(layers.is_long, machine.manifest.disks)):
        machine.spawn(lambda: machine.transition(work, needs_files=False))


async def evict(link: Link, machine: Machine) -> None:
    """Remove its files, once the store is seen to have them. One that is shared is linked again."""
    before = machine.manifest
    found = await link.run(entries.read, entries.sandbox_key(machine.id))
    entry = found and found.entry
    if not (entry and entry.sandbox and before.stored and entry.guest == before.guest_key):
        return
    if before.stored.store != link.id or not leases.holds(before.stored, entry, link.host):
        return
    stored, folder = entry.sandbox, machine.folder
    names = set(stored.files())
    await link.run(transfers.require_chunks, [entry.files[name] for name in names])

    async def work(t: Transition) -> None:
        if t.manifest == before:
            same = persisting.with_files_of(before, stored)
            disks = layers.with_new_tops(folder, same.disks)
            await blocking(folder.sync, [disk.layers[-1] for disk in disks])
            await t.commit(attrs.evolve(same, disks=disks), evicted=True)
            await blocking(lambda: [folder.remove(name) for name in names])
            link.context.standbys.drop_unused()

    if may_evict(machine):
        await machine.transition(work, needs_files=False)


async def fetch(link: Link, manifest: Manifest, folder: Folder) -> None:
    await link.join()
    if manifest.stored is None or manifest.stored.store != link.id:
        raise StorageError(f"the files of {manifest.name} are in another store than this host's")
    found = await link.run(entries.read, entries.sandbox_key(manifest.id))
    if found is None or not leases.holds(manifest.stored, found.entry, link.host):
        raise SandboxGone(f"the sandbox {manifest.name} is no longer this host's in the store")
    missing = [name for name in manifest.files() if not folder.has(name)]
    if not found.entry.files.keys() >= set(missing):
        raise StorageError(f"the store no longer has the files of {manifest.name}")
    shown = Progress(sandbox=manifest.id, task=f"Fetching {manifest.name}", step="")
    async with link.home.staging() as staging:
        await link.fetch({name: found.entry.files[name] for name in missing}, staging, shown)
        folder.link(missing, staging)

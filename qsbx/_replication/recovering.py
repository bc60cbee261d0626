"""Taking a sandbox from the store. Its files come first, so a failure leaves its lease alone."""

import contextlib
import time

import attrs
import trio

from .._bucket import entries, hosts, pages
from .._bucket.entries import Entry, Found
from .._machine import bridging, capacity, hardware, layers, lifecycle
from .._model.errors import (
    AlreadyExists,
    BootError,
    CapacityError,
    InUse,
    InvalidOption,
    NotFound,
    SandboxGone,
    StorageError,
)
from .._model.events import Progress, Recovered
from .._model.info import SandboxInfo
from .._model.names import looks_like_id, new_id, split_key
from .._model.records import Manifest, Mirror, Stored, Volume
from .._model.states import State
from .._model.storing import Recover
from .._model.transport import Moved
from .._store.folders import Folder
from .._store.home import blocking
from .._store.sandboxes import checkpoints_in
from . import leases, mirroring
from .link import Link
from .registry import Registry

_TRIES = 5
_LOOK_SECONDS = 0.5


class Recovery:
    def __init__(self, link: Link, registry: Registry) -> None:
        self._link, self._home, self._registry = link, link.home, registry
        self._watched: dict[str, tuple[frozenset[str], float]] = {}  # Hosts' signs, since when.

    async def find(self, key: str, tenant: str | None) -> tuple[Found, Manifest]:
        """Return the stored sandbox that a tenant means by a name or id, or the operator does."""
        await self._link.join()
        owner, name = split_key(key, "sandbox")
        matches: list[tuple[Found, Manifest]] = []

        def consider(found: Found | None) -> None:
            stored = found.entry.sandbox if found else None
            is_meant = stored and name in (stored.id, stored.name)
            if found and stored and is_meant and {tenant, owner} <= {None, stored.tenant}:
                matches.append((found, stored))

        if looks_like_id(name):
            consider(await self._link.run(entries.read, entries.sandbox_key(name)))
        if not matches:
            for each in (await self._link.read_all("sandbox")).values():
                consider(each)
        matches = [each for each in matches if each[1].tenant is None] or matches
        if not matches:
            raise NotFound(f"the store has no sandbox with the name or id {key!r}")
        if len(matches) > 1:
            hint = f"give an id: {', '.join(sorted(each.id for _, each in matches)[:10])}"
            raise InvalidOption(f"the store has several sandboxes named {key!r}", hint=hint)
        return matches[0]

    async def recover(self, request: Recover) -> SandboxInfo:
        link, (_, stored) = self._link, await self.find(request.key, request.tenant)
        async with self._home.lock(f"recover-{stored.id}"), self._home.staging() as staging:
            for _ in range(_TRIES):
                found, stored = await self.find(stored.id, request.tenant)
                if await self._is_here(stored.id, found.entry):
                    return await self._registry.find(stored.id)
                if await self._take(request, found, stored, staging):
                    break
            else:
                raise InUse(f"{stored.name} keeps changing in the store, so its host lives")
        entry = found.entry
        link.context.audit.divert(stored.id, None)
        link.context.emit(Recovered(sandbox=stored.id, host=entry.host, stored_at=entry.state_at))
        with contextlib.suppress(Moved, CapacityError):  # It is here, and runs when it is called.
            machine = await self._registry.machine(stored.id)
            if request.boot or not entry.guest:
                await lifecycle.start(machine)
        return await self._registry.find(stored.id)

    async def _is_here(self, id: str, entry: Entry) -> bool:
        """Whether this home has the sandbox, and its lease. A copy without that is given up."""
        if (manifest := self._home.sandboxes.read(id)) is None:
            return False
        stored = manifest.stored
        if (
            not stored
            or stored.store != self._link.id
            or leases.holds(stored, entry, self._link.host)
        ):
            return True
        with contextlib.suppress(SandboxGone):
            await leases.give_up(self._registry, await self._registry.machine(id), entry)
        return False

    async def _take(
        self, request: Recover, found: Found, stored: Manifest, staging: Folder
    ) -> bool:
        """Return False if the entry has changed meanwhile."""
        link, entry = self._link, found.entry
        manifest = await self._fitted(stored, entry, boot=request.boot)
        await self._wait_for_lease(entry, stored.name, force=request.force)
        names = set(manifest.files()).union(*(each.files() for each in entry.own_checkpoints))
        shown = Progress(sandbox=stored.id, task=f"Recovering {stored.name}", step="")
        await link.fetch({name: entry.files[name] for name in names}, staging, shown)
        await self._wait_for_lease(entry, stored.name, force=request.force)
        self._require_free_names(manifest, entry)
        if entry.host != link.host:
            await link.run(hosts.notify, entry.host, stored.id)
        taken = attrs.evolve(entry, host=link.host, lease=new_id(), moved_to=None)
        manifest = attrs.evolve(manifest, owner=leases.NO_OWNER, epoch=new_id())
        # It is stored again at once, since its epoch is new. That sends next to nothing.
        held = Stored(store=link.id, leases=(taken.lease,), at=entry.state_at)
        with trio.CancelScope(shield=True):
            try:
                # A write that fails may have lost only its reply.
                if not await link.run(entries.write, entries.sandbox_key(stored.id), taken, found):
                    return False
                await self._publish(attrs.evolve(manifest, stored=held), entry, staging)
            except Exception:
                if stored.id not in self._home.sandboxes:
                    await self._give_back(stored.id, taken, entry)
                raise
        return True

    async def _give_back(self, id: str, taken: Entry, before: Entry) -> None:
        """Or else other hosts would take it that this one has the sandbox."""
        with contextlib.suppress(StorageError):
            now = await self._link.run(entries.read, key := entries.sandbox_key(id))
            if now is not None and now.entry.lease == taken.lease:
                await self._link.run(entries.write, key, before, now)

    async def _fitted(self, stored: Manifest, entry: Entry, *, boot: bool) -> Manifest:
        """Return the manifest for this host, or raise if the sandbox cannot live here."""
        capacity.require_not_draining(self._home)
        if stored.expired(time.time()):
            raise SandboxGone(f"the sandbox {stored.name} is gone: its time to live ran out")
        self._require_free_names(stored, entry)
        bridging.require_bridge(stored.network, self._link.context.host_network)
        if boot and stored.state.has_memory:
            reason = "it was recovered without its memory"
            stored = attrs.evolve(stored.without_memory(), state=State.STOPPED, reason=reason)
        if stored.state.has_memory and (why := await hardware.why_not_resumable(stored.hardware)):
            raise BootError(
                f"this host cannot load the saved memory of {stored.name}: {why}",
                hint="recover it on another, or boot it from its disk with boot=True, or --boot",
            )
        await hardware.require_runnable(stored)
        return stored

    async def _wait_for_lease(self, entry: Entry, name: str, *, force: bool) -> None:
        """Return once its host has left or is silent. Raise InUse as soon as that shows life.

        After an outage of the store every lease looks old, so the host is also watched for a while.
        """
        hint = "`migrate` it from there, or take it with force=True, or --force"
        if entry.moved_to is not None and not force:
            raise InUse(f"{name} has moved to {entry.moved_to}, and may run there", hint=hint)
        first = None
        while not force and entry.host != self._link.host:
            if (signs := (await self._link.run(hosts.signs)).get(entry.host)) is None:
                return
            if signs.etags - (first := first or signs.etags):
                raise InUse(f"the host {entry.host} has {name}, and lives", hint=hint)
            if self._watched.get(entry.host, [None])[0] != signs.etags:
                self._watched[entry.host] = (signs.etags, trio.current_time())
            watched = trio.current_time() - self._watched[entry.host][1]
            if signs.age > hosts.LEASE_SECONDS and watched > 2 * hosts.RENEW_SECONDS:
                return
            await trio.sleep(_LOOK_SECONDS)

    def _require_free_names(self, manifest: Manifest, entry: Entry) -> None:
        is_here = manifest.id in self._home.sandboxes
        if is_here or self._registry.resolve_for(manifest.tenant, manifest.name):
            raise AlreadyExists(f"this host has a sandbox named {manifest.name!r} already")
        for disk in (each for each in manifest.disks if each.leased):
            folder = self._home.volumes.names.find(entry.tenant_of(disk), name := disk.volume or "")
            if folder and not mirroring.gives_way(self._link, folder, manifest.id):
                raise AlreadyExists(f"this host has another volume named {name!r}")

    async def _publish(self, manifest: Manifest, entry: Entry, staging: Folder) -> None:
        home, link = self._home, self._link
        volumes = []
        for disk in (each for each in manifest.disks if each.leased):
            volume = Volume(
                name=disk.volume or "",
                size=disk.size,
                layers=disk.layers,
                created_at=time.time(),
                lease=manifest.id,
                lease_slot=disk.slot,
                tenant=entry.tenant_of(disk),
            )
            volumes.append((volume, await link.run(entries.read, entries.key_of(volume))))

        def stage() -> Manifest:
            for name in filter(None, (manifest.memory, manifest.changes)):
                pages.remember(
                    home.page_digests, staging.file(name), entry.files[name], lambda: None
                )
            for snapshot in entry.own_checkpoints:
                home.add(snapshot, checkpoints_in(staging, make=True).folder(snapshot.id), staging)
            own = attrs.evolve(manifest, disks=layers.with_new_tops(staging, manifest.disks))
            staging.prune(own)
            home.sandboxes.stage(staging, own, durable=True)
            return own

        def publish(own: Manifest) -> None:
            for volume, found in volumes:
                if (old := home.volumes.names.find(volume.tenant, volume.name)) is not None:
                    home.remove(old)
                home.add(
                    volume, place := home.volumes.names.place(volume.tenant, volume.name), staging
                )
                # One that another has stored under this name meanwhile is not to be replaced.
                if found and found.entry.volume and found.entry.volume.lease == own.id:
                    key, at = entries.key_of(volume), found.entry.at
                    place.write_mirror(Mirror(store=link.id, key=key, at=at, signature=""))
            home.remove(home.departures.folder(own.id))
            home.sandboxes.publish(staging, own, durable=True)

        own = await blocking(stage)
        async with home.lock():
            self._require_free_names(own, entry)
            await blocking(publish, own)

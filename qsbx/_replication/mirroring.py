"""Images, named checkpoints and volumes: storing this home's, and fetching others' when named.

A home's copy remembers which stored version it is. If only one side has changed since, the other
follows. If both have, neither is touched, and that is reported.
"""

import contextlib
import hashlib
from collections.abc import Iterator
from typing import Any

import attrs
import trio

from .._bucket import entries, hosts
from .._bucket.entries import KINDS, Entry, Found
from .._machine import volumes
from .._model.errors import Error, InUse, StorageError, StoreUnavailable
from .._model.events import Progress
from .._model.records import Image, Mirror, Release, Snapshot, Volume
from .._store import folders
from .._store.folders import Folder
from .._store.home import Home, blocking, storage_errors
from .link import Link

Shared = Image | Snapshot | Volume


def _signature(thing: Shared) -> str:
    return hashlib.sha256(folders.encode(thing)).hexdigest()


def _mirror_in(link: Link, folder: Folder) -> Mirror | None:
    mirror = folder.read_mirror()
    return mirror if mirror is not None and mirror.store == link.id else None


def _mirror_of(link: Link, thing: Shared, at: float) -> Mirror:
    return Mirror(store=link.id, key=entries.key_of(thing), at=at, signature=_signature(thing))


def _things(home: Home) -> Iterator[tuple[Folder, Shared]]:
    yield from home.volumes.items()
    yield from home.checkpoints.items()
    # Each host builds its own of the built-in ones.
    yield from ((folder, image) for folder, image in home.images.items() if image.recipe is None)


def place_of(home: Home, thing: Shared) -> Folder | None:
    """Return the folder that has a thing's name in this home, if one does."""
    if isinstance(thing, Image):
        return folder if (folder := home.images.folder_of(thing)).exists() else None
    names = (home.volumes if isinstance(thing, Volume) else home.checkpoints).names
    return names.find(thing.tenant, str(thing.name))


def gives_way(link: Link, folder: Folder, sandbox: str) -> bool:
    """Whether a volume here can be replaced by the one that a recovered sandbox writes to."""
    volume, mirror = folder.read(Volume), _mirror_in(link, folder)
    if volume is None or volumes.holder(link.home, volume):
        return volume is None
    return volume.lease == sandbox or (
        mirror is not None and mirror.signature == _signature(volume)
    )


async def store_all(link: Link) -> dict[str, str]:
    """Bring this home and the store into step. Return why, for each thing that could not be."""
    unstored = {}
    if things := await blocking(lambda: list(_things(link.home))):
        stored = await link.read_all(*{KINDS[type(thing)] for _, thing in things})
    for folder, thing in things:
        await trio.lowlevel.checkpoint()
        try:
            with storage_errors():
                if isinstance(thing, Volume) and thing.lease:
                    thing = await _without_dead_lease(link.home, folder, thing)
                await _reconcile(link, folder, thing, stored.get(entries.key_of(thing)))
        except StoreUnavailable:
            raise
        except Error as error:
            tenant = f"{thing.tenant}/" if thing.tenant else ""
            unstored[f"{KINDS[type(thing)]} {tenant}{thing.name}"] = error.message
    return unstored


async def _without_dead_lease(home: Home, folder: Folder, volume: Volume) -> Volume:
    """A create that failed leaves one, which other hosts could not tell from a live one."""
    async with home.lock():
        if folder.read_if_whole(Volume) == volume and not volumes.holder(home, volume):
            volume = attrs.evolve(volume, lease=None, lease_slot=None, last_writer=volume.lease)
            await blocking(lambda: folder.commit(volume, durable=True))
    return volume


async def _reconcile(link: Link, folder: Folder, thing: Shared, found: Found | None) -> None:
    mirror, entry = _mirror_in(link, folder), found and found.entry
    is_changed = mirror is None or mirror.signature != _signature(thing)
    if entry is not None and entry.thing == thing:
        if mirror != (same := _mirror_of(link, thing, entry.at)):
            with contextlib.suppress(FileNotFoundError):
                await blocking(folder.write_mirror, same)
    elif (
        entry is None or (mirror and mirror.at == entry.at) or (is_changed and _wins(thing, entry))
    ):
        await _store(link, folder, thing, found)
    elif not await drop_if_outdated(link, folder, thing, entry):
        raise StorageError("the store has another of that name; export this one, and remove it")


def _wins(thing: Shared, entry: Entry) -> bool:
    """Whether a change here replaces a version that it was not made from."""
    if isinstance(thing, Image) and entry.image:
        return thing.created_at > entry.image.created_at
    if isinstance(thing, Volume) and entry.volume:  # Its stored writer is or was here.
        return entry.volume.lease in {thing.lease, thing.last_writer} - {None}
    return entry.thing is None


async def drop_if_outdated(link: Link, folder: Folder, thing: Shared, entry: Entry) -> bool:
    """Remove a copy that has not changed, of what has since been replaced or removed elsewhere."""
    home = link.home
    async with home.lock(f"image-{folder.name}" if isinstance(thing, Image) else "home"):
        mirror = _mirror_in(link, folder)
        if folder.read_if_whole(type(thing)) != thing:
            return True  # The next pass sees what it has become.
        is_in_use = isinstance(thing, Volume) and volumes.holder(home, thing)
        if (
            is_in_use
            or not mirror
            or mirror.signature != _signature(thing)
            or entry.at <= mirror.at
        ):
            return False
        await home.discard(folder)
        return True


async def _store(link: Link, folder: Folder, thing: Shared, old: Found | None) -> None:
    kind, key = KINDS[type(thing)], entries.key_of(thing)
    async with link.uploading() as upload, link.home.staging() as staging:
        if (
            staging.link_all(type(thing), folder) != thing
            or await link.run(entries.read, key) != old
        ):
            return
        shown = Progress(task=f"Storing the {kind} {thing.name}", step="")
        before = old.entry.files if old else {}
        files, _ = await link.send(upload, staging, set(thing.files()), before, shown)
        named: dict[str, Any] = {kind: thing}
        entry = Entry(host=link.host, files=files, **named)
        if (written := await link.run(lambda _: upload.commit(key, entry, old))) is None:
            raise StorageError("another host stored one of that name at the same time")
    mirror = _mirror_of(link, thing, written.at)
    try:
        await blocking(folder.write_mirror, mirror)
    except FileNotFoundError:  # It was removed on the way.
        await blocking(link.home.release, Release(store=link.id, mirror=mirror))


async def fetch(link: Link, entry: Entry) -> None:
    """Give this home a stored thing, unless it has one of that name or has just removed this."""
    home, thing = link.home, entry.checkpoint or entry.volume or entry.image
    if thing is None:
        return
    mirror = _mirror_of(link, thing, entry.at)
    removed = (each.mirror for each in await blocking(home.releases.all) if each.mirror)
    if any((each.key, each.at) == (mirror.key, mirror.at) for each in removed):
        return
    if isinstance(thing, Volume) and thing.lease is not None:
        await _require_no_writer(link, thing.name, thing.lease, entry.host)
        thing = attrs.evolve(thing, lease=None, lease_slot=None)
    async with home.lock(f"fetch-{mirror.key[-32:]}"), home.staging() as staging:
        if (own := place_of(home, thing)) is not None:
            image = own.read_if_whole(Image) if isinstance(thing, Image) else None
            if image is None or image.recipe is None:
                return
            async with home.lock(f"image-{own.name}"):  # A user's takes a built-in one's place.
                await home.discard(own)
        shown = Progress(task=f"Fetching the {KINDS[type(thing)]} {thing.name}", step="")
        await link.fetch(entry.files, staging, shown)
        await blocking(staging.write_mirror, mirror)
        async with home.lock():
            if isinstance(thing, Image):
                place = home.images.folder_of(thing)
            else:
                names = (home.volumes if isinstance(thing, Volume) else home.checkpoints).names
                place = names.place(thing.tenant, str(thing.name))
            if place_of(home, thing) is None:
                with contextlib.suppress(FileExistsError):
                    await blocking(staging.publish, thing, place)


async def _require_no_writer(link: Link, name: str, sandbox: str, host: str) -> None:
    """A writer that was never stored has ended with its host."""
    found = await link.run(entries.read, entries.sandbox_key(sandbox))
    if (found and found.entry.sandbox) or host in await link.run(hosts.living):
        raise InUse(
            f"the volume {name} is attached, writable, to the sandbox {sandbox} of another host",
            hint="it is free again once that sandbox is destroyed",
        )


async def tell_of_release(link: Link, release: Release) -> None:
    """Mark what has left this home, unless the store's is another host's or a later version."""
    key = release.mirror.key if release.mirror else entries.sandbox_key(release.sandbox or "")
    while True:
        found = await link.run(entries.read, key)
        mark = Entry(host=link.host, lease=release.leases[-1] if release.leases else "")
        if release.mirror is not None:
            is_ours = found is not None and found.entry.at == release.mirror.at
        else:  # With no entry, the mark keeps out a first upload that is under way.
            is_ours = found is None or found.entry.lease in release.leases
        if release.moved_to is not None:
            if found is None or found.entry.sandbox is None:
                return
            mark = attrs.evolve(found.entry, moved_to=release.moved_to)
        if not is_ours or await link.run(entries.write, key, mark, found) is not None:
            return

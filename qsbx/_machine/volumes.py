"""Named volumes, and their leases.

A sandbox that attaches a volume links the volume's layers and writes to a layer of its own. A
writer hands that layer back when it is destroyed. So no layer changes under a reader, a
checkpoint or saved memory, and QEMU's own locks, which end with its process, are not relied on.
"""

import contextlib
import time
from pathlib import Path

import attrs

from .. import _notices
from .._images import debian
from .._model.errors import AlreadyExists, InUse, InvalidOption, NotFound, UnflushedVolumeWarning
from .._model.info import VolumeInfo
from .._model.names import check_name
from .._model.options import MAX_DISK, MAX_VOLUMES, MIN_DISK, Options, check_size
from .._model.records import Disk, Manifest, Volume
from .._store import files, folders
from .._store.home import Home, blocking
from . import layers


def locate(home: Home, key: str, tenant: str | None) -> Path:
    """Return the folder of one of a tenant's volumes, or the operator's own or `TENANT/NAME`."""
    if (folder := home.volume_names.look_up(key, tenant)) is None:
        raise not_found(key)
    return folder


def locate_anywhere(home: Home, key: str) -> Path:
    """Return the folder of the volume that the operator means, to export or remove it."""
    if (folder := home.volume_names.look_up_anywhere(key)) is None:
        raise not_found(key)
    return folder


def leased_by(home: Home, manifest: Manifest, disk: Disk) -> tuple[Path, Volume] | None:
    """Return the volume that a disk is the writable copy of. It may be another tenant's."""
    if not disk.leased or disk.volume is None:
        return None
    for folder in home.volume_names.of_all_tenants(disk.volume):
        volume = folders.read_if_whole(Volume, folder)
        # An operator's sandbox can have two tenants' volumes of one name.
        if volume is not None and (volume.lease, volume.lease_slot or disk.slot) == (
            manifest.id,
            disk.slot,
        ):
            return folder, volume
    return None


def holder(home: Home, volume: Volume) -> str | None:
    """Return the id of the sandbox that has the volume's lease, if that sandbox still exists."""
    places = (home.sandboxes, home.trash)
    held = volume.lease is not None and any((place / volume.lease).exists() for place in places)
    return volume.lease if held else None


def describe(home: Home, volume: Volume) -> VolumeInfo:
    used = 0
    if (folder := home.volume_names.find(volume.tenant, volume.name)) is not None:
        with contextlib.suppress(FileNotFoundError):
            used = files.allocated(folder / name for name in volume.layers)
    return VolumeInfo(
        name=volume.name,
        size=volume.size,
        used=used,
        sandbox=holder(home, volume),
        created_at=volume.created_at,
        tenant=volume.tenant,
        unflushed=volume.unflushed,
    )


def not_found(name: str) -> NotFound:
    return NotFound(f"there is no volume named {name!r}", hint="host.volumes.create makes one")


def require_free(home: Home, folder: Path) -> Volume:
    """Return a volume that no sandbox is writing to. Call this under the home's lock."""
    if (volume := folders.read(Volume, folder)) is None:
        raise not_found(folder.name.partition("@")[0])
    if sandbox := holder(home, volume):
        raise InUse(
            f"the volume {volume.name} is attached, writable, to the sandbox {sandbox}",
            hint="it is free again once that sandbox is destroyed",
        )
    return volume


async def create(home: Home, name: str, size: int, tenant: str | None) -> Volume:
    check_size("size", size, MIN_DISK, MAX_DISK)
    check_name(name, "volume")
    async with home.draft() as draft:
        await debian.format_empty(draft / "disk", size)
        layer = await blocking(files.seal, draft / "disk", "raw")
        volume = Volume(
            name=name, size=size, layers=(layer,), created_at=time.time(), tenant=tenant
        )
        return await publish(home, draft, volume)


async def publish(home: Home, draft: Path, volume: Volume) -> Volume:
    await blocking(files.sync, *(draft / layer for layer in volume.layers))
    async with home.lock():
        if home.volume_names.find(volume.tenant, volume.name) is not None:
            raise AlreadyExists(f"there is a volume named {volume.name!r} already")
        place = home.volume_names.place(volume.tenant, volume.name)
        await blocking(folders.publish, draft, volume, place)
    return volume


async def remove(home: Home, key: str) -> None:
    async with home.lock():
        require_free(home, folder := locate_anywhere(home, key))
        await home.discard(folder)


async def attach(
    home: Home, sandbox: str, disks: tuple[Disk, ...], options: Options, draft: Path
) -> tuple[Disk, ...]:
    """Add volumes to the disks of a sandbox that is being made in `draft`.

    Call this under the home's lock, and publish the sandbox before releasing it.
    """
    mounts = options.volumes or {}
    slots = sorted(set(range(1, MAX_VOLUMES + 1)) - {disk.slot for disk in disks})
    if len(mounts) > len(slots):
        raise InvalidOption(f"a sandbox takes {MAX_VOLUMES} volumes, counting the checkpoint's")
    added, attached = [], dict[Path, bool]()
    for slot, (path, mount) in zip(slots, mounts.items(), strict=False):
        if any(disk.path == path for disk in disks):
            raise InvalidOption(f"the checkpoint has a volume at {path} already")
        volume = require_free(home, folder := locate(home, mount.volume, options.tenant))
        if folder in attached and not (mount.read_only and attached[folder]):
            raise InvalidOption(f"the volume {volume.name} is attached twice")
        attached[folder] = mount.read_only
        if volume.unflushed:
            _notices.warn(
                UnflushedVolumeWarning(
                    f"the last writer of the volume {volume.name} ended without writing out its "
                    "caches, so the newest files may be missing or incomplete"
                )
            )
        files.link_all(volume.layers, folder, draft)
        if not mount.read_only:
            leased = attrs.evolve(volume, lease=sandbox, lease_slot=slot)
            await blocking(lambda: folders.commit(folder, leased, durable=True))  # noqa: B023
        added.append(
            Disk(
                slot=slot,
                size=volume.size,
                layers=volume.layers,
                path=path,
                read_only=mount.read_only,
                volume=volume.name,
                keep=mount.keep,
            )
        )
    return (*disks, *layers.with_new_tops(draft, added))


async def hand_back(
    home: Home, manifest: Manifest, folder: Path, *, flushed: bool
) -> tuple[list[str], list[str]]:
    """End the leases of a sandbox that has no process. Return the volumes removed, and kept."""
    removed: list[str] = []
    kept: list[str] = []
    for disk in manifest.disks:
        if disk.volume is None:
            continue
        (kept if disk.keep else removed).append(f"volume {disk.volume}")
        if (leased := leased_by(home, manifest, disk)) is None:
            continue
        target, volume = leased
        if disk.keep:
            returned = attrs.evolve(
                volume, layers=disk.layers, lease=None, lease_slot=None, unflushed=not flushed
            )
            removed += [] if flushed else [f"unsynced writes to volume {disk.volume}"]
            await blocking(folders.replace, target, returned, folder)
        else:
            await home.discard(target)
    return removed, kept

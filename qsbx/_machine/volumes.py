"""Named volumes, and their leases.

A sandbox that attaches a volume links the volume's layers and writes to a layer of its own. A
writer hands that layer back when it is destroyed. So no layer changes under a reader, a
checkpoint or saved memory, and QEMU's own locks, which end with its process, are not relied on.
"""

import functools
import time

import attrs

from .. import _notices
from .._images import debian
from .._model.checks import check_size
from .._model.errors import AlreadyExists, InUse, InvalidOption, NotFound, UnflushedVolumeWarning
from .._model.info import VolumeInfo
from .._model.names import check_name
from .._model.options import MAX_DISK, MAX_VOLUMES, MIN_DISK, Options
from .._model.records import Disk, Manifest, Volume
from .._store.folders import Folder
from .._store.home import Home, blocking
from . import layers


def locate(home: Home, key: str, tenant: str | None) -> Folder:
    """Return the folder of one of a tenant's volumes, or the operator's own or `TENANT/NAME`."""
    if (folder := home.volumes.names.look_up(key, tenant)) is None:
        raise not_found(key)
    return folder


def locate_anywhere(home: Home, key: str) -> Folder:
    """Return the folder of the volume that the operator means, to export or remove it."""
    if (folder := home.volumes.names.look_up_anywhere(key)) is None:
        raise not_found(key)
    return folder


def leased_by(home: Home, manifest: Manifest, disk: Disk) -> tuple[Folder, Volume] | None:
    """Return the volume that a disk is the writable copy of. It may be another tenant's."""
    if not disk.leased or disk.volume is None:
        return None
    for folder in home.volumes.names.of_all_tenants(disk.volume):
        volume = folder.read_if_whole(Volume)
        # An operator's sandbox can have two tenants' volumes of one name.
        if volume and volume.lease == manifest.id and (volume.lease_slot or disk.slot) == disk.slot:
            return folder, volume
    return None


def holder(home: Home, volume: Volume) -> str | None:
    """Return the id of the sandbox that has the volume's lease, if that sandbox still exists."""
    id = volume.lease
    return id if id is not None and (id in home.sandboxes or id in home.trash) else None


def describe(home: Home, volume: Volume) -> VolumeInfo:
    folder = home.volumes.names.find(volume.tenant, volume.name)
    return VolumeInfo(
        name=volume.name,
        size=volume.size,
        used=folder.allocated(volume.layers) if folder else 0,
        sandbox=holder(home, volume),
        created_at=volume.created_at,
        tenant=volume.tenant,
        unflushed=volume.unflushed,
    )


def not_found(name: str) -> NotFound:
    return NotFound(f"there is no volume named {name!r}", hint="host.volumes.create makes one")


def require_free(home: Home, folder: Folder) -> Volume:
    """Return a volume that no sandbox is writing to. Call this under the home's lock."""
    if (volume := folder.read(Volume)) is None:
        raise not_found(folder.name.partition("@")[0])
    if sandbox := holder(home, volume):
        raise InUse(
            f"the volume {volume.name} is attached, writable, to the sandbox {sandbox}",
            hint="it is free again once that sandbox is destroyed",
        )
    return volume


async def create(home: Home, name: str, size: int, tenant: str | None) -> VolumeInfo:
    check_size("size", size, MIN_DISK, MAX_DISK)
    check_name(name, "volume")
    async with home.staging() as staging:
        await debian.format_empty(staging.file("disk"), size)
        layer = await blocking(staging.seal, "disk", "raw")
        volume = Volume(
            name=name, size=size, layers=(layer,), created_at=time.time(), tenant=tenant
        )
        return await publish(home, staging, volume)


async def publish(home: Home, staging: Folder, volume: Volume) -> VolumeInfo:
    await blocking(staging.sync, volume.layers)
    async with home.lock():
        if home.volumes.names.find(volume.tenant, volume.name) is not None:
            raise AlreadyExists(f"there is a volume named {volume.name!r} already")
        place = home.volumes.names.place(volume.tenant, volume.name)
        await blocking(staging.publish, volume, place)
    return describe(home, volume)


async def remove(home: Home, key: str) -> None:
    async with home.lock():
        require_free(home, folder := locate_anywhere(home, key))
        await home.discard_everywhere(folder)


async def attach(
    home: Home, sandbox: str, disks: tuple[Disk, ...], options: Options, staging: Folder
) -> tuple[Disk, ...]:
    """Add volumes to the disks of a sandbox that is being made in `staging`.

    Call this under the home's lock, and publish the sandbox before releasing it.
    """
    mounts = options.volumes or {}
    slots = sorted(set(range(1, MAX_VOLUMES + 1)) - {disk.slot for disk in disks})
    if len(mounts) > len(slots):
        raise InvalidOption(f"a sandbox takes {MAX_VOLUMES} volumes, counting the checkpoint's")
    added, attached = [], dict[Folder, bool]()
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
        staging.link(volume.layers, folder)
        if not mount.read_only:
            leased = attrs.evolve(volume, lease=sandbox, lease_slot=slot)
            await blocking(functools.partial(folder.commit, leased, durable=True))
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
    return (*disks, *layers.with_new_tops(staging, added))


async def hand_back(
    home: Home, manifest: Manifest, folder: Folder, *, flushed: bool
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
                volume,
                layers=disk.layers,
                lease=None,
                lease_slot=None,
                unflushed=not flushed,
                last_writer=manifest.id,
            )
            removed += [] if flushed else [f"unsynced writes to volume {disk.volume}"]
            await blocking(target.replace, returned, folder)
        else:
            await home.discard_everywhere(target)
    return removed, kept

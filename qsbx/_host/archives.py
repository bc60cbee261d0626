"""Exporting and importing images, checkpoints and volumes."""

import contextlib
import functools
from collections.abc import AsyncIterator, Iterator

import attrs
import trio

from .._images import catalogue
from .._images.catalogue import Catalogue
from .._machine import capacity, snapshots, volumes
from .._model.errors import AlreadyExists, InvalidOption, NotFound, StorageError
from .._model.info import Checkpoint, ImageInfo, VolumeInfo, checkpoint_info, image_info
from .._model.names import new_checkpoint_id, new_id
from .._model.records import MAX_LAYERS, Image, Snapshot, Volume
from .._model.requests import Export
from .._model.transport import Items
from .._store import archive
from .._store.folders import Folder, R, Record
from .._store.home import Home, blocking, storage_errors
from . import checkpoints


@attrs.frozen
class Archives:
    _home: Home
    _images: Catalogue

    @contextlib.asynccontextmanager
    async def export(self, request: Export) -> AsyncIterator[AsyncIterator[bytes]]:
        async with self._home.staging() as staging:
            with storage_errors():
                record = await self._link(request.kind, request.key, request.tenant, staging)
            with contextlib.closing(archive.pack(request.kind, record, staging.path)) as source:
                yield Items(functools.partial(_next_chunk, source))

    async def upload(self, id: str, offset: int, data: bytes | None) -> None:
        if data is None:
            await blocking(self._home.owners.remove_upload, id)
        else:
            capacity.require_disk(self._home, len(data))
            await blocking(self._home.owners.write_upload, id, offset, data)

    async def import_image(self, upload: str, name: str | None) -> ImageInfo:
        async with self._unpacked("image", Image, upload) as (image, staging):
            _require_short(image.chain())
            # With no recipe, an image is never rebuilt behind its user's back. And nothing shows
            # that its layers hold what they claim, so no other image may build on them, and
            # no pull may take it for a registry's.
            layers = tuple(attrs.evolve(layer, chain_id=None) for layer in image.layers)
            defaults = attrs.evolve(image.defaults, entrypoint=None)
            image = attrs.evolve(image, recipe=None, layers=layers, tenant=None, defaults=defaults)
            image = attrs.evolve(image, name=name or image.name, id=None, digests=())
            if image.name not in catalogue.RESERVED:
                catalogue.own_name(image.name)
            elif name is None and (old := self._home.images.named(image.name, None)):
                if old.digest != image.digest:
                    hint = f"give it another name, or name={image.name!r} to replace this host's"
                    raise AlreadyExists(f"the archive has another {image.name}", hint=hint)
                return image_info(old)
            return image_info(await self._images.add(staging, image))

    async def import_checkpoint(self, upload: str, name: str | None) -> Checkpoint:
        async with self._unpacked("checkpoint", Snapshot, upload) as (snapshot, staging):
            if (name := name or snapshot.name) is None:
                raise InvalidOption("the checkpoint has no name", hint="give it one with name=")
            _require_short(*(disk.layers for disk in snapshot.disks))
            # Nothing in the file may claim to be one of this host's sandboxes or volumes.
            snapshot = snapshots.without_leases(snapshot)
            disks = tuple(attrs.evolve(disk, volume=None) for disk in snapshot.disks)
            snapshot = attrs.evolve(
                snapshot,
                id=new_checkpoint_id(new_id()),
                name=name,
                sandbox=None,
                tenant=None,
                disks=disks,
            )
            return checkpoint_info(await checkpoints.publish(self._home, staging, snapshot, name))

    async def import_volume(self, upload: str, name: str | None) -> VolumeInfo:
        async with self._unpacked("volume", Volume, upload) as (volume, staging):
            _require_short(volume.layers)
            volume = attrs.evolve(volume, name=name or volume.name, lease=None, tenant=None)
            return await volumes.publish(self._home, staging, volume)

    @contextlib.asynccontextmanager
    async def _unpacked(
        self, kind: str, record_type: type[R], upload: str
    ) -> AsyncIterator[tuple[R, Folder]]:
        path = self._home.owners.upload(upload)
        async with self._home.staging() as staging:
            unpack = functools.partial(archive.unpack, kind, record_type, path, staging.path)
            record = await blocking(unpack, capacity.DISK_FLOOR)
            await trio.lowlevel.checkpoint()
            yield record, staging

    async def _link(self, kind: str, key: str, tenant: str | None, into: Folder) -> Record:
        record: Record | None = None
        if kind == "checkpoint":
            record = checkpoints.link(checkpoints.locate(self._home, key), key, into)
        elif kind == "image":
            image = await self._images.get_own(key, tenant)
            record = into.link_all(Image, self._home.images.folder_of(image))
        elif kind == "volume":
            async with self._home.lock():
                volumes.require_free(self._home, folder := volumes.locate_anywhere(self._home, key))
                record = into.link_all(Volume, folder)
        if record is None:
            raise NotFound(f"there is no {kind} named {key!r}")
        return record


async def _next_chunk(source: Iterator[bytes]) -> bytes:
    with storage_errors():
        if (chunk := await trio.to_thread.run_sync(next, source, None)) is None:
            raise StopAsyncIteration
    return chunk


def _require_short(*chains: tuple[str, ...]) -> None:
    """Leave room for the layers that a sandbox adds before it first merges any."""
    if max(map(len, chains)) > MAX_LAYERS // 2:
        raise StorageError(f"a disk in the archive has more than {MAX_LAYERS // 2} layers")

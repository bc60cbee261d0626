"""Exporting and importing images, checkpoints and volumes."""

import contextlib
import functools
import os
from collections.abc import AsyncIterator, Iterator
from pathlib import Path

import attrs
import trio

from .._images.catalogue import Catalogue
from .._machine import capacity, snapshots, volumes
from .._model.errors import InvalidOption, NotFound, StorageError
from .._model.names import check_name, new_checkpoint_id, new_id
from .._model.records import MAX_LAYERS, Image, Snapshot, Volume
from .._store import archive, files, folders
from .._store.folders import R
from .._store.home import Home, blocking, storage_errors
from . import checkpoints


class _Chunks:
    def __init__(self, source: Iterator[bytes]) -> None:
        self._source = source

    def __aiter__(self) -> "_Chunks":
        return self

    async def __anext__(self) -> bytes:
        with storage_errors():
            chunk = await trio.to_thread.run_sync(next, self._source, None)
        if chunk is None:
            raise StopAsyncIteration
        return chunk


class Archives:
    def __init__(self, home: Home, images: Catalogue) -> None:
        self._home = home
        self._images = images

    @contextlib.asynccontextmanager
    async def export(self, kind: str, key: str) -> AsyncIterator[AsyncIterator[bytes]]:
        async with self._home.draft() as draft:
            with storage_errors():
                record = await self._borrow(kind, key, draft)
            with contextlib.closing(archive.pack(kind, record, draft)) as source:
                yield _Chunks(source)

    async def upload(self, id: str, offset: int, data: bytes | None) -> None:
        if data is None:
            await blocking(folders.remove, self._upload(id))
            return
        capacity.require_disk(self._home, len(data))
        fd = os.open(self._upload(id), os.O_WRONLY | os.O_CREAT, 0o600)
        try:
            await blocking(files.write_at, fd, data, offset)
        finally:
            os.close(fd)

    async def import_image(self, upload: str, name: str | None) -> Image:
        async with self._unpacked("image", Image, upload) as (image, draft):
            _require_short(image.chain())
            # With no recipe, an image is never rebuilt behind its user's back. And nothing shows
            # that its layers hold what they claim, so no other image may build on them.
            layers = tuple(attrs.evolve(layer, chain_id=None) for layer in image.layers)
            image = attrs.evolve(image, name=name or image.name, recipe=None, layers=layers)
            await self._images.add(draft, image)
            return image

    async def import_checkpoint(self, upload: str, name: str | None) -> Snapshot:
        async with self._unpacked("checkpoint", Snapshot, upload) as (snapshot, draft):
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
            return await checkpoints.publish(self._home, draft, snapshot, name)

    async def import_volume(self, upload: str, name: str | None) -> Volume:
        async with self._unpacked("volume", Volume, upload) as (volume, draft):
            _require_short(volume.layers)
            volume = attrs.evolve(volume, name=name or volume.name, lease=None, tenant=None)
            return await volumes.publish(self._home, draft, volume)

    def uploaded(self, id: str) -> Path:
        """Return the file of an upload, which is empty if nothing was sent."""
        (path := self._upload(id)).touch(0o600)
        return path

    def _upload(self, id: str) -> Path:
        return self._home.scratch / f"upload-{check_name(id, 'upload')}"

    @contextlib.asynccontextmanager
    async def _unpacked(
        self, kind: str, record_type: type[R], upload: str
    ) -> AsyncIterator[tuple[R, Path]]:
        path = self.uploaded(upload)
        async with self._home.draft() as draft:
            unpack = functools.partial(archive.unpack, kind, record_type, path, draft)
            record = await blocking(unpack, capacity.DISK_FLOOR)
            await trio.lowlevel.checkpoint()
            yield record, draft

    async def _borrow(self, kind: str, key: str, into: Path) -> folders.Record:
        record: folders.Record | None = None
        if kind == "checkpoint":
            record = checkpoints.borrow(checkpoints.locate(self._home, key), key, into)
        elif kind == "image":
            await self._images.get(key)
            record = folders.borrow(Image, self._images.folder(key), into)
        elif kind == "volume":
            async with self._home.lock():
                volumes.require_free(self._home, folder := volumes.locate_anywhere(self._home, key))
                record = folders.borrow(Volume, folder, into)
        if record is None:
            raise NotFound(f"there is no {kind} named {key!r}")
        return record


def _require_short(*chains: tuple[str, ...]) -> None:
    """Leave room for the layers that a sandbox adds before it first merges any."""
    if max(map(len, chains)) > MAX_LAYERS // 2:
        raise StorageError(f"a disk in the archive has more than {MAX_LAYERS // 2} layers")

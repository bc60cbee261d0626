"""The two sides of a sync, each over the agent's `syncing`. The guest's answers are checked."""

import contextlib
import errno
import functools
import os
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any, Protocol

import attrs
import msgpack
import trio

from qsbx_agent import scanning, syncing
from qsbx_agent.scanning import Stamp
from qsbx_agent.wire import CHUNK

from ... import _linux
from ..._model import codec
from ..._model.errors import Error, InvalidOption, ProtocolError, StaleHandle
from ..._model.guest import FileRequest
from ..._model.names import new_id
from ..._model.syncing import (
    DigestFiles,
    Digests,
    Outcome,
    Outcomes,
    ReadFiles,
    ScanFolders,
    SmallFiles,
    SwapEntries,
)
from ..._model.transport import Items, R
from .. import local
from ..listing import Tally
from ..trees.files import batches
from ..trees.guest_side import GuestSide, records_of
from ..trees.local_side import LocalSide
from ..trees.sides import Change, Entry, Parts, add_entries
from ..watches import Watch

Wanted = tuple[bytes, Sequence[bytes] | None]
"""A folder, and the names to look for in it, or None for all."""

_ABSENT = (errno.ENOENT, errno.ENOTDIR)


@attrs.define
class Listed:
    """A folder's entries, from the time `began` by its side's clock. A missing one is empty."""

    error: int
    began: int
    entries: dict[bytes, Entry] = attrs.Factory(dict)


class Folder(Protocol):
    """`open` and `stage` raise OSError for a failure that is only that file's."""

    async def scan(self, wanted: Sequence[Wanted]) -> list[Listed]: ...

    async def digests(self, paths: Sequence[bytes]) -> Digests: ...

    async def read(self, paths: Sequence[bytes], sizes: Sequence[int]) -> SmallFiles: ...

    def open(self, path: bytes, size: int) -> AbstractAsyncContextManager[Parts]:
        """Read no more of a file than `size`."""

    async def stage(self, path: bytes, parts: Parts, stamp: Stamp) -> None: ...

    async def swap(self, changes: Sequence[Change], data: bytes) -> Sequence[Outcome]: ...


def _add_records(found: list[Listed], records: Iterable[Any], began: int) -> None:
    for record in records:
        match record:
            case [int(error)]:
                found.append(Listed(0 if error in _ABSENT else error, began))
            case [bytes(names), bytes(stats), bytes(targets)] if found:
                add_entries(found[-1].entries, names, stats, targets)
            case _:
                raise ProtocolError("the agent's listing has no known shape")


class LocalFolder:
    def __init__(self, path: bytes, inode: int, watch: syncing.Watch | None) -> None:
        self._path = path
        self._inode = inode
        self._watch = watch

    async def scan(self, wanted: Sequence[Wanted]) -> list[Listed]:
        def scan() -> list[Listed]:
            found, began = list[Listed](), scanning.now()
            folders, names = [each[0] for each in wanted], [each[1] for each in wanted]
            records = list(syncing.scan(self._path, folders, names, self._watch))
            if records[0] != [self._inode]:
                raise InvalidOption(f"the local folder {os.fsdecode(self._path)!r} was replaced")
            _add_records(found, records[1:], began)
            return found

        return await local.on_thread(self._path, scan)

    async def digests(self, paths: Sequence[bytes]) -> Digests:
        return codec.load(Digests, await self._do(syncing.digests, paths))

    async def read(self, paths: Sequence[bytes], sizes: Sequence[int]) -> SmallFiles:
        return codec.load(SmallFiles, await self._do(syncing.read, paths, sizes))

    @contextlib.asynccontextmanager
    async def open(self, path: bytes, size: int) -> AsyncIterator[Parts]:
        offset = 0

        async def read() -> tuple[int, bytes]:
            nonlocal offset
            if not (data := await trio.to_thread.run_sync(os.read, fd, min(CHUNK, size - offset))):
                raise StopAsyncIteration
            offset += len(data)
            return offset - len(data), data

        with contextlib.closing(syncing.Folders(self._path)) as opener:
            fd = opener.open_file(path)
        with _linux.closing(fd):
            yield Items(read)

    async def stage(self, path: bytes, parts: Parts, stamp: Stamp) -> None:
        with contextlib.closing(syncing.Folders(self._path)) as opener:
            opener.open(os.path.dirname(path), make=True)
        try:
            await LocalSide(self._path, is_source=False).write(path, parts, stamp)
        except Error as error:
            raise (error.__cause__ if isinstance(error.__cause__, OSError) else error) from None

    async def swap(self, changes: Sequence[Change], data: bytes) -> Sequence[Outcome]:
        paths, details = zip(*changes, strict=True)
        swap = functools.partial(syncing.swap, sync=True)
        with trio.CancelScope(shield=True):  # Or a staged file would be left behind.
            reply = await self._do(swap, paths, details, data)
        return codec.load(Outcomes, reply).outcomes

    async def _do(self, function: Any, *args: object) -> Any:
        return await local.on_thread(self._path, function, self._path, *args)


class GuestFolder:
    """Raises StaleHandle if the guest has been restored or rebooted, or the folder replaced."""

    def __init__(self, watch: Watch, user: str | None, queue: str, *, is_watched: bool) -> None:
        self._link = watch.link
        self._top = watch.link.file(watch.watched.path, user)
        self._inode = watch.watched.inode
        self._watch = watch.id if is_watched else ""
        self._queue = queue
        self._side = GuestSide(watch.link, watch.watched.path, user, is_source=False)

    async def scan(self, wanted: Sequence[Wanted]) -> list[Listed]:
        found, tally = list[Listed](), Tally()
        for batch in batches(wanted):
            found += await self._scan(batch, tally)
        return found

    async def _scan(self, wanted: Sequence[Wanted], tally: Tally) -> list[Listed]:
        folders, found = tuple(folder for folder, _ in wanted), list[Listed]()
        names = tuple(None if some is None else (*some,) for _, some in wanted)
        id, page, is_last = self._link.new_resource_id(), 0, False
        request = ScanFolders(
            **self._top, id=id, folders=folders, names=names, watch=self._watch, page=0
        )
        try:
            while not is_last and len(found) <= len(folders):
                reply = await self._call(request)
                records, before = records_of(reply), sum(len(each.entries) for each in found)
                if not page and (records.pop(0) if records else None) != [self._inode]:
                    raise StaleHandle("the guest's folder was replaced")
                _add_records(found, records, reply.began)
                count = sum(len(each.entries) for each in found) - before
                size = len(reply.data) + count * max(map(len, folders))
                tally.add(self._top["path"], count, size, is_last=reply.last)
                page, is_last = page + 1, reply.last
                request = request.but(call_id=new_id(), folders=(), names=(), page=page)
        finally:
            if page != 1 or not is_last:
                await self._link.release(id)
        _require(len(found) == len(folders))
        return found

    async def digests(self, paths: Sequence[bytes]) -> Digests:
        reply = await self._call(DigestFiles(**self._top, paths=(*paths,)))
        _require(len(reply.digests) == len(reply.errors) == len(paths))
        _require(all(e or len(d) == 32 for d, e in zip(reply.digests, reply.errors, strict=True)))
        return reply

    async def read(self, paths: Sequence[bytes], sizes: Sequence[int]) -> SmallFiles:
        async with self._link.chunk_slots:
            reply = await self._call(ReadFiles(**self._top, paths=(*paths,), sizes=(*sizes,)))
        _require(len(reply.errors) == len(paths))
        read = (size for size, error in zip(sizes, reply.errors, strict=True) if not error)
        _require(len(reply.data) == sum(read))
        return reply

    def open(self, path: bytes, size: int) -> AbstractAsyncContextManager[Parts]:
        return self._side.open(path, [0, size])

    async def stage(self, path: bytes, parts: Parts, stamp: Stamp) -> None:
        await self._side.write(path, parts, stamp)

    async def swap(self, changes: Sequence[Change], data: bytes) -> Sequence[Outcome]:
        paths, details = zip(*changes, strict=True)
        request = SwapEntries(
            **self._top, paths=paths, details=msgpack.packb(details), data=data, queue=self._queue
        )
        async with self._link.chunk_slots:
            reply = await self._call(request)
        _require(len(reply.outcomes) == len(paths))
        return reply.outcomes

    async def _call(self, request: FileRequest[R]) -> R:
        try:
            return await self._link.call(request)
        except (FileNotFoundError, NotADirectoryError):
            raise StaleHandle("the guest's folder was removed") from None


def _require(condition: bool) -> None:
    if not condition:
        raise ProtocolError("the agent answered about other files than it was asked for")

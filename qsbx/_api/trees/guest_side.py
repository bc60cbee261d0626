"""The guest's side of a copy. Nothing that it answers is relied on."""

import contextlib
from collections.abc import AsyncIterator, Sequence

import msgpack
import trio

from qsbx_agent.scanning import Stamp, join

from ..._model import packed
from ..._model.errors import Error, ProtocolError
from ..._model.transport import Items
from ..._model.trees import (
    ChangeTree,
    Contents,
    Inspected,
    InspectTree,
    ListTree,
    Page,
    ReadTree,
)
from .. import contents
from ..link import Link
from ..listing import Tally
from .sides import Change, Entry, Folder, Parts, add_records, entry_of, ranges

_SETTLE_SECONDS = 15


class GuestSide:
    has_hard_links = True

    def __init__(self, link: Link, path: bytes, user: str | None, *, is_source: bool) -> None:
        self._link = link
        self._path = path
        self._user = user
        self._is_source = is_source
        self._top = link.file(path, user)
        self._listed = Tally()
        self._queue = link.new_resource_id()

    async def top(self) -> Entry | None:
        try:
            return await self._describe_top()
        except FileNotFoundError:
            if self._is_source:
                raise
            return None

    async def _describe_top(self) -> Entry:
        return entry_of((await self.inspect([b""], digests=False))[0].stat)

    def _tally(self) -> Tally:
        """A destination may be as large as what the caller has put there."""
        return self._listed if self._is_source else Tally()

    async def list(self, folders: Sequence[bytes]) -> Sequence[Folder]:
        found: list[Folder] = []
        request = ListTree(
            **self._top, id=self._link.new_resource_id(), folders=(*folders,), page=0
        )
        tally, longest, is_held = self._tally(), max(map(len, folders)) + len(self._path), True
        try:
            while True:
                page = await self._link.call(request)
                before = sum(len(folder.entries) for folder in found)
                add_records(found, records_of(page), page.began)
                count = sum(len(folder.entries) for folder in found) - before
                tally.add(self._path, count, len(page.data) + count * longest, is_last=page.last)
                is_held = bool(request.page) or not page.last
                if page.last or len(found) > len(folders):
                    break
                request = ListTree(**self._top, id=request.id, folders=(), page=request.page + 1)
        finally:
            if is_held:
                await self._link.release(request.id)
        if len(found) != len(folders):
            raise ProtocolError("the agent listed other folders than it was asked for")
        return found

    async def inspect(self, paths: Sequence[bytes], *, digests: bool) -> Sequence[Inspected]:
        found: list[Inspected] = []
        while rest := tuple(paths[len(found) :]):
            reply = await self._link.call(InspectTree(**self._top, paths=rest, digests=digests))
            if not 0 < len(reply.files) <= len(rest):
                raise ProtocolError("the agent described other files than it was asked for")
            found += reply.files
        return found

    async def read(self, paths: Sequence[bytes], sizes: Sequence[int]) -> Contents:
        async with self._link.chunk_slots:
            read = await self._link.call(
                ReadTree(**self._top, paths=(*paths,), sizes=(*sizes,), queue=self._queue)
            )
        missed = set(read.missed)
        if len(read.data) != sum(size for n, size in enumerate(sizes) if n not in missed):
            raise ProtocolError("the agent sent other files than it was asked for")
        return read

    @contextlib.asynccontextmanager
    async def open(self, path: bytes, extents: Sequence[int] | None) -> AsyncIterator[Parts]:
        file, unread = self._link.file(join(self._path, path), self._user), ranges(extents)[::-1]
        offset, stream = 0, None

        async def read() -> tuple[int, bytes]:
            nonlocal offset, stream
            while stream is None or not (data := await stream.receive_some()):
                await opened.aclose()
                if not unread:
                    raise StopAsyncIteration
                offset, end = unread.pop()
                reading = contents.reading(self._link, file, offset, end - offset)
                stream = await opened.enter_async_context(reading)
            offset += len(data)
            return offset - len(data), data

        async with contextlib.AsyncExitStack() as opened:
            yield Items(read)

    async def change(self, action: str, changes: Sequence[Change], data: bytes = b"") -> None:
        """If this is cancelled it waits a while for the guest, so that nothing changes later."""
        async with self._link.chunk_slots:
            try:
                await self._link.call(self._request(action, changes, data))
            except trio.Cancelled:
                with trio.move_on_after(_SETTLE_SECONDS, shield=True), contextlib.suppress(Error):
                    await self._link.call(self._request("mkdir", []))
                raise

    def _request(self, action: str, changes: Sequence[Change], data: bytes = b"") -> ChangeTree:
        return ChangeTree(
            **self._top,
            action=action,
            paths=tuple(path for path, _ in changes),
            details=msgpack.packb([detail for _, detail in changes]),
            data=data,
            queue=self._queue,
        )

    async def write(self, path: bytes, parts: Parts, stamp: Stamp) -> None:
        file = self._link.file(join(self._path, path), self._user)
        # Within a tree a link is replaced. One that the caller has named is followed.
        async with contents.writing(self._link, file, stamp.mode, replace=bool(path)) as new:
            await new.send_all(parts)
            await self._commit(path, new, stamp._replace(size=max(stamp.size, new.size)))

    async def _commit(self, path: bytes, new: contents.NewContents, stamp: Stamp) -> None:
        await self.change("commit", [(path, (new.id, *stamp))])


def records_of(page: Page) -> list[object]:
    try:
        if isinstance(records := packed.from_guest(page.data), list):
            return records
    except ValueError as error:
        raise ProtocolError(f"the agent's listing cannot be read: {error}") from None
    raise ProtocolError("the agent's listing is not a list")

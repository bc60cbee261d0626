"""One host's use of its store: whether that works, and running its blocking calls."""

import contextlib
import functools
import logging
from collections.abc import AsyncIterator, Callable, Collection, Mapping
from typing import TypeVar

import trio

from .. import _tasks
from .._bucket import hosts, joining, recipes, transfers
from .._bucket.client import Bucket
from .._bucket.collection import Upload
from .._bucket.entries import Directory, Found
from .._bucket.transfers import Tally
from .._machine import capacity
from .._machine.context import Context
from .._model.errors import StorageError, StoreUnavailable
from .._model.events import Progress, StoreChanged
from .._model.units import format_size
from .._store import transfer
from .._store.folders import Folder
from .._store.home import blocking

T = TypeVar("T")

_PROGRESS_SECONDS = 0.5

_log = logging.getLogger("qsbx")


class Link:
    """`host` is this home's id, once `reach` is called, and `id` the store's, once that answers."""

    def __init__(self, context: Context, url: str) -> None:
        self.context, self.home = context, context.home
        self.bucket = Bucket(url)
        self.directory = Directory(self.bucket)
        self.id = self.host = self.problem = ""
        self.capturing: set[str] = set()  # Paused guests that run for a moment, to be stored.
        self._joining = trio.Lock()
        self._ended_uploads: list[str] = []
        self._threads = trio.CapacityLimiter(64)  # A silent store must not use up the host's own.

    async def run(self, function: Callable[..., T], *args: object) -> T:
        """Make a call to the store. If this is cancelled, the call may yet take effect."""
        job = functools.partial(function, self.bucket, *args)
        return await trio.to_thread.run_sync(job, abandon_on_cancel=True, limiter=self._threads)

    async def read_all(self, *kinds: str) -> dict[str, Found]:
        return await self.run(lambda _: self.directory.read(*kinds))

    async def join(self, *, check: bool = False) -> None:
        """With `check`, also if the store has been emptied or replaced since the last time."""
        async with self._joining:
            if not self.id or (check and await self.run(joining.identity) != self.id):
                id = await self.run(joining.join)
                await self.run(hosts.renew, self.host, self.home.owner)
                self.id = id

    async def renew(self) -> None:
        """Show that this process lives, and learn whether the store does."""
        try:
            await self.join(check=True)
            await self.run(hosts.renew, self.host, self.home.owner)
            await self._end_uploads()
        except StorageError as error:
            self._note(error.message)
            raise
        self._note("")

    async def reach(self, seconds: float) -> None:
        """Like `renew`, but give up soon if the store is silent."""
        self.host = await blocking(self.home.identity)
        with trio.move_on_after(seconds) as waiting, contextlib.suppress(StoreUnavailable):
            await self.run(joining.identity)
        if waiting.cancelled_caught:
            self._note(f"the store {self.bucket.url} cannot be used: it does not answer")
            raise StoreUnavailable(self.problem)
        await self.renew()

    async def leave(self) -> None:
        await self._end_uploads()
        await self.run(hosts.leave, self.host, self.home.owner)

    @contextlib.asynccontextmanager
    async def uploading(self) -> AsyncIterator[Upload]:
        await self.join()
        upload = Upload(self.bucket, self.host, self.home.owner)
        try:
            await self.run(lambda _: upload.begin())
            yield upload
        finally:
            self._ended_uploads.append(upload.mark)  # If not now, then at the next renewal.
        with contextlib.suppress(StorageError):
            await self._end_uploads()

    async def send(
        self,
        upload: Upload,
        folder: Folder,
        names: Collection[str],
        before: Mapping[str, str],
        shown: Progress,
    ) -> tuple[dict[str, str], int]:
        """Store files, and return their keys and the bytes that this took."""
        cache = self.home.page_digests
        job = functools.partial(transfers.send, upload, cache, folder, names, before)
        async with self._showing(shown) as tally:
            keys = await trio.to_thread.run_sync(job, tally, limiter=self._threads)
        return keys, tally.moved

    async def fetch(self, keys: Mapping[str, str], into: Folder, shown: Progress) -> None:
        """Give a staging folder the files that it lacks, from this home if that has them."""

        def plan(bucket: Bucket) -> dict[str, tuple[str, recipes.Recipe]]:
            return {name: (keys[name], recipes.read(bucket, keys[name])) for name in missing}

        def lacks(name: str) -> bool:
            digest = recipes.digest_in(keys[name])
            return not (into.has(name) or transfer.link_same(self.home, name, digest, into))

        missing = await blocking(lambda: list(filter(lacks, keys)))
        wanted = await self.run(plan)
        needed = sum(recipe.used for _, recipe in wanted.values())
        await self.context.replicas.current.make_room(needed)
        capacity.require_disk(self.home, needed)
        job = functools.partial(transfers.fetch, self.bucket, wanted, into)
        async with self._showing(shown) as tally:
            await trio.to_thread.run_sync(job, tally, limiter=self._threads)

    @contextlib.asynccontextmanager
    async def _showing(self, shown: Progress) -> AsyncIterator[Tally]:
        def say(step: str, fraction: float | None = None) -> None:
            event = Progress(
                sandbox=shown.sandbox, task=shown.task, step=step, done=not step, fraction=fraction
            )
            self.context.emit(event)

        async def show() -> None:
            await trio.sleep(_PROGRESS_SECONDS)
            try:
                while True:
                    done = min(tally.done, tally.total)
                    say(
                        f"{format_size(done)} of {format_size(tally.total)}",
                        done / (tally.total or 1),
                    )
                    await trio.sleep(_PROGRESS_SECONDS)
            finally:
                say("")

        tally = Tally(trio.from_thread.check_cancelled)
        async with _tasks.open_nursery() as nursery:
            nursery.start_soon(show)
            yield tally
            nursery.cancel_scope.cancel()

    async def _end_uploads(self) -> None:
        if ended := self._ended_uploads.copy():
            await self.run(Bucket.delete, ended)
            self._ended_uploads = [mark for mark in self._ended_uploads if mark not in ended]

    def _note(self, problem: str) -> None:
        was_well, self.problem = not self.problem, problem
        if was_well == bool(problem):
            self.context.emit(StoreChanged(problem=problem))
            _log.warning("%s", problem or f"the store {self.bucket.url} works again")

"""When a sync's passes are made, and keeping it going through whatever becomes of the guest."""

import contextlib
import copy
import logging
import math
import os

import trio

from qsbx_agent import inotify, syncing

from ... import _linux
from ..._model import guest, requests
from ..._model.errors import BootError, Error, NotRunning, OutcomeUnknown, SandboxGone, StaleHandle
from ..._model.syncing import Reports, Watched
from .. import local
from ..link import FileKey, Link
from ..watches import Watch, open_watch
from .conflicts import Conflicts
from .folders import GuestFolder, LocalFolder
from .guard import Guard
from .hints import Hints, LocalWatch
from .ignoring import Ignored
from .merging import MAX_TRIES, Merger
from .record import Record
from .versions import Ledger

_POLL_SECONDS, _UNCOVER_SECONDS, _SAVE_SECONDS = 1, 2, 30
_FIRST_RETRY, _LONGEST_RETRY = 0.05, 2.0
_MAX_READS = 256
_PASSING = (StaleHandle, NotRunning, OutcomeUnknown, BootError)

_log = logging.getLogger("qsbx")


class Session:
    """Its tasks are `nursery`'s, and it is closed once they have ended."""

    def __init__(
        self,
        link: Link,
        top: bytes,
        folder: FileKey,
        ignored: Ignored,
        guard: Guard | None,
        nursery: trio.Nursery,
    ) -> None:
        self.top = top
        self.conflicts = Conflicts()
        self._link = link
        self._folder = folder
        self._ignored = ignored
        self._guard = guard
        self._nursery = nursery
        with local.errors(top), _linux.closing(os.open(top, os.O_RDONLY | os.O_DIRECTORY)) as fd:
            self._inode = (info := os.fstat(fd)).st_ino
            self._identity = (info.st_dev, info.st_ino, syncing.generation(fd))
        self._hints = Hints()
        self._local_watch = LocalWatch(self._hints)
        self._ledger = Ledger()
        self._merger = self._new_merger()
        self._queue = link.new_resource_id()
        self._turn = trio.StrictFIFOLock()
        self._watch: Watch | None = None
        self._watched: Watched | None = None  # As of the last watch that was taken into use.
        self._listening = trio.CancelScope()
        self._is_lost = self._was_replaced = False
        self._error: Error | OSError | None = None
        self._uncover_at = self._poll_at = math.inf
        self._save_at = -math.inf

    def require_alive(self) -> None:
        if self._error is not None:
            raise copy.copy(self._error)

    async def start(self) -> None:
        await self.flush()
        await self._save(is_final=False)
        self._nursery.start_soon(self._local_watch.listen)
        self._nursery.start_soon(self._keep_in_step)

    async def flush(self) -> None:
        async with self._turn:
            await self._flush()
        if self._local_watch.polls:  # That may be news to the task that waits.
            self._hints.add({b"": False}, later=True)

    async def finish(self) -> None:
        """Flush, and leave a record for a later sync. Nothing moves after this."""
        async with self._turn:
            await self._flush()
            self._error = StaleHandle("the sync has ended")
            await self._save(is_final=True)

    async def close(self) -> None:
        self._error = self._error or StaleHandle("the sync has ended")
        self.conflicts.added.set()
        self._local_watch.close()
        if self._watch is not None:
            await self._link.release(self._watch.id)

    async def _flush(self) -> None:
        """It goes on until both sides are quiet, so that no echo of it wakes the sandbox later."""
        self.require_alive()
        self._hints.add(dict.fromkeys(self.conflicts.begin_retry(), True))
        self._hints.add({b"": False} if self._local_watch.polls else {})
        for left in reversed(range(MAX_TRIES + 1)):
            try:
                await self._drain()
                if not self._hints and not self._ignored.changed:
                    break
                await self._merge(everything=True)
            except StaleHandle:
                self._lose_guest()
                if not left:
                    raise
        self.conflicts.end_retry()

    async def _save(self, *, is_final: bool) -> None:
        assert self._watch is not None
        began, record = trio.current_time(), Record(self._watch, self._identity)
        with contextlib.suppress(StaleHandle):
            if is_final or self._save_at == -math.inf:  # A crash must not empty what was sent.
                await self._watch.link.call(guest.Sync(sandbox=self._link.sandbox))
            await record.save(self._ledger, is_final=is_final and self._guard is not None)
        self._save_at = _after_a_rest(began, _SAVE_SECONDS)

    async def _keep_in_step(self) -> None:
        delay = _FIRST_RETRY
        while self._error is None:
            await self._hints.wait(min(self._uncover_at, self._poll_at))
            try:
                await self._step()
                delay = _FIRST_RETRY
            except (Error, OSError) as error:
                if isinstance(error, _PASSING) or (isinstance(error, Error) and error.retryable):
                    self._lose_guest()
                    await self._wait_for_guest(delay)
                    delay = min(2 * delay, _LONGEST_RETRY)
                else:
                    self._error = error
                    self.conflicts.added.set()
                    level = logging.INFO if isinstance(error, SandboxGone) else logging.WARNING
                    _log.log(level, "%r is not kept in step: %s", os.fsdecode(self.top), error)

    async def _wait_for_guest(self, delay: float) -> None:
        """Wait a while, and for as long as it is stopped."""
        await trio.sleep(delay)
        with contextlib.suppress(Error):
            while not (
                await self._link.call(requests.Info(sandbox=self._link.sandbox))
            ).state.has_memory:
                await trio.sleep(delay := min(2 * delay, _LONGEST_RETRY))

    async def _step(self) -> None:
        async with self._turn:
            if self._error is not None:
                return
            if is_poll := (began := trio.current_time()) >= self._poll_at:
                self._hints.add({b"": False})
            await self._merge(everything=False)
            if is_poll:
                self._poll_at = _after_a_rest(began, _POLL_SECONDS)
            if self._merger.has_moved and began > self._save_at:  # So it wakes nothing.
                await self._save(is_final=False)

    async def _merge(self, *, everything: bool) -> None:
        watch, user = await self._connect(), self._folder["user"]
        if everything or trio.current_time() >= self._uncover_at:
            self._uncover_at = math.inf
            if self._ignored.changed:
                folders = await local.on_thread(self.top, self._ignored.uncover)
                self._hints.add(dict.fromkeys(folders, True))
        theirs = GuestFolder(watch, user, self._queue, is_watched=self._guard is not None)
        hints = self._hints.take(everything=everything)
        try:
            self._hints.add(await self._merger.merge(theirs, hints), later=True)
        except BaseException:
            self._hints.add(dict.fromkeys([*hints, b""], True))
            raise
        if self._ignored.changed:
            self._uncover_at = min(self._uncover_at, trio.current_time() + _UNCOVER_SECONDS)
        if self._local_watch.polls:
            self._poll_at = min(self._poll_at, trio.current_time() + _POLL_SECONDS)

    async def _drain(self) -> None:
        """Take all that either side has to report."""
        watch = await self._connect()
        for _ in range(_MAX_READS):
            self._take(reports := await watch.read(wait=False))
            if reports.is_all:
                break
        else:
            self._hints.add({b"": True})
        self._local_watch.drain()

    def _take(self, reports: Reports) -> None:
        for event in reports.events:
            if not event.path and event.mask & inotify.GONE:
                self._is_lost = self._was_replaced = True
                self._hints.add({b"": True}, later=True)  # Whoever removed it may make it again.
            else:
                self._hints.add_event(event.mask, event.path, is_guests=True)

    def _lose_guest(self) -> None:
        self._is_lost = True
        self._hints.add({b"": True})

    async def _connect(self) -> Watch:
        """Return the watch on the guest's folder. A new one tells what the guest went through."""
        if self._watch is not None and not self._is_lost:
            return self._watch
        self._listening.cancel()
        if self._watch is not None:
            await self._link.release(self._watch.id)
        reach = "top" if self._guard is None else "folder"
        watch = await open_watch(self._link, self._folder, reach, make=True, queue=self._queue)
        old, new, self._watch, self._is_lost = self._watched, watch.watched, watch, True
        if old is None:
            await self._recall(watch)
        elif self._was_replaced or new.is_new or old.history != new.history:
            self._ledger.doubt(marks_too=old.boot != new.boot)
        self._watched, self._is_lost, self._was_replaced = new, False, False
        self._hints.add({b"": True})
        self._listening = trio.CancelScope()
        self._nursery.start_soon(self._listen, watch, self._listening)
        return watch

    async def _recall(self, watch: Watch) -> None:
        """An empty folder on either side may have been made in another's place, to be filled."""
        if await local.on_thread(self.top, os.listdir, self.top) and not watch.watched.is_new:
            is_relied_on = self._guard is not None and not watch.watched.is_empty
            self._ledger = await Record(watch, self._identity).load(is_relied_on=is_relied_on)
            self._merger = self._new_merger()

    def _new_merger(self) -> Merger:
        ours = LocalFolder(self.top, self._inode, self._local_watch.add)
        return Merger(ours, self._ledger, self._ignored, self._guard, self.conflicts)

    async def _listen(self, watch: Watch, scope: trio.CancelScope) -> None:
        with scope:
            with contextlib.suppress(Error):
                while True:
                    self._take(await watch.read(wait=True))
            if not scope.cancel_called:
                self._lose_guest()


def _after_a_rest(began: float, seconds: float) -> float:
    """Return when to do again what has just been done, so that it takes a tenth of the time."""
    return trio.current_time() + max(seconds, 10 * (trio.current_time() - began))

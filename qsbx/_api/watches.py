"""Watching a guest's folder."""

import contextlib
from collections import deque
from collections.abc import AsyncIterator, Iterator, Sequence

import attrs
import trio

from qsbx_agent import inotify

from .._model.syncing import FileChange, OpenWatch, ReadWatch, Report, Reports, Watched
from .._model.transport import Items
from .link import FileKey, Link, guest_text
from .listing import checked_path

_KINDS = {
    inotify.CREATE | inotify.MOVED_TO: "created",
    inotify.MODIFY: "modified",
    inotify.ATTRIB: "metadata",
    inotify.DELETE | inotify.MOVED_FROM | inotify.GONE: "removed",
    inotify.OVERFLOW: "missed",
}


class Watch:
    """An open watch. Its `link` is good only until the guest is restored or rebooted."""

    def __init__(self, link: Link, id: str, watched: Watched) -> None:
        self.link = link.within(watched.epoch)
        self.id = id
        self.watched = watched
        self._number = 0

    async def read(self, *, wait: bool) -> Reports:
        """Return the next events. Waiting neither wakes the sandbox nor keeps it awake.

        A cancelled read loses none. Reads that overlap may each get the same.
        """
        link, number = self.link, self._number
        reports = await link.call(
            ReadWatch(sandbox=link.sandbox, id=self.id, number=number, wait=wait, resumed=wait)
        )
        self._number = max(self._number, reports.number)
        for event in reports.events:
            if event.path:
                checked_path(event.path)
        return reports


async def open_watch(link: Link, folder: FileKey, reach: str, *, make: bool, queue: str) -> Watch:
    id = link.new_resource_id()
    try:
        watched = await link.call(OpenWatch(**folder, id=id, reach=reach, make=make, queue=queue))
    except BaseException:
        await link.release(id)
        raise
    return Watch(link, id, watched)


@contextlib.asynccontextmanager
async def watching(
    link: Link, folder: FileKey, *, recursive: bool
) -> AsyncIterator[AsyncIterator[FileChange]]:
    watch = await open_watch(link, folder, "tree" if recursive else "folder", make=False, queue="")
    ready, reading, has_ended = deque[FileChange](), trio.Lock(), False

    async def next_change() -> FileChange:
        nonlocal has_ended
        async with reading:
            while not ready and not has_ended:
                ready.extend(changes((await watch.read(wait=True)).events))
            if has_ended:
                raise StopAsyncIteration
            has_ended = (ready[0].kind, ready[0].path) == ("removed", ".")
            return ready.popleft()

    try:
        yield Items(next_change)
    finally:
        has_ended = True
        await link.release(watch.id)


def changes(events: Sequence[Report]) -> Iterator[FileChange]:
    """Say what events mean. The two halves of a rename become one change."""
    left = {each.cookie: each.path for each in events if each.mask & inotify.MOVED_FROM}
    renamed = {each.cookie for each in events if each.mask & inotify.MOVED_TO} & left.keys()
    for event in events:
        if kind := next((kind for mask, kind in _KINDS.items() if event.mask & mask), None):
            is_dir = bool(event.mask & inotify.IS_FOLDER) or not event.path
            change = FileChange(kind=kind, path=guest_text(event.path) or ".", is_dir=is_dir)
            if event.cookie not in renamed:
                yield change
            elif kind == "created":
                yield attrs.evolve(change, kind="renamed", old_path=guest_text(left[event.cookie]))

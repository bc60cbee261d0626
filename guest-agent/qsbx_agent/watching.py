"""The requests about watched folders, and about those that are kept in step.

Events are read only when the host asks. Until then the kernel holds them, and tells of an overflow.
"""

import contextlib
import errno
import functools
import os
from collections import deque
from collections.abc import Callable
from typing import Any

import msgpack

from . import inotify, linux, syncing
from .calls import Call, Refusal
from .files import Files
from .inotify import Event
from .loop import READ, Loop

_MAX_WATCHES = 64
_MAX_BACKLOG = 65536  # Events for what a new folder had in it before it could be watched.
_PAGE_EVENTS, _PAGE_BYTES = 4096, 512 << 10
_MISSED = Event(inotify.OVERFLOW, 0, b"")


class Watch:
    """Its batches are numbered, and the last is kept for a request that is repeated."""

    def __init__(self, loop: Loop, as_user: Callable[..., None], is_recursive: bool) -> None:
        self._loop = loop
        self._as_user = as_user
        self._is_recursive = is_recursive
        self._backlog: deque[Event] = deque()
        self._waiting: dict[Call, bool] = {}
        self._last: list[dict[str, object]] = []
        self._number = 0
        self._is_busy = self._is_closed = False
        self.watches = inotify.Watches()
        self.top = b""

    def close(self) -> None:
        self._is_closed = True
        self._loop.unwatch(self.watches.fd)
        self.watches.close()
        while self._waiting:
            self._waiting.popitem()[0].fail(Refusal("stale", "the watch is closed"))

    def add_tree(self, top: bytes, found: list[Event] | None) -> None:
        """Watch a folder and all beneath it, and tell `found` what is there. For a worker."""
        folders = [top]
        with contextlib.closing(syncing.Folders(self.top)) as opener:
            while folders:
                with contextlib.suppress(FileNotFoundError, NotADirectoryError, PermissionError):
                    at = opener.open(folder := folders.pop())
                    with linux.closing(os.open(".", os.O_RDONLY, dir_fd=at)) as fd:
                        self.watches.add(fd, folder)
                        for entry in list(os.scandir(fd)):
                            path = os.path.join(folder, name := os.fsencode(entry.name))
                            if is_folder := entry.is_dir(follow_symlinks=False):
                                folders.append(path)
                            if found is not None and not inotify.TEMPORARY.fullmatch(name):
                                mask = inotify.CREATE | inotify.IS_FOLDER * is_folder
                                found.append(Event(mask, 0, path))
                if found is not None and len(found) > _MAX_BACKLOG:
                    found[_MAX_BACKLOG:] = [_MISSED]

    def read(self, call: Call, number: int, wait: bool) -> None:
        if number < self._number:
            return call.reply({"number": self._number, "events": self._last, "is_all": False})
        self._waiting[call] = wait
        call.park(lambda: self._waiting.pop(call, None))
        return self._gather()

    def _gather(self) -> None:
        if self._is_busy:
            return
        self._loop.unwatch(self.watches.fd)
        if self._backlog or not self._waiting:
            self._answer([], is_all=False)
            return
        events, is_all = self.watches.read()
        if not (self._is_recursive and any(map(_brings_folders, events))):
            self._answer(events, is_all=is_all)
            return

        def followed(more: list[Event] | None, _: Exception | None) -> None:
            self._is_busy = False
            if not self._is_closed:
                self._answer([*events, _MISSED] if more is None else more, is_all=is_all)

        self._is_busy = True
        self._as_user(functools.partial(self._follow, events), followed)

    def _follow(self, events: list[Event]) -> list[Event]:
        """Watch the folders that events bring, and return the events with what those hold."""
        found: list[Event] = []
        renamed = {event.cookie for event in events if event.mask & inotify.MOVED_FROM}
        for event in events:
            found.append(event)
            if _brings_folders(event):
                is_new = event.path and event.cookie not in renamed
                with contextlib.suppress(FileNotFoundError):  # The top has gone.
                    self.add_tree(event.path, found if is_new else None)
        return found

    def _answer(self, events: list[Event], *, is_all: bool) -> None:
        self._backlog += events
        page: list[dict[str, object]] = []
        size = 0
        while self._waiting and self._backlog and len(page) < _PAGE_EVENTS and size < _PAGE_BYTES:
            page.append((event := self._backlog.popleft())._asdict())
            size += len(event.path)
        if page:
            self._number, self._last = self._number + 1, page
        reply = {"number": self._number, "events": page, "is_all": is_all and not self._backlog}
        for call, waits in list(self._waiting.items()):
            if page or not waits:
                del self._waiting[call]
                call.reply(reply)
        if self._waiting:
            self._loop.watch(self.watches.fd, READ, self._gather)


def _brings_folders(event: Event) -> bool:
    is_new = event.mask & inotify.IS_FOLDER and event.mask & (inotify.CREATE | inotify.MOVED_TO)
    return bool(is_new or event.mask & inotify.OVERFLOW)


class Watching:
    def __init__(self, loop: Loop, files: Files) -> None:
        self._loop = loop
        self._files = files
        self._watches: dict[str, Watch] = {}
        self._boot = os.urandom(8).hex()

    def open(
        self, call: Call, id: str, path: bytes, user: str | None, reach: str, make: bool, queue: str
    ) -> None:
        if id not in self._watches:
            if len(self._watches) >= _MAX_WATCHES:
                raise Refusal("capacity", f"at most {_MAX_WATCHES} watches and syncs can be open")
            as_user = functools.partial(self._files.submit, user)
            self._watches[id] = Watch(self._loop, as_user, reach == "tree")
        begin = functools.partial(self._begin, self._watches[id], reach, make)
        self._files.handler(begin)(call, user, queue, path=path)

    def _begin(self, watch: Watch, reach: str, make: bool, path: bytes) -> object:
        if is_new := make and not os.path.exists(path):
            os.makedirs(path, exist_ok=True)
        with linux.closing(os.open(path, os.O_RDONLY | os.O_DIRECTORY)) as fd:
            if make and not os.access(path, os.W_OK, effective_ids=True):
                raise OSError(errno.EACCES, os.strerror(errno.EACCES), path)
            watch.top = os.path.realpath(path)
            watch.watches.add(fd, b"", contents=reach != "top")
            if reach == "tree":
                watch.add_tree(b"", None)
            with os.scandir(fd) as entries:
                found = {"inode": os.fstat(fd).st_ino, "is_empty": not any(entries)}
            found["generation"] = syncing.generation(fd)
        return {**found, "boot": self._boot, "path": watch.top, "is_new": is_new}

    def read(self, call: Call, id: str, number: int, wait: bool) -> None:
        self._get(id).read(call, number, wait)

    def scan(
        self, id: str, path: bytes, folders: list[bytes], names: list[Any], watch: str, page: int
    ) -> object:
        """For a worker."""
        add = self._get(watch).watches.add if watch else None
        return self._files.page_of(syncing.scan(path, folders, names, add), id, page)

    def release(self, prefix: str) -> None:
        for id in [id for id in self._watches if id.startswith(prefix)]:
            self._watches.pop(id).close()

    def _get(self, id: str) -> Watch:
        if (watch := self._watches.get(id)) is None:
            raise Refusal("stale", "the watch was ended by a restore, a restart or a long absence")
        return watch


def swap(path: bytes, paths: list[bytes], details: bytes, data: bytes) -> object:
    return syncing.swap(path, paths, msgpack.unpackb(details), data)

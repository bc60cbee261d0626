"""The requests about files. Each runs on a worker thread, with the user's permissions."""

import bisect
import contextlib
import errno
import itertools
import os
import shutil
import stat
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import msgpack

from . import scanning, trees, users
from .calls import Call, Refusal
from .system import System
from .transfers import Reading, Writing, make_parents, require_regular, temporary_name
from .wire import CHUNK, FIRST_CHUNK, MAX_ATTRIBUTES
from .workers import Done, Workers

T = TypeVar("T")

_MAX_TRANSFERS = 1024
_PAGE_ENTRIES = (
    400  # With a link's longest target or the most attributes in each, these still fit in a frame.
)
_MAX_ATTRIBUTE_NAMES = 256  # So that a page has no more values than the host unpacks.
_KINDS = {
    stat.S_IFREG: "file",
    stat.S_IFDIR: "dir",
    stat.S_IFLNK: "symlink",
    stat.S_IFIFO: "fifo",
    stat.S_IFSOCK: "socket",
}


class Files:
    def __init__(self, workers: Workers, system: System) -> None:
        self._workers = workers
        self._system = system
        self._transfers: dict[str, object] = {}
        self._pairings = trees.Pairings()
        self._running: list[dict[str, Any]] = []
        self._released: set[str] = set()
        self._queues: dict[str, deque[tuple[Callable[[], object], Done]]] = {}

    def handler(self, operation: Callable[..., object]) -> Callable[..., None]:
        """Return a request handler that runs `operation` with absolute paths, as the user.

        Requests that name one `queue` run in turn. Side by side, they would only contend.
        """

        def handle(call: Call, user: str | None, queue: str = "", **args: Any) -> None:
            defaults = self._system.defaults
            for key in args.keys() & {"path", "destination"}:
                args[key] = os.path.join(defaults.workdir, args[key])

            def job() -> object:
                # Permissions count only for opening a file, and for putting it in its place.
                if operation == self.read or (operation == self.write and not args["last"]):
                    return operation(**args)
                with users.acting_as(users.find(user or defaults.user)):
                    return operation(**args)

            def done(result: object, error: Exception | None) -> None:
                self._running.remove(args)
                if (id := args.get("id")) in self._released:
                    self._transfers.pop(id, None)
                    self._released.intersection_update(each.get("id") for each in self._running)
                call.settle(result, error)
                if queue:
                    self._start_next(queue)

            self._running.append(args)
            if queue in self._queues:
                self._queues[queue].append((job, done))
                return
            if queue:
                self._queues[queue] = deque()
            self._workers.submit(job, done)

        return handle

    def submit(self, user: str | None, job: Callable[[], object], done: Done) -> None:
        """Run a job that no request waits for, as the user."""
        name = user or self._system.defaults.user

        def as_user() -> object:
            with users.acting_as(users.find(name)):
                return job()

        self._workers.submit(as_user, done)

    def _start_next(self, queue: str) -> None:
        if self._queues[queue]:
            self._workers.submit(*self._queues[queue].popleft())
        else:
            del self._queues[queue]

    def release(self, prefix: str) -> None:
        """Close transfers, including those that a worker has yet to open."""
        opening = (args["id"] for args in self._running if "id" in args)
        self._released.update(id for id in opening if id.startswith(prefix))
        for id in [id for id in list(self._transfers) if id.startswith(prefix)]:
            self._transfers.pop(id, None)

    def open(self, id: str, path: bytes, offset: int, length: int) -> object:
        reading = Reading(path)
        if len(data := reading.read(offset, length)) >= FIRST_CHUNK:
            self._keep(id, reading)
        return {"data": data, "size": reading.size, "chunk": CHUNK}

    def read(self, id: str, path: bytes, offset: int, length: int) -> object:
        reading = self._transfer(id, Reading)
        return {"data": reading.read(offset, length), "size": reading.size}

    def create(
        self,
        id: str,
        path: bytes,
        data: bytes | memoryview,
        mode: int | None,
        last: bool,
        sync: bool,
        replace: bool = False,
    ) -> None:
        self._keep(id, Writing(path, mode, replace=replace, small=last))
        self.write(id, path, 0, data, last, sync)

    def write(
        self, id: str, path: bytes, offset: int, data: bytes | memoryview, last: bool, sync: bool
    ) -> None:
        writing = self._transfer(id, Writing)
        if last:
            self._transfers.pop(id, None)
        writing.write(offset, data)
        if last:
            writing.commit(sync=sync)

    def list_tree(self, id: str, path: bytes, folders: list[bytes], page: int) -> object:
        return self.page_of(self._pairings.records(path, folders), id, page)

    def page_of(self, records: Iterator[list[Any]], id: str, page: int) -> object:
        """Return the first page of `records`, or a later one of those that are open as `id`."""
        if page:
            return self._transfer(id, trees.Listing).page(page)
        listing = trees.Listing(records)
        if not (first := listing.page(0))["last"]:
            self._keep(id, listing)
        return first

    def change_tree(
        self, path: bytes, action: str, paths: list[bytes], details: bytes, data: bytes | memoryview
    ) -> None:
        items = list(zip(paths, msgpack.unpackb(details), strict=True))
        if action == "commit":
            for _, (id, *stamp) in items:
                writing = self._transfer(id, Writing)
                del self._transfers[id]
                writing.commit(sync=False, stamp=scanning.Stamp(*stamp))
        else:
            trees.change(path, action, items, memoryview(data), self._pairings)

    def _keep(self, id: str, transfer: object) -> None:
        if len(self._transfers) >= _MAX_TRANSFERS:
            raise Refusal("capacity", f"at most {_MAX_TRANSFERS} transfers can be open")
        self._transfers[id] = transfer

    def _transfer(self, id: str, kind: type[T]) -> T:
        if not isinstance(transfer := self._transfers.get(id), kind):
            raise Refusal("stale", "the transfer was ended by a restore or a restart")
        return transfer


def describe(path: bytes, follow: bool) -> dict[str, object]:
    info = os.stat(path, follow_symlinks=follow)
    attributes = {} if stat.S_ISLNK(info.st_mode) else scanning.get_xattrs(path, MAX_ATTRIBUTES)
    return {
        "name": os.path.basename(os.path.normpath(path)),
        "kind": _KINDS.get(stat.S_IFMT(info.st_mode), "device"),
        "size": info.st_size,
        "mode": stat.S_IMODE(info.st_mode),
        "uid": info.st_uid,
        "gid": info.st_gid,
        "mtime": info.st_mtime,
        "target": os.readlink(path) if stat.S_ISLNK(info.st_mode) else None,
        "attributes": dict(itertools.islice(attributes.items(), _MAX_ATTRIBUTE_NAMES)),
    }


def set_attributes(path: bytes, attributes: dict[bytes, bytes | None]) -> None:
    for name, value in attributes.items():
        if value is not None:
            os.setxattr(path, b"user." + name, value)
        elif os.fsdecode(b"user." + name) in os.listxattr(path):
            os.removexattr(path, b"user." + name)


def list_folder(path: bytes, after: bytes) -> object:
    """Return a page of the entries whose names sort after `after`."""
    names = sorted(os.listdir(path))
    start = bisect.bisect(names, after)
    page = names[start : start + _PAGE_ENTRIES]
    entries = []
    for name in page:
        with contextlib.suppress(FileNotFoundError):
            entries.append(describe(os.path.join(path, name), follow=False))
    return {"entries": entries, "next": page[-1] if start + len(page) < len(names) else None}


def make_folder(path: bytes, mode: int | None, parents: bool, exist_ok: bool) -> None:
    if parents:
        make_parents(path.rstrip(b"/") or b"/")
    try:
        os.mkdir(path)
    except FileExistsError:
        if not (exist_ok and os.path.isdir(path)):
            raise
    else:
        if mode is not None:
            os.chmod(path, mode)


def remove(path: bytes, recursive: bool, missing_ok: bool) -> None:
    path = path.rstrip(b"/") or b"/"
    try:
        if not stat.S_ISDIR(os.lstat(path).st_mode):
            os.unlink(path)
        elif recursive:
            shutil.rmtree(path)
        else:
            os.rmdir(path)
    except FileNotFoundError:
        if not missing_ok:
            raise


def move(path: bytes, destination: bytes) -> None:
    os.lstat(path)
    make_parents(destination.rstrip(b"/") or b"/")
    try:
        os.rename(path, destination)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        _move_by_copying(path, destination.rstrip(b"/"))


def _move_by_copying(path: bytes, destination: bytes) -> None:
    """Copy to beside `destination`, so that the last step is a rename, with a rename's rules."""
    temporary = os.path.join(os.path.dirname(destination), temporary_name())
    try:
        _copy_tree(path, temporary, moving=True)
        os.rename(temporary, destination)
    except OSError as error:
        with contextlib.suppress(OSError):
            remove(temporary, recursive=True, missing_ok=True)
        if isinstance(error.filename, bytes):
            error.filename = error.filename.replace(temporary, destination)
        raise
    os.sync()
    remove(path, recursive=True, missing_ok=False)


def copy(path: bytes, destination: bytes) -> None:
    source, target = os.path.realpath(path, strict=True), os.path.realpath(destination)
    if os.path.commonpath([source, target]) == source:
        raise OSError(errno.EINVAL, "Cannot copy something onto or into itself", path)
    _copy_tree(source, target, moving=False)


def _copy_tree(source: bytes, target: bytes, *, moving: bool) -> None:
    info = os.lstat(source)
    mode = stat.S_IMODE(info.st_mode)
    if stat.S_ISLNK(info.st_mode):
        symlink(target, os.readlink(source), replace=True)
    elif stat.S_ISDIR(info.st_mode):
        make_folder(target, None, parents=True, exist_ok=True)
        for name in os.listdir(source):
            _copy_tree(os.path.join(source, name), os.path.join(target, name), moving=moving)
        os.chmod(target, mode)
    else:
        require_regular(info, source)
        reading, offset = Reading(source), 0
        writing = Writing(target, mode, replace=True, small=False)
        while data := reading.read(offset, 1 << 30):
            writing.write(offset, data)
            offset += len(data)
        writing.commit(sync=False)
    if moving:
        os.utime(target, ns=(info.st_atime_ns, info.st_mtime_ns), follow_symlinks=False)
        if os.geteuid() == 0:
            os.lchown(target, info.st_uid, info.st_gid)
            if mode & (stat.S_ISUID | stat.S_ISGID):
                os.chmod(target, mode)  # A change of owner clears these.


def symlink(path: bytes, target: bytes, replace: bool) -> None:
    make_parents(path)
    if replace and os.path.lexists(path):
        os.unlink(path)
    try:
        os.symlink(target, path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, path) from None

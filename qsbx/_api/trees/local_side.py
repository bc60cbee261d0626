"""The caller's side of a copy.

What is written here is the guest's data. Each name is created relative to an open folder, which was
reached with no link followed, so that nothing the guest says can reach outside the top.
"""

import contextlib
import itertools
import os
import stat
from collections.abc import AsyncIterator, Iterator, Sequence
from typing import IO, Any

import trio

from qsbx_agent import scanning
from qsbx_agent.scanning import Stamp
from qsbx_agent.wire import CHUNK

from ... import _linux
from ..._model import codec
from ..._model.names import new_id
from ..._model.transport import Items
from ..._model.trees import Contents, Inspected, Inspection
from .. import local
from .sides import Change, Entry, Folder, Parts, add_records, entry_of, ranges

_FOLDER = os.O_DIRECTORY | os.O_NOFOLLOW


class LocalSide:
    has_hard_links = True

    def __init__(self, path: bytes, *, is_source: bool) -> None:
        self._path = path if is_source else os.path.abspath(path)
        self._is_source = is_source

    async def top(self) -> Entry | None:
        with local.errors(self._path):
            try:
                info = os.stat(self._path, follow_symlinks=self._is_source)
            except FileNotFoundError:
                if self._is_source:
                    raise
                return None
        return entry_of(scanning.pack_stat(info))

    async def list(self, folders: Sequence[bytes]) -> Sequence[Folder]:
        found: list[Folder] = []
        records = scanning.records(self._path, list(folders))
        await self._on_thread(add_records, found, records, scanning.now())
        return found

    async def inspect(self, paths: Sequence[bytes], *, digests: bool) -> Sequence[Inspected]:
        found: list[Inspected] = []
        while rest := list(paths[len(found) :]):
            reply = await self._on_thread(scanning.inspect, self._path, rest, digests)
            found += codec.load(Inspection, reply).files
        return found

    async def read(self, paths: Sequence[bytes], sizes: Sequence[int]) -> Contents:
        reply = await self._on_thread(scanning.read, self._path, list(paths), list(sizes))
        return codec.load(Contents, reply)

    @contextlib.asynccontextmanager
    async def open(self, path: bytes, extents: Sequence[int] | None) -> AsyncIterator[Parts]:
        shown, unread = scanning.join(self._path, path), ranges(extents)[::-1]

        async def read() -> tuple[int, bytes]:
            while unread:
                start, end = unread.pop()
                size = min(CHUNK, end - start)
                if data := await local.on_thread(shown, os.pread, fd, size, start):
                    unread.append((start + len(data), end))
                    return start, data
            raise StopAsyncIteration

        with local.errors(shown):
            fd = os.open(shown, os.O_RDONLY | os.O_NONBLOCK)
        with _linux.closing(fd):
            yield Items(read)

    async def change(self, action: str, changes: Sequence[Change], data: bytes = b"") -> None:
        await self._on_thread(self._change, action, changes, memoryview(data))

    async def write(self, path: bytes, parts: Parts, stamp: Stamp) -> None:
        shown, size = scanning.join(self._path, path), stamp.size
        with (
            self._parent_of(path) as (folder, name),
            local.replacing(folder, name, stamp.mode, shown) as file,
        ):
            async for offset, data in parts:
                await local.on_thread(shown, _write_at, file, offset, data)
                size = max(stamp.size, offset + len(data))
            with local.errors(shown):
                file.truncate(size)
                _stamp(file.fileno(), stamp)

    async def _on_thread(self, function: Any, *args: object) -> Any:
        """Call a function whose errors may name a path of their own."""
        try:
            return await trio.to_thread.run_sync(function, *args)
        except OSError as error:
            with local.errors(error.filename or self._path):
                raise

    @contextlib.contextmanager
    def _parent_of(self, path: bytes) -> Iterator[tuple[int, bytes]]:
        """Yield the folder that holds `path`, and its last name."""
        with local.parent_of(self._path) as (above, top):
            *steps, name = [top, *path.split(b"/")] if path else [top]
            fd = os.dup(above)
        try:
            with local.errors(scanning.join(self._path, path)):
                for step in steps:
                    fd, outer = os.open(step, os.O_PATH | _FOLDER, dir_fd=fd), fd
                    os.close(outer)
            yield fd, name
        finally:
            os.close(fd)

    def _change(self, action: str, changes: Sequence[Change], data: memoryview) -> None:
        actions = {**_ACTIONS, "link": self._link, "write": _SmallFiles(data).write}
        for _, group in itertools.groupby(changes, _parent_path):
            siblings = list(group)
            with self._parent_of(siblings[0][0]) as (folder, top):
                for path, detail in siblings:
                    try:
                        actions[action](folder, path.rpartition(b"/")[2] or top, detail)
                    except OSError:
                        with local.errors(scanning.join(self._path, path)):
                            raise

    def _link(self, folder: int, name: bytes, first: bytes) -> None:
        with self._parent_of(first) as (other, old), _placing(folder, name) as new:
            os.link(old, new, src_dir_fd=other, dst_dir_fd=folder, follow_symlinks=False)


def _parent_path(change: Change) -> bytes | None:
    return change[0].rpartition(b"/")[0] if change[0] else None


class _SmallFiles:
    """Writes whole files, each from the next bytes of `data`."""

    def __init__(self, data: memoryview) -> None:
        self._data = data
        self._temporary = f".qsbx-{new_id()}"

    def write(self, folder: int, name: bytes, detail: tuple[int, int, int, int]) -> None:
        mode, size, atime, mtime = detail
        unwritten, self._data = self._data[:size], self._data[size:]
        fd = os.open(self._temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=folder)
        try:
            while unwritten:
                unwritten = unwritten[os.write(fd, unwritten) :]
            os.fchmod(fd, mode)
            os.utime(fd, ns=(atime, mtime))
            os.rename(self._temporary, name, src_dir_fd=folder, dst_dir_fd=folder)
        except OSError:
            os.unlink(self._temporary, dir_fd=folder)
            raise
        finally:
            os.close(fd)


def _write_at(file: IO[bytes], offset: int, data: bytes) -> None:
    file.seek(offset)
    local.write_all(file, data)


def _stamp(fd: int, stamp: Stamp) -> None:
    scanning.set_xattrs(fd, stamp.xattrs)
    os.utime(fd, ns=(stamp.atime, stamp.mtime))


@contextlib.contextmanager
def _placing(folder: int, name: bytes) -> Iterator[str]:
    """Yield a name in `folder`, to make something under which then takes the place of `name`."""
    temporary = f".qsbx-{new_id()}"
    try:
        yield temporary
        os.rename(temporary, name, src_dir_fd=folder, dst_dir_fd=folder)
    finally:  # Renaming onto another link to the same file leaves both.
        with contextlib.suppress(OSError):
            os.unlink(temporary, dir_fd=folder)


def _make_folder(parent: int, name: bytes, mode: int) -> None:
    try:
        os.mkdir(name, mode | 0o700, dir_fd=parent)
    except FileExistsError:
        _chmod_folder(parent, name, stat.S_IMODE(os.lstat(name, dir_fd=parent).st_mode) | 0o700)


def _stamp_folder(parent: int, name: bytes, detail: Sequence[Any]) -> None:
    with (
        contextlib.suppress(PermissionError),  # Another user's folder stays as it is.
        _linux.closing(os.open(name, os.O_RDONLY | _FOLDER, dir_fd=parent)) as fd,
    ):
        _stamp(fd, stamp := Stamp(*detail))
        os.fchmod(fd, stamp.mode)


def _chmod_folder(parent: int, name: bytes, mode: int) -> None:
    fd = os.open(name, os.O_PATH | _FOLDER, dir_fd=parent)
    with _linux.closing(fd), contextlib.suppress(PermissionError):
        os.chmod(f"/proc/self/fd/{fd}", mode)


def _make_symlink(folder: int, name: bytes, detail: tuple[bytes, int, int]) -> None:
    with _placing(folder, name) as temporary:
        os.symlink(detail[0], temporary, dir_fd=folder)
        os.utime(temporary, ns=detail[1:], dir_fd=folder, follow_symlinks=False)


def _remove(folder: int, name: bytes, is_folder: bool) -> None:
    with contextlib.suppress(FileNotFoundError):
        (os.rmdir if is_folder else os.unlink)(name, dir_fd=folder)


_ACTIONS: dict[str, Any] = {
    "mkdir": _make_folder,
    "chmod": _chmod_folder,
    "stamp": _stamp_folder,
    "symlink": _make_symlink,
    "remove": _remove,
}

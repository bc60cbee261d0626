"""The guest's side of a tree's copy, many entries to a request. For worker threads."""

import contextlib
import errno
import os
import stat
import threading
from collections.abc import Iterator
from typing import Any

import msgpack

from . import linux, scanning
from .calls import Refusal
from .scanning import PAIRING, Stamp
from .transfers import Writing, make_parents, temporary_name

Items = list[tuple[bytes, Any]]

_MAX_FOLDERS, _MAX_PARTNERS = 32768, 4
_PAGE_BYTES = 512 << 10
_NEW = os.O_WRONLY | os.O_CREAT | os.O_EXCL


class Pairings:
    """For each folder that was copied, its last few partners on the host, packed as `PAIRING`."""

    def __init__(self) -> None:
        self._by_inode: dict[tuple[int, int], bytes] = {}
        self._lock = threading.Lock()

    def of(self, packed_stat: bytes) -> bytes:
        device, inode = scanning.STAT.unpack(packed_stat)[5:7]
        return self._by_inode.get((device, inode), b"")

    def records(self, path: bytes, folders: list[bytes]) -> Iterator[list[Any]]:
        """Yield the records of `scanning.records`, with each folder's pairings."""
        for record in scanning.records(path, folders):
            yield [*record, self.of(record[0])] if len(record) == 2 else record

    def add(self, key: tuple[int, int], partner: bytes, their_time: int, own_time: int) -> None:
        with self._lock:
            old = PAIRING.iter_unpack(self._by_inode.pop(key, b""))
            kept = [each for each in old if each[0] != partner][1 - _MAX_PARTNERS :]
            notes = [*kept, (partner, their_time, own_time)]
            self._by_inode[key] = b"".join(PAIRING.pack(*each) for each in notes)
            if len(self._by_inode) > _MAX_FOLDERS:
                del self._by_inode[next(iter(self._by_inode))]


class Listing:
    """Records, in pages."""

    def __init__(self, records: Iterator[list[Any]]) -> None:
        self._records = records
        self._began = scanning.now()
        self._lock = threading.Lock()
        self._number = -1
        self._page: dict[str, object] = {}

    def page(self, number: int) -> dict[str, object]:
        """Return the next page, or the last one again."""
        with self._lock:
            if number == self._number + 1:
                self._number = -2  # If this fails, it must not seem to have ended when asked again.
                self._number, self._page = number, self._next_page()
            if number != self._number:
                raise Refusal("stale", "the listing has failed, or was read out of order")
            return self._page

    def _next_page(self) -> dict[str, object]:
        packed, size = [], 0
        for record in self._records:
            packed.append(msgpack.packb(record))
            if (size := size + len(packed[-1])) >= _PAGE_BYTES:
                break
        data = msgpack.Packer().pack_array_header(len(packed)) + b"".join(packed)
        return {"data": data, "last": size < _PAGE_BYTES, "began": self._began}


def change(top: bytes, action: str, items: Items, data: memoryview, pairings: Pairings) -> None:
    """Do one of the actions of the host's `ChangeTree` to each of some paths, in order."""
    if action == "write":
        return _write_files(top, items, data)
    for name, detail in items:
        path = scanning.join(top, name)
        if action == "mkdir":
            _make_folder(path, detail, is_top=not name)
        elif action == "symlink":
            with _replacing(path) as temporary:
                os.symlink(detail[0], temporary)
                os.utime(temporary, ns=tuple(detail[1:]), follow_symlinks=False)
        elif action == "link":
            with _replacing(path) as temporary:
                os.link(scanning.join(top, detail), temporary, follow_symlinks=False)
        elif action == "remove":
            _remove(path, is_folder=detail)
        elif action == "chmod":
            with contextlib.suppress(PermissionError):
                os.chmod(path, detail)
        elif action == "stamp":
            _stamp_folder(path, Stamp(*detail))
        elif action == "pair":
            with contextlib.suppress(OSError):
                device, inode = detail[3] or ((info := os.stat(path)).st_dev, info.st_ino)
                pairings.add((device, inode), detail[0], detail[1], detail[2] or scanning.now())
        else:
            raise Refusal("invalid", f"this sandbox's agent is too old for {action!r}: reboot it")
    return None


def _make_folder(path: bytes, mode: int, *, is_top: bool) -> None:
    if is_top:
        make_parents(path.rstrip(b"/") or b"/")
    try:
        os.mkdir(path, mode | 0o700)
    except FileExistsError:
        if not os.path.isdir(path):
            raise
        with contextlib.suppress(PermissionError):
            os.chmod(path, stat.S_IMODE(os.stat(path).st_mode) | 0o700)


def _stamp_folder(path: bytes, stamp: Stamp) -> None:
    # Another user's folder stays as it is.
    with contextlib.suppress(PermissionError), linux.closing(os.open(path, os.O_RDONLY)) as fd:
        scanning.set_xattrs(fd, stamp.xattrs)
        os.utime(fd, ns=(stamp.atime, stamp.mtime))
        os.fchmod(fd, stamp.mode)


def _remove(path: bytes, *, is_folder: bool) -> None:
    with contextlib.suppress(FileNotFoundError):
        (os.rmdir if is_folder else os.unlink)(path)


@contextlib.contextmanager
def _replacing(path: bytes) -> Iterator[bytes]:
    """Yield a name beside `path`, to make something under which then takes its place."""
    temporary = os.path.join(os.path.dirname(path), temporary_name())
    try:
        yield temporary
        os.rename(temporary, path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, path) from None
    finally:  # Renaming onto another link to the same file leaves both.
        with contextlib.suppress(OSError):
            os.unlink(temporary)


def _write_files(top: bytes, items: Items, data: memoryview) -> None:
    """A new file needs no temporary name: all its data is here, and nothing cancels a thread."""
    open_, write, utime, close = os.open, os.write, os.utime, os.close
    end, umask = 0, os.umask(0)  # A worker has a mask of its own.
    try:
        with linux.closing(open_(top, os.O_PATH | os.O_DIRECTORY)) as folder:
            for name, (mode, size, atime, mtime) in items:
                part = data[end : (end := end + size)]
                try:
                    fd = open_(name, _NEW, mode, dir_fd=folder)
                except OSError:
                    _replace(os.path.join(top, name), Stamp(mode, size, atime, mtime, {}), part)
                    continue
                try:
                    if size and write(fd, part) < size:
                        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
                    utime(fd, ns=(atime, mtime))
                except OSError as error:
                    os.unlink(name, dir_fd=folder)
                    raise OSError(error.errno, error.strerror, os.path.join(top, name)) from None
                finally:
                    close(fd)
    finally:
        os.umask(umask)


def _replace(path: bytes, stamp: Stamp, data: memoryview) -> None:
    umask = os.umask(0o022)
    try:
        writing = Writing(path, stamp.mode, replace=True, small=True)
    finally:
        os.umask(umask)
    writing.write(0, data)
    writing.commit(sync=False, stamp=stamp)

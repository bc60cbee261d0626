"""Looking at, reading and changing a folder that is kept in step, while others change it too.

The host does this to its own side with the same code. Each function takes the `path` of the top,
and paths within it. No link inside it is followed, and one entry's failure is only that entry's.
"""

import contextlib
import errno
import fcntl
import itertools
import operator
import os
import signal
import stat
from _blake2 import blake2b
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from . import linux, scanning
from .transfers import temporary_name

Watch = Callable[[int, bytes], None]

CONFLICT = b".conflict-"
_LONGEST_STEM = 255 - len(CONFLICT) - 8
_READ = os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW
_NEW = os.O_WRONLY | os.O_CREAT | os.O_EXCL
# NFS, SMB twice, FUSE, 9P, Ceph, Lustre and VirtualBox's, as `statfs` numbers them.
_SHARED = (0x6969, 0xFF534D42, 0xFE534D42, 0x65735546, 0x1021997, 0xC36400, 0xBD00BD0, 0x786F4256)
_GET_VERSION = 0x80087601
_MARK = operator.attrgetter("st_mode", "st_size", "st_mtime_ns", "st_ino", "st_ctime_ns")


def new_digest(data: bytes = b"") -> blake2b:
    return blake2b(data, digest_size=32)


class Folders:
    """Opens the folders of a tree, and keeps the last one open."""

    def __init__(self, top: bytes) -> None:
        self.top = os.open(top, os.O_PATH | os.O_DIRECTORY)
        self._path, self._fd = b"", os.dup(self.top)

    def close(self) -> None:
        os.close(self._fd)
        os.close(self.top)

    def open(self, path: bytes, *, make: bool = False) -> int:
        if path != self._path:
            fd = os.dup(self.top)
            for step in filter(None, path.split(b"/")):
                with linux.closing(fd) as outer:
                    if make:
                        with contextlib.suppress(FileExistsError):
                            os.mkdir(step, dir_fd=outer)
                    fd = os.open(step, os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=outer)
            os.close(self._fd)
            self._path, self._fd = path, fd
        return self._fd

    def open_file(self, path: bytes) -> int:
        folder, _, name = path.rpartition(b"/")
        return _open_regular(self.open(folder), name)


def _open_regular(folder: int, name: bytes) -> int:
    fd = os.open(name, _READ, dir_fd=folder)
    if not stat.S_ISREG(os.fstat(fd).st_mode):
        os.close(fd)
        raise _changed()
    return fd


def _changed() -> OSError:
    return OSError(errno.ESTALE, "It has changed")


def scan(
    path: bytes,
    folders: Sequence[bytes],
    names: Sequence[Sequence[bytes] | None],
    watch: Watch | None,
) -> Iterator[list[Any]]:
    """Yield [the top's inode]. Then for each folder yield [an errno], and with 0 its entries.

    They are as in `scanning.records`: those that are named, or else all, once it is watched.
    """
    with contextlib.closing(Folders(path)) as opener:
        yield [os.fstat(opener.top).st_ino]
        for folder, some in zip(folders, names, strict=True):
            try:
                with linux.closing(os.open(".", os.O_RDONLY, dir_fd=opener.open(folder))) as fd:
                    if some is not None:
                        found = list(scanning.describe_some(fd, _spelled_so(fd, some)))
                    else:
                        if watch is not None:
                            watch(fd, folder)
                        found = list(scanning.describe_all(fd))
            except OSError as error:
                yield [error.errno]
            else:
                yield [0]
                yield from found


def _spelled_so(folder: int, names: Sequence[bytes]) -> Sequence[bytes]:
    """Where letter case does not count, `.ENV` would otherwise be a way to ask for `.env`."""
    others = (os.fsencode(os.fsdecode(name).swapcase()) for name in names)
    pairs = zip(names, others, strict=True)
    if not any(a != b and os.access(b, 0, dir_fd=folder, follow_symlinks=False) for a, b in pairs):
        return names
    return list(set(map(os.fsencode, os.listdir(folder))).intersection(names))


def digests(path: bytes, paths: list[bytes]) -> dict[str, Any]:
    """Return for each file an errno, or else 0 and the digest of its contents."""
    found, errors = [b""] * len(paths), [0] * len(paths)
    with contextlib.closing(Folders(path)) as opener:
        for index, each in enumerate(paths):
            try:
                with linux.closing(opener.open_file(each)) as fd:
                    found[index] = _digest(fd)
            except OSError as error:
                errors[index] = error.errno or errno.EIO
    return {"digests": found, "errors": errors}


def _digest(fd: int) -> bytes:
    digest, left = new_digest(), os.fstat(fd).st_size
    while left and (data := os.read(fd, min(left, 256 << 10))):
        digest.update(data)
        left -= len(data)
    return digest.digest()


def read(path: bytes, paths: list[bytes], sizes: list[int]) -> dict[str, Any]:
    """Return an errno for each small file, and the first `sizes` bytes of those with 0, joined."""
    parts, errors = [], [0] * len(paths)
    with contextlib.closing(Folders(path)) as opener:
        for index, (each, size) in enumerate(zip(paths, sizes, strict=True)):
            try:
                with linux.closing(opener.open_file(each)) as fd:
                    if len(data := os.read(fd, size)) < size:
                        raise _changed()
                parts.append(data)
            except OSError as error:
                errors[index] = error.errno or errno.EIO
    return {"data": b"".join(parts), "errors": errors}


def swap(
    path: bytes, paths: Sequence[bytes], details: Sequence[Any], data: bytes, *, sync: bool = False
) -> dict[str, Any]:
    """Do what the host's `SwapEntries` asks. With `sync`, a replacement is first put on disk."""
    outcomes, end = [], 0
    with contextlib.closing(Folders(path)) as opener:
        for each, (old, new) in zip(paths, details, strict=True):
            part = data[end : (end := end + new[3] if new and new[0] == "file" else end)]
            parent, _, name = each.rpartition(b"/")
            try:
                folder = opener.open(parent, make=new is not None)
                outcomes.append(_swap(folder, name, old, new, part, sync))
            except OSError as error:
                outcomes.append({"error": error.errno})
    return {"outcomes": outcomes}


def _swap(folder: int, name: bytes, old: Any, new: Any, data: bytes, sync: bool) -> object:
    temporary = new[1] if new and new[0] == "staged" else temporary_name()
    try:
        made = new and _prepare(folder, temporary, new, data, sync and old is not None)
        if old == "folder":
            os.rmdir(name, dir_fd=folder)
            old = None
        elif old not in (None, "keep") and _MARK(os.lstat(name, dir_fd=folder)) != (*old[0],):
            raise _changed()
        if old is not None and made:
            _exchange(folder, temporary, name)
        elif old is not None:
            os.rename(name, temporary, src_dir_fd=folder, dst_dir_fd=folder)
        elif made:
            _rename_to_free(folder, temporary, name)
    except OSError:
        with contextlib.suppress(OSError):
            (os.rmdir if new and new[0] == "folder" else os.unlink)(temporary, dir_fd=folder)
        raise
    outcome = {}
    if old == "keep" or (old is not None and not _is_still(folder, temporary, *old)):
        outcome["kept"] = name[:_LONGEST_STEM] + CONFLICT + os.urandom(4).hex().encode()
        _rename_to_free(folder, temporary, outcome["kept"])
    elif old is not None:
        os.unlink(temporary, dir_fd=folder)
    with contextlib.suppress(OSError):
        if made and _MARK(now := os.lstat(name, dir_fd=folder))[:-1] == _MARK(made)[:-1]:
            outcome["stat"] = scanning.pack_stat(now)
    return outcome


def _prepare(folder: int, name: bytes, new: Any, data: bytes, sync: bool) -> os.stat_result:
    if new[0] == "folder":
        os.mkdir(name, new[1], dir_fd=folder)
    elif new[0] == "link":
        os.symlink(new[1], name, dir_fd=folder)
    else:
        fd = os.open(name, _NEW if new[0] == "file" else _READ, 0o600, dir_fd=folder)
        try:
            if new[0] == "file":
                while data:
                    data = data[os.write(fd, data) :]
                os.fchmod(fd, new[1])
                os.utime(fd, ns=(new[2], new[2]))
            if sync:
                os.fsync(fd)
        finally:
            os.close(fd)
    return os.lstat(name, dir_fd=folder)


def _is_still(folder: int, name: bytes, mark: Sequence[int], digest: bytes) -> bool:
    """Whether what was moved out of the way is what was expected, and nobody can yet change it."""
    try:
        if not stat.S_ISREG(mark[0]):
            return _MARK(os.lstat(name, dir_fd=folder))[:-1] == (*mark[:-1],)
        with linux.closing(_open_regular(folder, name)) as fd:
            return (
                not _is_open_to_write(fd)
                and _MARK(os.fstat(fd))[:-1] == (*mark[:-1],)  # The move has changed the last.
                and (not digest or _digest(fd) == digest)
            )
    except OSError:
        return False


def _is_open_to_write(fd: int) -> bool:
    """The kernel grants no lease on such a file. It answers only the owner, and not over NFS."""
    try:
        fcntl.fcntl(fd, fcntl.F_SETSIG, signal.SIGURG)  # The default would end this process.
        fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    except OSError as error:
        return error.errno == errno.EAGAIN and not is_shared(fd)
    return False


def is_shared(fd: int) -> bool:
    """Whether its filesystem can be changed by others than this kernel, as a network's can."""
    return linux.filesystem_type(b"/proc/self/fd/%d" % fd) in _SHARED


def generation(fd: int) -> int:
    """Return what tells an inode from an earlier one of its number, or 0."""
    with contextlib.suppress(OSError):
        return int.from_bytes(fcntl.ioctl(fd, _GET_VERSION, bytes(8))[:4])
    return 0


def _exchange(folder: int, new: bytes, old: bytes) -> None:
    if not _rename_with(folder, new, old, linux.EXCHANGE):
        spare = temporary_name()
        for target, source in itertools.pairwise((spare, old, new, spare)):
            os.rename(source, target, src_dir_fd=folder, dst_dir_fd=folder)


def _rename_to_free(folder: int, source: bytes, target: bytes) -> None:
    if not _rename_with(folder, source, target, linux.NO_REPLACE):
        if os.access(target, os.F_OK, dir_fd=folder, follow_symlinks=False):
            raise _changed()
        os.rename(source, target, src_dir_fd=folder, dst_dir_fd=folder)


def _rename_with(folder: int, source: bytes, target: bytes, flags: int) -> bool:
    """Return False if the filesystem does not take the flags, as NFS does not."""
    try:
        linux.rename(folder, source, target, flags)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOSYS):
            raise
        return False
    return True

"""Open files on their way to or from the host. For worker threads that act as the user."""

import contextlib
import errno
import os
import stat
from collections.abc import Callable

from . import buffers, linux
from .scanning import Stamp, set_xattrs
from .wire import CHUNK, FIRST_CHUNK

_KINDS = {stat.S_IFIFO: "FIFO", stat.S_IFSOCK: "socket"}
_BLOCK = 4096


def require_regular(info: os.stat_result, path: bytes) -> None:
    """Refuse what could block or never end."""
    if stat.S_ISDIR(info.st_mode):
        raise OSError(errno.EISDIR, os.strerror(errno.EISDIR), path)
    if not stat.S_ISREG(info.st_mode):
        kind = _KINDS.get(stat.S_IFMT(info.st_mode), "device")
        raise OSError(errno.EINVAL, f"Is a {kind}, not a regular file", path)


def make_parents(path: bytes) -> None:
    try:
        os.makedirs(os.path.dirname(path), exist_ok=True)
    except FileExistsError:
        raise OSError(errno.ENOTDIR, os.strerror(errno.ENOTDIR), path) from None


def temporary_name() -> bytes:
    return b".qsbx-" + os.urandom(8).hex().encode()


def _require_writable(path: bytes) -> None:
    try:
        os.close(os.open(path, os.O_WRONLY | os.O_NONBLOCK))
    except OSError as error:
        if error.errno != errno.ETXTBSY:  # A program that is running can still be replaced.
            raise


def _spool() -> int:
    """Return a nameless file on the root disk, for what would not fit in the agent's memory."""
    with _as_root():
        return os.open("/", os.O_TMPFILE | os.O_RDWR, 0o600)


class _OpenFile:
    """Closed with its last reference, so never while another worker is using it."""

    _fd = -1

    def __del__(self) -> None:
        if self._fd >= 0:
            os.close(self._fd)

    def _directly(self, move: Callable[..., int], flags: int, data: memoryview, offset: int) -> int:
        """Bypass the page cache if possible: that is quicker, and a fork has less to copy."""
        if len(data) < FIRST_CHUNK or len(data) % _BLOCK or offset % _BLOCK:
            return 0
        try:
            with linux.closing(os.open(f"/proc/self/fd/{self._fd}", flags | os.O_DIRECT)) as fd:
                return move(fd, [data], offset)
        except OSError:  # If direct I/O is not the cause, the buffered call fails too.
            return 0


class Reading(_OpenFile):
    def __init__(self, path: bytes) -> None:
        require_regular(os.stat(path), path)
        self._fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        self.size = os.fstat(self._fd).st_size

    def read(self, offset: int, length: int) -> memoryview:
        """Return `length` bytes, or fewer only at the end. Files in /proc come in small pieces."""
        length, have = min(length, CHUNK), 0
        if offset + length > self.size:  # Most are small, and need no large buffer.
            data = b""
            while more := os.pread(self._fd, length - len(data), offset + len(data)):
                data += more
            return memoryview(data)
        space = buffers.take(length)
        if offset and not linux.is_cached(self._fd, offset, length):
            have = self._directly(os.preadv, os.O_RDONLY, space, offset)
        while have < length and (count := os.preadv(self._fd, [space[have:]], offset + have)):
            have += count
        return space[:have]


class Writing(_OpenFile):
    """New contents in a file with no name, which takes the old file's place in one step.

    With `replace`, what is replaced is the name: a link is not followed, and the user's own file
    need not be writable. `small` promises no more than one chunk.
    """

    def __init__(self, path: bytes, mode: int | None, *, replace: bool, small: bool) -> None:
        if path.endswith(b"/"):
            raise OSError(errno.EISDIR, os.strerror(errno.EISDIR), path)
        self._path = path if replace else os.path.realpath(path)
        self._mode = mode
        self._stamp: Stamp | None = None
        self._old: os.stat_result | None = None
        try:
            old = os.stat(path, follow_symlinks=not replace)
        except FileNotFoundError:
            make_parents(self._path)
        else:
            if not stat.S_ISLNK(old.st_mode):
                require_regular(old, path)
                if not (replace and old.st_uid == os.geteuid()):
                    _require_writable(path)
                self._old = old
        self._in_place = False
        try:
            self._fd = os.open(os.path.dirname(self._path), os.O_TMPFILE | os.O_RDWR, 0o644)
        except OSError as error:
            unsupported = error.errno == errno.EOPNOTSUPP
            if not (unsupported or (self._old and isinstance(error, PermissionError))):
                raise OSError(error.errno, error.strerror, path) from None
            # As in /proc, or for a writable file in a folder that is not.
            self._fd = os.memfd_create("upload") if small else _spool()
            self._in_place = True

    def write(self, offset: int, data: bytes | memoryview) -> None:
        view = memoryview(data)
        try:
            if offset and not self._in_place:
                written = self._directly(os.pwritev, os.O_WRONLY, view, offset)
                view, offset = view[written:], offset + written
            while view:
                written = os.pwrite(self._fd, view, offset)
                view, offset = view[written:], offset + written
        except OSError as error:
            raise OSError(error.errno, error.strerror, self._path) from None

    def commit(self, *, sync: bool, stamp: Stamp | None = None) -> None:
        """Put the contents in place. A `stamp` gives them its size, times and attributes."""
        self._stamp = stamp
        if stamp is not None:
            os.ftruncate(self._fd, stamp.size)
        if self._in_place:
            return self._overwrite(sync)
        if sync:
            os.fsync(self._fd)
        folder = os.open(os.path.dirname(self._path), os.O_PATH)
        try:
            self._install(folder)
        except OSError as error:
            if error.errno not in (errno.EBUSY, errno.EPERM) or self._old is None:
                raise OSError(error.errno, error.strerror, self._path) from None
            self._overwrite(sync)  # A bind mount, or another user's file in a sticky folder.
        finally:
            os.close(folder)
        return os.fsync(self._fd) if sync else None

    def _install(self, folder: int) -> None:
        temporary = temporary_name()
        os.link(f"/proc/self/fd/{self._fd}", temporary, dst_dir_fd=folder, follow_symlinks=True)
        try:
            self._set_metadata()
            with _as_root():
                self._set_stamp(self._fd)
            os.rename(temporary, self._path, src_dir_fd=folder)
        except OSError:
            with _as_root():
                os.unlink(temporary, dir_fd=folder)
            raise

    def _set_metadata(self) -> None:
        old = self._old
        if old is None:
            return None if self._mode is None else os.fchmod(self._fd, self._mode)
        mine = os.geteuid() in (0, old.st_uid)
        mode = stat.S_IMODE(old.st_mode) if self._mode is None or not mine else self._mode
        with _as_root():
            os.fchown(self._fd, old.st_uid, old.st_gid)
            with contextlib.suppress(OSError):
                for name in set(os.listxattr(self._path)) - {"security.capability"}:
                    os.setxattr(self._fd, name, os.getxattr(self._path, name))
            # As with any write, changing another user's program drops its set-id bits.
            return os.fchmod(self._fd, mode if mine else mode & 0o1777)

    def _set_stamp(self, fd: int) -> None:
        if self._stamp is not None:
            set_xattrs(fd, self._stamp.xattrs)
            with contextlib.suppress(PermissionError):
                os.utime(fd, ns=(self._stamp.atime, self._stamp.mtime))

    def _overwrite(self, sync: bool) -> None:
        with open(self._path, "wb") as file:
            offset = 0
            while data := os.pread(self._fd, CHUNK, offset):
                offset += file.write(data)
            file.flush()
            if self._old is None and self._mode is not None:
                os.fchmod(file.fileno(), self._mode)
            self._set_stamp(file.fileno())
            if sync:
                linux.syncfs(file.fileno())


class _as_root(contextlib.AbstractContextManager[None]):
    def __enter__(self) -> None:
        self._uid = os.geteuid()
        linux.set_thread_uid(0, 0)

    def __exit__(self, *_: object) -> None:
        linux.set_thread_uid(0, self._uid)

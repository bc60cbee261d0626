"""Open files on their way to or from the host. For worker threads that act as the user."""

import contextlib
import errno
import mmap
import os
import stat
import threading

from . import linux
from .wire import CHUNK

_KINDS = {stat.S_IFIFO: "FIFO", stat.S_IFSOCK: "socket"}
_aligned = threading.local()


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


class Reading(_OpenFile):
    def __init__(self, path: bytes) -> None:
        require_regular(os.stat(path), path)
        self._fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        self.size = os.fstat(self._fd).st_size

    def read(self, offset: int, length: int) -> bytes:
        """Return `length` bytes, or fewer only at the end. Files in /proc come in small pieces."""
        data, length = b"", min(length, CHUNK)
        while len(data) < length:
            if not (more := os.pread(self._fd, length - len(data), offset + len(data))):
                break
            data += more
        return data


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

    def write(self, offset: int, data: bytes) -> None:
        view = memoryview(data)
        try:
            if offset and len(data) == CHUNK and not self._in_place:
                written = self._write_directly(offset, data)
                view, offset = view[written:], offset + written
            while view:
                written = os.pwrite(self._fd, view, offset)
                view, offset = view[written:], offset + written
        except OSError as error:
            raise OSError(error.errno, error.strerror, self._path) from None

    def commit(self, *, sync: bool) -> None:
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

    def _write_directly(self, offset: int, data: bytes) -> int:
        """Bypass the page cache if possible: that is quicker, and a fork has less to copy."""
        if not hasattr(_aligned, "buffer"):
            _aligned.buffer = mmap.mmap(-1, CHUNK, mmap.MAP_PRIVATE)
        _aligned.buffer[:] = data
        try:
            fd = os.open(f"/proc/self/fd/{self._fd}", os.O_WRONLY | os.O_DIRECT)
            with linux.closing(fd):
                return os.pwrite(fd, _aligned.buffer, offset)
        except OSError:  # If direct I/O is not the cause, the buffered write fails too.
            return 0

    def _install(self, folder: int) -> None:
        temporary = temporary_name()
        os.link(f"/proc/self/fd/{self._fd}", temporary, dst_dir_fd=folder, follow_symlinks=True)
        try:
            self._set_metadata()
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

    def _overwrite(self, sync: bool) -> None:
        with open(self._path, "wb") as file:
            offset = 0
            while data := os.pread(self._fd, CHUNK, offset):
                offset += file.write(data)
            file.flush()
            if self._old is None and self._mode is not None:
                os.fchmod(file.fileno(), self._mode)
            if sync:
                linux.syncfs(file.fileno())


class _as_root(contextlib.AbstractContextManager[None]):
    def __enter__(self) -> None:
        self._uid = os.geteuid()
        linux.set_thread_uid(0, 0)

    def __exit__(self, *_: object) -> None:
        linux.set_thread_uid(0, self._uid)

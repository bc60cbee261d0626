"""The system calls that Python lacks, or makes for a whole process when a thread is meant."""

import contextlib
import ctypes
import os
from collections.abc import Iterator

libc = ctypes.CDLL(None, use_errno=True)

CLONE_FS, CLONE_NEWNS = 0x200, 0x20000
MS_RDONLY, MS_NOSUID, MS_NODEV, MS_NOATIME = 1, 2, 4, 0x400
MS_BIND, MS_MOVE = 0x1000, 0x2000
MNT_DETACH = 2

NO_REPLACE, EXCHANGE = 1, 2

_CALLS = {"x86_64": (117, 119, 116, 316), "aarch64": (147, 149, 159, 276)}
# A client of another architecture imports this too.
_SETRESUID, _SETRESGID, _SETGROUPS, _RENAMEAT2 = _CALLS.get(os.uname().machine, (-1,) * 4)
_CACHESTAT = 451
_PR_SET_NAME = 15
_POWER_OFF = 0x4321FEDC


def _check(result: int, subject: str | None = None) -> None:
    if result < 0:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code), subject)


@contextlib.contextmanager
def closing(fd: int) -> Iterator[int]:
    try:
        yield fd
    finally:
        os.close(fd)


def mount(source: str, target: str, kind: str = "", flags: int = 0, options: str = "") -> None:
    os.makedirs(target, exist_ok=True)
    names = (os.fsencode(name) for name in (source, target, kind))
    _check(libc.mount(*names, ctypes.c_ulong(flags), options.encode()), target)


def unmount(target: str, flags: int = 0) -> None:
    _check(libc.umount2(os.fsencode(target), flags), target)


def unshare(flags: int) -> None:
    _check(libc.unshare(flags))


def join_namespace(fd: int) -> None:
    _check(libc.setns(fd, 0))


def syncfs(fd: int) -> None:
    _check(libc.syncfs(fd))


def rename(folder: int, old: bytes, new: bytes, flags: int) -> None:
    _check(libc.syscall(_RENAMEAT2, folder, old, folder, new, flags))


def inotify_open() -> int:
    _check(fd := int(libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)))
    return fd


def inotify_add(fd: int, path: bytes, mask: int) -> int:
    _check(number := int(libc.inotify_add_watch(fd, path, mask)))
    return number


def filesystem_type(path: bytes) -> int:
    _check(libc.statfs(path, fields := (ctypes.c_ulong * 32)()))
    return int(fields[0]) & 0xFFFFFFFF


def is_cached(fd: int, offset: int, length: int) -> bool:
    """Whether any of a range of a file is in the page cache, or that cannot be told."""
    span, counts = (ctypes.c_uint64 * 2)(offset, length), (ctypes.c_uint64 * 5)()
    return bool(libc.syscall(_CACHESTAT, fd, span, counts, 0) or counts[0])


def set_name(name: bytes) -> None:
    _check(libc.prctl(_PR_SET_NAME, name, 0, 0, 0))


def power_off() -> None:
    _check(libc.reboot(_POWER_OFF))


def set_thread_uid(real: int, effective: int) -> None:
    """Change this thread's user. The saved id stays root's, so that it can change back."""
    _check(libc.syscall(_SETRESUID, real, effective, -1))


def set_thread_gid(real: int, effective: int) -> None:
    _check(libc.syscall(_SETRESGID, real, effective, -1))


def set_thread_groups(groups: tuple[int, ...]) -> None:
    _check(libc.syscall(_SETGROUPS, len(groups), (ctypes.c_uint * len(groups))(*groups)))

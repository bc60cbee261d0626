"""System calls that Python lacks, or that builds for an old C library (conda's, uv's) leave out."""

import contextlib
import ctypes
import functools
import os
import platform
from collections.abc import Iterator

_PIDFD_SEND_SIGNAL, _PIDFD_OPEN = 424, 434  # From 424 on, all architectures agree.
_MEMFD_CREATE = {"x86_64": 319, "aarch64": 279}
_MFD_CLOEXEC = 1
_PR_GET_DUMPABLE, _PR_SET_DUMPABLE = 3, 4


def syscall(number: int, *args: int | bytes | None) -> int:
    """Make a system call, or raise its OSError. Bytes are passed by their address."""
    words = (ctypes.c_long(arg) if isinstance(arg, int) else arg for arg in (number, *args))
    if (result := int(_libc().syscall(*words))) < 0:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    return result


def pidfd_open(pid: int) -> int:
    return syscall(_PIDFD_OPEN, pid, 0)


def pidfd_send_signal(pidfd: int, signal: int) -> None:
    syscall(_PIDFD_SEND_SIGNAL, pidfd, signal, None, 0)


def memfd_create(name: str) -> int:
    return syscall(_MEMFD_CREATE[platform.machine()], name.encode(), _MFD_CLOEXEC)


@contextlib.contextmanager
def file_identity(user: int, group: int) -> Iterator[None]:
    """Have this thread, which is root's, open files as another user during the block."""
    libc = _libc()
    dumpable = libc.prctl(_PR_GET_DUMPABLE)  # Which any change of identity resets.
    own_group, own_user = libc.setfsgid(group), libc.setfsuid(user)
    try:
        yield
    finally:
        libc.setfsuid(own_user)
        libc.setfsgid(own_group)
        libc.prctl(_PR_SET_DUMPABLE, ctypes.c_long(dumpable))


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)


@contextlib.contextmanager
def closing(fd: int) -> Iterator[int]:
    try:
        yield fd
    finally:
        os.close(fd)

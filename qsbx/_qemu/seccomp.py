"""The seccomp filters that QEMU starts under, before it adds its own."""

import ctypes
import errno
import os
import platform
import struct

from .._linux import syscall

_AUDIT_ARCH = {"x86_64": 0xC000003E, "aarch64": 0xC00000B7}
_Numbers = tuple[int, int | None]  # On x86-64, and on aarch64 if that has the call.
_PRCTL, _KILL = (157, 167), (62, 129)
_OPEN, _OPENAT, _FCNTL, _PRLIMIT = (2, None), (257, 56), (72, 25), (302, 261)
_FTRUNCATE, _FALLOCATE, _IOCTL = (77, 46), (285, 47), (16, 29)
_FIRST_RECENT, _CLOSE_RANGE = 424, 436

# What the owner of a file can do to it with no right to write, or through any descriptor.
_ON_ATTRIBUTES: dict[str, _Numbers] = {
    "chmod": (90, None), "fchmod": (91, 52), "fchmodat": (268, 53),
    "chown": (92, None), "fchown": (93, 55), "lchown": (94, None), "fchownat": (260, 54),
    "utime": (132, None), "utimes": (235, None), "futimesat": (261, None), "utimensat": (280, 88),
    "setxattr": (188, 5), "lsetxattr": (189, 6), "fsetxattr": (190, 7),
    "removexattr": (197, 14), "lremovexattr": (198, 15), "fremovexattr": (199, 16),
}  # fmt: skip

# What namespaces would keep a process from, and Landlock does not.
_BEYOND_LANDLOCK: dict[str, _Numbers] = {
    # Any new socket. Landlock lets a process connect to a Unix socket, such as the server's.
    "socket": (41, 198), "socketpair": (53, 199), "connect": (42, 203), "bind": (49, 200),
    # Other processes.
    "tkill": (200, 130), "rt_sigqueueinfo": (129, 138), "rt_tgsigqueueinfo": (297, 240),
    "ptrace": (101, 117), "ioprio_set": (251, 30), "perf_event_open": (298, 241),
    # Changing or watching a file without opening it.
    "truncate": (76, 45), "creat": (85, None), "getxattr": (191, 8), "lgetxattr": (192, 9),
    "inotify_add_watch": (254, 27), "fanotify_mark": (301, 263),
    # The user's shared memory, queues and keys.
    "shmget": (29, 194), "shmat": (30, 196), "shmctl": (31, 195),
    "semget": (64, 190), "semop": (65, 193), "semtimedop": (220, 192), "semctl": (66, 191),
    "msgget": (68, 186), "msgsnd": (69, 189), "msgrcv": (70, 188), "msgctl": (71, 187),
    "mq_open": (240, 180), "mq_unlink": (241, 181),
    "add_key": (248, 217), "request_key": (249, 218), "keyctl": (250, 219),
    "unshare": (272, 97), "setns": (308, 268), "bpf": (321, 280),
}  # fmt: skip
_WORD = 0xFFFF_FFFF
_AT_FDCWD = -100 & _WORD
_BUT_LARGEFILE = _WORD & ~0o500000  # Some C libraries add that flag to every open.
_IOCTL_TYPE, _FOR_FILESYSTEMS = 0xFF00, ord("f") << 8
_F_SETOWN, _F_SETOWN_EX = 8, 15  # They have the kernel signal another process.

_LOAD, _AND, _IF_EQUAL, _IF_AT_LEAST, _IF_ANY_BIT, _RETURN = 0x20, 0x54, 0x15, 0x35, 0x45, 0x06
_NUMBER_AT, _ARCH_AT, _ARGUMENTS_AT = 0, 4, 16
_ALLOW, _FAIL = 0x7FFF0000, 0x00050000
_PR_SET_SECCOMP, _PR_SET_NO_NEW_PRIVS, _MODE_FILTER = 22, 38, 2


def for_every_qemu() -> bytes:
    """Return the filter that lets QEMU map a base which it cannot write, and keeps shared files.

    QEMU opens the file of its RAM for writing, and gives freed pages back only if it can punch a
    hole there first. So its standard input is the base, open for reading. That one `open`, which
    alone has no other flag, is answered with descriptor 0, and changes to that with success.
    """
    return _program(
        _fail_if(_OPEN, 1, _IF_EQUAL, os.O_RDWR, mask=_BUT_LARGEFILE, error=0),
        _fail_if(_OPENAT, 2, _IF_EQUAL, os.O_RDWR, mask=_BUT_LARGEFILE, error=0),
        _fail_if(_FALLOCATE, 0, _IF_EQUAL, 0, error=0),
        _fail_if(_FTRUNCATE, 0, _IF_EQUAL, 0, error=0),
        _deny(_KILL),  # Which could end its watchdog.
        *map(_deny, _ON_ATTRIBUTES.values()),
        _fail_if(_IOCTL, 1, _IF_EQUAL, _FOR_FILESYSTEMS, mask=_IOCTL_TYPE),
        _fail_if(_OPENAT, 0, _IF_EQUAL, _AT_FDCWD, holds=False),  # It could reopen a descriptor.
        _step(_IF_EQUAL, _CLOSE_RANGE, 0, 1) + _step(_RETURN, _ALLOW),
        # Recent calls are other ways to do what is denied, and the C library does without them.
        # They include io_uring: from 10.2 QEMU uses that if its first ring can be made, and exits
        # if a later one cannot, as happens once a few VMs reach the limit on locked memory.
        _step(_IF_AT_LEAST, _FIRST_RECENT, 0, 1) + _step(_RETURN, _FAIL | errno.ENOSYS),
    )


def beside_landlock() -> bytes:
    """Return the filter that, with Landlock, stands in for namespaces."""
    return _program(
        *map(_deny, _BEYOND_LANDLOCK.values()),
        # Before version 3, Landlock lets a file that may be read be opened with O_TRUNC.
        _fail_if(_OPEN, 1, _IF_ANY_BIT, os.O_TRUNC),
        _fail_if(_OPENAT, 2, _IF_ANY_BIT, os.O_TRUNC),
        _fail_if(_FCNTL, 1, _IF_EQUAL, _F_SETOWN),
        _fail_if(_FCNTL, 1, _IF_EQUAL, _F_SETOWN_EX),
        _fail_if(_PRLIMIT, 0, _IF_AT_LEAST, 1),  # Of any process but its own.
    )


def forbid_new_privileges() -> None:
    """Do so for this thread and what it starts. Filters and Landlock both need that first."""
    syscall(_number(_PRCTL), _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)


def restrict_thread(program: bytes) -> None:
    """Put this thread, and what it starts, under a filter for good."""
    steps = ctypes.create_string_buffer(program, len(program))
    header = struct.pack("HP", len(program) // 8, ctypes.addressof(steps))
    syscall(_number(_PRCTL), _PR_SET_SECCOMP, _MODE_FILTER, header, 0, 0)


def _program(*rules: bytes) -> bytes:
    """Join rules that each start and end with the call's number loaded."""
    return b"".join(
        [
            _step(_LOAD, _ARCH_AT),
            _step(_IF_EQUAL, _AUDIT_ARCH[platform.machine()], 1, 0),
            _step(_RETURN, _FAIL | errno.ENOSYS),
            _step(_LOAD, _NUMBER_AT),
            *rules,
            _step(_RETURN, _ALLOW),
        ]
    )


def _deny(call: _Numbers) -> bytes:
    if (number := _number(call)) < 0:
        return b""
    return _step(_IF_EQUAL, number, 0, 1) + _step(_RETURN, _FAIL | errno.EPERM)


def _fail_if(
    call: _Numbers,
    argument: int,
    test: int,
    value: int,
    *,
    mask: int = _WORD,
    holds: bool = True,
    error: int = errno.EPERM,
) -> bytes:
    """Skip a call if a test of one argument `holds`, or does not. With no `error` it returns 0."""
    if (number := _number(call)) < 0:
        return b""
    return b"".join(
        [
            _step(_IF_EQUAL, number, 0, 5),
            _step(_LOAD, _ARGUMENTS_AT + 8 * argument),
            _step(_AND, mask),
            _step(test, value, not holds, holds),
            _step(_RETURN, _FAIL | error),
            _step(_LOAD, _NUMBER_AT),
        ]
    )


def _number(call: _Numbers) -> int:
    """Return a call's number on this architecture, or -1."""
    number = call[list(_AUDIT_ARCH).index(platform.machine())]
    return -1 if number is None else number


def _step(code: int, value: int, skip_if_true: int = 0, skip_if_false: int = 0) -> bytes:
    return struct.pack("HBBI", code, skip_if_true, skip_if_false, value)

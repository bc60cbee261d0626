"""Landlock: taking away every file but a few, from a thread and the programs that it starts."""

import os
import stat
import struct
from collections.abc import Iterable
from pathlib import Path

from .._linux import closing, syscall

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_ASK_VERSION = _PATH_BENEATH = 1
_EXECUTE, _WRITE_FILE, _READ_FILE, _READ_DIR = 1, 2, 4, 8
_TRUNCATE, _IOCTL_DEV = 1 << 14, 1 << 15
_FILE_RIGHTS_BY_VERSION = (0, 13, 14, 15, 15, 16)  # How many there are. Later versions have 16.
_TCP, _TCP_VERSION = 0b11, 4  # To bind, and to connect.
_SCOPES, _SCOPES_VERSION = 0b11, 6  # Abstract sockets, and signals.

RUN = _READ_FILE | _READ_DIR | _EXECUTE
LIST = _READ_DIR
READ = _READ_FILE
WRITE = _READ_FILE | _WRITE_FILE | _TRUNCATE | _IOCTL_DEV


def version() -> int:
    """Return the version of Landlock that this process can use, or 0 if there is none."""
    try:
        return syscall(_CREATE_RULESET, None, 0, _ASK_VERSION)
    except OSError:
        return 0


def restrict_thread(rules: Iterable[tuple[str | Path, int]]) -> None:
    """Leave this thread, for good, only these rights to these files and what is beneath them."""
    found = version()
    known = (1 << _FILE_RIGHTS_BY_VERSION[min(found, len(_FILE_RIGHTS_BY_VERSION) - 1)]) - 1
    handled = struct.pack(
        "QQQ", known, _TCP * (found >= _TCP_VERSION), _SCOPES * (found >= _SCOPES_VERSION)
    )
    with closing(syscall(_CREATE_RULESET, handled, len(handled), 0)) as ruleset:
        for path, rights in rules:
            _allow(ruleset, path, rights & known)
        syscall(_RESTRICT_SELF, ruleset, 0)


def _allow(ruleset: int, path: str | Path, rights: int) -> None:
    with closing(os.open(path, os.O_PATH)) as fd:
        if not stat.S_ISDIR(os.fstat(fd).st_mode):
            rights &= ~_READ_DIR
        syscall(_ADD_RULE, ruleset, _PATH_BENEATH, struct.pack("=Qi", rights, fd), 0)

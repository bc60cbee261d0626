"""The host disk space that running guests may yet need for their memory.

Guest memory is a sparse file. Each VM reserves what that has yet to take with a hard link to it
in the home's `reserved` folder. The link counts while the VM's watchdog holds a lock on it, so it
is right whichever process owns the VM, and whatever becomes of that process.
"""

import contextlib
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path

from .._store import files, locks
from .._store.home import Home


def link_of(home: Home, memory: str, size: int) -> Path:
    return home.reserved / f"{memory}.{size}"


@contextlib.contextmanager
def reserving(home: Home, memory: Path, size: int) -> Iterator[int]:
    """Reserve room for a memory file, and yield the descriptor that a watchdog must hold."""
    link, held = link_of(home, memory.name, size), os.open(memory, os.O_RDONLY)
    try:
        fcntl.flock(held, fcntl.LOCK_SH)  # Only `remove_stale` can hold this up, for one unlink.
        with contextlib.suppress(FileExistsError):
            link.hardlink_to(memory)
        yield held
    except BaseException:
        link.unlink(missing_ok=True)
        raise
    finally:
        os.close(held)


def at_most(home: Home) -> int:
    """Return a bound on `total` that takes only one system call."""
    return sum(map(_full_size, os.listdir(home.reserved)))


def total(home: Home) -> int:
    remove_stale(home)
    reserved = 0
    for link in home.reserved.iterdir():
        with contextlib.suppress(FileNotFoundError):
            reserved += max(0, _full_size(link.name) - files.allocated([link]))
    return reserved


def remove_stale(home: Home) -> None:
    """Remove the reservations of VMs that ended with no owner."""
    for link in home.reserved.iterdir():
        with contextlib.suppress(FileNotFoundError):
            if (held := locks.try_lock(link)) is not None:
                link.unlink(missing_ok=True)
                locks.close(held)


def _full_size(name: str) -> int:
    return int(name.rpartition(".")[2])

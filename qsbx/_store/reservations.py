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

from . import files, locks
from .folders import Folder


class Reservations:
    def __init__(self, home: Path) -> None:
        self._path = home / "reserved"

    @contextlib.contextmanager
    def reserving(self, folder: Folder, memory: str, size: int) -> Iterator[int]:
        """Reserve room for a memory file, and yield the descriptor that a watchdog must hold."""
        held = os.open(folder.file(memory), os.O_RDONLY)
        try:
            fcntl.flock(held, fcntl.LOCK_SH)  # Only `remove_stale` holds this up, for one unlink.
            with contextlib.suppress(FileExistsError):
                self._link(memory, size).hardlink_to(folder.file(memory))
            yield held
        except BaseException:
            self.release(memory, size)
            raise
        finally:
            os.close(held)

    def release(self, memory: str, size: int) -> None:
        with contextlib.suppress(OSError):
            self._link(memory, size).unlink()

    def at_most(self) -> int:
        """Return a bound on `total` that takes only one system call."""
        return sum(map(_full_size, os.listdir(self._path)))

    def total(self) -> int:
        self.remove_stale()
        reserved = 0
        for link in self._path.iterdir():
            with contextlib.suppress(FileNotFoundError):
                reserved += max(0, _full_size(link.name) - files.allocated([link]))
        return reserved

    def remove_stale(self) -> None:
        """Remove the reservations of VMs that ended with no owner."""
        for link in self._path.iterdir():
            with contextlib.suppress(FileNotFoundError):
                if (held := locks.try_lock(link)) is not None:
                    link.unlink(missing_ok=True)
                    locks.close(held)

    def _link(self, memory: str, size: int) -> Path:
        return self._path / f"{memory}.{size}"


def _full_size(name: str) -> int:
    return int(name.rpartition(".")[2])

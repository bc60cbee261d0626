"""The host disk space that running guests may yet need to save their memory.

Each VM's watchdog holds a lock on an empty file, its token. The VM reserves its memory's size with
a hard link to that in the home's `reserved` folder. The link counts while the lock is held, so it
is right whichever process owns the VM, and whatever becomes of that process.
"""

import contextlib
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path

from . import files, locks
from .folders import Folder

_TOKEN = "reservation"


class Reservations:
    def __init__(self, home: Path) -> None:
        self._path = home / "reserved"

    @contextlib.contextmanager
    def new_token(self, folder: Folder) -> Iterator[int]:
        """Yield the descriptor that the watchdog of a new VM in `folder` must hold."""
        folder.file(_TOKEN).unlink(missing_ok=True)
        held = files.create(folder.file(_TOKEN))
        try:
            fcntl.flock(held, fcntl.LOCK_SH)
            yield held
        finally:
            os.close(held)

    def move_token(self, source: Folder, target: Folder) -> None:
        source.file(_TOKEN).rename(target.file(_TOKEN))

    def name_of(self, folder: Folder, size: int) -> str | None:
        """Return the name that the reservation of the last VM in `folder` has, or would have."""
        with contextlib.suppress(FileNotFoundError):
            return f"{folder.inode(_TOKEN)}.{size}"
        return None

    def reserve(self, folder: Folder, size: int) -> str:
        name = str(self.name_of(folder, size))
        (self._path / name).hardlink_to(folder.file(_TOKEN))
        return name

    def release(self, name: str | None) -> None:
        if name is not None:
            with contextlib.suppress(OSError):
                (self._path / name).unlink()

    def at_most(self) -> int:
        """Return a bound on `total` that takes only one system call."""
        return sum(int(name.rpartition(".")[2]) for name in os.listdir(self._path))

    def total(self) -> int:
        self.remove_stale()
        return self.at_most()

    def remove_stale(self) -> None:
        """Remove the reservations of VMs that ended with no owner."""
        for link in self._path.iterdir():
            with contextlib.suppress(FileNotFoundError):
                if (held := locks.try_lock(link)) is not None:
                    link.unlink(missing_ok=True)
                    locks.close(held)

"""How a guest's memory is stored: as one sparse file, which QEMU maps. All calls block."""

import os

from .._model.errors import StorageError
from .._model.names import new_id
from . import files
from .folders import Folder


def new(folder: Folder, size: int, name: str | None = None) -> str:
    """Make a blank memory, and return its name."""
    name = name or f"memory-{new_id()}"
    files.write_new(folder.file(name), size=size)
    return name


def copy(source: Folder, name: str, target: Folder, *, skip_zeros: bool = False) -> str:
    """Copy a memory, even one that is changing, and return the copy's name."""
    new_name = f"memory-{new_id()}"
    files.copy_sparse(source.file(name), target.file(new_name), skip_zeros=skip_zeros)
    return new_name


def refresh(source: Folder, name: str, target: Folder, copy: str) -> None:
    """Bring a copy up to date, once its guest has stopped."""
    files.refresh(source.file(name), target.file(copy))


def fill(source: Folder, name: str, target: Folder, blank: str) -> None:
    """Copy into a blank memory, which a QEMU may have mapped already."""
    files.fill(source.file(name), target.file(blank))


def move(source: Folder, name: str, target: Folder, blank: str) -> None:
    """Put a memory that nothing else needs in the place of a blank one."""
    os.replace(source.file(name), target.file(blank))


def seal(folder: Folder, name: str, saved: str) -> str:
    """Sync a sleeping guest's memory and its `saved` devices, and return the memory's digest."""
    digest = files.digest(folder.file(name))
    files.mark_sealed(folder.file(name))
    folder.sync([name, saved])
    return digest


def looks_intact(folder: Folder, name: str, digest: str | None, size: int) -> bool:
    """Whether a stat shows that `verify` would pass."""
    return files.looks_intact(folder.file(name), digest) and folder.size(name) == size


def verify(folder: Folder, name: str, digest: str | None, size: int) -> None:
    files.verify(folder.file(name), digest)
    if folder.size(name) != size:
        raise StorageError(f"{folder.file(name)} has the wrong size")

"""The processes that share a home. Each is alive while it holds the lock on its own folder."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path

from .. import _sockets
from .._model.names import check_name, new_id
from . import files, locks
from .folders import Folder

_CREATING = "creating-"


class Owners:
    """All calls block. What is in an owner's folder is swept away once that owner has died."""

    def __init__(self, home: Path, own_id: str) -> None:
        self._path = home / "owners"
        self._own = self._path / own_id

    def __contains__(self, owner: str) -> bool:
        """Whether it is alive, or has yet to be swept."""
        return (self._path / owner).exists()

    def is_alive(self, owner: str) -> bool:
        return locks.is_locked(self._path / owner)

    def dead(self) -> list[str]:
        return [folder.name for folder in self._path.iterdir() if not locks.is_locked(folder)]

    def socket(self, owner: str) -> Path:
        return self._path / owner / "socket"

    def join(self) -> tuple[Folder, int | None]:
        """Make this process's folder, and return it with its lock. This needs the home's lock."""
        self._own.mkdir(0o700)
        return Folder(self._own), locks.try_lock(self._own)

    def unused(self) -> Folder:
        """Return a place in this process's folder where nothing is yet."""
        return Folder(self._own / new_id())

    def new_folder(self) -> Folder:
        (folder := self.unused()).path.mkdir(0o700)
        return folder

    def take(self, folder: Folder) -> Folder:
        """Take a folder out of sight in one step, by moving it into this process's own."""
        folder.path.rename((taken := self.unused()).path)
        return taken

    def take_remains(self, owner: str) -> Folder:
        return self.take(Folder(self._path / owner))

    def upload(self, id: str) -> Path:
        """Return the file in which this process gathers a client's upload. It starts empty."""
        (path := self._upload(id)).touch(0o600)
        return path

    def write_upload(self, id: str, offset: int, data: bytes) -> None:
        files.write_into(self._upload(id), data, offset)

    def remove_upload(self, id: str) -> None:
        self._upload(id).unlink(missing_ok=True)

    def _upload(self, id: str) -> Path:
        return self._own / f"upload-{check_name(id, 'upload')}"

    @contextlib.contextmanager
    def marking_unfinished(self, sandboxes: Sequence[str]) -> Iterator[str]:
        """Have a sweep remove these sandboxes if this process dies. Yield the mark's name."""
        mark = self._own / f"{_CREATING}{new_id()}"
        try:
            files.write_new(mark, " ".join(sandboxes).encode())
            yield mark.name
        finally:
            mark.unlink(missing_ok=True)

    def sync(self, mark: str | None = None) -> None:
        """Make a mark, or with None the removal of one, survive a power loss."""
        files.sync(*([self._own] if mark is None else [self._own / mark, self._own, self._path]))

    def unfinished_of(self, owner: str) -> list[str]:
        marks = (self._path / owner).glob(f"{_CREATING}*")
        return [id for mark in marks for id in mark.read_text().split()]


def live_sockets_beside(socket: str) -> list[Path]:
    """Return an owner's socket while it listens, and after that those of its home's others."""
    path = Path(socket)
    with contextlib.suppress(OSError):
        if not _sockets.is_listening(path):
            return list(path.parents[1].glob("*/socket"))
    return [path]

"""The sandboxes of a home, their checkpoints, and the trash for removed ones. All calls block."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import attrs

from .._model.names import looks_like_id
from .._model.records import Manifest, Snapshot
from .._model.states import State
from . import files, locks
from .folders import Folder
from .labels import LabelIndex
from .namespaces import NamedRepository, Namespaces
from .repository import Repository

# Marks a sandbox whose record is not synced, so that a power loss may leave that unreadable.
_DISPOSABLE = "disposable"
_UNFINISHED = "unfinished"
_CHECKPOINTS = "checkpoints"


class Sandboxes(Repository[Manifest]):
    """By id. Their `names` are links in a folder of their own."""

    def __init__(self, home: Path) -> None:
        super().__init__(home / "sandboxes", Manifest, "sandbox")
        self._names = home / "names"
        self.names = Namespaces("sandbox", Manifest, self._names, self._path)
        self.labels = LabelIndex(home)

    def stage(self, staging: Folder, manifest: Manifest, *, durable: bool) -> None:
        """Write a sandbox's record into a staging folder, so that `publish` only has to rename."""
        if durable:
            # A new sandbox's memory is about to be marked as used up, so it need not last.
            is_new = manifest.state is State.CREATING
            staging.sync((manifest.without_memory() if is_new else manifest).files())
        else:
            staging.file(_DISPOSABLE).touch(0o600)
        staging.commit(manifest, durable=durable)

    def publish(self, staged: Folder, manifest: Manifest, *, durable: bool) -> None:
        """Turn a staged folder into a sandbox, whose name is free. This needs the home's lock."""
        self.labels.add(manifest.id, manifest.labels.items())
        self.names.link(manifest)
        if durable:
            files.sync(self._names)
        staged.path.rename(self.folder(manifest.id).path)
        if durable:
            files.sync(self._path)

    def unlist(self, manifest: Manifest) -> None:
        """Free the name and the labels of one that has gone. This needs the home's lock."""
        self.names.unlink(manifest)
        self.labels.remove(manifest.id, manifest.labels.items())

    def remove_dangling(self) -> None:
        """Like `unlist`, for all that crashes have left."""
        self.names.remove_dangling()
        self.labels.remove_dangling(set(self.list_keys()))

    def sync(self) -> None:
        files.sync(self._path, self._names)

    def disposable(self) -> list[Folder]:
        return list(self.find_file(_DISPOSABLE))


def checkpoints_in(sandbox: Folder, *, make: bool = False) -> Repository[Snapshot]:
    """Return a sandbox's unnamed checkpoints, which are kept in its folder, by id."""
    if make:
        sandbox.file(_CHECKPOINTS).mkdir(0o700, exist_ok=True)
    return Repository(sandbox.file(_CHECKPOINTS), Snapshot, "checkpoint")


class Checkpoints(NamedRepository[Snapshot]):
    """The named checkpoints. `with_id` and `of` also find the unnamed ones."""

    def __init__(self, home: Path, sandboxes: Sandboxes) -> None:
        super().__init__(home / _CHECKPOINTS, Snapshot, "checkpoint")
        self._sandboxes = sandboxes

    def with_id(self, id: str) -> Folder | None:
        if not looks_like_id(id):
            return None
        unnamed = checkpoints_in(self._sandboxes.folder(id.partition(".")[0])).folder(id)
        if unnamed.exists():
            return unnamed
        return next((folder for folder, snapshot in self.items() if snapshot.id == id), None)

    def of(self, sandbox: str | None) -> list[Snapshot]:
        """Return the checkpoints of one sandbox, or of all, oldest first."""
        found = [each for each in self.all() if sandbox in (None, each.sandbox)]
        all_ = self._sandboxes.find_file(_CHECKPOINTS)
        for folder in all_ if sandbox is None else [self._sandboxes.folder(sandbox)]:
            found += checkpoints_in(folder).all()
        return sorted(found, key=lambda each: each.created_at)


@attrs.define
class Trashed:
    """A folder in the trash. Whoever holds its lock sees to its removal."""

    folder: Folder
    _lock: int | None

    @property
    def is_unfinished(self) -> bool:
        """Whether it is of a sandbox that was never given to a caller."""
        return self.folder.file(_UNFINISHED).exists()

    def release(self) -> None:
        if self._lock is not None:
            locks.close(self._lock)
            self._lock = None


class Trash:
    """Moving here is one rename, which needs no free space. Any process clears what is unlocked."""

    def __init__(self, home: Path) -> None:
        self._path = home / "trash"

    def __contains__(self, name: str) -> bool:
        return (self._path / name).exists()

    def add(self, folder: Folder, name: str = "", *, unfinished: bool = False) -> Trashed:
        target = Folder(self._path / (name or folder.name))
        try:
            lock = locks.try_lock(folder.path)
        except FileNotFoundError:
            return Trashed(target, None)
        if unfinished:
            with contextlib.suppress(OSError):
                folder.file(_UNFINISHED).touch()
        folder.path.rename(target.path)
        return Trashed(target, lock)

    def new(self, name: str) -> Trashed:
        """Make a folder that goes if this process dies. This needs the home's lock."""
        (path := self._path / name).mkdir(0o700)
        return Trashed(Folder(path), locks.try_lock(path))

    def claim_all(self) -> Iterator[Trashed]:
        for path in self._path.iterdir():
            with contextlib.suppress(FileNotFoundError):
                if (lock := locks.try_lock(path)) is not None:
                    yield Trashed(Folder(path), lock)

"""Folders that hold one record and the files it names. All calls block.

Folders share immutable files through hard links. So removing one folder never breaks another,
and the filesystem frees a file with its last user.
"""

import contextlib
import errno
import json
import os
import re
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Protocol, TypeVar

import attrs

from .._model import codec
from .._model.errors import StorageError
from .._model.names import new_id
from .._model.records import FORMAT, Mirror, format_of
from . import files, qcow2

RECORD = "record.json"
_MIRROR = "mirror.json"
_PAYLOAD = re.compile(r"(kernel|initrd|raw|state|layer|memory|pages|new)-[0-9a-f]+")


class _Damaged(StorageError):
    """A record cannot be parsed."""


class Record(Protocol):
    def files(self) -> list[str]: ...


R = TypeVar("R", bound=Record)


def is_sealed(name: str) -> bool:
    """Whether a file has its digest in its name, and so never changes."""
    return files.digest_in_name(name) is not None


def encode(record: Record) -> bytes:
    return (
        json.dumps({"format": format_of(record), **codec.dump(record)}, indent=1).encode() + b"\n"
    )


def decode(kind: type[R], text: bytes, origin: object) -> R:
    """Parse a record, or raise a StorageError that names `origin`."""
    try:
        data = json.loads(text)
        check_format(data["format"], origin)
        return codec.load(kind, data)
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise _Damaged(f"{origin} is damaged: {error!s:.1000}") from None


def check_format(found: int, origin: object) -> None:
    if found > FORMAT:
        raise StorageError(
            f"{origin} has format {found}, and this qsbx reads up to format {FORMAT}",
            hint="upgrade qsbx",
        )


@attrs.frozen
class Folder:
    """Its files are known by name only. `path` is for handing it to QEMU or to a tool."""

    path: Path

    @property
    def name(self) -> str:
        return self.path.name

    def exists(self) -> bool:
        return self.path.exists()

    def file(self, name: str) -> Path:
        """Return the path of one file, for a tool that is to read or write it."""
        return self.path / name

    def read(self, kind: type[R]) -> R | None:
        """Return its record, or None if there is no such folder."""
        try:
            return decode(kind, self.read_bytes(RECORD), self.path / RECORD)
        except (FileNotFoundError, NotADirectoryError):
            return None

    def read_if_whole(self, kind: type[R]) -> R | None:
        """Like `read`, but return None for a damaged record. One that is too new still raises."""
        try:
            return self.read(kind)
        except _Damaged:
            return None

    def read_mirror(self) -> Mirror | None:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError, _Damaged):
            return decode(Mirror, self.read_bytes(_MIRROR), self.path / _MIRROR)
        return None

    def write_mirror(self, mirror: Mirror) -> None:
        self.commit(mirror, durable=True, name=_MIRROR)

    def read_bytes(self, name: str) -> bytes:
        return (self.path / name).read_bytes()

    def commit(self, record: Record, *, durable: bool, name: str = RECORD) -> None:
        """Replace its record in one step, and with `durable` make that survive a power loss.

        The caller has synced the contents of the files that the record names.
        """
        pending = self.path / f"{name}.new"
        pending.unlink(missing_ok=True)
        files.write_new(pending, encode(record))
        if durable:
            files.sync(pending, self.path)
        pending.rename(self.path / name)
        if durable:
            files.sync(self.path)

    def prune(self, record: Record) -> None:
        """Remove the data files that the record does not name."""
        for name in set(os.listdir(self.path)).difference(record.files()):
            if _PAYLOAD.fullmatch(name):
                (self.path / name).unlink()

    def publish(self, record: Record, target: "Folder", *, durable: bool = True) -> None:
        """Turn this staging folder into `target` in one step, or raise FileExistsError."""
        self.prune(record)
        if durable:
            self.sync(record.files())
        self.commit(record, durable=durable)
        try:
            self.path.rename(target.path)
        except OSError as error:
            if error.errno == errno.ENOTEMPTY:
                raise FileExistsError(errno.EEXIST, "File exists", str(target.path)) from None
            raise
        if durable:
            files.sync(target.path.parent)

    def replace(self, record: Record, source: "Folder") -> None:
        """Make it hold `record`, whose files are in `source`, durably and in one step."""
        self.link(record.files(), source)
        self.sync(record.files())
        self.commit(record, durable=True)
        self.prune(record)

    def link(self, names: Iterable[str], source: "Folder") -> None:
        """Give it a hard link to each named file of `source`, unless it has one."""
        for name in names:
            if not (self.path / name).exists():
                os.link(source.path / name, self.path / name)

    def link_all(self, kind: type[R], source: "Folder") -> R | None:
        """Link all the files of `source`, so that its removal cannot affect them.

        Returns its record, or None if there is no such folder.
        """
        previous = None
        while (record := source.read(kind)) is not None:
            try:
                self.link(record.files(), source)
                return record
            except FileNotFoundError as error:
                if record == previous:
                    raise StorageError(f"{error.filename} is missing") from None
                previous = record
        return None

    def add(self, data: bytes, kind: str) -> str:
        """Store a file that will never change, and return its name."""
        files.write_new(pending := self.path / f"new-{new_id()}", data)
        return files.seal(pending, kind)

    def seal(self, name: str, kind: str) -> str:
        """Mark a finished file as unchanging, and return its new name, which has its digest."""
        return files.seal(self.path / name, kind)

    def new_layer(self, size: int) -> str:
        return qcow2.new_layer(self.path, size)

    def copy_layer(self, name: str) -> str:
        files.write_new(self.path / (copy := f"layer-{new_id()}"), size=self.size(name))
        files.fill(self.path / name, self.path / copy)
        return copy

    def open(self, name: str) -> int:
        """Return a descriptor for reading one file."""
        return os.open(self.path / name, os.O_RDONLY)

    def inode(self, name: str) -> int:
        return (self.path / name).stat().st_ino

    def has(self, name: str) -> bool:
        return (self.path / name).exists()

    def is_only_holder(self, name: str) -> bool:
        """Whether it has a file that no other folder shares."""
        with contextlib.suppress(FileNotFoundError):
            return (self.path / name).stat().st_nlink == 1
        return False

    def unverified(self, names: Iterable[str]) -> list[str]:
        """Return those that one stat cannot show to be what the digests in their names say."""
        return [n for n in names if not files.looks_intact(self.path / n, files.digest_in_name(n))]

    def verify(self, names: Iterable[str]) -> None:
        """Raise StorageError if a file is missing, or is not what the digest in its name says."""
        for name in names:
            files.verify(self.path / name, files.digest_in_name(name))

    def sync(self, names: Iterable[str]) -> None:
        files.sync(*(self.path / name for name in names))

    def size(self, name: str) -> int:
        return (self.path / name).stat().st_size

    def allocated(self, names: Iterable[str]) -> int:
        """Return the disk space that some files take. One that has just been removed takes none."""
        total = 0
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                total += files.allocated([self.path / name])
        return total

    def note_use(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.utime(self.path)

    def last_use(self) -> float:
        with contextlib.suppress(FileNotFoundError):
            return self.path.stat().st_mtime
        return 0

    def remove(self, name: str) -> int:
        """Remove a file, if it is there, and return the bytes that this freed."""
        return remove(self.path / name)


def remove(target: Path) -> int:
    """Remove a file or folder that nothing else is using, and return the bytes that this freed."""
    if target.is_symlink() or not target.is_dir():
        return _remove_file(target)
    freed = 0
    for parent, subfolders, names in os.walk(target):
        with contextlib.suppress(FileNotFoundError):
            for name in subfolders:
                if not os.access(path := Path(parent, name), os.R_OK | os.W_OK | os.X_OK):
                    _unlock(path)
            freed += sum(_remove_file(Path(parent, name)) for name in names)
    with contextlib.suppress(FileNotFoundError):
        shutil.rmtree(target)
    return freed


def _remove_file(path: Path) -> int:
    try:
        stat = path.lstat()
        path.unlink()
    except FileNotFoundError:
        return 0
    return stat.st_blocks * 512 if stat.st_nlink == 1 else 0


def _unlock(folder: Path) -> None:
    if not folder.is_symlink():
        folder.chmod(0o700)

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
from collections.abc import Container, Iterator
from pathlib import Path
from typing import Protocol, TypeVar

from .._model import codec
from .._model.errors import StorageError
from .._model.records import FORMAT
from . import files

RECORD = "record.json"
_PAYLOAD = re.compile(r"(kernel|initrd|raw|state|layer|memory|new)-[0-9a-f]+")


class _Damaged(StorageError):
    """A record cannot be parsed."""


class Record(Protocol):
    def files(self) -> list[str]: ...


R = TypeVar("R", bound=Record)


def encode(record: Record) -> bytes:
    return json.dumps({"format": FORMAT, **codec.dump(record)}, indent=1).encode() + b"\n"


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


def read(kind: type[R], folder: Path) -> R | None:
    """Return the folder's record, or None if there is no such folder."""
    try:
        return decode(kind, (folder / RECORD).read_bytes(), folder / RECORD)
    except (FileNotFoundError, NotADirectoryError):
        return None


def read_if_whole(kind: type[R], folder: Path) -> R | None:
    """Like `read`, but return None for a damaged record. One that is too new still raises."""
    try:
        return read(kind, folder)
    except _Damaged:
        return None


def read_all(kind: type[R], parent: Path, skip: Container[str] = ()) -> Iterator[tuple[Path, R]]:
    """Yield each readable record under `parent`. `read` explains those that are left out."""
    with contextlib.suppress(FileNotFoundError):
        for folder in (parent / name for name in sorted(os.listdir(parent)) if name not in skip):
            try:
                record = read(kind, folder)
            except StorageError:
                continue
            if record is not None:
                yield folder, record


def borrow(kind: type[R], folder: Path, into: Path) -> R | None:
    """Link a folder's files into another, where removing the first cannot affect them.

    Returns the record, or None if there is no such folder.
    """
    previous = None
    while (record := read(kind, folder)) is not None:
        try:
            files.link_all(record.files(), folder, into)
            return record
        except FileNotFoundError as error:
            if record == previous:
                raise StorageError(f"{error.filename} is missing") from None
            previous = record
    return None


def touch(folder: Path) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.utime(folder)


def commit(folder: Path, record: Record, *, durable: bool) -> None:
    """Replace the folder's record in one step, and with `durable` make that survive power loss.

    The caller has synced the contents of the files that the record names.
    """
    pending = folder / f"{RECORD}.new"
    pending.unlink(missing_ok=True)
    files.write_new(pending, encode(record))
    if durable:
        files.sync(pending, folder)
    pending.rename(folder / RECORD)
    if durable:
        files.sync(folder)


def prune(folder: Path, record: Record) -> None:
    """Remove the data files that the record does not name."""
    for name in set(os.listdir(folder)).difference(record.files()):
        if _PAYLOAD.fullmatch(name):
            (folder / name).unlink()


def publish(draft: Path, record: Record, target: Path, *, durable: bool = True) -> None:
    """Turn `draft` into the folder `target` in one step, or raise FileExistsError."""
    prune(draft, record)
    if durable:
        files.sync(*(draft / name for name in record.files()))
    commit(draft, record, durable=durable)
    try:
        draft.rename(target)
    except OSError as error:
        if error.errno == errno.ENOTEMPTY:
            raise FileExistsError(errno.EEXIST, "File exists", str(target)) from None
        raise
    if durable:
        files.sync(target.parent)


def replace(folder: Path, record: Record, source: Path) -> None:
    """Make `folder` hold `record`, whose files are in `source`, durably and in one step."""
    files.link_all(record.files(), source, folder)
    files.sync(*(folder / name for name in record.files()))
    commit(folder, record, durable=True)
    prune(folder, record)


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

"""Large, sparse files: copying, digests, sealing and syncing. All calls block."""

import errno
import fcntl
import hashlib
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from .._model.errors import StorageError

BLOCK = 64 * 1024
STEP = 16 * BLOCK  # Long work is done this much at a time.
ZEROS = bytes(BLOCK)
_FICLONE = 0x40049409

# A sealed file has this modification time. Any write changes it, so a launch can trust the
# digest in a file's name after one stat, and reads the file only when that time is gone.
_SEALED_NS = 1_000_000_000 * 10**9

Check = Callable[[], None]
"""Is called between the steps of long work, and raises to end it."""


def create(path: Path) -> int:
    """Make a new file that only this user can read, and return a descriptor for writing."""
    return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)


def write_new(path: Path, data: bytes = b"", *, size: int | None = None) -> None:
    with open(create(path), "wb") as file:
        file.write(data)
        file.truncate(size)


def sync(*paths: Path) -> None:
    for path in paths:
        fd = os.open(path, os.O_RDONLY)
        try:
            os.fsync(fd)
        finally:
            os.close(fd)


def copy_without_zeros(source: Path, target: Path) -> None:
    write_new(target, size=source.stat().st_size)
    with open(target, "r+b") as writer:
        for offset, data in blocks(source):
            write_at(writer.fileno(), data, offset)


def fill(source: Path, target: Path, check: Check = lambda: None) -> None:
    """Copy into a file of the same size that is all one hole. Holes stay holes."""
    with open(source, "rb") as reader, open(target, "r+b") as writer:
        src, dst = reader.fileno(), writer.fileno()
        try:
            fcntl.ioctl(dst, _FICLONE, src)
        except OSError:
            for start, end in _extents(src):
                os.lseek(dst, start, os.SEEK_SET)
                while start < end and (
                    sent := os.sendfile(dst, src, start, min(end - start, STEP))
                ):
                    start += sent
                    check()


def write_at(fd: int, data: bytes | memoryview, offset: int) -> None:
    view = memoryview(data)
    while view:
        written = os.pwrite(fd, view, offset)
        view, offset = view[written:], offset + written


def write_into(path: Path, data: bytes, offset: int) -> None:
    """Write part of a file, making the file if need be."""
    with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
        write_at(file.fileno(), data, offset)


def blocks(path: Path) -> Iterator[tuple[int, bytes]]:
    """Yield the offset and data of each aligned block that is not all zeros."""
    with open(path, "rb") as file:
        offset = 0
        for start, end in _extents(file.fileno()):
            offset = max(offset, start - start % BLOCK)
            while offset < end:
                data = os.pread(file.fileno(), BLOCK, offset)
                if data != ZEROS[: len(data)]:
                    yield offset, data
                offset += BLOCK


def digest(path: Path, check: Check = lambda: None) -> str:
    """Return a SHA-256 of the file's contents that does not depend on where its holes are."""
    total = hashlib.sha256(path.stat().st_size.to_bytes(8))
    for offset, data in blocks(path):
        total.update(offset.to_bytes(8))
        total.update(data)
        check()
    return total.hexdigest()


def seal(path: Path, kind: str) -> str:
    """Rename a finished file after its digest, mark it as unchanging, and return its name."""
    name = f"{kind}-{digest(path)}"
    path.chmod(0o400)
    mark_sealed(path)
    path.rename(path.with_name(name))
    return name


def mark_sealed(path: Path) -> None:
    os.utime(path, ns=(_SEALED_NS, _SEALED_NS))


def digest_in_name(name: str) -> str | None:
    expected = name.partition("-")[2]
    return expected if len(expected) == 64 else None


def looks_intact(path: Path, expected: str | None) -> bool:
    """Whether one stat shows that `verify` would pass."""
    try:
        return path.stat().st_mtime_ns == _SEALED_NS or expected is None
    except FileNotFoundError:
        return False


def verify(path: Path, expected: str | None) -> None:
    """Raise StorageError if the file is missing, or does not have the digest `expected`."""
    if looks_intact(path, expected):
        return
    if not path.exists():
        raise StorageError(f"{path} is missing")
    if (found := digest(path)) != expected:
        raise StorageError(f"{path} has changed: its digest is {found}, not {expected}")
    mark_sealed(path)


def allocated(paths: Iterable[Path]) -> int:
    return sum(path.stat().st_blocks * 512 for path in paths)


def _extents(fd: int) -> Iterator[tuple[int, int]]:
    end = 0
    while True:
        try:
            start = os.lseek(fd, end, os.SEEK_DATA)
        except OSError as error:
            if error.errno == errno.ENXIO:
                return
            raise
        end = os.lseek(fd, start, os.SEEK_HOLE)
        yield start, end

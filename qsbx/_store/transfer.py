"""The files of a sandbox that moves: listing and reading them here, and writing them there."""

import contextlib
import os
import struct
import zlib
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from .._model.errors import InvalidOption, StorageError
from .._model.migration import Listed, Piece
from .._model.records import Manifest, Snapshot
from .._model.units import MiB
from . import archive, files, folders
from .home import Home

_BATCH = 1 * MiB
_SUM = struct.Struct(">II")
CHECKPOINTS = "checkpoints"


def changing(manifest: Manifest) -> list[str]:
    """Return the files that a running guest writes to."""
    return manifest.own_files() if manifest.state.has_process else []


def without_lost_memory(manifest: Manifest) -> dict[str, None]:
    """Return the changes that drop the memory of a guest that cannot be resumed."""
    return (
        {} if manifest.state.has_memory else {"memory": None, "memory_digest": None, "saved": None}
    )


def locate(folder: Path, manifest: Manifest) -> tuple[tuple[Snapshot, ...], dict[str, Path]]:
    """Return a sandbox's own checkpoints, and where each file of it or of them is."""
    checkpoints = list(folders.read_all(Snapshot, folder / CHECKPOINTS))
    paths = {name: place / name for place, each in checkpoints for name in each.files()}
    paths |= {name: folder / name for name in manifest.files()}
    return tuple(each for _, each in checkpoints), paths


def describe(paths: Mapping[str, Path], skip: Sequence[str]) -> dict[str, Listed]:
    return {
        name: Listed(
            size=path.stat().st_size,
            used=files.allocated([path]),
            digest=None if name in skip else files.digest_in_name(name) or files.digest(path),
        )
        for name, path in paths.items()
    }


def batches(paths: Iterable[tuple[str, Path]]) -> Generator[tuple[Piece, ...], None, None]:
    """Yield the data of files, without their holes."""
    batch: list[Piece] = []
    for name, path in paths:
        for offset, data in files.blocks(path):
            batch.append(Piece(name=name, offset=offset, data=data))
            if len(batch) * files.BLOCK >= _BATCH:
                yield tuple(batch)
                batch.clear()
    yield tuple(batch)


def link_known(
    home: Home, listed: Mapping[str, Listed], own: Sequence[str], into: Path
) -> list[str]:
    """Link the files that this home has already, make the others empty, and return those.

    The sandbox's `own` files are never shared, since it writes to them.
    """
    missing = []
    for name, wanted in listed.items():
        if wanted.digest is not None and (name in own or not _link(home, name, wanted, into)):
            files.write_new(into / name, size=wanted.size)
            missing.append(name)
    return missing


def _link(home: Home, name: str, wanted: Listed, into: Path) -> bool:
    places = (home.images, home.runtimes, home.templates, home.volumes, home.checkpoints)
    for path in (found for place in (*places, home.sandboxes) for found in place.glob(f"*/{name}")):
        with contextlib.suppress(FileNotFoundError, StorageError):
            if files.digest_in_name(name):
                files.verify(path, files.digest_in_name(name))
            elif files.digest(path) != wanted.digest or _is_written_to(path):
                continue
            os.link(path, into / name)
            return True
    return False


def _is_written_to(path: Path) -> bool:
    is_sandbox = path.parent.parent.name == "sandboxes"
    manifest = folders.read(Manifest, path.parent) if is_sandbox else None
    return manifest is not None and path.name in manifest.own_files()


def write(folder: Path, pieces: Iterable[Piece], sizes: Mapping[str, int]) -> None:
    for piece in pieces:
        if piece.offset + len(piece.data) > sizes.get(piece.name, -1):
            raise InvalidOption(f"the move has no place for a piece of {piece.name[:100]!r}")
        fd = os.open(folder / piece.name, os.O_WRONLY | os.O_CREAT, 0o600)
        try:
            files.write_at(fd, piece.data, piece.offset)
        finally:
            os.close(fd)


def check(path: Path, listed: Listed) -> None:
    """Raise StorageError unless a file that was sent is whole, and names no other file."""
    archive.check_file(path, listed.digest, "arrived with")
    if files.digest_in_name(path.name):
        path.chmod(0o400)


def sum_memory(path: Path) -> bytes:
    blocks = files.blocks(path)
    return b"".join(_SUM.pack(offset // files.BLOCK, zlib.crc32(data)) for offset, data in blocks)


def differences(path: Path, ours: bytes, theirs: bytes) -> Iterator[tuple[Piece, ...]]:
    """Yield the blocks of memory whose sums differ."""
    here, there = dict(_SUM.iter_unpack(ours)), dict(_SUM.iter_unpack(theirs))
    numbers = sorted(n for n in here.keys() | there.keys() if here.get(n) != there.get(n))
    step = 4 * _BATCH // files.BLOCK
    for start in range(0, len(numbers), step):
        with open(path, "rb") as file:
            batch = tuple(
                Piece(
                    name=path.name,
                    offset=n * files.BLOCK,
                    data=os.pread(file.fileno(), files.BLOCK * (n in here), n * files.BLOCK),
                )
                for n in numbers[start : start + step]
            )
        yield batch

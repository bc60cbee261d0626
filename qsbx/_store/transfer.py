"""The files of a sandbox that moves: listing and reading them here, and writing them there.

All calls block.
"""

import contextlib
import os
import struct
import zlib
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence

from .._model.errors import InvalidOption, StorageError
from .._model.migration import Listed, Piece
from .._model.records import Manifest, Snapshot
from .._model.units import MiB
from . import archive, files, memory
from .folders import Folder
from .home import Home
from .sandboxes import checkpoints_in

_BATCH = 1 * MiB
_SUM = struct.Struct(">II")


def changing(manifest: Manifest) -> list[str]:
    """Return the files that a running guest writes to."""
    return manifest.own_files() if manifest.state.has_process else []


class Outgoing:
    """The files of a sandbox and of its unnamed checkpoints, as another host is to get them."""

    def __init__(self, folder: Folder, manifest: Manifest) -> None:
        own = list(checkpoints_in(folder).items())
        self.checkpoints = tuple(snapshot for _, snapshot in own)
        self._changing = changing(manifest)
        self._paths = {name: place.file(name) for place, each in own for name in each.files()}
        self._paths |= {name: folder.file(name) for name in manifest.files()}

    def describe(self) -> dict[str, Listed]:
        listed = {}
        for name, path in self._paths.items():
            is_final = name not in self._changing
            digest = (files.digest_in_name(name) or files.digest(path)) if is_final else None
            size, used = path.stat().st_size, files.allocated([path])
            listed[name] = Listed(size=size, used=used, digest=digest)
        return listed

    def batches(self, names: Iterable[str]) -> Generator[tuple[Piece, ...], None, None]:
        """Yield the data of some of them, without their holes."""
        batch: list[Piece] = []
        for name in names:
            for offset, data in files.blocks(self._paths[name]):
                batch.append(Piece(name=name, offset=offset, data=data))
                if len(batch) * files.BLOCK >= _BATCH:
                    yield tuple(batch)
                    batch.clear()
        yield tuple(batch)


def link_known(
    home: Home, listed: Mapping[str, Listed], own: Sequence[str], into: Folder
) -> list[str]:
    """Link the files that this home has already, make the others empty, and return those.

    The sandbox's `own` files are never shared, since it writes to them.
    """
    missing = []
    for name, wanted in listed.items():
        if wanted.digest is not None and (name in own or not _link(home, name, wanted, into)):
            files.write_new(into.file(name), size=wanted.size)
            missing.append(name)
    return missing


def _link(home: Home, name: str, wanted: Listed, into: Folder) -> bool:
    unchanging = (home.images, home.runtimes, home.templates, home.volumes, home.checkpoints)
    for repository in (*unchanging, home.sandboxes):
        for folder in repository.find_file(name):
            with contextlib.suppress(FileNotFoundError, StorageError):
                if files.digest_in_name(name):
                    folder.verify([name])
                elif files.digest(folder.file(name)) != wanted.digest or (
                    repository is home.sandboxes and _is_written_to(folder, name)
                ):
                    continue
                os.link(folder.file(name), into.file(name))
                return True
    return False


def _is_written_to(sandbox: Folder, name: str) -> bool:
    manifest = sandbox.read(Manifest)
    return manifest is not None and name in manifest.own_files()


def write(folder: Folder, pieces: Iterable[Piece], sizes: Mapping[str, int]) -> None:
    """Write into the files that `sizes` names. A piece with no data stands for a block of zeros."""
    for piece in pieces:
        data = piece.data or bytes(files.BLOCK)
        if piece.offset + len(data) > sizes.get(piece.name, -1):
            raise InvalidOption(f"the move has no place for a piece of {piece.name[:100]!r}")
        files.write_into(folder.file(piece.name), data, piece.offset)


def check(folder: Folder, name: str, listed: Listed) -> None:
    """Raise StorageError unless a file that was sent is whole, and names no other file."""
    archive.check_file(folder.file(name), listed.digest, "arrived with")
    if files.digest_in_name(name):
        folder.file(name).chmod(0o400)


def lay_out(folder: Folder, manifest: Manifest, checkpoints: Iterable[Snapshot]) -> None:
    """Put what has arrived in its places, and make empty the files that QEMU is to fill."""
    if manifest.state.has_process:
        memory.new(folder, manifest.hardware.memory, manifest.memory)
        for disk in manifest.disks:
            folder.file(folder.new_layer(disk.size)).rename(folder.file(disk.layers[-1]))
    for snapshot in checkpoints:
        (place := (own := checkpoints_in(folder, make=True)).folder(snapshot.id)).path.mkdir(0o700)
        place.replace(snapshot, folder)
        own.sync()
    folder.prune(manifest)


def sum_memory(folder: Folder, name: str) -> bytes:
    blocks = files.blocks(folder.file(name))
    return b"".join(_SUM.pack(offset // files.BLOCK, zlib.crc32(data)) for offset, data in blocks)


def differences(
    folder: Folder, name: str, ours: bytes, theirs: bytes
) -> Iterator[tuple[Piece, ...]]:
    """Yield the blocks of memory whose sums differ."""
    here, there = dict(_SUM.iter_unpack(ours)), dict(_SUM.iter_unpack(theirs))
    numbers = sorted(n for n in here.keys() | there.keys() if here.get(n) != there.get(n))
    step = 4 * _BATCH // files.BLOCK
    for start in range(0, len(numbers), step):
        with open(folder.file(name), "rb") as file:
            batch = tuple(
                Piece(
                    name=name,
                    offset=n * files.BLOCK,
                    data=os.pread(file.fileno(), files.BLOCK * (n in here), n * files.BLOCK),
                )
                for n in numbers[start : start + step]
            )
        yield batch

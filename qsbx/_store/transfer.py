"""The files of a sandbox that moves: listing and reading them here, and writing them there.

All calls block.
"""

import contextlib
import os
import struct
import zlib
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence

import attrs

from .._model.errors import InvalidOption, StorageError
from .._model.migration import Listed, Piece
from .._model.records import Manifest, Snapshot
from .._model.units import MiB
from . import archive, files, memory
from .folders import Folder
from .home import Home
from .sandboxes import checkpoints_in

_BATCH = 1 * MiB
_NUMBER, _SUM = struct.Struct(">I"), struct.Struct(">II")


def changing(manifest: Manifest) -> list[str]:
    """Return the files of an offer that QEMU sends, since they are a running guest's."""
    if not manifest.state.has_process:
        return []
    return [*filter(None, [manifest.memory]), *manifest.own_files()]


def as_offered(manifest: Manifest) -> Manifest:
    """Return the manifest for a move. That of a running guest names its RAM, and not its base."""
    manifest = attrs.evolve(manifest, exposures=())
    if manifest.state.has_process:
        return attrs.evolve(manifest, memory=memory.new_name("memory"))
    return manifest if manifest.state.has_memory else manifest.without_memory()


class Outgoing:
    """The files of a sandbox and of its unnamed checkpoints, as another host is to get them."""

    def __init__(self, folder: Folder, manifest: Manifest) -> None:
        own = list(checkpoints_in(folder).items())
        self.checkpoints = tuple(snapshot for _, snapshot in own)
        self._changing = changing(manifest)
        self._paths = {name: place.file(name) for place, each in own for name in each.files()}
        self._paths |= {name: folder.file(name) for name in manifest.files()}
        self._ram = {}
        if manifest.state.has_process:
            del self._paths[name := str(manifest.memory)]
            self._ram[name] = Listed(size=manifest.hardware.memory, used=0, digest=None)

    def describe(self) -> dict[str, Listed]:
        listed = dict(self._ram)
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
        if wanted.digest is not None and (
            name in own or not link_same(home, name, wanted.digest, into)
        ):
            files.write_new(into.file(name), size=wanted.size)
            missing.append(name)
    return missing


def link_same(home: Home, name: str, digest: str, into: Folder) -> bool:
    """Link a file of that name and digest which will never change, if this home has one."""
    unchanging = (home.images, home.runtimes, home.templates, home.volumes, home.checkpoints)
    for repository in (*unchanging, home.sandboxes):
        for folder in repository.find_file(name):
            with contextlib.suppress(FileNotFoundError, StorageError):
                if files.digest_in_name(name):
                    folder.verify([name])
                elif files.digest(folder.file(name)) != digest or (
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
    """Write into the files that `sizes` names."""
    for piece in pieces:
        files.write_into(folder.file(piece.name), _data(piece, sizes), piece.offset)


def correct(ram: memory.Ram, name: str, pieces: Iterable[Piece]) -> None:
    """Write into the RAM that an offer has named."""
    for piece in pieces:
        ram.write(_data(piece, {name: ram.size}), piece.offset)


def _data(piece: Piece, sizes: Mapping[str, int]) -> bytes:
    """A piece with no data stands for a block of zeros."""
    data = piece.data or files.ZEROS
    if not 0 <= piece.offset <= sizes.get(piece.name, -1) - len(data):
        raise InvalidOption(f"the move has no place for a piece of {piece.name[:100]!r}")
    return data


def check(folder: Folder, name: str, listed: Listed) -> None:
    """Raise StorageError unless a file that was sent is whole, and names no other file."""
    archive.check_file(folder.file(name), listed.digest, "arrived with")
    if files.digest_in_name(name):
        folder.file(name).chmod(0o400)


def lay_out(folder: Folder, manifest: Manifest, checkpoints: Iterable[Snapshot]) -> None:
    """Put what has arrived in its places, and make empty the files that QEMU is to fill."""
    if manifest.state.has_process:
        for disk in manifest.disks:
            folder.file(folder.new_layer(disk.size)).rename(folder.file(disk.layers[-1]))
    for snapshot in checkpoints:
        (place := (own := checkpoints_in(folder, make=True)).folder(snapshot.id)).path.mkdir(0o700)
        place.replace(snapshot, folder)
        own.sync()
    folder.prune(manifest)


def written_blocks(ram: memory.Ram) -> bytes:
    """Return the number of each block of RAM that its guest or a move has written."""
    numbers = {
        number
        for offset, length in ram.changed(without_zeros=True)
        for number in range(offset // files.BLOCK, -(-(offset + length) // files.BLOCK))
    }
    return b"".join(map(_NUMBER.pack, sorted(numbers)))


def sum_memory(ram: memory.Ram, blocks: bytes | None) -> bytes:
    """Return the number and checksum of each of `blocks`, or else of the `written_blocks`."""
    if blocks is None:
        blocks = written_blocks(ram)
    if len(blocks) % _NUMBER.size:
        raise InvalidOption("the move's list of blocks is cut short")
    numbers = sorted({number for (number,) in _NUMBER.iter_unpack(blocks)})
    if numbers and numbers[-1] * files.BLOCK >= ram.size:
        raise InvalidOption(f"the guest's memory has no block {numbers[-1]}")
    return b"".join(_SUM.pack(n, zlib.crc32(_read_block(ram, n))) for n in numbers)


def differences(
    ram: memory.Ram, name: str, ours: bytes, theirs: bytes
) -> Iterator[tuple[Piece, ...]]:
    """Yield the blocks written here whose sums differ. No other can have been missed."""
    there, of_zeros = dict(_SUM.iter_unpack(theirs)), zlib.crc32(files.ZEROS)
    numbers = [n for n, found in _SUM.iter_unpack(ours) if there.get(n, of_zeros) != found]
    step = 4 * _BATCH // files.BLOCK
    for start in range(0, len(numbers), step):
        yield tuple(
            Piece(name=name, offset=n * files.BLOCK, data=bytes(_read_block(ram, n)))
            for n in numbers[start : start + step]
        )


def _read_block(ram: memory.Ram, number: int) -> bytearray:
    data = bytearray(min(files.BLOCK, ram.size - number * files.BLOCK))
    ram.read_into(memoryview(data), number * files.BLOCK)
    return data

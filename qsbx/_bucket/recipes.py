"""A stored file: which parts of which chunks make it up. Its key has the file's digest."""

import re
import struct
from collections.abc import Iterator
from typing import NamedTuple

import attrs

from .._model.errors import StorageError
from .._model.options import MAX_DISK
from .._model.units import MiB
from . import packing
from .client import Bucket

CHUNK = 2 * MiB
EXTENT = struct.Struct(">QIII")
_KEY = re.compile(r"files/([0-9a-f]{64})/[0-9]+")
_CHUNK_KEY = re.compile(r"chunks/[0-9]+/[0-9a-f]{64}")


class Extent(NamedTuple):
    offset: int
    length: int
    chunk: str
    at: int


@attrs.frozen
class Recipe:
    """`packed` has each extent's offset, length, index in `chunks`, and offset in that chunk."""

    size: int
    chunks: tuple[str, ...]
    packed: bytes

    def __attrs_post_init__(self) -> None:
        if not 0 <= self.size <= 2 * MAX_DISK or len(self.packed) % EXTENT.size:
            raise ValueError("it has a wrong size")
        if not all(map(_CHUNK_KEY.fullmatch, self.chunks)):
            raise ValueError("it names something that is no chunk")
        end = 0
        for offset, length, index, at in EXTENT.iter_unpack(self.packed):
            fits = index < len(self.chunks) and at + length <= CHUNK
            if not (fits and end <= offset <= self.size - length):
                raise ValueError("an extent is out of place")
            end = offset + length

    def extents(self) -> Iterator[Extent]:
        for offset, length, index, at in EXTENT.iter_unpack(self.packed):
            yield Extent(offset, length, self.chunks[index], at)

    @property
    def used(self) -> int:
        return sum(each[1] for each in EXTENT.iter_unpack(self.packed))


def stored(bucket: Bucket, prefix: str = "files") -> set[str]:
    """Return the keys of files. A file browser, for one, leaves other objects among them."""
    return set(filter(_KEY.fullmatch, bucket.list(prefix)))


def digest_in(key: str) -> str:
    if (found := _KEY.fullmatch(key)) is None:
        raise StorageError(f"the store names {key[:100]!r} as a file")
    return found[1]


def read(bucket: Bucket, key: str) -> Recipe:
    digest_in(key)
    if (found := bucket.get(key, is_large=True)) is None:
        raise StorageError(f"the store has lost its {key}")
    return packing.unpack(Recipe, key, found[0])

"""The form of every object that describes others: a record, compressed with a checksum."""

from typing import TypeVar

import msgpack
import zstandard

from .._model import codec
from .._model.errors import InvalidOption, StorageError
from .._model.units import MiB

T = TypeVar("T")

LAYOUT = 1
MAX_RECORD = 512 * MiB  # The recipe of a 64 GiB file, if no two of its pages lie together.


def pack(record: object) -> bytes:
    plain = msgpack.packb([LAYOUT, codec.dump(record)], unicode_errors="surrogateescape")
    return zstandard.ZstdCompressor(level=1, write_checksum=True).compress(plain)


def unpack(kind: type[T], key: str, data: bytes) -> T:
    try:
        plain = decompress(data, MAX_RECORD)
        layout, fields = msgpack.unpackb(plain, unicode_errors="surrogateescape")
        if layout > LAYOUT:
            message = f"the store's {key} has layout {layout}, and this qsbx reads up to {LAYOUT}"
            raise StorageError(message, hint="upgrade qsbx")
        return codec.load(kind, fields)
    except (ValueError, TypeError, RecursionError, msgpack.UnpackException, InvalidOption) as error:
        raise StorageError(f"the store's {key} is damaged: {error!s:.300}") from None


def decompress(data: bytes, limit: int) -> bytes:
    try:
        if not 0 <= zstandard.frame_content_size(data) <= limit:
            raise ValueError("it claims a wrong size")
        return zstandard.ZstdDecompressor().decompress(data)
    except zstandard.ZstdError as error:
        raise ValueError(str(error)) from None

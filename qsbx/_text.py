"""Turning what an editor saved into text. Only this module knows about byte-order marks."""

import codecs
import errno
import os
from typing import AnyStr

MAX_BYTES = 4 << 20


def decode(data: bytes) -> str:
    """Decode UTF-8, or UTF-16 if a byte-order mark says so, and drop the mark."""
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return data.decode("utf-16" if is_utf16 else "utf-8-sig")


def without_bom(text: AnyStr) -> AnyStr:
    """Drop the mark from text that a caller decoded, or from bytes that must stay bytes."""
    return text.removeprefix(codecs.BOM_UTF8 if isinstance(text, bytes) else "\ufeff")


def read_bytes(path: str | os.PathLike[str]) -> bytes:
    """Return a small file. Any failure is an OSError whose `strerror` says why."""
    with open(path, "rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise OSError(errno.EFBIG, f"it is larger than {MAX_BYTES >> 20} MiB")
    return data


def read_file(path: str | os.PathLike[str]) -> str:
    """Like `read_bytes`, for its text."""
    return text_of(read_bytes(path))


def text_of(data: bytes) -> str:
    """Like `decode`, failing as `read_file` does."""
    try:
        return decode(data)
    except UnicodeError:
        raise OSError(errno.EILSEQ, "it is not UTF-8 text") from None

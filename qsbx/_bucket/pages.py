"""Finding which pages of a new file the store has already, in the files that it replaces.

Memory changes a page here and a page there, so few whole chunks would stay the same.
"""

import collections
import hashlib
import struct
from collections.abc import Iterable, Iterator
from pathlib import Path

from .._store import files
from .._store.page_digests import PageDigests
from . import recipes
from .client import Bucket

PAGE = 4096
MAX_KNOWN = 1 << 21  # 8 GiB of them. Others are sent again.
NOTE = struct.Struct(">Q20s")  # A page's offset and digest.
_ZEROS = bytes(PAGE)
# A chunk of which less is still used is let go, so that a file's chunks stay few.
_WORTH_KEEPING = recipes.CHUNK // 4

Known = dict[bytes, tuple[str, int]]
"""For a page's digest, its chunk and its offset in that."""


def changes_by_pages(name: str) -> bool:
    """Whether a file is of a guest's memory or writes, and not of an image."""
    kind = name.partition("-")[0]
    return kind in ("memory", "pages") or (kind == "layer" and not files.digest_in_name(name))


def of_file(path: Path) -> Iterator[tuple[int, bytes]]:
    """Yield the pages that are not zeros. In a file of changed pages they follow a header."""
    for start, block in _with_header(path) if path.name.startswith("pages") else files.blocks(path):
        for at in range(0, len(block), PAGE):
            if (page := block[at : at + PAGE]) != _ZEROS:
                yield start + at, page


def _with_header(path: Path) -> Iterator[tuple[int, bytes]]:
    with open(path, "rb") as file:
        offset, size = 0, path.stat().st_size % PAGE or files.STEP
        while data := file.read(size):
            yield offset, data
            offset, size = offset + len(data), files.STEP


def digest(page: bytes) -> bytes:
    return hashlib.sha256(page).digest()[:20]


def remember(cache: PageDigests, path: Path, key: str, check: files.Check) -> None:
    """Note the pages of a file that another upload has stored."""
    if (name := recipes.digest_in(key)) not in cache:
        notes = bytearray()
        for count, (offset, page) in enumerate(of_file(path)):
            notes += NOTE.pack(offset, digest(page))
            if not count % 1024:
                check()
        cache.write(name, bytes(notes))


def known_in(bucket: Bucket, cache: PageDigests, keys: Iterable[str]) -> Known:
    """Return the pages of stored files, as far as this home remembers them."""
    noted = {key: notes for key in keys if (notes := cache.read(recipes.digest_in(key)))}
    extents = {key: list(recipes.read(bucket, key).extents()) for key in noted}
    used, known = collections.Counter[str](), Known()
    for extent in (each for listed in extents.values() for each in listed):
        used[extent.chunk] += extent.length
    for key, notes in noted.items():
        ahead = iter(extents[key])
        here = next(ahead, None)
        for offset, page in NOTE.iter_unpack(notes[: len(notes) // NOTE.size * NOTE.size]):
            while here is not None and here.offset + here.length < offset + PAGE:
                here = next(ahead, None)
            if here is None or len(known) >= MAX_KNOWN:
                break
            if here.offset <= offset and used[here.chunk] >= _WORTH_KEEPING:
                known[page] = (here.chunk, here.at + offset - here.offset)
    return known

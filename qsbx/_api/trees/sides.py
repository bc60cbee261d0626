"""What a copy needs of each of its two sides, and the records in which a side describes itself."""

import stat
from collections.abc import AsyncIterable, Iterable, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any, NamedTuple, Protocol

import attrs

from qsbx_agent.scanning import PAIRING, STAT, Stamp, Xattrs

from ..._model import codec
from ..._model.errors import ProtocolError
from ..._model.trees import Contents, Inspected
from ..listing import checked_name

Change = tuple[bytes, Any]
"""A path, and its detail for one of `ChangeTree`'s actions."""

Parts = AsyncIterable[tuple[int, bytes]]
"""A file's data, each piece with its offset. What lies between them is a hole."""


class Entry(NamedTuple):
    """Times are in nanoseconds. `target` is a symbolic link's."""

    mode: int
    size: int
    atime: int
    mtime: int
    ctime: int
    device: int
    inode: int
    links: int
    target: bytes = b""

    @property
    def kind(self) -> int:
        return stat.S_IFMT(self.mode)

    @property
    def identity(self) -> tuple[int, int]:
        return self.device, self.inode


@attrs.define
class Folder:
    """A folder as it was listed, from the time `began` by its side's clock."""

    own: Entry
    xattrs: Xattrs
    began: int
    pairings: bytes = b""
    entries: dict[bytes, Entry] = attrs.Factory(dict)


class Side(Protocol):
    """A tree, or a single file. Paths are within it, and b"" is its top."""

    has_hard_links: bool

    async def top(self) -> Entry | None:
        """Describe the top, following a link. Only a destination may be missing."""

    async def list(self, folders: Sequence[bytes]) -> Sequence[Folder]: ...

    async def inspect(self, paths: Sequence[bytes], *, digests: bool) -> Sequence[Inspected]: ...

    async def read(self, paths: Sequence[bytes], sizes: Sequence[int]) -> Contents:
        """Read small files whole. Those that it misses are for `open`."""

    def open(
        self, path: bytes, extents: Sequence[int] | None
    ) -> AbstractAsyncContextManager[Parts]: ...

    async def change(self, action: str, changes: Sequence[Change], data: bytes = b"") -> None: ...

    async def write(self, path: bytes, parts: Parts, stamp: Stamp) -> None:
        """Replace a file in one step. It ends at the stamp's size, or with `parts` if later."""


def entry_of(packed: bytes) -> Entry:
    if len(packed) != STAT.size:
        raise ProtocolError("the agent described a file wrongly")
    return Entry(*STAT.unpack(packed))


def add_records(folders: list[Folder], records: Iterable[Any], began: int) -> None:
    """Add the records of `scanning.records`, or raise ProtocolError."""
    for record in records:
        match record:
            case [bytes(names), bytes(stats), bytes(targets)] if folders:
                add_entries(folders[-1].entries, names, stats, targets)
            case [bytes(own), xattrs]:
                folders.append(Folder(entry_of(own), _checked(xattrs), began))
            case [bytes(own), xattrs, bytes(pairs)] if not len(pairs) % PAIRING.size:
                folders.append(Folder(entry_of(own), _checked(xattrs), began, pairs))
            case _:
                raise ProtocolError("the agent's listing has no known shape")


def _checked(xattrs: object) -> Xattrs:
    try:
        return codec.load(dict[bytes, bytes], xattrs)
    except ValueError as error:
        raise ProtocolError(f"the agent listed impossible attributes: {error}") from None


def add_entries(found: dict[bytes, Entry], joined: bytes, stats: bytes, links: bytes) -> None:
    names, targets = joined.split(b"\0")[:-1], iter(links.split(b"\0"))
    if len(stats) != len(names) * STAT.size:
        raise ProtocolError("the agent's listing has more names than entries, or fewer")
    for name, fields in zip(names, STAT.iter_unpack(stats), strict=True):
        entry = Entry(*fields)
        found[checked_name(name)] = (
            entry._replace(target=next(targets, b"")) if stat.S_ISLNK(entry.mode) else entry
        )


def ranges(extents: Sequence[int] | None) -> list[tuple[int, int]]:
    """Return where each range of a file's data starts and ends. With no holes, that is anywhere."""
    if extents is None:
        return [(0, 1 << 62)]
    if list(extents) != sorted(extents) or len(extents) % 2 or min(extents, default=0) < 0:
        raise ProtocolError("the agent gave a file's ranges out of order")
    return list(zip(extents[::2], extents[1::2], strict=True))

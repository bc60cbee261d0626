"""Listing a guest's folders. What it says is checked, and bounded."""

from .._model import guest
from .._model.errors import LimitExceeded, ProtocolError
from .._model.units import MiB, format_size
from .link import Link, guest_text

MAX_ENTRIES = 1_000_000  # In one listing or download.
MAX_PATH_BYTES = 256 * MiB  # Of their whole paths and links' targets together.
_LEAST_PAGE = 100  # A page but the last counts as this many entries, which bounds the pages too.
_MAX_NAME = 255


class Tally:
    """Counts entries, and the bytes of their paths, against the limits."""

    def __init__(self) -> None:
        self._entries = self._bytes = 0

    def add(self, path: bytes, entries: int, size: int, *, is_last: bool = True) -> None:
        self._entries += entries if is_last else max(entries, _LEAST_PAGE)
        self._bytes += size
        if self._entries > MAX_ENTRIES or self._bytes > MAX_PATH_BYTES:
            raise LimitExceeded(
                f"listing {guest_text(path)} goes beyond {MAX_ENTRIES} entries "
                f"or {format_size(MAX_PATH_BYTES)} of paths"
            )


async def entries(link: Link, path: bytes, user: str | None, tally: Tally) -> list[guest.Entry]:
    found = list[guest.Entry]()
    after: bytes | None = b""
    while after is not None:
        page = await link.call(guest.ListFolder(**link.file(path, user), after=after))
        sizes = (len(path) + _size(entry) for entry in page.entries)
        tally.add(path, len(page.entries), sum(sizes), is_last=page.next is None)
        if page.next is not None and checked_name(page.next) <= after:
            raise ProtocolError("the agent's listing does not advance")
        found += page.entries
        after = page.next
    return found


def _size(entry: guest.Entry) -> int:
    attributes = sum(64 + len(name) + len(value) for name, value in entry.attributes.items())
    return len(checked_name(entry.name)) + len(entry.target or b"") + attributes


def checked_path(path: bytes) -> bytes:
    """Return a path that a guest has given within a tree, if it is one."""
    for name in path.split(b"/"):
        checked_name(name)
    return path


def checked_name(name: bytes) -> bytes:
    if name in (b"", b".", b"..") or b"/" in name or b"\0" in name or len(name) > _MAX_NAME:
        raise ProtocolError(f"the agent listed an impossible name: {name[:300]!r}")
    return name

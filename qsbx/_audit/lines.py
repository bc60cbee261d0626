"""The stored form of an entry: one line of JSON that ends with its own hash. No I/O."""

import hashlib
import json
import re
from collections.abc import Mapping
from typing import Any

import attrs

VERSION = 1
NO_HASH = "0" * 64

# The entries that the log makes about itself.
ROTATED, TORN, DAMAGED = "LogRotated", "LogTorn", "LogDamaged"
SUPPRESSED, UNWRITTEN, UNREADABLE = "Suppressed", "Unwritten", "Unreadable"
OWN_TYPES = (ROTATED, TORN, DAMAGED, SUPPRESSED, UNWRITTEN, UNREADABLE)

# Ends a line that a crash cut short. A bare newline would make an entry of one that lacked only it.
TORN_MARK = b" [torn]\n"

_SEALED = re.compile(rb'(\{[ -~]*),"hash":"([0-9a-f]{64})"\}\n')
_END_OF_TIME = 253_402_000_000  # Later times cannot be shown as dates.

to_json = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode


class TooNew(ValueError):
    """A later version of qsbx wrote this."""


@attrs.frozen(kw_only=True)
class Entry:
    """It holds the last hash of each lane, so its own covers both, whichever has rotated."""

    chain: str
    seq: int
    at: float
    type: str
    data: dict[str, Any]
    prev_main: str
    prev_guest: str
    hash: str

    def prev(self, lane: str) -> str:
        return self.prev_guest if lane == "guest" else self.prev_main


_KINDS = {"chain": str, "seq": int, "at": float, "type": str, "data": dict}
_KINDS |= {"prev_main": str, "prev_guest": str, "hash": str}


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def seal(fields: Mapping[str, object]) -> tuple[bytes, str]:
    """Return the line that holds `fields`, and its hash."""
    body = to_json({"v": VERSION, **fields})[:-1].encode()
    hash = digest(body)
    return b'%s,"hash":"%s"}\n' % (body, hash.encode()), hash


def unseal(line: bytes) -> dict[str, Any]:
    """Return a line's fields, or raise ValueError that says what is wrong with it."""
    if (match := _SEALED.fullmatch(line)) is None:
        raise ValueError("this line is not an entry")
    if digest(match[1]) != match[2].decode():
        raise ValueError("this line was changed: it does not match its hash")
    try:
        fields: dict[str, Any] = json.loads(line)
    except (ValueError, RecursionError):
        raise ValueError("this line is not JSON") from None
    if fields.get("v") != VERSION:
        raise TooNew(f"this line is not in format {VERSION}; a newer qsbx may read it")
    return fields


def parse(line: bytes) -> Entry:
    """Return the entry in a line, or raise ValueError that says what is wrong with it."""
    fields = unseal(line)
    for name, kind in _KINDS.items():
        if type(fields.get(name)) is not kind:
            raise ValueError(f"this line has no valid {name!r}")
    if not 0 <= fields["at"] < _END_OF_TIME:
        raise ValueError("this line has no valid 'at'")
    return Entry(**{name: fields[name] for name in _KINDS})


def is_denial(data: Mapping[str, object]) -> bool:
    return data.get("allowed") is False or bool(data.get("denied"))

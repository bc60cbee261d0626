"""The stored form of an entry: one line of JSON that ends with its own hash. No I/O."""

import hashlib
import json
import re
from collections.abc import Mapping
from typing import Any, get_origin

import attrs

from .._model.codec import LATEST

VERSION = 1
NO_HASH = "0" * 64

# The entries that the log makes about itself.
ROTATED, TORN, DAMAGED = "LogRotated", "LogTorn", "LogDamaged"
SUPPRESSED, UNWRITTEN, UNREADABLE = "Suppressed", "Unwritten", "Unreadable"
OWN_TYPES = (ROTATED, TORN, DAMAGED, SUPPRESSED, UNWRITTEN, UNREADABLE)

# Ends a line that a crash cut short. A bare newline would make an entry of one that lacked only it.
TORN_MARK = b" [torn]\n"

_SEALED = re.compile(rb'(\{[ -~]*),"hash":"([0-9a-f]{64})"\}\n')
_MAX_SEQ = 1 << 62
_MAX_DEPTH = 32  # Well beyond what is written, and well within what Python can print.

to_json = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode


class TooNew(ValueError):
    """A later version of qsbx wrote this."""


@attrs.frozen(kw_only=True)
class Entry:
    """A parsed line. It has the previous hash of each lane, so its own hash covers both."""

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


_KINDS = {each.name: get_origin(each.type) or each.type for each in attrs.fields(Entry)}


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
    for name, valid in (
        ("at", 0 <= fields["at"] <= LATEST),
        ("seq", 0 <= fields["seq"] <= _MAX_SEQ),
        ("type", fields["type"].isprintable()),
        ("data", line.count(b"[") + line.count(b"{") < _MAX_DEPTH or _is_shallow(fields)),
    ):
        if not valid:
            raise ValueError(f"this line has no valid {name!r}")
    return Entry(**{name: fields[name] for name in _KINDS})


def _is_shallow(value: object, room: int = _MAX_DEPTH) -> bool:
    if not isinstance(value, list | dict):
        return True
    inner = value.values() if isinstance(value, dict) else value
    return room > 0 and all(_is_shallow(each, room - 1) for each in inner)


def is_denial(data: Mapping[str, object]) -> bool:
    return data.get("allowed") is False or bool(data.get("denied"))

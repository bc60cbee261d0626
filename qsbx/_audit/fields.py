"""Any event's fields as JSON data of a bounded size. No I/O."""

import itertools
import math

import attrs

from .._model import codec
from .._model.events import Event
from . import lines


@attrs.frozen
class Bounds:
    """The most characters in a text, items in a list or mapping, and bytes of JSON in all."""

    text: int
    items: int
    total: int


CALLER = Bounds(text=16_384, items=256, total=65_536)  # Room for a script given as a command.
GUEST = Bounds(text=256, items=16, total=2048)  # Room for a DNS name.

_MAX_DEPTH = 6


def of_event(event: Event, bounds: Bounds) -> dict[str, object]:
    """Return the fields that `event` adds to `Event`. Whatever is cut short says so."""
    plain = {
        field.name: _dump(getattr(event, field.name))
        for field in attrs.fields(type(event))
        if field.name not in ("sandbox", "at")
    }
    text, items = bounds.text, bounds.items
    while True:
        data = {name: _bound(value, text, items, _MAX_DEPTH) for name, value in plain.items()}
        if not text or len(lines.to_json(data)) <= bounds.total:
            return data
        text, items = text // 2, items // 2


def _dump(value: object) -> object:
    try:
        return codec.dump(value)
    except (TypeError, ValueError, RecursionError):
        return f"[a {type(value).__name__}]"  # Not its repr, which nobody has checked for secrets.


def _bound(value: object, text: int, items: int, depth: int) -> object:
    if isinstance(value, str | bytes):
        return _text(value, text)
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    if isinstance(value, int):
        return value if value.bit_length() <= 64 else f"[a number of {value.bit_length()} bits]"
    if not isinstance(value, list | dict):
        return value
    room = items if depth else 0
    more = f"[{len(value) - room} more]" if len(value) > room else ""
    if isinstance(value, list):
        kept = [_bound(item, text, items, depth - 1) for item in value[:room]]
        return [*kept, more] if more else kept
    pairs = {
        _text(key if isinstance(key, bytes) else str(key), text): _bound(v, text, items, depth - 1)
        for key, v in itertools.islice(value.items(), room)
    }
    return {**pairs, more: None} if more else pairs


def _text(value: str | bytes, limit: int) -> str:
    whole = value.decode(errors="backslashreplace") if isinstance(value, bytes) else value
    if len(whole) <= limit:
        return whole
    digest = lines.digest(whole.encode(errors="backslashreplace"))
    return f"{whole[:limit]}[{len(whole) - limit} more; sha256 {digest}]"

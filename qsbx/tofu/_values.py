"""The types of attributes, and when two spellings mean the same."""

import json
from collections.abc import Callable
from typing import Any

import msgpack
from tf.schema import Attribute
from tf.types import Unknown

import qsbx

Values = dict[str, Any]

TEXTS = ["list", "string"]
TEXT_MAP = ["map", "string"]


def is_known(value: object) -> bool:
    """An unknown about which OpenTofu knows something, such as "not null", comes as an ExtType."""
    if value is Unknown or isinstance(value, msgpack.ExtType):
        return False
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return all(map(is_known, items))


class Kind:
    """A type for the framework. Its own collections take a partly known unknown for a list."""

    def __init__(self, wire: object, meaning: Callable[[Any], object]) -> None:
        self._wire = wire
        self._meaning = meaning

    def tf_type(self) -> bytes:
        return json.dumps(self._wire).encode()

    def encode(self, value: object) -> object:
        return value

    decode = encode

    def semantically_equal(self, first: object, second: object) -> bool:
        if first == second or not (is_known(first) and is_known(second)):
            return first == second
        try:
            return self._meaning(first) == self._meaning(second)
        except qsbx.InvalidOption:
            return False


def attribute(
    name: str,
    description: str,
    wire: object = "string",
    meaning: Callable[[Any], object] = lambda value: value,
    **flags: bool,
) -> Any:
    return Attribute(name, Kind(wire, meaning), description, **flags)


def size_text(size: int) -> str:
    return f"{size >> 30}G" if size % (1 << 30) == 0 else f"{size >> 20}M"


def whole_mib(text: str | None) -> int | None:
    return None if text is None else -(-qsbx.parse_size(text) >> 20)

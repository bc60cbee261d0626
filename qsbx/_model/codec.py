"""Frozen classes to plain data and back. Whatever comes from a file, guest or peer passes here."""

import enum
import functools
import types
import typing
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import attrs

T = TypeVar("T")
_Reader = Callable[[Any], Any]


def dump(value: Any) -> Any:
    """Return `value` as dicts, lists and scalars."""
    if isinstance(value, enum.Enum):
        return value.value
    if value is None or isinstance(value, str | bytes | int | float):
        return value
    if isinstance(value, tuple | list):
        return [dump(item) for item in value]
    if isinstance(value, Mapping):
        return {key: dump(item) for key, item in value.items()}
    return {field.name: dump(getattr(value, field.name)) for field in attrs.fields(type(value))}


def load(kind: type[T], data: object, *, strict: bool = False) -> T:
    """Build a `kind` from plain data, or raise ValueError.

    Unknown fields are ignored, unless `strict`: then only those that are None are. So a request
    from a later release is refused when it asks for something new, and not otherwise.
    """
    return typing.cast(T, _reader(kind, strict)(data))  # type: ignore[arg-type]


@functools.cache
def _reader(kind: Any, strict: bool) -> _Reader:
    origin, args = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        (inner,) = (_reader(arg, strict) for arg in args if arg is not types.NoneType)
        return lambda data: None if data is None else inner(data)
    if origin is tuple:
        item = _reader(args[0], strict)
        return lambda data: tuple(map(item, _expect(data, list)))
    if origin in (dict, Mapping):
        key, value = (_reader(arg, strict) for arg in args)
        return lambda data: {key(k): value(v) for k, v in _expect(data, dict).items()}
    if kind is float:
        return lambda data: float(data) if type(data) is int else _expect(data, float)
    if attrs.has(kind):
        return _class_reader(kind, strict)
    if issubclass(kind, enum.Enum):
        return lambda data: kind(_expect(data, str))
    return lambda data: _expect(data, kind)


def _class_reader(kind: Any, strict: bool) -> _Reader:
    hints = typing.get_type_hints(kind)
    fields = [(f.name, _reader(hints[f.name], strict), f.default) for f in attrs.fields(kind)]

    def read(data: object) -> object:
        given, values = _expect(data, dict), {}
        for name, reader, default in fields:
            if name in given:
                try:
                    values[name] = reader(given[name])
                except ValueError as error:
                    raise ValueError(f"{name}: {error}") from None
            elif default is attrs.NOTHING:
                raise ValueError(f"{name} is missing")
        if strict and len(given) > len(values):
            for name in given.keys() - values.keys():
                if given[name] is not None:
                    raise ValueError(f"{name!r:.80} is unknown to this release")
        return kind(**values)

    return read


def _expect(data: object, kind: type) -> Any:
    if type(data) is not kind:
        raise ValueError(f"expected {kind.__name__}, got {type(data).__name__}")
    return data

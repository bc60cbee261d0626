"""Checks of a caller's numbers and text. Each raises InvalidOption, naming the option."""

from collections.abc import Mapping
from typing import Any

from .errors import InvalidOption, quoted
from .units import KiB, MiB, format_size, parse_size

MAX_TEXT = 128 * KiB  # For env and for labels: both are stored in every manifest.


def check_range(option: str, value: object, low: int, high: int) -> None:
    if value is not None and not (type(value) is int and low <= value <= high):
        raise InvalidOption(
            f"{option}={quoted(value)} is out of range",
            hint=f"give a whole number from {low} to {high}",
        )


def check_flag(option: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise InvalidOption(f"{option} must be True or False, not {quoted(value)}")
    return value


def check_size(option: str, size: int | None, low: int, high: int) -> None:
    if size is not None and not (low <= size <= high and size % MiB == 0):
        raise InvalidOption(
            f"{option} cannot be {format_size(size)}",
            hint=f"give whole MiB, from {format_size(low)} to {format_size(high)}",
        )


def check_text(option: str, value: object, *, empty: bool = False) -> str:
    """Return `value` if it is text that can be stored and passed to a program."""
    if not isinstance(value, str) or not (value or empty):
        raise InvalidOption(
            f"{option} must be {'' if empty else 'non-empty '}text, not {quoted(value)}"
        )
    if "\0" in value or value.encode(errors="replace").decode() != value:
        raise InvalidOption(f"{option} has a NUL or is not valid Unicode: {value[:80]!r}")
    return value


def check_env(env: Mapping[str, str]) -> None:
    check_text_map("env", env)
    for key in env:
        if "=" in key:
            raise InvalidOption(f"the env name {quoted(key)} contains '='")


def as_dict(value: object, option: str) -> dict[Any, Any]:
    if not isinstance(value, Mapping):
        raise InvalidOption(f"{option} must be a mapping, not {type(value).__name__}")
    return dict(value)


def check_text_map(option: str, items: Mapping[str, str]) -> None:
    size = 0
    for key, value in items.items():
        size += len(check_text(f"a name in {option}", key).encode())
        size += len(check_text(f"{option}[{key[:80]!r}]", value, empty=True).encode())
    if size > MAX_TEXT:
        raise InvalidOption(f"{option} is larger than {format_size(MAX_TEXT)}")


def check_absolute(option: str, path: object) -> None:
    if not check_text(option, path).startswith("/"):
        raise InvalidOption(f"{option} {quoted(path)} is not absolute", hint="start it with /")


def parse_whole_mib(value: object, option: str) -> int:
    """Like `parse_size`, rounded up to whole MiB."""
    return -(-parse_size(value, option) // MiB) * MiB

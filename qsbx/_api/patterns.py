"""Patterns as in `.gitignore`. No I/O.

A guest may write them, so no match may take long. Libraries make one backtracking expression of a
pattern, where this matches a name at a time with `fnmatch`, which is safe against that.
"""

import fnmatch
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from .._model.errors import InvalidOption
from .._text import without_bom

MAX_PATTERNS = 4096
_LONGEST_LINE = 4096  # As long as a path can be.

_Step = Callable[[str], object] | None  # A test of one name, or None for any number of names.
_SPECIAL = re.compile(r"\\(.)|\[([!^]?+)(\]?+(?:\[:\w+:\]|\\.|[^\]])*+)\]|(\[|\\\Z)", re.DOTALL)
_TRAILING_SPACES = re.compile(r"((?:\\.|[^\\ ]| ++(?=[^ ]))*+) *", re.DOTALL)
_CLASSES = {
    "alnum": "a-zA-Z0-9",
    "alpha": "a-zA-Z",
    "blank": " \t",
    "digit": "0-9",
    "lower": "a-z",
    "space": " \t-\r",
    "upper": "A-Z",
    "xdigit": "0-9a-fA-F",
    "cntrl": "\x01-\x1f\x7f",
    "graph": '"-~!',
    "print": " -~",
}


class _Pattern(NamedTuple):
    steps: list[_Step]
    is_anchored: bool
    only_folders: bool
    excludes: bool


class Patterns:
    """The lines of one file. Like git, it skips those that are malformed, unless `strict`."""

    def __init__(self, lines: Iterable[str], *, strict: bool = False) -> None:
        self._patterns: list[_Pattern] = []
        for line in lines:
            try:
                self._patterns += _parse(line)
            except ValueError:
                if strict:
                    raise InvalidOption(f"the pattern {line[:200]!r} is malformed") from None
        self._patterns.reverse()

    def verdict(self, names: Sequence[str], is_folder: bool) -> bool | None:
        """Whether the entry at the end of a path is excluded, or None if no pattern names it.

        Whether one of its folders is, the caller must ask first.
        """
        for steps, is_anchored, only_folders, excludes in self._patterns:
            if (is_folder or not only_folders) and (
                _matches(steps, names) if is_anchored else steps[0] is None or steps[0](names[-1])
            ):
                return excludes
        return None


def exclude_lines(exclude: object) -> list[str]:
    """Check the option `exclude`, and return its lines."""
    given: list[Any] = [None]
    if isinstance(exclude, Iterable):
        given = [exclude] if isinstance(exclude, str) else list(exclude)
    if not all(isinstance(each, str) for each in given):
        raise InvalidOption(f"exclude must be a list of patterns, not {exclude!r:.200}")
    lines = [line for each in given for line in without_bom(each).splitlines()]
    if len(lines) > MAX_PATTERNS:
        raise InvalidOption(f"exclude takes at most {MAX_PATTERNS} patterns")
    return lines


def _parse(line: str) -> list[_Pattern]:
    if line.startswith("#") or not line.strip(" "):
        return []
    if len(line) > _LONGEST_LINE:
        raise ValueError
    text = trimmed[1] if (trimmed := _TRAILING_SPACES.fullmatch(line)) else ""
    if not (body := text.removeprefix("!").removesuffix("/")):
        raise ValueError
    plain = _SPECIAL.sub(_with_no_slash_in_brackets, body)
    parts = re.sub(r"(?<![^/])\*{3,}(?![^/])", "**", plain).removeprefix("/").split("/")
    if "/" in body and parts[-1] == "**":
        parts.append("*")  # All that is inside, and not the folder itself.
    steps = [None if part == "**" else _step(part) for part in parts]
    return [_Pattern(steps, "/" in body, text.endswith("/"), not text.startswith("!"))]


def _with_no_slash_in_brackets(found: re.Match[str]) -> str:
    if found[4]:
        raise ValueError
    return found[0].replace("/", "\0") if found[3] else found[0]


def _step(part: str) -> _Step:
    def respell(found: re.Match[str]) -> str:
        escaped, negation, members, unfinished = found.groups()
        if unfinished:
            raise ValueError
        if escaped:
            return f"[{escaped}]" if escaped in "*?[" else str(escaped)
        members = re.sub(r"\[:(\w+):\]|\\(.)", lambda m: m[2] or _CLASSES.get(m[1], ""), members)
        return f"[{'!' * bool(negation)}{members}]"

    return re.compile(fnmatch.translate(_SPECIAL.sub(respell, part))).match


def _matches(steps: Sequence[_Step], names: Sequence[str]) -> bool:
    reached = {0}
    for step in steps:
        if step is None:
            reached = set(range(min(reached), len(names) + 1))
        elif not (reached := {n + 1 for n in reached if n < len(names) and step(names[n])}):
            return False
    return len(names) in reached

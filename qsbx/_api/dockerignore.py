"""Which files of a build's context are left out, by the rules of `.dockerignore`. No I/O."""

import itertools
import posixpath
import re

import attrs

from .._model.errors import InvalidOption, quoted
from .._text import without_bom

_PART = re.compile(r"\*\*/?|\\.|\[(?:\\.|[^]\\])+]|.", re.DOTALL)
_WILD = re.compile(r"[*?[\\]")


@attrs.frozen
class _Rule:
    """Every path that `regex` matches starts with `prefix`."""

    regex: re.Pattern[str]
    prefix: str
    is_exception: bool


class Ignored:
    """The rules of one file. The last that matches a path, or a folder above it, decides."""

    def __init__(self, text: str) -> None:
        lines = without_bom(text).split("\n")
        self._rules = [_rule(x.strip()) for x in lines if x.strip() and not x.startswith("#")]

    def leaves_out(self, path: str, is_folder: bool) -> bool:
        """Whether a path from the context's top is ignored, with all that may be beneath it."""
        inside = f"{path}/"
        if is_folder and any(
            rule.is_exception and (inside.startswith(rule.prefix) or rule.prefix.startswith(inside))
            for rule in self._rules
        ):
            return False
        # As in BuildKit, a rule that matches a folder covers its contents only if it had an effect.
        ignored, holding = False, set[int]()
        for step in itertools.accumulate(path.split("/"), posixpath.join):
            ignored = False
            for n, rule in enumerate(self._rules):
                if n in holding or (rule.is_exception == ignored and rule.regex.fullmatch(step)):
                    holding.add(n)
                    ignored = not rule.is_exception
        return ignored


def _rule(line: str) -> _Rule:
    pattern = posixpath.normpath(line.removeprefix("!").strip()).lstrip("/")
    parts = _PART.findall(pattern)
    malformed = InvalidOption(f"the ignore file's pattern {quoted(line)} is malformed")
    if "[" in parts:
        raise malformed
    pieces = [_translate(part) for part in parts]
    if parts and parts[-1] == "**":
        pieces[-1] = ".*"
    elif parts[:1] == ["**"] and not _WILD.search(pattern[2:]):
        pieces[0] = ".*"  # Docker reads `**.log` as any path with that ending.
    try:
        regex = re.compile("".join(pieces), re.DOTALL)
    except re.error:
        raise malformed from None
    return _Rule(regex, _WILD.split(pattern)[0], line.startswith("!"))


def _translate(part: str) -> str:
    if part.startswith("**"):
        return "(?:.*/)?"
    if part.startswith("["):
        return "[" + re.sub(r"\\(.)|([&~|\[])", lambda m: re.escape(m[1] or m[2]), part[1:])
    return {"*": "[^/]*", "?": "[^/]"}.get(part) or re.escape(part[-1])

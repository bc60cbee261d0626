"""Asking the host's git which files it reads and runs. This blocks, and runs nothing of theirs."""

import contextlib
import os
import re
import subprocess
from collections.abc import Iterator

from ..._model.errors import InvalidOption

_SECONDS = 30
_WORD = re.compile(rb"[^\s\"'`=;&|<>(){}!\0]+")
_TO_THE_TOP = re.compile(rb"^(\$\w*)?/(\.\./)*")
_GLOB = re.compile(rb"([^*?[]*)/[^/]*[*?[]")
_INCLUDE = re.compile(rb"include(if\..*)?\.path")
# These tools install hooks that take their commands from these files.
_HOOK_SETTINGS = (
    *(b".pre-commit-config.yaml", b".pre-commit-config.yml", b"prek.toml", b".overcommit.yml"),
    *(b".husky", b".lefthook", b".lefthook-local"),
    *(
        start + name + suffix
        for start in (b"", b".", b".config/")
        for name in (b"lefthook", b"lefthook-local")
        for suffix in (b".yml", b".yaml", b".toml", b".json", b".jsonc")
    ),
)


def _git(folder: bytes, *words: str) -> bytes:
    """Return git's output, which is nothing if it fails or is not installed."""
    try:
        command = ["git", "-c", "safe.directory=*", "-C", os.fsdecode(folder), *words]
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_SECONDS, check=False
        )
    except FileNotFoundError:
        return b""
    except subprocess.TimeoutExpired:
        raise InvalidOption(f"git does not answer in {os.fsdecode(folder)!r}") from None
    return done.stdout.removesuffix(b"\n") if done.returncode == 0 else b""


def work_tree(folder: bytes) -> bytes:
    """Return the top of the repository that `folder` is in, or else `folder`."""
    return _git(folder, "rev-parse", "--show-toplevel") or folder


def exclude_files(top: bytes) -> list[bytes]:
    """Return the files of patterns that hold for a whole repository, the weakest first."""
    settings = os.environb.get(b"XDG_CONFIG_HOME") or os.path.expanduser(b"~/.config")
    users = _git(top, "config", "--path", "core.excludesFile") or settings + b"/git/ignore"
    own = _git(top, "rev-parse", "--git-path", "info/exclude")
    return [os.path.join(top, each) for each in (users, own)] if own else []


def run_by_git(folder: bytes) -> set[bytes]:
    """Return git's settings and hooks for a folder, and the files that those name.

    They need not exist. Each is there by its name, and by where its links lead.
    """
    top = work_tree(folder)
    found = [os.path.join(top, path) for path in (*_settings(top), *_hooks(top))]
    return {*map(os.path.normpath, found), *map(os.path.realpath, found)}


def _settings(top: bytes) -> Iterator[bytes]:
    fields = _git(top, "config", "--list", "--show-origin", "-z").split(b"\0")
    for origin, setting in zip(fields[::2], fields[1::2], strict=False):
        key, _, value = setting.partition(b"\n")
        if origin.startswith(b"file:"):
            yield (file := origin.removeprefix(b"file:"))
            if _INCLUDE.fullmatch(key):
                yield os.path.join(os.path.dirname(file), os.path.expanduser(value))
        yield from _named_in(top, value)


def _hooks(top: bytes) -> Iterator[bytes]:
    if not (hooks := _git(top, "rev-parse", "--git-path", "hooks")):
        return
    yield (hooks := os.path.join(top, hooks))
    scripts: list[bytes] = []
    for folder in (hooks, os.path.join(top, b".husky")):
        with contextlib.suppress(OSError):
            names = [name for name in os.listdir(folder) if not name.endswith(b".sample")]
            scripts += (os.path.join(folder, name) for name in names)
    yield from _HOOK_SETTINGS if scripts else ()
    for script in scripts:
        yield script
        if os.path.isfile(script):
            with contextlib.suppress(OSError), open(script, "rb") as file:
                yield from _named_in(top, file.read(1 << 20))


def _named_in(top: bytes, text: bytes) -> Iterator[bytes]:
    """Yield the files that a command may name, perhaps after a variable, and a glob's folder."""
    for word in set(_WORD.findall(text)):
        for path in {os.path.expanduser(word), _TO_THE_TOP.sub(b"", word)}:
            if globbed := _GLOB.match(path):
                yield from [globbed[1]] if globbed[1].strip(b"./") else []
            elif os.path.isfile(full := os.path.join(top, path)) or (
                b"/" in path and not os.path.isdir(full)
            ):
                yield path

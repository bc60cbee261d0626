"""`qsbx sync`, and `qsbx run --sync`: a local folder that is kept in step with a sandbox's."""

import argparse
import contextlib
import os
from collections.abc import AsyncIterator

import qsbx

from . import tilde
from .cp import IN_SANDBOX
from .hosts import open_named
from .output import complain, note
from .parsing import Commands, add_command

_MAX_SHOWN = 20


def register(commands: Commands) -> None:
    parser = add_command(
        commands,
        "sync",
        _sync,
        "Keep a folder in a sandbox in step with a local one, until interrupted. "
        ".git, and what .gitignore names, is left out. Where both sides have changed a file, both "
        "versions are kept.",
        ["sync . web:project", "sync --write-back --exclude /data ./project web:/srv/app"],
    )
    parser.set_defaults(runs_until_stopped=True)
    parser.add_argument("source", metavar="LOCAL", help="a folder")
    parser.add_argument("destination", metavar="SANDBOX:PATH", help="the folder that it becomes")
    parser.add_argument("--once", action="store_true", help="stop once the two sides agree")
    parser.add_argument("-u", "--user", help="act as this user in the sandbox")
    add_flags(parser)


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--write-back", action="store_true", help="bring the guest's changes home, deletions too")
    text = "also leave out what matches, as in .gitignore; repeatable"
    add("--exclude", action="append", default=[], metavar="PATTERN", help=text)
    text = "the most that write-back may add; default: 10G"
    add("--max-size", default="10 GiB", metavar="SIZE", help=text)


def parse_pairs(args: argparse.Namespace) -> list[tuple[str, str]]:
    """Return the local folder and the guest's for each `--sync`, before anything is started."""
    if not args.sync and (args.write_back or args.exclude):
        raise qsbx.InvalidOption("--write-back and --exclude go with --sync LOCAL:PATH")
    pairs = []
    for text in args.sync:
        source, _, destination = text.rpartition(":")
        if not (source and destination):
            raise qsbx.InvalidOption(f"--sync {text!r} is not LOCAL:PATH", hint="write .:project")
        if not os.path.isdir(source := os.path.expanduser(source)):
            raise qsbx.InvalidOption(f"--sync: {source!r} is not a local folder")
        pairs.append((source, destination))
    return pairs


async def _sync(args: argparse.Namespace) -> int:
    if (guest := IN_SANDBOX.fullmatch(args.destination)) is None:
        raise qsbx.InvalidOption(f"{args.destination!r} is not SANDBOX:PATH")
    async with open_named(args, guest[1]) as sb:
        path = await tilde.expand(sb, guest[2] or ".", user=args.user)
        async with keeping(sb, args.source, path, args, user=args.user) as sync:
            if not args.once:
                note(f"keeping {args.destination} in step; Ctrl-C stops")
                while True:
                    complain("warning", _describe(await sync.next_conflict()))
    return int(any(conflict.differs for conflict in sync.conflicts))


@contextlib.asynccontextmanager
async def keeping(
    sb: qsbx.Sandbox, source: str, path: str, args: argparse.Namespace, *, user: str | None = None
) -> AsyncIterator[qsbx.Sync]:
    """After the block, list the conflicts that are left."""
    options = {"exclude": args.exclude, "write_back": args.write_back, "max_size": args.max_size}
    sync = None
    try:
        async with sb.sync(source, path, user=user, **options) as sync:
            yield sync
    finally:
        conflicts = sync.conflicts if sync else []
        for conflict in conflicts[:_MAX_SHOWN]:
            complain("warning", _describe(conflict))
        if conflicts[_MAX_SHOWN:]:
            complain("warning", f"there are {len(conflicts) - _MAX_SHOWN} more conflicts")


def _describe(conflict: qsbx.Conflict) -> str:
    other = f"; the other version is {conflict.copy!r}" if conflict.copy else ""
    return f"{conflict.path!r}: {conflict.reason}{other}"

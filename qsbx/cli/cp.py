"""`qsbx cp`: files and trees, in and out, by the rules of `docker cp`."""

import argparse
import os
import posixpath
import re
from typing import Any

import qsbx

from . import tilde
from .hosts import open_named
from .output import complain
from .parsing import Commands, add_command
from .progress import working

IN_SANDBOX = re.compile(r"([A-Za-z0-9][A-Za-z0-9_.-]*):(.*)", re.DOTALL)
_MAX_NAMED = 10


def register(commands: Commands) -> None:
    parser = add_command(
        commands,
        "cp",
        _copy,
        "Copy a file or a tree into or out of a sandbox. It goes inside a destination that is a "
        "folder; a source that ends in /. gives only its contents. A relative path in a sandbox "
        "starts at its workdir, and ~ is its user's home.",
        [
            "cp --exclude .git --delete ./project web:",
            "cp web:project/dist ./out",
            "cp -u root hosts web:/etc/hosts",
        ],
    )
    add = parser.add_argument
    add("source", metavar="SOURCE", help="PATH or SANDBOX:PATH; write ./a:b for a local a:b")
    add("destination", metavar="DESTINATION", help="the other of the two")
    add(
        "--exclude",
        action="append",
        default=[],
        metavar="PATTERN",
        help="neither copy nor delete what matches, as in .gitignore; repeatable",
    )
    add(
        "--delete", action="store_true", help="remove what the destination has and the source lacks"
    )
    add("-u", "--user", help="act as this user in the sandbox")
    add("--max-size", default="10 GiB", metavar="SIZE", help="the most to copy out; default: 10G")


def _inside(folder: str, source: str) -> str:
    """Return where `source` goes, when it is copied to a folder."""
    name = posixpath.basename(source.rstrip("/"))
    return folder if name in ("", ".", "..") else posixpath.join(folder, name)


async def _copy(args: argparse.Namespace) -> None:
    outward, inward = (IN_SANDBOX.fullmatch(path) for path in (args.source, args.destination))
    if (guest := outward or inward) is None or (outward and inward):
        raise qsbx.InvalidOption(
            "one of the two paths must be SANDBOX:PATH, and the other local",
            hint="write ./a:b for a local path with a colon",
        )
    if "-" in (args.source, args.destination):
        raise qsbx.InvalidOption("cp takes no stream", hint="pipe through `qsbx exec SANDBOX tar`")
    path, done = guest[2] or ".", [qsbx.Transfer()]

    def report(transfer: qsbx.Transfer) -> None:
        done[0] = transfer

    options: dict[str, Any] = {
        "exclude": args.exclude,
        "delete": args.delete,
        "on_progress": report,
        "user": args.user,
    }
    async with (
        open_named(args, guest[1]) as sb,
        working("copying", lambda: f"{qsbx.format_size(done[0].bytes)}, files: {done[0].files}"),
    ):
        path = await tilde.expand(sb, path, user=args.user)
        if outward:
            target = args.destination
            if os.path.isdir(target):
                target = _inside(os.path.realpath(target), path)
            copied = await sb.files.download(path, target, max_size=args.max_size, **options)
        else:
            exists = await sb.files.exists(path, user=args.user)
            if exists and (await sb.files.stat(path, user=args.user)).is_dir:
                path = _inside(path, args.source)
            copied = await sb.files.upload(args.source, path, **options)
    if skipped := copied.skipped:
        named = ", ".join(map(repr, skipped[:_MAX_NAMED]))
        complain("warning", f"left out {len(skipped)} FIFOs, sockets or devices, such as {named}")

"""`qsbx export` and `qsbx import`, and the same verbs for checkpoints and volumes."""

import argparse
import contextlib
import os
import sys
from collections.abc import AsyncIterator, Callable
from typing import IO

import trio

import qsbx

from . import command_flags, options
from .hosts import open_host
from .parsing import Commands, add_command, add_sandbox, completes
from .progress import working

_CLEAN_UP_SECONDS = 30


def register(commands: Commands) -> None:
    parser = add_command(
        commands,
        "export",
        _export,
        "Write a sandbox's memory and disks, with all that they need to run, to one file. "
        "The sandbox goes on. Its network settings and secrets are left out.",
        ["export web -o web.tar.gz", "export web | ssh example.com qsbx import - web"],
    )
    add_sandbox(parser)
    add_destination(parser)

    parser = add_command(
        commands,
        "import",
        _import,
        "Make a sandbox from an exported sandbox or checkpoint, and print its name. "
        "Its processes carry on.",
        ["import web.tar.gz web", "import web.tar.gz web --allow example.com"],
        usage="qsbx import [options] FILE [NAME]",
    )
    add_source(parser)
    parser.add_argument("called", nargs="?", metavar="NAME", help="the same as --name")
    parser.add_argument("--name", help="the sandbox's name, and its hostname")
    command_flags.add_setting(parser, "as exported")
    options.add_changeable_flags(parser)


@contextlib.asynccontextmanager
async def _removing(host: qsbx.Host, checkpoint: qsbx.Checkpoint) -> AsyncIterator[None]:
    try:
        yield
    finally:
        with trio.move_on_after(_CLEAN_UP_SECONDS, shield=True), contextlib.suppress(qsbx.NotFound):
            await host.checkpoints.remove(checkpoint)


async def _export(args: argparse.Namespace) -> None:
    file = destination(args)
    async with open_host(args, server=True, progress=False) as host:
        sb = await host.get(args.sandbox)
        async with working(f"exporting {sb.name}"):
            checkpoint = await sb.checkpoint()
            async with _removing(host, checkpoint):
                await host.checkpoints.export(checkpoint, file)


async def _import(args: argparse.Namespace) -> None:
    settings = options.sandbox_options(args)
    async with open_host(args, server=True, progress=False) as host, working("importing"):
        if (name := settings.get("name")) in [info.full_name for info in await host.list()]:
            raise qsbx.AlreadyExists(f"a sandbox named {name!r} exists")  # Before the long part.
        interim = f"import-{os.urandom(6).hex()}"
        checkpoint = await host.checkpoints.import_(source(args), name=interim)
        async with _removing(host, checkpoint):
            sb = await host.create(**{**settings, "checkpoint": checkpoint, "persistent": True})
    print(sb.name)


def add_verbs(
    verbs: Commands,
    kind: str,
    example: str,
    store: Callable[[qsbx.Host], "qsbx.Checkpoints | qsbx.Volumes"],
) -> None:
    """Add `export` and `import` for a `kind` of thing, of which one is named `example`."""

    async def export(args: argparse.Namespace) -> None:
        file = destination(args)
        async with open_host(args, progress=False) as host, working(f"exporting {args.key}"):
            await store(host).export(args.key, file)

    async def import_(args: argparse.Namespace) -> None:
        file = source(args)
        async with open_host(args, progress=False) as host, working("importing"):
            added = await store(host).import_(file, name=args.name)
        print(added.name or added.id if isinstance(added, qsbx.Checkpoint) else added.name)

    examples = [f"{kind} export {example} {example}.tar.gz"]
    verb = add_command(verbs, "export", export, f"Write a {kind} to one file.", examples)
    completes(verb.add_argument("key", metavar=kind.upper()), kind)
    add_destination(verb)

    examples = [f"{kind} import {example}.tar.gz --name copy"]
    verb = add_command(verbs, "import", import_, f"Add a {kind} from an export.", examples)
    add_source(verb)
    verb.add_argument("--name", help="default: the name that it was exported under")


def add_destination(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("archive", nargs="?", metavar="FILE", help="default: stdout")
    parser.add_argument("-o", "--output", metavar="FILE", help="the same")


def destination(args: argparse.Namespace) -> str | IO[bytes]:
    if args.archive and args.output:
        raise qsbx.InvalidOption(f"there are two files: {args.archive} and {args.output}")
    if (file := args.archive or args.output) not in (None, "-"):
        return str(file)
    if sys.stdout.isatty():
        raise qsbx.InvalidOption("an archive is not for a terminal", hint="name a file, or pipe it")
    return sys.stdout.buffer


def add_source(parser: argparse.ArgumentParser, text: str = "a path, or - for stdin") -> None:
    parser.add_argument("archive", metavar="FILE", help=text)


def source(args: argparse.Namespace) -> str | IO[bytes]:
    if args.archive != "-":
        return str(args.archive)
    if os.isatty(0):
        raise qsbx.InvalidOption("an archive is not typed", hint="name a file, or pipe it")
    # Not sys.stdin, whose lock a thread that is still reading would hold as Python exits.
    return open(0, "rb", 0, closefd=False)

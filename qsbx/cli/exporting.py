"""`qsbx export` and `qsbx import`: a sandbox to and from one file."""

import argparse
import contextlib
import os
from collections.abc import AsyncIterator

import trio

import qsbx

from . import archives, options
from .hosts import open_host
from .parsing import Commands, add_command, add_sandbox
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
    archives.add_destination(parser)

    parser = add_command(
        commands,
        "import",
        _import,
        "Make a sandbox from an exported sandbox or checkpoint, and print its name. "
        "Its processes carry on.",
        ["import web.tar.gz web", "import web.tar.gz web --allow example.com"],
        usage="qsbx import [options] FILE [NAME]",
    )
    archives.add_source(parser)
    parser.add_argument("called", nargs="?", metavar="NAME", help="the same as --name")
    parser.add_argument("--name", help="the sandbox's name, and its hostname")
    options.add_command_flags(parser, "as exported")
    options.add_changeable_flags(parser)


@contextlib.asynccontextmanager
async def _removing(host: qsbx.Host, checkpoint: qsbx.Checkpoint) -> AsyncIterator[None]:
    try:
        yield
    finally:
        with trio.move_on_after(_CLEAN_UP_SECONDS, shield=True), contextlib.suppress(qsbx.NotFound):
            await host.checkpoints.remove(checkpoint)


async def _export(args: argparse.Namespace) -> None:
    file = archives.destination(args)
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
        checkpoint = await host.checkpoints.import_(archives.source(args), name=interim)
        async with _removing(host, checkpoint):
            sb = await host.create(**{**settings, "checkpoint": checkpoint, "persistent": True})
    print(sb.name)

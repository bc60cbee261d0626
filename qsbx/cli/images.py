"""`qsbx image`: building, listing, removing, exporting and importing images."""

import argparse
import sys
from datetime import datetime

import qsbx

from .output import Commands, add_json_flag, open_host, print_json, print_table


def register(commands: Commands) -> None:
    parser = commands.add_parser("image", help="build, list, remove, export and import images")
    verbs = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    verb = verbs.add_parser("build", help="build a built-in image, unless it is up to date")
    verb.add_argument("name", nargs="?", default="base", help="default: base")
    verb.add_argument("--force", action="store_true", help="build anew, with today's packages")
    verb.set_defaults(command=_build)

    verb = verbs.add_parser("list", aliases=["ls"], help="list the images")
    add_json_flag(verb)
    verb.set_defaults(command=_list)

    verb = verbs.add_parser("rm", help="remove images; their sandboxes go on working")
    verb.add_argument("names", nargs="+", metavar="name")
    verb.set_defaults(command=_remove)

    verb = verbs.add_parser("export", help="write an image to one file")
    verb.add_argument("name")
    verb.add_argument("file", help="such as base.tar.gz, or - for stdout")
    verb.set_defaults(command=_export)

    verb = verbs.add_parser("import", help="add an image from an export")
    verb.add_argument("file", help="a path, or - for stdin")
    verb.add_argument("--name", help="default: the name that it was exported under")
    verb.set_defaults(command=_import)


def _announce(image: qsbx.ImageInfo) -> None:
    print(f"{image.name} {image.digest}")


async def _build(args: argparse.Namespace) -> None:
    async with open_host(args) as host:
        image = await host.images.build(args.name, force=args.force)
    _announce(image)


async def _list(args: argparse.Namespace) -> None:
    async with open_host(args) as host:
        images = await host.images.list()
    if args.json:
        print_json(images)
        return
    print_table(
        ("NAME", "DIGEST", "ARCH", "SIZE", "BUILT"),
        (
            (
                *(image.name, image.digest[:12], image.arch, qsbx.format_size(image.size)),
                f"{datetime.fromtimestamp(image.created_at):%Y-%m-%d %H:%M}",
            )
            for image in images
        ),
    )


async def _remove(args: argparse.Namespace) -> None:
    async with open_host(args) as host:
        for name in args.names:
            await host.images.remove(name)
            print(name)


async def _export(args: argparse.Namespace) -> None:
    if args.file == "-" and sys.stdout.isatty():
        raise qsbx.InvalidOption("an archive is not for a terminal", hint="name a file, or pipe it")
    async with open_host(args) as host:
        await host.images.export(args.name, sys.stdout.buffer if args.file == "-" else args.file)


async def _import(args: argparse.Namespace) -> None:
    async with open_host(args) as host:
        source = sys.stdin.buffer if args.file == "-" else args.file
        image = await host.images.import_(source, name=args.name)
    _announce(image)

"""`qsbx image`: making, listing, removing, exporting and importing images."""

import argparse
import codecs
import os
import sys
from datetime import datetime
from typing import Any

import qsbx

from . import network, options
from .output import Commands, add_json_flag, open_host, print_json, print_table

_PASSWORD = "QSBX_REGISTRY_PASSWORD"


def register(commands: Commands) -> None:
    parser = commands.add_parser("image", help="make, list, remove, export and import images")
    verbs = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    verb = verbs.add_parser("build", help="build base or full, or an image from a Dockerfile")
    verb.add_argument("name", nargs="?", default="base", help="default: base")
    verb.add_argument("--force", action="store_true", help="build anew, with today's packages")
    verb.add_argument("context", nargs="?", help="a folder to run `docker build` on, in a sandbox")
    verb.add_argument("-f", "--file", help="default: Dockerfile in the context")
    verb.add_argument("--build-arg", action="append", default=[], metavar="NAME[=VALUE]")
    options.add_shape_flags(verb, image=False)
    network.add_flags(verb)
    verb.set_defaults(command=_build)

    verb = verbs.add_parser("commit", help="make an image of a sandbox's disk")
    verb.add_argument("sandbox")
    verb.add_argument("name")
    verb.set_defaults(command=_commit)

    verb = verbs.add_parser("prepare", help="boot templates, so that the first create is quick")
    verb.add_argument("names", nargs="+", metavar="name")
    options.add_shape_flags(verb, image=False)
    verb.set_defaults(command=_prepare)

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

    verb = verbs.add_parser("import", help="add an export, or an OCI or Docker image")
    verb.add_argument(
        "source", help="an archive, - for stdin, an OCI layout, or docker://REFERENCE"
    )
    verb.add_argument("--name", help="default: the name that the source gives")
    verb.add_argument(
        "--username", help=f"for the registry, with ${_PASSWORD}; default: as in `docker login`"
    )
    verb.add_argument("--insecure", action="store_true", help="do not require the registry's TLS")
    verb.set_defaults(command=_import)


def _announce(image: qsbx.ImageInfo) -> None:
    print(f"{image.name} {image.digest}")


async def _build(args: argparse.Namespace) -> None:
    builder = {**options.shape(args), **network.options(args)}
    if args.context is not None:
        await _build_dockerfile(args, builder)
        return
    if args.file or args.build_arg or any(builder.values()):
        raise qsbx.InvalidOption(
            "those flags are for a Dockerfile", hint="name its folder: qsbx image build NAME FOLDER"
        )
    async with open_host(args) as host:
        image = await host.images.build(args.name, force=args.force)
    _announce(image)


async def _build_dockerfile(args: argparse.Namespace, builder: dict[str, Any]) -> None:
    if args.force:
        raise qsbx.InvalidOption("--force is for the built-in images")
    decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def show(data: bytes) -> None:
        print(qsbx.printable(decoder.decode(data)), end="", file=sys.stderr, flush=True)

    async with open_host(args) as host:
        image = await host.images.build_dockerfile(
            args.name,
            args.context,
            dockerfile=args.file,
            build_args=dict(map(_build_arg, args.build_arg)),
            on_output=show,
            **builder,
        )
    _announce(image)


def _build_arg(text: str) -> tuple[str, str]:
    name, has_value, value = text.partition("=")
    if not has_value and name not in os.environ:
        raise qsbx.InvalidOption(f"{name} is not set in this shell", hint=f"give {name}=VALUE")
    return name, value if has_value else os.environ[name]


async def _commit(args: argparse.Namespace) -> None:
    async with open_host(args, server=True) as host:
        image = await (await host.get(args.sandbox)).commit(args.name)
    _announce(image)


async def _prepare(args: argparse.Namespace) -> None:
    async with open_host(args) as host:
        for name in args.names:
            await host.images.prepare(name, **options.shape(args))
            print(name)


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
    if args.source == "-" and sys.stdin.isatty():
        raise qsbx.InvalidOption("an archive is not typed", hint="name a file, or pipe it")
    credentials = None
    if args.username is not None:
        if _PASSWORD not in os.environ:
            raise qsbx.InvalidOption(f"--username needs the password in ${_PASSWORD}")
        credentials = (args.username, os.environ[_PASSWORD])
    if args.source.startswith("docker://"):
        print("qsbx: fetching the image", file=sys.stderr)
    async with open_host(args) as host:
        image = await host.images.import_(
            sys.stdin.buffer if args.source == "-" else args.source,
            name=args.name,
            credentials=credentials,
            insecure=args.insecure,
        )
    _announce(image)

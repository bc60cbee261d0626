"""`qsbx image`: making, listing, removing, exporting and importing images."""

import argparse
import codecs
import os
import sys

import qsbx

from . import archives, command_flags, network, options
from .hosts import open_host
from .output import add_list_flags, for_each, print_json, print_list, when
from .parsing import Commands, add_command, add_group, add_sandbox

_PASSWORD = "QSBX_REGISTRY_PASSWORD"


def register(commands: Commands) -> None:
    verbs = add_group(
        commands,
        "image",
        "Manage images: the root filesystems that sandboxes start from.",
        ["image build full", "image ls", "run --image full -- docker info"],
    )
    text = "Build base or full, or an image from a Dockerfile."
    examples = ["image build full", "image build app ./context --allow registry.example.com"]
    verb = add_command(verbs, "build", _build, text, examples)
    add = verb.add_argument
    add("name", nargs="?", default="base", metavar="NAME", help="default: base")
    add("--force", action="store_true", help="build anew, with today's packages")
    add("context", nargs="?", metavar="FOLDER", help="to run `docker build` on, in a sandbox")
    add("-f", "--file", help="default: Dockerfile in the folder")
    add("--build-arg", action="append", default=[], metavar="NAME[=VALUE]")
    add("--no-cache", action="store_true", help="neither use nor keep the layers of builds")
    options.add_shape_flags(verb, image=False)
    network.add_flags(verb)

    text = "Make an image of a sandbox's disk."
    verb = add_command(verbs, "commit", _commit, text, ["image commit web analysis"])
    add_sandbox(verb)
    verb.add_argument("name", metavar="NAME")

    text = "Boot templates, so that the first create is quick."
    verb = add_command(verbs, "prepare", _prepare, text, ["image prepare full -m 4G --cpus 2"])
    verb.add_argument("names", nargs="+", metavar="NAME")
    options.add_shape_flags(verb, image=False)

    verb = add_command(verbs, "ls", _list, "List the images.", ["image ls"], aliases=["list"])
    add_list_flags(verb)

    text = "Describe images in JSON, with their users, variables and entrypoints."
    verb = add_command(verbs, "inspect", _inspect, text, ["image inspect team/task:1.0"])
    verb.add_argument("names", nargs="+", metavar="NAME")
    _add_tenant(verb)

    text = "Give an image another name."
    verb = add_command(verbs, "tag", _tag, text, ["image tag team/task:1.0 team/task:stable"])
    verb.add_argument("source", metavar="IMAGE")
    verb.add_argument("name", metavar="NAME")

    text = "Remove images. Their sandboxes go on working."
    verb = add_command(verbs, "rm", _remove, text, ["image rm analysis"])
    verb.add_argument("names", nargs="+", metavar="NAME")
    _add_tenant(verb)

    text = "Write an image to one file."
    verb = add_command(verbs, "export", _export, text, ["image export base base.tar.gz"])
    verb.add_argument("name", metavar="NAME")
    archives.add_destination(verb)
    _add_tenant(verb)

    text = "Add an export, or an OCI or Docker image."
    examples = ["image import base.tar.gz", "image import docker://registry.example.com/app:1.2"]
    verb = add_command(verbs, "import", _import, text, examples)
    archives.add_source(verb, "an archive, - for stdin, an OCI layout, or docker://REFERENCE")
    add = verb.add_argument
    add("--name", help="default: the name that the source gives")
    add("--username", help=f"for the registry, with ${_PASSWORD}; default: as in `docker login`")
    add("--insecure", action="store_true", help="do not require the registry's TLS")


def _add_tenant(verb: argparse.ArgumentParser) -> None:
    verb.add_argument("--tenant", help="whose image it is; default: your own")


async def _build(args: argparse.Namespace) -> None:
    builder = {**options.shape(args), **network.options(args)}
    if args.context is None and (
        args.file or args.build_arg or args.no_cache or any(builder.values())
    ):
        raise qsbx.InvalidOption(
            "those flags are for a Dockerfile", hint="name its folder: qsbx image build NAME FOLDER"
        )
    if args.context is not None and args.force:
        raise qsbx.InvalidOption("--force is for the built-in images")
    decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def show(data: bytes) -> None:
        print(qsbx.printable(decoder.decode(data)), end="", file=sys.stderr, flush=True)

    async with open_host(args) as host:
        if args.context is None:
            image = await host.images.build(args.name, force=args.force)
        else:
            image = await host.images.build_dockerfile(
                args.name,
                args.context,
                dockerfile=args.file,
                build_args=dict(map(command_flags.variable, args.build_arg)),
                on_output=show,
                cache=not args.no_cache,
                **builder,
            )
    print(image.name, image.digest)


async def _commit(args: argparse.Namespace) -> None:
    async with open_host(args, server=True) as host:
        image = await (await host.get(args.sandbox)).commit(args.name)
    print(image.name, image.digest)


async def _prepare(args: argparse.Namespace) -> int:
    shape = options.shape(args)
    async with open_host(args) as host:
        return await for_each(args.names, lambda name: host.images.prepare(name, **shape))


async def _list(args: argparse.Namespace) -> None:
    async with open_host(args) as host:
        images = await host.images.list()
    headers = ("NAME", "DIGEST", "ARCH", "SIZE", "BUILT", "TENANT")
    shown = len(headers) - all(each.tenant is None for each in images)
    rows = (
        (
            x.name,
            x.digest[:12],
            x.arch,
            qsbx.format_size(x.size),
            when(x.created_at),
            x.tenant or "-",
        )
        for x in images
    )
    print_list(args, images, headers[:shown], (row[:shown] for row in rows))


async def _inspect(args: argparse.Namespace) -> None:
    async with open_host(args) as host:
        print_json([await host.images.inspect(name, tenant=args.tenant) for name in args.names])


async def _tag(args: argparse.Namespace) -> None:
    async with open_host(args) as host:
        image = await host.images.tag(args.source, args.name)
    print(image.name, image.digest)


async def _remove(args: argparse.Namespace) -> int:
    async with open_host(args) as host:
        return await for_each(args.names, lambda name: host.images.remove(name, tenant=args.tenant))


async def _export(args: argparse.Namespace) -> None:
    file = archives.destination(args)
    async with open_host(args) as host:
        await host.images.export(args.name, file, tenant=args.tenant)


async def _import(args: argparse.Namespace) -> None:
    credentials = None
    if args.username is not None:
        if _PASSWORD not in os.environ:
            raise qsbx.InvalidOption(f"--username needs the password in ${_PASSWORD}")
        credentials = (args.username, os.environ[_PASSWORD])
    if args.archive.startswith("docker://"):
        print("qsbx: fetching the image", file=sys.stderr)
    async with open_host(args) as host:
        image = await host.images.import_(
            archives.source(args), name=args.name, credentials=credentials, insecure=args.insecure
        )
    print(image.name, image.digest)

"""`qsbx volume`: making, listing, removing, exporting and importing named volumes."""

import argparse

import qsbx

from . import archives
from .hosts import open_host
from .output import add_list_flags, for_each, namer, print_list, when
from .parsing import Commands, add_command, add_group, completes


def register(commands: Commands) -> None:
    verbs = add_group(
        commands,
        "volume",
        "Manage named volumes: disks that outlive sandboxes.",
        ["volume create cache --size 20G", "create web -v cache:/data"],
    )
    text = "Make an empty volume. It takes room only as it is filled."
    verb = add_command(verbs, "create", _create, text, ["volume create cache --size 20G"])
    verb.add_argument("name", metavar="NAME")
    verb.add_argument("--size", default="10 GiB", help="default: 10G")

    verb = add_command(verbs, "ls", _list, "List the volumes.", ["volume ls"], aliases=["list"])
    add_list_flags(verb)

    text = "Remove volumes that no sandbox can write to."
    verb = add_command(verbs, "rm", _remove, text, ["volume rm cache"])
    completes(verb.add_argument("names", nargs="+", metavar="NAME"), "volume")

    archives.add_verbs(verbs, "volume", "cache", lambda host: host.volumes)


async def _create(args: argparse.Namespace) -> None:
    async with open_host(args, progress=False) as host:
        print((await host.volumes.create(args.name, size=args.size)).name)


async def _list(args: argparse.Namespace) -> None:
    async with open_host(args, progress=False) as host:
        volumes = await host.volumes.list()
        names = {info.id: info.name for info in await host.list()}
    name_of = namer(volumes)
    rows = (
        (
            *(name_of(each), qsbx.format_size(each.size), qsbx.format_size(each.used)),
            *(names.get(each.sandbox or "", each.sandbox or "-"), when(each.created_at)),
            "not flushed: its newest files may be incomplete" if each.unflushed else "",
        )
        for each in volumes
    )
    print_list(args, volumes, ("NAME", "SIZE", "USED", "WRITER", "CREATED", "NOTE"), rows)


async def _remove(args: argparse.Namespace) -> int:
    async with open_host(args, progress=False) as host:
        return await for_each(args.names, host.volumes.remove)

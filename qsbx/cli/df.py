"""`qsbx df`: what takes the host's disk."""

import argparse

import qsbx

from .hosts import open_host
from .output import add_json_flag, print_json, print_table
from .parsing import Commands, add_command


def register(commands: Commands) -> None:
    parser = add_command(
        commands,
        "df",
        _show,
        "Show what takes the disk. A file that several things share counts once, for the first.",
        ["df", "df -v"],
    )
    text = "list each thing, with all its files and with those that removing it would free"
    parser.add_argument("-v", "--verbose", action="store_true", help=text)
    add_json_flag(parser)


async def _show(args: argparse.Namespace) -> None:
    async with open_host(args) as host:
        things = await host.disk_usage()
    size = qsbx.format_size
    if args.json:
        print_json(things)
    elif args.verbose:
        rows = (
            (x.kind, x.name, x.tenant or "-", size(x.counted), size(x.size), size(x.own))
            for x in sorted(things, key=lambda each: -each.counted)
        )
        print_table(("KIND", "NAME", "TENANT", "SIZE", "WITH SHARED", "REMOVAL FREES"), rows)
    else:
        kinds: dict[str, list[int]] = {}
        for each in things:
            kinds.setdefault(each.kind, []).append(each.counted)
        totals = [(kind, str(len(sizes)), size(sum(sizes))) for kind, sizes in kinds.items()]
        total = ("total", "", size(sum(each.counted for each in things)))
        print_table(("KIND", "COUNT", "SIZE"), [*totals, total])

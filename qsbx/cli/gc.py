"""`qsbx gc`: removing what nothing refers to."""

import argparse

import qsbx

from .output import Commands, add_json_flag, open_host, print_json


def register(commands: Commands) -> None:
    parser = commands.add_parser(
        "gc",
        help="remove what nothing refers to",
        description="Remove what dead processes left, expired sandboxes, outdated runtimes, "
        "and the least recently used templates beyond a size.",
        epilog="examples:\n  qsbx gc --template-limit 1G",
    )
    parser.add_argument("--template-limit", metavar="SIZE", help="default: 2G; 0B removes all")
    add_json_flag(parser)
    parser.set_defaults(command=_collect)


async def _collect(args: argparse.Namespace) -> None:
    async with open_host(args) as host:
        removal = await host.gc(template_limit=args.template_limit)
    if args.json:
        print_json(removal)
        return
    for entry in removal.removed:
        print(f"removed {qsbx.printable(entry)}")
    print(f"freed {qsbx.format_size(removal.freed)}")

"""`qsbx gc`: removing what nothing refers to."""

import argparse

import qsbx

from .hosts import open_host
from .output import add_json_flag, print_json
from .parsing import Commands, add_command


def register(commands: Commands) -> None:
    parser = add_command(
        commands,
        "gc",
        _collect,
        "Remove what dead processes left, expired sandboxes, outdated runtimes, "
        "and the least recently used templates beyond a size.",
        ["gc --template-limit 1G", "gc --audit-older-than 90d"],
    )
    parser.add_argument("--template-limit", metavar="SIZE", help="default: 2G; 0B removes all")
    text = "also remove the audit logs of what has been gone for this long; default: keep all"
    parser.add_argument("--audit-older-than", metavar="AGE", help=text)
    add_json_flag(parser)


async def _collect(args: argparse.Namespace) -> None:
    async with open_host(args) as host:
        removal = await host.gc(
            template_limit=args.template_limit, audit_older_than=args.audit_older_than
        )
    if args.json:
        print_json(removal)
        return
    for entry in removal.removed:
        print(f"removed {qsbx.printable(entry)}")
    for entry in removal.kept:
        print(f"kept {qsbx.printable(entry)}")
    print(f"freed {qsbx.format_size(removal.freed)}")

"""`qsbx top`: a live view of every sandbox."""

import argparse

from ..output import Commands, add_json_flag


def register(commands: Commands) -> None:
    parser = commands.add_parser(
        "top",
        help="watch every sandbox, live",
        description="Watch every sandbox, and what runs in the one that you select. Looking never "
        "wakes a sandbox or keeps it awake. Press ? for the keys. When piped, print one table.",
        epilog="examples: qsbx top; qsbx top web; qsbx top --json",
    )
    parser.add_argument("sandbox", nargs="?", metavar="SANDBOX", help="start with this one open")
    add_json_flag(parser)
    parser.set_defaults(command=_top)


async def _top(args: argparse.Namespace) -> int:
    from .command import top  # Here, so that other commands do not load the screen.

    return await top(args)

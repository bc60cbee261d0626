"""`qsbx top`: a live view of every sandbox."""

import argparse

from ..output import add_json_flag
from ..parsing import Commands, add_command, add_sandbox


def register(commands: Commands) -> None:
    parser = add_command(
        commands,
        "top",
        _top,
        "Watch and control the sandboxes, live. Looking never wakes one or keeps it awake. "
        "Press ? for the keys. When piped, print one table.",
        ["top", "top web", "top --json"],
    )
    add_sandbox(parser, nargs="?")
    add_json_flag(parser)


async def _top(args: argparse.Namespace) -> int:
    from . import command  # Here, so that help and completion do not load the screen.

    return await command.top(args)

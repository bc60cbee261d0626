"""`qsbx mcp`: a sandbox as the tools of an MCP server."""

import argparse
from collections.abc import AsyncIterator

import qsbx
from qsbx import _extras
from qsbx._text import without_bom
from qsbx.cli import options, stdio
from qsbx.cli.hosts import open_host
from qsbx.cli.parsing import Commands, add_command

_MAX_MESSAGE = 32 << 20  # Room for the largest file that a tool takes, however it is escaped.


def register(commands: Commands) -> None:
    parser = add_command(
        commands,
        "mcp",
        _serve,
        "Give an MCP client a sandbox, over stdin and stdout. The flags fix its image, size and "
        "network, which no tool can change. All is destroyed when the client leaves.",
        ["mcp", "mcp -m 2G --allow example.com:443", "mcp -f sandbox.toml --max-sandboxes 1"],
    )
    parser.set_defaults(runs_until_stopped=True)
    add = parser.add_argument
    add("--max-sandboxes", type=int, default=4, metavar="N", help="forks included; default: 4")
    add("--max-checkpoints", type=int, default=8, metavar="N", help="default: 8")
    options.add_sandbox_flags(parser)


async def _serve(args: argparse.Namespace) -> None:
    if args.max_sandboxes < 1:
        raise qsbx.InvalidOption("--max-sandboxes must be at least 1")
    if args.max_checkpoints < 0:
        raise qsbx.InvalidOption("--max-checkpoints cannot be negative")
    settings = options.sandbox_options(args)
    try:
        from . import server, session
    except ImportError as error:
        problem = f"this needs the extra `mcp`, with version 2 of its SDK: {error}"
        raise qsbx.InvalidOption(problem, hint=_extras.install_command("mcp")) from None

    async with open_host(args) as host:
        state = session.Session(host, args.max_sandboxes, args.max_checkpoints)
        await server.serve(state, settings, _lines())


async def _lines() -> AsyncIterator[str]:
    """Read stdin. The SDK's own reader blocks a thread, which a signal could not interrupt."""
    line = bytearray()
    while data := await stdio.read():
        *ends, rest = data.split(b"\n")
        for end in ends:
            if text := without_bom((line + end).decode(errors="replace")).strip():
                yield text
            line.clear()
        line += rest
        if len(line) > _MAX_MESSAGE:
            raise qsbx.InvalidOption(f"a message is larger than {qsbx.format_size(_MAX_MESSAGE)}")

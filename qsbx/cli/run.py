"""`qsbx run`: one command in a new sandbox."""

import argparse

from . import attached, options, tilde
from .denials import listing_denials
from .hosts import open_host
from .parsing import Commands, add_command


def register(commands: Commands) -> None:
    parser = add_command(
        commands,
        "run",
        _run,
        "Run a command in a new sandbox, passing on stdin, output and the exit status. "
        "The status is 124 after a timeout, and 125 if qsbx itself fails.",
        ["run -- uname -r", "run -m 2G -- sh -c 'ls | wc -l'", "run -it bash"],
        usage="qsbx run [options] -- COMMAND [ARG ...]",
    )
    always = "as in `docker run`; always on"
    parser.add_argument("-i", "--interactive", "--rm", action="store_true", help=always)
    attached.add_command_line(parser)
    options.add_sandbox_flags(parser)


async def _run(args: argparse.Namespace) -> int:
    command, settings = attached.command_line(args), options.sandbox_options(args)
    start = attached.on_terminal if args.tty else attached.on_pipes
    async with (
        open_host(args) as host,
        await host.create(**await tilde.for_create(host, settings)) as sb,
        listing_denials(host, sb),
    ):
        ended = await start(sb, command, timeout=args.timeout)
    return attached.status_of(ended)

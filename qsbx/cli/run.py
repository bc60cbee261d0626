"""`qsbx run`: one command in a new sandbox."""

import argparse
import contextlib
import functools
import os
import select
import sys
from collections.abc import Iterator

import trio

import qsbx

from . import network, options
from .output import Commands, complain, open_host

_TIMED_OUT, _QSBX_FAILED = 124, 125


def register(commands: Commands) -> None:
    parser = commands.add_parser(
        "run",
        help="run a command in a new sandbox",
        description="Run a command in a new sandbox, passing on stdin, output and the exit status. "
        "The status is 124 after a timeout, and 125 if qsbx itself fails.",
        epilog="examples: qsbx run -- uname -r; qsbx run -m 2G -- sh -c 'ls | wc -l'",
        usage="qsbx run [options] -- COMMAND [ARG ...]",
    )
    options.add_sandbox_flags(parser)
    parser.add_argument("--timeout", metavar="TIME", help="such as 90s or 5m")
    parser.add_argument("argv", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    parser.set_defaults(command=functools.partial(_run, parser), failure=_QSBX_FAILED)


async def _run(parser: argparse.ArgumentParser, args: argparse.Namespace) -> int:
    argv = args.argv[1:] if args.argv[:1] == ["--"] else args.argv
    if not argv:
        parser.print_usage(sys.stderr)
        complain("error", "there is no command to run")
        return 2
    # One word with spaces in it can only be meant for a shell.
    command = argv[0] if len(argv) == 1 and len(argv[0].split()) > 1 else argv
    async with (
        open_host(args) as host,
        network.listing_denials(host),
        await host.create(**options.sandbox_options(args)) as sb,
    ):
        result = await sb.run(
            command,
            stdin=_stdin(),
            timeout=args.timeout,
            max_output="0B",
            on_stdout=functools.partial(_write, 1),
            on_stderr=functools.partial(_write, 2),
        )
    if result.timed_out or result.oom_killed or result.process_limit_hit:
        complain("warning", f"the command {result.describe()}")
    return _TIMED_OUT if result.timed_out else result.exit_code


def _stdin() -> Iterator[bytes]:
    # Not sys.stdin, whose lock a thread that is still reading would hold as Python exits.
    with contextlib.suppress(OSError):
        while sys.stdin and select.select([0], [], []) and (data := os.read(0, 1 << 16)):
            yield data


async def _write(fd: int, data: bytes) -> None:
    def write_all() -> None:
        view = memoryview(data)
        while view:
            select.select([], [fd], [])
            view = view[os.write(fd, view) :]

    try:
        await trio.to_thread.run_sync(write_all, abandon_on_cancel=True)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise qsbx.InvalidOption(f"cannot write the command's output: {error.strerror}") from None

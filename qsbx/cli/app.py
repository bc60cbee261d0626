"""Parsing the command line, running one command, and reporting how it ended."""

import argparse
import os
import signal
import sys
import warnings
from collections.abc import Sequence
from importlib import metadata

import trio

import qsbx

from . import audit, doctor, gc, images, run
from .output import complain

FAILED = 1


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="qsbx",
        description="Real Linux VMs for AI agents.",
        epilog="example: qsbx run -- uname -r",
    )
    parser.add_argument("--version", action="version", version=f"qsbx {qsbx.__version__}")
    parser.add_argument("--home", help="where everything is stored (default: $QSBX_HOME, else XDG)")
    parser.add_argument(
        "--proxy",
        metavar="URL",
        default=os.environ.get("QSBX_PROXY") or None,
        help="an HTTP proxy for what sandboxes may reach (default: $QSBX_PROXY)",
    )
    parser.set_defaults(failure=FAILED)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in (run, images, audit, doctor, gc):
        module.register(commands)
    for entry in metadata.entry_points(group="qsbx.commands"):
        entry.load()(commands)
    return parser


async def _until_signalled(args: argparse.Namespace) -> int:
    """Run the command. A signal cancels it, and so lets it clean up."""
    status = 0
    with trio.open_signal_receiver(signal.SIGINT, signal.SIGTERM, signal.SIGHUP) as signals:
        async with trio.open_nursery() as nursery:

            async def watch() -> None:
                nonlocal status
                status = 128 + await anext(signals)
                nursery.cancel_scope.cancel()

            nursery.start_soon(watch)
            status = await args.command(args) or 0
            nursery.cancel_scope.cancel()
    return status


def _first(group: BaseException) -> BaseException:
    return _first(group.exceptions[0]) if isinstance(group, BaseExceptionGroup) else group


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line, and return its exit status."""
    args = _parser().parse_args(argv)
    warnings.showwarning = lambda message, *_, **__: complain("warning", str(message))
    try:
        return trio.run(_until_signalled, args)
    except* qsbx.Error as group:
        complain("error", str(_first(group)))
        status = int(args.failure)
    except* BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = 128 + signal.SIGPIPE
    return status

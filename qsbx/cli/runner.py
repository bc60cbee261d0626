"""Running one command, and reporting how it ended."""

import argparse
import os
import signal
import sys

import trio

import qsbx

from .._tasks import first_error
from .output import complain
from .parsing import stop_signals


async def _until_signalled(args: argparse.Namespace) -> int:
    """Run the command. A signal cancels it, and so lets it clean up."""
    status = 0
    with trio.open_signal_receiver(*stop_signals()) as signals:
        async with trio.open_nursery() as nursery:

            async def watch() -> None:
                nonlocal status
                number = await anext(signals)
                status = 0 if args.runs_until_stopped else 128 + number
                nursery.cancel_scope.cancel()

            nursery.start_soon(watch)
            status = await args.command(args) or 0
            nursery.cancel_scope.cancel()
    return status


def _explain(error: BaseException) -> str:
    if isinstance(error, OSError) and error.strerror:
        place = "" if error.filename is None else f"{os.fsdecode(error.filename)}: "
        return place + error.strerror
    return str(error)


def run_command(args: argparse.Namespace) -> int:
    """Return the command's exit status. An expected error is printed without a traceback."""
    try:
        status = trio.run(_until_signalled, args)
        sys.stdout.flush()
    except* SystemExit:  # A command found a fault in its arguments, and its parser has said so.
        status = 2
    except* BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = 128 + signal.SIGPIPE
    except* (qsbx.Error, OSError) as group:
        complain("error", _explain(first_error(group)))
        status = int(args.failure)
    return status

"""Other processes that own sandboxes."""

import contextlib
import subprocess
import sys
import textwrap
from pathlib import Path

import trio

_PROGRAM = """
import os, signal, sys, trio, qsbx
from tests.support import guests

async def main():
    async with qsbx.open_host() as host:
{body}

trio.run(main)
"""


def argv(body):
    """Return a command that runs `body` with an open `host` on $QSBX_HOME."""
    program = _PROGRAM.format(body=textwrap.indent(textwrap.dedent(body), " " * 8))
    root = str(Path(__file__).parents[2])
    return [
        sys.executable,
        "-Wignore",
        "-c",
        f"import sys; sys.path.insert(0, {root!r})\n{program}",
    ]


@contextlib.asynccontextmanager
async def running(body):
    """Run `body`, then yield its process, whose host stays open until its stdin closes."""
    wait = "\nprint('ready', flush=True)\nawait trio.to_thread.run_sync(sys.stdin.read)"
    process = await trio.lowlevel.open_process(
        argv(textwrap.dedent(body) + wait), stdin=subprocess.PIPE, stdout=subprocess.PIPE
    )
    async with process.stdin, process.stdout:
        try:
            assert (await process.stdout.receive_some()).startswith(b"ready")
            yield process
        finally:
            with trio.CancelScope(shield=True):
                await process.stdin.aclose()
                await process.wait()


async def kill(process):
    process.kill()
    await process.wait()

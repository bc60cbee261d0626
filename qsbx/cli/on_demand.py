"""The server that a command starts for its home when none is running."""

import contextlib
import fcntl
import logging
import logging.handlers
import os
import signal
import subprocess
import sys
import warnings
from collections.abc import AsyncIterator
from pathlib import Path

import trio

import qsbx

from .. import _linux
from .server_settings import (
    PID_FILE,
    digest,
    environment,
    home_path,
    ignored_settings,
    read_pid_file,
)

QSBX = (sys.executable, "-P", "-m", "qsbx")  # -P: never a `qsbx` in the current folder.
ALREADY_SERVED = 3  # Its exit status if another server has the home.
UNUSED_SECONDS = 60

_START_SECONDS = 120  # The last server may still be putting its sandboxes to sleep.
_RETRY_SECONDS = 0.2
_POLL_SECONDS = 5
_MAX_LOG = 1 << 20
_LOG_FILE = "server.log"  # In the home.


@contextlib.asynccontextmanager
async def connect(home: str | None, proxy: str | None) -> AsyncIterator[qsbx.Host]:
    """Connect to the home's server, starting one if there is none."""
    path, deadline = home_path(home), trio.current_time() + _START_SECONDS
    async with contextlib.AsyncExitStack() as stack:
        while True:
            try:
                host = await stack.enter_async_context(qsbx.connect(qsbx.local_url(home)))
                break
            except qsbx.HostUnreachable:
                if trio.current_time() > deadline:
                    raise
            with trio.move_on_at(deadline):
                await _start(path, proxy)
        for name in ignored_settings(path, proxy):
            warnings.warn(
                f"the home's server was started with another {name}, or none, and keeps to that; "
                f"after `qsbx serve --stop`, the next one takes this {name}",
                stacklevel=1,
            )
        yield host


async def _start(home: Path, proxy: str | None) -> None:
    """Return when a new server listens, or has found that another has the home."""
    process = await trio.lowlevel.open_process(
        [*QSBX, "--home", str(home), "serve", "--on-demand"],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        cwd="/",
        env={**environment(), "QSBX_PROXY": proxy or ""},  # No flag: it may hold a password.
        start_new_session=True,
    )
    assert process.stdout is not None
    async with process.stdout:
        output = b"".join([data async for data in process.stdout]).decode(errors="replace")
    if output.endswith("ready\n"):
        sys.stderr.write(qsbx.printable(output.removesuffix("ready\n")))  # Its warnings.
        return
    if await process.wait() != ALREADY_SERVED:
        message = output.strip().removeprefix("qsbx: error: ") or "it ended without a word"
        raise qsbx.HostUnreachable(f"cannot start the home's server: {message}")
    await trio.sleep(_RETRY_SECONDS)


def detach(home: Path, proxy: str | None) -> None:
    """In the new server, once it listens: write the pid file, and log to a file, not the pipe."""
    temporary = home / f"{PID_FILE}.new"
    pid_file = os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
    fcntl.flock(pid_file, fcntl.LOCK_EX)  # Held until this process ends, so the pid is not stale.
    os.write(pid_file, f"{os.getpid()}\n{digest(proxy)}\n".encode())
    temporary.rename(home / PID_FILE)

    log = logging.handlers.RotatingFileHandler(home / _LOG_FILE, "a", _MAX_LOG, 1)
    logging.basicConfig(handlers=[log], format="%(asctime)s %(levelname)s %(message)s", force=True)
    warnings.showwarning = lambda message, *_, **__: logging.warning("%s", message)
    with contextlib.suppress(BrokenPipeError):  # The command may have been interrupted.
        os.write(1, b"ready\n")
    with open(log.baseFilename, "ab") as file:
        for fd in (1, 2):
            os.dup2(file.fileno(), fd)


async def wait_until_unneeded(server: qsbx.Server, home: Path) -> None:
    """Return when the server has long been unused, or its home has been removed."""

    async def unused() -> None:
        await server.wait_unused(UNUSED_SECONDS)
        nursery.cancel_scope.cancel()

    async with trio.open_nursery() as nursery:
        nursery.start_soon(unused)
        while (pid_file := read_pid_file(home)) and pid_file[0] == os.getpid():
            await trio.sleep(_POLL_SECONDS)
        nursery.cancel_scope.cancel()


async def stop(home: Path) -> bool:
    """End the home's server if a command started it, and return whether there was one."""
    if (pid_file := read_pid_file(home)) is None:
        return False
    with (
        contextlib.suppress(ProcessLookupError),
        _linux.closing(_linux.pidfd_open(pid_file[0])) as process,
    ):
        if read_pid_file(home) == pid_file:  # So the pid had not passed to another process.
            _linux.pidfd_send_signal(process, signal.SIGTERM)
            await trio.lowlevel.wait_readable(process)
    return True

"""The server that a command starts for its home when none is running."""

import contextlib
import fcntl
import hashlib
import logging
import logging.handlers
import os
import signal
import subprocess
import sys
import warnings
from collections.abc import AsyncIterator, Iterator
from pathlib import Path

import trio

import qsbx

from .. import _linux

QSBX = (sys.executable, "-P", "-m", "qsbx")  # -P: never a `qsbx` in the current folder.
ALREADY_SERVED = 3  # Its exit status if another server has the home.
UNUSED_SECONDS = 60

_START_SECONDS = 120  # The last server may still be putting its sandboxes to sleep.
_RETRY_SECONDS = 0.2
_POLL_SECONDS = 5
_MAX_LOG = 1 << 20
_PID_FILE, _LOG_FILE = "server.pid", "server.log"  # In the home.

# The server long outlives its command, so of that command's variables it gets only these.
_SETTINGS = ("QSBX_BRIDGES", "QSBX_CGROUP", "QSBX_DEBIAN_MIRROR", "QSBX_QEMU", "QSBX_SYSLOG")
_PATHS = (
    *("PATH", "HOME", "TMPDIR", "LD_LIBRARY_PATH", "SSL_CERT_FILE", "SSL_CERT_DIR", "OPENSSL_CONF"),
    *("PYTHONPATH", "PYTHONHOME", "PYTHONUSERBASE", "QSBX_CGROUP"),
)
_KEPT = (
    *(*_SETTINGS, *_PATHS, "QSBX_CONFINEMENT", "LANG", "TZ", "PYTHONNOUSERSITE", "PYTHONUTF8"),
    *("http_proxy", "https_proxy", "no_proxy"),  # For apt, when an image is built.
)


def home_path(home: str | None) -> Path:
    return Path(qsbx.local_url(home).removeprefix("unix://")).parent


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
        for name in _ignored_settings(path, proxy):
            warnings.warn(
                f"the home's server was started with another {name}, or none, and keeps to that; "
                f"after `qsbx serve --stop`, the next one takes this {name}",
                stacklevel=1,
            )
        yield host


def _environment() -> dict[str, str]:
    """Return the variables for a server, whose working folder is not this command's."""
    env = {n: value for n, value in os.environ.items() if n in _KEPT or n.startswith("LC_")}
    for name in filter(env.get, _PATHS):
        env[name] = os.pathsep.join(map(os.path.abspath, env[name].split(os.pathsep)))
    if "/" in env.get("QSBX_QEMU", ""):
        env["QSBX_QEMU"] = os.path.abspath(env["QSBX_QEMU"])
    return env


def _ignored_settings(home: Path, proxy: str | None) -> Iterator[str]:
    """Name this command's settings that the server of an earlier command does not have."""
    if (pid_file := _read_pid_file(home)) is None:
        return
    if proxy and pid_file[1] != _digest(proxy):
        yield "proxy"
    try:
        entries = os.fsdecode(Path(f"/proc/{pid_file[0]}/environ").read_bytes()).split("\0")
    except OSError:
        return
    ours, theirs = _environment(), dict(entry.partition("=")[::2] for entry in entries)
    yield from (name for name in _SETTINGS if ours.get(name) and ours[name] != theirs.get(name))
    # An unset variable means auto, which a server with confinement off does not provide.
    wanted, given = (e.get("QSBX_CONFINEMENT", "").strip().lower() for e in (ours, theirs))
    if (wanted or "auto") != (given or "auto") and (wanted or given == "off"):
        yield "QSBX_CONFINEMENT"


async def _start(home: Path, proxy: str | None) -> None:
    """Return when a new server listens, or has found that another has the home."""
    process = await trio.lowlevel.open_process(
        [*QSBX, "--home", str(home), "serve", "--on-demand"],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        cwd="/",
        env={**_environment(), "QSBX_PROXY": proxy or ""},  # No flag: it may hold a password.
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
    temporary = home / f"{_PID_FILE}.new"
    pid_file = os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
    fcntl.flock(pid_file, fcntl.LOCK_EX)  # Held until this process ends, so the pid is not stale.
    os.write(pid_file, f"{os.getpid()}\n{_digest(proxy)}\n".encode())
    temporary.rename(home / _PID_FILE)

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
        while (pid_file := _read_pid_file(home)) and pid_file[0] == os.getpid():
            await trio.sleep(_POLL_SECONDS)
        nursery.cancel_scope.cancel()


async def stop(home: Path) -> bool:
    """End the home's server if a command started it, and return whether there was one."""
    if (pid_file := _read_pid_file(home)) is None:
        return False
    with (
        contextlib.suppress(ProcessLookupError),
        _linux.closing(_linux.pidfd_open(pid_file[0])) as process,
    ):
        if _read_pid_file(home) == pid_file:  # So the pid had not passed to another process.
            _linux.pidfd_send_signal(process, signal.SIGTERM)
            await trio.lowlevel.wait_readable(process)
    return True


def _read_pid_file(home: Path) -> tuple[int, str] | None:
    """Return the pid and the proxy's digest of a running server that a command started."""
    with contextlib.suppress(FileNotFoundError, NotADirectoryError), open(home / _PID_FILE) as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            pid, proxy = file.read().split()
            return int(pid), proxy
    return None


def _digest(proxy: str | None) -> str:
    return hashlib.sha256(os.fsencode(proxy or "")).hexdigest()

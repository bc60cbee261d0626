"""What an on-demand server keeps of its command's settings, and how a later command finds out."""

import contextlib
import fcntl
import hashlib
import os
from collections.abc import Iterator
from pathlib import Path

import qsbx

PID_FILE = "server.pid"  # In the home.

# The server long outlives its command, so of that command's variables it gets only these.
_SETTINGS = (
    *("QSBX_BRIDGES", "QSBX_CGROUP", "QSBX_DEBIAN_MIRROR", "QSBX_QEMU", "QSBX_STORE"),
    "QSBX_SYSLOG",
)
_PATHS = (
    *("PATH", "HOME", "TMPDIR", "LD_LIBRARY_PATH", "SSL_CERT_FILE", "SSL_CERT_DIR", "OPENSSL_CONF"),
    *("PYTHONPATH", "PYTHONHOME", "PYTHONUSERBASE", "QSBX_CGROUP", "AWS_CA_BUNDLE"),
)
_KEPT = (
    *(*_SETTINGS, *_PATHS, "QSBX_CONFINEMENT", "LANG", "TZ", "PYTHONNOUSERSITE", "PYTHONUTF8"),
    *("http_proxy", "https_proxy", "no_proxy"),  # For apt, when an image is built.
)


def home_path(home: str | None) -> Path:
    return Path(qsbx.local_url(home).removeprefix("unix://")).parent


def environment() -> dict[str, str]:
    """Return the variables for a server, whose working folder is not this command's."""
    families = ("LC_", "AWS_") if os.environ.get("QSBX_STORE") else ("LC_",)
    env = {n: value for n, value in os.environ.items() if n in _KEPT or n.startswith(families)}
    for name in filter(env.get, _PATHS):
        env[name] = os.pathsep.join(map(os.path.abspath, env[name].split(os.pathsep)))
    if "/" in env.get("QSBX_QEMU", ""):
        env["QSBX_QEMU"] = os.path.abspath(env["QSBX_QEMU"])
    return env


def ignored_settings(home: Path, proxy: str | None) -> Iterator[str]:
    """Name this command's settings that the server of an earlier command does not have."""
    if (pid_file := read_pid_file(home)) is None:
        return
    if proxy and pid_file[1] != digest(proxy):
        yield "proxy"
    try:
        entries = os.fsdecode(Path(f"/proc/{pid_file[0]}/environ").read_bytes()).split("\0")
    except OSError:
        return
    ours, theirs = environment(), dict(entry.partition("=")[::2] for entry in entries)
    yield from (name for name in _SETTINGS if ours.get(name) and ours[name] != theirs.get(name))
    # An unset variable means auto, which a server with confinement off does not provide.
    wanted, given = (e.get("QSBX_CONFINEMENT", "").strip().lower() for e in (ours, theirs))
    if (wanted or "auto") != (given or "auto") and (wanted or given == "off"):
        yield "QSBX_CONFINEMENT"


def read_pid_file(home: Path) -> tuple[int, str] | None:
    """Return the pid and the proxy's digest of a running server that a command started."""
    with contextlib.suppress(FileNotFoundError, NotADirectoryError), open(home / PID_FILE) as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            pid, proxy = file.read().split()
            return int(pid), proxy
    return None


def digest(proxy: str | None) -> str:
    return hashlib.sha256(os.fsencode(proxy or "")).hexdigest()

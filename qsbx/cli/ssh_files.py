"""What the SSH gateway keeps in ~/.ssh: its settings, the user's key, and the guests' keys."""

import fcntl
import os
import re
import shlex
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

import trio

import qsbx

from .._linux import closing
from .._text import without_bom

SUFFIX = ".qsbx"
KEY = "id_ed25519"

_MAX_PINNED = 1000  # ssh reads a host key just after it is written, so old ones can go.


def settings(folder: Path, proxy_command: Sequence[str]) -> str:
    """Return the `Host` block. ssh adds the host's name to `proxy_command`."""
    for text in (str(folder), *proxy_command):
        if not text.isprintable() or (text == str(folder) and re.search(r'["\\*?\[]|\$\{', text)):
            raise qsbx.InvalidOption(f"{text!r} has a character that ssh's settings cannot hold")
    escaped = Path(str(folder).replace("%", "%%"))
    return f"""\
# Written by `qsbx ssh-config`.
# A name with a quote or a backslash is left out, since ssh puts the name in a shell command.
Host *{SUFFIX} "!*'*" "!*\\\\*"
    ProxyCommand {shlex.join(proxy_command).replace("%", "%%")} -- '%n'
    User agent
    IdentityFile "{escaped / KEY}"
    IdentitiesOnly yes
    UserKnownHostsFile "{escaped / "known_hosts"}"
    GlobalKnownHostsFile /dev/null
    StrictHostKeyChecking yes
    HostKeyAlgorithms ssh-ed25519
    UpdateHostKeys no
    CheckHostIP no
    CanonicalizeHostname no
    ServerAliveInterval 0
    ForwardAgent no
    ForwardX11 no
    PasswordAuthentication no
    KbdInteractiveAuthentication no
"""


def replace(path: Path, data: bytes) -> None:
    """Change a file in one step, keeping its mode and any link that leads to it."""
    path = Path(os.path.realpath(path))
    fd, temporary = tempfile.mkstemp(prefix=f".{path.name}.", dir=path.parent)
    try:
        with open(fd, "wb") as file:
            file.write(data)
            if path.exists():
                os.fchmod(fd, path.stat().st_mode & 0o777)
            file.flush()
            if path.name != "known_hosts":  # Every connection rewrites that, so it must be quick.
                os.fsync(fd)
        os.replace(temporary, path)
    except BaseException:
        os.unlink(temporary)
        raise


def include(config: Path, included: Path, *, wanted: bool) -> None:
    """Add or remove the one line. It goes first: there it is in no `Host` block, and wins."""
    literal = os.fsencode(f'Include "{included}"')
    # Newer OpenSSH expands "%" here, and older does not take "%%". Both match it with a pattern.
    line = literal.replace(b"%", b"[$-&]")
    before = config.read_bytes() if config.exists() else b""
    lines = without_bom(before).splitlines(keepends=True)
    others = [each for each in lines if each.strip() not in (line, literal)]
    after = b"".join([line + b"\n"] * wanted + others)
    if after != before:
        replace(config, after)


async def ensure_key(folder: Path) -> None:
    key, public = folder / KEY, folder / f"{KEY}.pub"
    if key.exists() and public.exists():
        return
    action = ["-y"] if key.exists() else ["-q", "-t", "ed25519", "-N", "", "-C", "qsbx"]
    try:
        done = await trio.run_process(
            ["ssh-keygen", *action, "-f", key], capture_stdout=True, capture_stderr=True
        )
    except FileNotFoundError:
        hint = "sudo apt-get install openssh-client"
        raise qsbx.NotFound("ssh-keygen is not on the PATH", hint=hint) from None
    except subprocess.CalledProcessError as error:
        raise qsbx.Error(f"cannot make {key}", stderr=os.fsdecode(error.stderr)) from None
    if action == ["-y"]:
        replace(public, done.stdout)


def own_key(folder: Path) -> str:
    try:
        return (folder / f"{KEY}.pub").read_text()
    except FileNotFoundError:
        raise qsbx.NotFound(f"{folder} has no key", hint="run `qsbx ssh-config`") from None


def pin(folder: Path, host: str, key: str) -> None:
    """Make `key` the only one that ssh takes from `host`."""
    path, start = folder / "known_hosts", f"{host.lower()} "
    with closing(os.open(folder, os.O_RDONLY)) as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        lines = path.read_text(errors="replace").splitlines() if path.exists() else []
        kept = [line for line in lines if not line.startswith(start)][1 - _MAX_PINNED :]
        replace(path, "".join(f"{line}\n" for line in (*kept, start + key)).encode())

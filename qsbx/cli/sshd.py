"""Starting sshd in a guest for one connection, and learning its host key on the way."""

import os
import re
from collections.abc import Iterable
from importlib import resources

import trio

import qsbx

JOB_PREFIX = "ssh-"

_HOST_KEY = re.compile(rb"(ssh-ed25519 [A-Za-z0-9+/]{68})(?: .*)?")
_MAX_KEY_LINE = 1024
_STDERR_SECONDS = 5


async def start(sb: qsbx.Sandbox, keys: Iterable[str]) -> qsbx.Process:
    """Start one that admits exactly these public keys. Call `read_host_key` next."""
    name = JOB_PREFIX + os.urandom(4).hex()
    script = (resources.files(__package__) / "sshd.sh").read_text()
    authorized = "\n".join(" ".join(key.split()[:2]) for key in keys)  # Without comments.
    return await sb.spawn(
        # Passed in a variable, so that the audit log and `ps` show one short, recognisable line.
        ["/bin/sh", "-c", 'eval "$QSBX_SSHD"', "ssh-gateway", name],
        name=name,
        user="root",
        env={"QSBX_SSHD": script, "QSBX_SSH_KEYS": authorized},
    )


async def read_host_key(sb: qsbx.Sandbox, sshd: qsbx.Process) -> tuple[str, bytes]:
    """Return the guest's host key, and what sshd has sent after it."""
    output = b""
    while b"\n" not in output and len(output) < _MAX_KEY_LINE:
        if not (data := await sshd.stdout.receive_some()):
            break
        output += data
    line, _, rest = output.partition(b"\n")
    if match := _HOST_KEY.fullmatch(line):
        return match[1].decode(), rest
    raise qsbx.Error(f"cannot start SSH in {sb.name}", stderr=await read_stderr(sshd))


async def read_stderr(sshd: qsbx.Process) -> str:
    with trio.move_on_after(_STDERR_SECONDS):
        return (await sshd.read(stream="stderr")).data[-2000:].decode(errors="replace")
    return ""

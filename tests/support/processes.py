"""Looking at the host's processes and descriptors."""

import contextlib
import os
import re
from pathlib import Path

import trio


def vms_in(folder):
    """Return the pids of the QEMU processes that run in or under `folder`."""
    return [pid for pid in _pids() if b"\0-name\0qsbx-vm\0" in _read(pid) and _runs_in(pid, folder)]


def watchdogs_in(folder):
    """Return the pids of the watchdogs of VMs in or under `folder`."""
    return [pid for pid in _pids() if b"watchdog.py\0" in _read(pid) and _has_open(pid, folder)]


def is_alive(pid):
    return bool(_read(pid))


def descriptors():
    return len(os.listdir("/proc/self/fd"))


async def eventually(condition, seconds=60):
    """Wait for `condition`, which may be async, to be true, and return its value."""
    with trio.fail_after(seconds):
        while True:
            value = condition()
            if value := (await value if hasattr(value, "__await__") else value):
                return value
            await trio.sleep(0.05)


def _pids():
    return [int(name) for name in os.listdir("/proc") if name.isdecimal()]


def _read(pid):
    try:
        return Path(f"/proc/{pid}/cmdline").read_bytes()
    except OSError:
        return b""


def _runs_in(pid, folder):
    """A QEMU in namespaces shows its folder only by what is mounted for it."""
    ours = _mounts("self")
    for device, source, place in _mounts(pid):
        if place == Path("/vm/tunnels"):
            return any(
                (at / source.relative_to(root)).is_relative_to(folder)
                for same, root, at in ours
                if same == device and source.is_relative_to(root)
            )
    return _inside(pid, folder, "cwd")


def _mounts(pid):
    try:
        lines = Path(f"/proc/{pid}/mountinfo").read_bytes().splitlines()
    except OSError:
        return []
    rows = [os.fsdecode(line).split(" ") for line in lines]

    def path(text):
        return Path(re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), text))

    return [(row[2], path(row[3]), path(row[4])) for row in rows]


def _inside(pid, folder, link):
    with contextlib.suppress(OSError):
        return Path(os.readlink(f"/proc/{pid}/{link}")).is_relative_to(folder)
    return False


def _has_open(pid, folder):
    with contextlib.suppress(OSError):
        return any(_inside(pid, folder, f"fd/{fd}") for fd in os.listdir(f"/proc/{pid}/fd"))
    return False

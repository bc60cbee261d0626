"""Looking at the host's processes and descriptors."""

import contextlib
import os
from pathlib import Path

import trio


def vms_in(folder):
    """Return the pids of the QEMU processes that run in or under `folder`."""
    return [pid for pid in _pids() if b"\0-name\0qsbx-vm\0" in _read(pid) and _inside(pid, folder)]


def keepers_in(folder):
    """Return the pids of the keepers of VMs in or under `folder`."""
    return [pid for pid in _pids() if b"keeper.py\0" in _read(pid) and _has_open(pid, folder)]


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


def _inside(pid, folder, link="cwd"):
    with contextlib.suppress(OSError):
        return Path(os.readlink(f"/proc/{pid}/{link}")).is_relative_to(folder)
    return False


def _has_open(pid, folder):
    with contextlib.suppress(OSError):
        return any(_inside(pid, folder, f"fd/{fd}") for fd in os.listdir(f"/proc/{pid}/fd"))
    return False

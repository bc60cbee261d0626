"""Looking at the host's processes and descriptors."""

import contextlib
import gc
import os
import re
from pathlib import Path

import trio

from qsbx._machine.standbys import Standbys


def vms_in(folder):
    """Return the pids of the QEMU processes in or under `folder` that have a guest."""
    return [pid for pid, at in _qemus() if at.is_relative_to(folder) and not _is_standby(at)]


def standbys_in(folder):
    """Return the pids of the QEMU processes that wait there for a guest."""
    return [pid for pid, at in _qemus() if at.is_relative_to(folder) and _is_standby(at)]


def watchdogs_in(folder):
    """Return the pids of the watchdogs of guests in or under `folder`."""
    return [pid for pid, at in _watchdogs() if at.is_relative_to(folder) and not _is_standby(at)]


def all_in(folder):
    """Return the pids of all QEMUs and watchdogs in or under `folder`."""
    return [pid for pid, at in (*_qemus(), *_watchdogs()) if at.is_relative_to(folder)]


def base_of(pid):
    """Return the inode of the base that a QEMU has mapped."""
    with contextlib.suppress(OSError):
        return os.stat(f"/proc/{pid}/fd/0").st_ino
    return None


def describe(pid):
    """For a failure's report: where a process is, and whether it is only slow to die."""
    with contextlib.suppress(OSError):
        status = Path(f"/proc/{pid}/status").read_text()
        return _workdir(pid), re.findall(r"(?m)^(?:Name|State|PPid|ShdPnd):\s*(.*)", status)
    return "gone by now"


def is_alive(pid):
    return bool(_read(pid))


def children(parent="self"):
    """Return the pids of a process's children, zombies too."""
    pids = set()
    for listing in Path(f"/proc/{parent}/task").glob("*/children"):
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # Its thread has ended.
            pids |= {int(pid) for pid in listing.read_text().split()}
    return pids


def descriptors():
    return len(os.listdir("/proc/self/fd"))


async def end_standbys():
    """End those of this process's hosts, which come and go in the way of any count."""
    for each in gc.get_objects():
        if type(each) is Standbys:
            await each.end_all()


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


def _qemus():
    return [(pid, _workdir(pid)) for pid in _pids() if b"\0-name\0qsbx-vm\0" in _read(pid)]


def _watchdogs():
    return [(pid, _cwd(pid)) for pid in _pids() if b"watchdog.py\0" in _read(pid)]


def _is_standby(workdir):
    """A staging folder with no disk in it."""
    is_staged = len(workdir.parts) > 4 and workdir.parts[-4] == "owners"
    return is_staged and not list(workdir.parent.glob("layer-*"))


def _workdir(pid):
    """A QEMU in namespaces shows its folder only by what is mounted for it."""
    for device, source, place in _mounts(pid):
        if place == Path("/vm/tunnels"):
            found = [
                at / source.relative_to(root)
                for same, root, at in _mounts("self")
                if same == device and source.is_relative_to(root)
            ]
            return next((path for path in found if path.exists()), found[0] if found else place)
    return _cwd(pid)


def _mounts(pid):
    try:
        lines = Path(f"/proc/{pid}/mountinfo").read_bytes().splitlines()
    except OSError:
        return []
    rows = [os.fsdecode(line).split(" ") for line in lines]

    def path(text):
        return Path(re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), text))

    return [(row[2], path(row[3]), path(row[4])) for row in rows]


def _cwd(pid):
    with contextlib.suppress(OSError):
        return Path(os.readlink(f"/proc/{pid}/cwd"))
    return Path("/")


def changed_ram(pid):
    """Return the bytes of a clone's RAM that are its own. An emulator's translations are not."""
    mappings = re.split(r"\n(?=[0-9a-f]+-)", Path(f"/proc/{pid}/smaps").read_text())
    of_base = "".join(each for each in mappings if "/memory-" in each.partition("\n")[0])
    return sum(int(n) << 10 for n in re.findall(r"\n(?:Anonymous|Swap): +(\d+)", of_base))

"""A cgroup for each QEMU, under one that has been delegated to qsbx. All calls block."""

import contextlib
import functools
import os
import re
import subprocess
from collections.abc import Iterator
from pathlib import Path

_SPARE_CPUS = 1  # For its devices.
_OVERHEAD = 1 << 30  # Beyond the guest's memory: QEMU's own, and the host's cache of its disks.
_SPARE_THREADS = 512  # QEMU's pools of threads for I/O have up to 64 each.
_CONTROLLERS = ("cpu", "memory", "pids")
_PERIOD = 100_000
_PREFIX = "qsbx-vm-"
_UNITS = (".scope", ".service", ".slice")


def delegated() -> Path | None:
    """Return the cgroup above this process's, if systemd has handed it over.

    What is above one of systemd's units is not for qsbx. If it is marked as delegated, as it is
    above a terminal's scope, then that is to the user's own systemd.
    """
    with contextlib.suppress(OSError):
        if len(groups := _own_and_above()) > 1 and not groups[0].name.endswith(_UNITS):
            return groups[1] if os.getxattr(groups[1], "user.delegate") == b"1" else None
    return None


def memory_limits() -> Iterator[tuple[int, int]]:
    """Yield each limit on this process's memory, with how much of it is free or only cache."""
    for group in _own_and_above():
        with contextlib.suppress(OSError, ValueError):  # It has no limit.
            limit = int((group / "memory.max").read_text())
            used = int((group / "memory.current").read_text())
            cache = re.findall(r"active_file (\d+)", (group / "memory.stat").read_text())
            yield limit, limit - used + sum(map(int, cache))


def _own_and_above() -> list[Path]:
    if (mount := _mount()) is None or not (own := _group_of("self")):
        return []
    group = Path(mount + own)
    return [each for each in (group, *group.parents) if each.is_relative_to(mount)]


@functools.cache
def _mount() -> str | None:
    found = re.search(r" / (\S+) .* - cgroup2 ", _read("/proc/self/mountinfo"))
    return found[1] if found else None


def prepare(parent: Path) -> str | None:
    """Make `parent` ready and remove what ended QEMUs left in it, or return why it is no use."""
    try:
        offered = (parent / "cgroup.controllers").read_text().split()
    except OSError:
        return f"{parent} is not a cgroup of version 2"
    if missing := [name for name in _CONTROLLERS if name not in offered]:
        return f"{parent} has not been given the controllers {', '.join(missing)}"
    try:
        (parent / "cgroup.subtree_control").write_text(" ".join(f"+{c}" for c in _CONTROLLERS))
    except OSError as error:
        return f"{parent} must be this user's and have no process of its own: {error.strerror}"
    for group in parent.glob(f"{_PREFIX}*"):
        if not os.path.exists(f"/proc/{group.name.removeprefix(_PREFIX)}"):
            _remove(group)
    return _try_move(parent)


def _try_move(parent: Path) -> str | None:
    """A move also needs the right to write to the cgroup above both of its ends."""
    with subprocess.Popen(["/bin/cat"], stdin=subprocess.PIPE, env={}) as child:
        try:
            enter(parent, child.pid, 1, 0)
        except OSError as error:
            return f"no process can be moved from this one's cgroup to {parent}: {error.strerror}"
        finally:
            child.kill()
            child.wait()
            leave(parent, child.pid)
    return None


def enter(parent: Path, pid: int, cpus: int, memory: int) -> None:
    """Hold a QEMU to its guest's size, and a little more."""
    group = parent / f"{_PREFIX}{pid}"
    group.mkdir(exist_ok=True)
    (group / "cpu.max").write_text(f"{(cpus + _SPARE_CPUS) * _PERIOD} {_PERIOD}")
    (group / "memory.max").write_text(str(memory + _OVERHEAD))
    (group / "pids.max").write_text(str(cpus + _SPARE_THREADS))
    (group / "cgroup.procs").write_text(str(pid))


def holds(pid: int) -> bool:
    return _group_of(pid).endswith(f"/{_PREFIX}{pid}")


def leave(parent: Path, pid: int) -> None:
    """Remove the cgroup of a QEMU that has ended."""
    _remove(parent / f"{_PREFIX}{pid}")


def _remove(group: Path) -> None:
    with contextlib.suppress(OSError):
        group.rmdir()


def _group_of(process: int | str) -> str:
    found = re.search(r"^0::(.*)", _read(f"/proc/{process}/cgroup"), re.MULTILINE)
    return found[1] if found else ""


def _read(path: str) -> str:
    return os.fsdecode(Path(path).read_bytes())  # The paths in it may be any bytes.

"""A cgroup for each command, under a parent whose limits reserve memory for the agent."""

import contextlib
import itertools
import os
from collections import deque

from .loop import Loop

_ROOT = "/sys/fs/cgroup"
_WORK = f"{_ROOT}/qsbx-work"
_HEADROOM = 24 << 20  # For the agent's threads and messages, and the kernel's own needs.
_MAX_SPARE = 8
_WEIGHT, _LOW_WEIGHT = 10000, 25  # Commands have 100 between them.
_LOW_SECONDS = 0.2


def write(path: str, value: object) -> None:
    fd = os.open(path, os.O_WRONLY)
    try:
        os.write(fd, str(value).encode())
    finally:
        os.close(fd)


def read(path: str, limit: int = 1 << 16) -> bytes:
    fd = os.open(path, os.O_RDONLY)
    try:
        return os.read(fd, limit)
    finally:
        os.close(fd)


def field(text: bytes, name: bytes) -> int:
    words = text.split()
    return int(words[words.index(name) + 1])


def memory() -> tuple[int, int]:
    """Return the guest's total and available memory, in bytes."""
    meminfo = read("/proc/meminfo")
    return field(meminfo, b"MemTotal:") << 10, field(meminfo, b"MemAvailable:") << 10


class Priority:
    """The agent goes before any command, so that it always answers. But bulk work must not."""

    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._is_low = self._is_renewed = False

    def give_way(self) -> None:
        """Let commands go first for a moment."""
        self._is_renewed = self._is_low
        if not self._is_low:
            self._set(low=True)

    def _set(self, *, low: bool) -> None:
        if low != self._is_low:
            with contextlib.suppress(OSError):
                write(f"{_ROOT}/qsbx-agent/cpu.weight", _LOW_WEIGHT if low else _WEIGHT)
        self._is_low = low
        if low:
            self._loop.later(_LOW_SECONDS, self._review)

    def _review(self) -> None:
        low, self._is_renewed = self._is_renewed, False
        self._set(low=low)


class Cgroup:
    def __init__(self, parent: int, number: int, max_processes: int) -> None:
        path = f"{_WORK}/{number}"
        os.mkdir(path)
        write(f"{path}/pids.max", max_processes)
        self.path = path
        self._parent = parent
        self.killed = False
        self._oom_kills = self._refused_forks = 0

    def open(self) -> int:
        """Return a descriptor of the cgroup's folder. Any thread may do this."""
        return os.open(os.path.basename(self.path), os.O_RDONLY, dir_fd=self._parent)

    def count(self) -> int:
        """Return how many tasks are in it, counting those that are dead but not yet reaped."""
        return int(read(f"{self.path}/pids.current"))

    def add(self, pid: int) -> None:
        write(f"{self.path}/cgroup.procs", pid)

    def kill(self) -> None:
        self.killed = True
        write(f"{self.path}/cgroup.kill", 1)

    def limits_hit(self) -> tuple[bool, bool]:
        """Return whether the memory limit and the process limit were hit since the last call."""
        oom_kills = field(read(f"{self.path}/memory.events"), b"oom_kill")
        refused_forks = field(read(f"{self.path}/pids.events"), b"max")
        hit = (oom_kills > self._oom_kills, refused_forks > self._refused_forks)
        self._oom_kills, self._refused_forks = oom_kills, refused_forks
        return hit


class Cgroups:
    """Hands out cgroups, and reuses the empty ones, since making one costs more than a spawn."""

    def __init__(self) -> None:
        total, available = memory()
        self.output_budget = min(total // 32, 256 << 20)
        self.max_processes = min(total >> 20, 16384)
        self._numbers = itertools.count()
        self._spare: list[Cgroup] = []
        self._lingering: deque[Cgroup] = deque()

        write("/proc/sys/kernel/threads-max", 8 * self.max_processes + 1024)
        write("/proc/sys/kernel/pid_max", 1 << 22)
        write("/proc/sys/vm/compaction_proactiveness", 0)  # It would use CPU when idle.
        write(f"{_ROOT}/cgroup.subtree_control", "+cpu +memory +pids")
        os.mkdir(f"{_ROOT}/qsbx-agent")
        # No stronger protection, since the page cache of every transfer is charged to the agent.
        write(f"{_ROOT}/qsbx-agent/memory.low", self.output_budget + _HEADROOM)
        write(f"{_ROOT}/qsbx-agent/cpu.weight", _WEIGHT)
        write(f"{_ROOT}/qsbx-agent/cgroup.procs", 0)
        os.mkdir(_WORK)
        self._work = os.open(_WORK, os.O_RDONLY)
        write(f"{_WORK}/memory.max", available - self.output_budget - _HEADROOM)
        write(f"{_WORK}/pids.max", 4 * self.max_processes)
        write(f"{_WORK}/cgroup.subtree_control", "+cpu +memory +pids")

    def take(self) -> Cgroup:
        if self._spare:
            return self._spare.pop()
        return Cgroup(self._work, next(self._numbers), self.max_processes)

    def give_back(self, cgroup: Cgroup) -> bool:
        """Take back a cgroup, in which processes may live on. Return whether it will be reused."""
        # Never one that was killed: some kernels kill what is later cloned into it.
        if cgroup.count() == 0 and not cgroup.killed and len(self._spare) < _MAX_SPARE:
            self._spare.append(cgroup)
            return True
        self._lingering.appendleft(cgroup)
        for _ in range(min(3, len(self._lingering))):
            try:
                os.rmdir(self._lingering[0].path)
            except FileNotFoundError:
                pass
            except OSError:
                self._lingering.rotate(-1)
                continue
            self._lingering.popleft()
        return False

    def pids(self) -> list[int]:
        """Return every process that a command started."""
        found: list[int] = []
        for folder, _, _ in os.walk(_WORK):
            with contextlib.suppress(OSError):
                found += map(int, read(f"{folder}/cgroup.procs").split())
        return found

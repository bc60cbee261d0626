"""What a process's threads are waiting for, read from /proc."""

import contextlib
import math
import os
import re
import struct
import time
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from . import linux

# The system calls that make each kind of wait: their numbers on x86-64, and on aarch64.
_NUMBERS = {
    "read": ((0, 19, 43, 45, 47, 288), (63, 65, 202, 207, 212, 242)),
    "poll": ((7,), ()),
    "ppoll": ((271,), (73,)),
    "select": ((23, 270), (72,)),
    "epoll": ((232, 281), (22,)),
    "epoll_pwait2": ((441,), (441,)),
    "nanosleep": ((35,), (101,)),
    "clock_nanosleep": ((230,), (115,)),
    "futex": ((202,), (98,)),
    "sigtimedwait": ((128,), (137,)),
    "pause": ((34, 130), (133,)),
    "timed": ((219, 426), (128, 426)),
}
_COLUMN = ("x86_64", "aarch64").index(os.uname().machine)
_CALLS = {number: call for call, row in _NUMBERS.items() for number in row[_COLUMN]}
KERNEL_THREAD = 0x00200000  # Among the flags in /proc/PID/stat.
_FOR_EVER = 365 * 86400  # Seconds. `sleep infinity` and its like ask for more than this.
_MAX_WATCHED = 4096
_ABSOLUTE = 1
_SIGALRM_BIT = 1 << 13


class Wait(NamedTuple):
    """One thread, which goes on by itself within `seconds`, or when one of `files` is ready.

    `seconds` is 0 if it is not known, and files are named as the links in /proc/PID/fd name them.
    """

    call: str
    seconds: float = math.inf
    files: frozenset[str] = frozenset()


class Inspected:
    """One process. Whatever reads about it raises OSError once it has gone."""

    def __init__(self, proc: int, pid: int) -> None:
        self._proc = proc
        self.pid = pid

    def read(self, name: str, limit: int = 1 << 20, offset: int = 0) -> bytes:
        with self._open(name) as fd:
            data = b""
            while len(data) < limit and (
                more := os.pread(fd, min(limit - len(data), 1 << 16), offset + len(data))
            ):
                data += more
            return data

    def stat(self) -> tuple[bytes, list[bytes]]:
        """Return its name, and the fields that follow that in /proc/PID/stat."""
        name, _, rest = self.read("stat").partition(b"(")[2].rpartition(b")")
        return name, rest.split()

    def link(self, name: str) -> str:
        return os.readlink(f"{self.pid}/{name}", dir_fd=self._proc)

    def files(self, fds: Iterable[int | str] | None = None) -> frozenset[str]:
        """Return what some of its descriptors, or all, are open on."""
        found = set()
        for fd in self._list("fd") if fds is None else fds:
            with contextlib.suppress(FileNotFoundError):
                found.add(self.link(f"fd/{fd}"))
        return frozenset(found)

    def waits(self) -> Iterator[Wait]:
        for thread in self._list("task"):
            words = self.read(f"task/{thread}/syscall").split()
            if len(words) < 7:
                yield Wait("running", 0)
            else:
                yield self._wait(_CALLS.get(int(words[0]), ""), [int(w, 16) for w in words[1:7]])

    def _open(self, name: str) -> contextlib.AbstractContextManager[int]:
        return linux.closing(os.open(f"{self.pid}/{name}", os.O_RDONLY, dir_fd=self._proc))

    def _list(self, name: str) -> list[str]:
        with self._open(name) as fd:
            return os.listdir(fd)

    def _wait(self, call: str, args: list[int]) -> Wait:
        match call:
            case "read":
                return self._on_files(call, math.inf, [args[0]])
            case "poll" | "ppoll":
                table = self.read("mem", 8 * min(args[1], _MAX_WATCHED), args[0])
                seconds = _milliseconds(args[2]) if call == "poll" else self._span(args[2])
                return self._on_files(
                    call, seconds, [e[0] for e in struct.iter_unpack("i4x", table)]
                )
            case "select":
                count = min(args[0] & 0xFFFFFFFF, _MAX_WATCHED) if args[1] else 0
                bits = int.from_bytes(self.read("mem", (count + 7) // 8, args[1]), "little")
                fds = [fd for fd in range(count) if bits >> fd & 1]
                return self._on_files(call, self._span(args[4]), fds)
            case "epoll" | "epoll_pwait2":
                listed = re.findall(rb"^tfd: +(\d+)", self.read(f"fdinfo/{args[0]}"), re.MULTILINE)
                seconds = _milliseconds(args[3]) if call == "epoll" else self._span(args[3])
                return self._on_files(call, seconds, list(map(int, listed[:_MAX_WATCHED])))
            case "nanosleep":
                return Wait("sleep", self._span(args[0]))
            case "clock_nanosleep":
                since = time.clock_gettime(args[0]) if args[1] & _ABSOLUTE else 0
                return Wait("sleep", self._span(args[2], since))
            case "futex":
                return Wait(call, 0 if args[3] else math.inf)
            case "sigtimedwait" if args[2]:
                return Wait(call, self._span(args[2]))
            case "pause" | "sigtimedwait":
                return Wait(call, 0 if self._expects_alarm() else math.inf)
            case "timed":
                return Wait(call, 0)
        return Wait(call)

    def _on_files(self, call: str, seconds: float, fds: list[int]) -> Wait:
        files = self.files(fds)
        if "anon_inode:[timerfd]" in files:
            for fd in fds:
                if re.search(rb"it_value: \((?!0, 0)", self.read(f"fdinfo/{fd}")):
                    seconds = 0
        return Wait(call, seconds, files)

    def _span(self, address: int, since: float = 0) -> float:
        """Return the whole seconds of a timeout that is given by its address, or by 0 for none."""
        if not address:
            return math.inf
        seconds = int.from_bytes(self.read("mem", 8, address), "little") - since
        return math.inf if seconds > _FOR_EVER else max(0, seconds)

    def _expects_alarm(self) -> bool:
        """Whether it has a timer, or handles SIGALRM and has no child to wait for instead."""
        caught = re.search(rb"SigCgt:\t(\w+)", self.read("status"))
        handles = caught is not None and int(caught[1], 16) & _SIGALRM_BIT
        alone = not self.read(f"task/{self.pid}/children")
        return bool(self.read("timers") or (handles and alone))


def _milliseconds(argument: int) -> float:
    return math.inf if argument & 0x80000000 else (argument & 0xFFFFFFFF) / 1000

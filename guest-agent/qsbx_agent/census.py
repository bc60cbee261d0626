"""Listing the guest's processes for `peek`, which does not count as activity."""

import contextlib
import functools
import os
import time
from collections.abc import Callable

from . import users
from .calls import Call
from .system import System
from .waits import KERNEL_THREAD, Inspected
from .workers import Workers

_MAX_LISTED = 256  # Those with the most memory.
_MAX_COMMAND = 256
_TICKS, _PAGE = os.sysconf("SC_CLK_TCK"), os.sysconf("SC_PAGE_SIZE")


class Census:
    def __init__(
        self, workers: Workers, system: System, commands: Callable[[], list[dict[str, object]]]
    ) -> None:
        self._workers = workers
        self._system = system
        self._commands = commands
        self._proc = os.open("/proc", os.O_RDONLY)  # The image's own may be unmounted.

    def peek(self, call: Call) -> None:
        commands = self._commands()
        # On a worker, since reading about a process waits for its memory.
        self._workers.submit(
            lambda: {"commands": commands, "processes": self._processes()}, call.settle
        )

    def _processes(self) -> list[dict[str, object]]:
        began, found = time.thread_time(), []
        for pid in filter(str.isdecimal, os.listdir(self._proc)):
            with contextlib.suppress(OSError, IndexError):
                name, fields = Inspected(self._proc, int(pid)).stat()
                if not int(fields[6]) & KERNEL_THREAD:
                    found.append((int(fields[21]) * _PAGE, pid, name, fields))
        found.sort(reverse=True)
        listed: list[dict[str, object]] = []
        names = functools.cache(_user_name)
        for memory, pid, name, fields in found[:_MAX_LISTED]:
            with contextlib.suppress(OSError):
                cmdline = Inspected(self._proc, int(pid)).read("cmdline", _MAX_COMMAND)
                words = cmdline.replace(b"\0", b" ").strip()
                listed.append(
                    {
                        "pid": int(pid),
                        "user": names(os.stat(pid, dir_fd=self._proc).st_uid),
                        "cpu_seconds": (int(fields[11]) + int(fields[12])) / _TICKS,
                        "memory": memory,
                        "command": (words or name).decode(errors="replace"),
                    }
                )
        self._system.watching_seconds += time.thread_time() - began
        return listed


def _user_name(uid: int) -> str:
    return users.find(str(uid)).name.encode(errors="replace").decode()

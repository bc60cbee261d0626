"""Finding the processes that a sleep would delay, although they use no CPU now.

A process that waits only for input loses nothing by a sleep, since input wakes the sandbox. One
that waits on a timer does. But servers and interpreters keep timers for their own housekeeping, so
those count only if a client is connected, or if they are long.
"""

import contextlib
import functools
import math
import os
import re
import time
from collections.abc import Callable
from typing import NamedTuple

from .calls import Call
from .system import System
from .waits import KERNEL_THREAD, Inspected, Wait
from .workers import Workers

_MAX_LISTED = 8
_TICK_SECONDS = 2  # A program that waits for its input no longer than this is only polling.
_FORKED_ONLY = 0x40
_OURS = re.compile(rb"/|/qsbx-agent|/init\.scope")
_SERVICE = re.compile(rb".*/(?!run-)[^/]*\.service(/[^/.]*)?")  # `systemd-run` makes jobs.
_TCP_LISTENING, _TCP_CONNECTED = b"0A", (b"01", b"08")
_UNIX_LISTENING, _UNIX_STREAM_CONNECTED = b"00010000", [b"0001", b"03"]


class Process(NamedTuple):
    """`forked_from` is its parent, if it still runs its parent's program."""

    pid: int
    name: str
    waits: list[Wait]
    stdin: frozenset[str] = frozenset()
    listeners: frozenset[str] = frozenset()
    connections: frozenset[str] = frozenset()
    forked_from: int | None = None
    is_service: bool = False


def at_work(processes: list[Process], has_clients: bool) -> list[str]:
    """Describe each process that has work under way. No I/O."""
    waited_on = {file for each in processes for wait in each.waits for file in wait.files}
    by_pid = {each.pid: each for each in processes}

    def is_server(process: Process | None) -> bool:
        while process is not None and not (process.is_service or process.listeners & waited_on):
            process = by_pid.get(process.forked_from or 0)
        return process is not None

    found = []
    for process in processes:
        timed = [wait for wait in process.waits if wait.seconds < math.inf]
        if is_server(process):
            timed = [wait for wait in timed if has_clients and _may_answer(process, wait)]
        elif any(wait.files & process.stdin for wait in process.waits):
            timed = [wait for wait in timed if wait.call == "sleep" or wait.seconds > _TICK_SECONDS]
        if timed:
            doing = "is running" if timed[0].call == "running" else "waits on a timer"
            doing = "may owe its client more" if is_server(process) else doing
            found.append(f"{process.name} (pid {process.pid}) {doing}")
    return found


def _may_answer(server: Process, wait: Wait) -> bool:
    only_accepts = wait.files & server.listeners and not wait.files & server.connections
    return bool(server.connections) and not only_accepts


class Work:
    def __init__(self, workers: Workers, system: System, has_clients: Callable[[], bool]) -> None:
        self._workers = workers
        self._system = system
        self._has_clients = has_clients
        self._proc = os.open("/proc", os.O_RDONLY)  # The image's own may be unmounted.

    def describe(self, call: Call) -> None:
        # On a worker, since reading about a process waits for its memory.
        self._workers.submit(functools.partial(self._find, self._has_clients()), call.settle)

    def _find(self, has_clients: bool) -> object:
        began, processes, changing = time.thread_time(), [], False
        sockets: dict[str, _Sockets] = {}
        for pid, is_service in (before := self._candidates()).items():
            try:
                if has_clients or not is_service:
                    processes += _inspect(Inspected(self._proc, pid), is_service, sockets)
            except OSError:
                changing |= not is_service
        # A script that is between two of its commands waits on nothing.
        changing |= not all(self._candidates(besides=before).values())
        found = at_work(processes, has_clients) or ["processes are starting and ending"] * changing
        self._system.watching_seconds += time.thread_time() - began
        return {"reasons": found[:_MAX_LISTED]}

    def _candidates(self, besides: dict[int, bool] | None = None) -> dict[int, bool]:
        """Return the pids of the user's processes, each with whether it is of a system service."""
        found = {}
        for pid in map(int, filter(str.isdecimal, os.listdir(self._proc))):
            with contextlib.suppress(OSError):
                if pid not in (besides or ()):
                    group = Inspected(self._proc, pid).read("cgroup").rpartition(b"::")[2].strip()
                    if not _OURS.fullmatch(group):
                        found[pid] = bool(_SERVICE.fullmatch(group))
        return found


class _Sockets(NamedTuple):
    listening: set[str]
    tcp: set[str]
    unix: set[str]


def _inspect(process: Inspected, is_service: bool, known: dict[str, _Sockets]) -> list[Process]:
    """Describe a process, unless it is stopped or dead. `known` is by network namespace."""
    name, fields = process.stat()
    state, parent, flags, threads = fields[0], int(fields[1]), int(fields[6]), int(fields[17])
    if state in b"Tt" or (state == b"Z" and threads == 1) or flags & KERNEL_THREAD:
        return []
    files, sockets = process.files(), _Sockets(set(), set(), set())
    if any(file.startswith("socket:") for file in files):
        if (namespace := process.link("ns/net")) not in known:
            known[namespace] = _read_sockets(process)
        sockets = known[namespace]
    described = Process(
        pid=process.pid,
        name=name.decode(errors="replace"),
        waits=[Wait("running", 0)] if state == b"D" else list(process.waits()),
        stdin=process.files([0]),
        listeners=files & sockets.listening,
        # Every service has Unix connections, to the journal if to nothing else.
        connections=files & (sockets.tcp if is_service else sockets.tcp | sockets.unix),
        forked_from=parent if flags & _FORKED_ONLY else None,
        is_service=is_service,
    )
    return [described]


def _read_sockets(process: Inspected) -> _Sockets:
    def rows(table: str) -> list[list[bytes]]:
        lines = process.read(f"net/{table}", 16 << 20).splitlines()[1:]
        return [row for row in map(bytes.split, lines) if len(row) > 6]

    tcp = {f"socket:[{row[9].decode()}]": row[3] for row in rows("tcp") + rows("tcp6")}
    unix = {f"socket:[{row[6].decode()}]": row for row in rows("unix")}
    return _Sockets(
        listening={name for name, state in tcp.items() if state == _TCP_LISTENING}
        | {name for name, row in unix.items() if row[3] == _UNIX_LISTENING},
        tcp={name for name, state in tcp.items() if state in _TCP_CONNECTED},
        unix={name for name, row in unix.items() if row[4:6] == _UNIX_STREAM_CONNECTED},
    )

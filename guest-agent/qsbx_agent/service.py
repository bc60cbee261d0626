"""The sandbox's entrypoint: starting and stopping it, its health, and waiting for its ports."""

import contextlib
import os
import time
from collections.abc import Callable
from typing import Any

from .calls import Call
from .cgroups import Cgroups
from .commands import Commands, tail
from .loop import Loop
from .process import Process
from .system import System

_STOP_SECONDS = 10  # As in Docker.
_FIRST_POLL_SECONDS, _LAST_POLL_SECONDS = 0.02, 0.25
_LISTENING = b"0A"
_READER = "health"


class Service:
    def __init__(self, loop: Loop, system: System, commands: Commands, cgroups: Cgroups) -> None:
        self._loop = loop
        self._system = system
        self._commands = commands
        self._cgroups = cgroups
        self._entrypoint: Process | None = None
        self._unhealthy_from = 0.0  # Until then a failed check means only that it is starting.

    @property
    def has_started(self) -> bool:
        return self._entrypoint is not None and self._entrypoint.error is None

    def start(self, call: Call, spec: dict[str, Any]) -> None:
        """Start the entrypoint, unless this boot has, and describe it."""
        if (process := self._entrypoint) is None or process.error is not None:
            self._entrypoint = process = self._commands.start(spec, None, keep=True)
            if check := self._system.image["healthcheck"]:
                grace = check["start_period"] + check["retries"] * check["interval"]
                self._unhealthy_from = time.monotonic() + grace
        process.answer_when(call, lambda: None if process.pid is None else process.describe())

    def shut_down(self, call: Call) -> None:
        """Give the entrypoint its signal and time to end, before all else is asked to."""
        process = self._entrypoint
        if process is None or process.over:
            return self._system.shut_down(call)
        process.send_signal(self._system.image["stop_signal"], group=False)
        return self._poll(_STOP_SECONDS, lambda: process.over, lambda: self._system.shut_down(call))

    def wait_for_port(self, call: Call, port: int, seconds: float) -> None:
        """Answer once a server listens, or its job has died, or the time is up."""
        old = [job for job in self._commands.jobs() if job.over]

        def answer() -> None:
            jobs, dead = self._commands.jobs(), self._dead_job(old)
            shown = dead or next((job for job in reversed(jobs) if _has_failed(job)), None)
            shown = shown or self._entrypoint or (jobs[-1] if jobs else None)
            output = b"".join(map(tail, shown.outputs)) if shown else b""
            found = {"is_open": _listens(port), "has_died": dead is not None}
            call.reply({**found, "job": shown and shown.describe(), "output": output})

        self._poll(seconds, lambda: _listens(port) or bool(self._dead_job(old)), answer, call)

    def check_health(self, call: Call, spec: dict[str, Any]) -> None:
        """Run the image's check now. `spec` has all of a command but its words and its timeout."""
        if not (check := self._system.image["healthcheck"]):
            return call.reply({"report": None})
        words = {"argv": [*map(os.fsencode, check["command"])], "timeout": check["timeout"]}
        process = self._commands.start({**spec, **words}, _READER)
        for output in process.outputs:
            output.detach(_READER)  # Only its end is wanted, so it need wait for nobody.

        def report() -> object:
            if process.exit is None:
                return None
            passed = process.exit["exit_code"] == 0 and not process.exit["timed_out"]
            if passed or (self._entrypoint is not None and _has_failed(self._entrypoint)):
                self._unhealthy_from = 0
            failed = "starting" if time.monotonic() < self._unhealthy_from else "unhealthy"
            text = tail(process.outputs[0]).decode(errors="replace")
            status = "healthy" if passed else failed
            return {"report": {"status": status, "exit": process.exit, "output": text}}

        return process.answer_when(call, report)

    def _dead_job(self, old: list[Process]) -> Process | None:
        """Return the job whose end leaves nothing that could still open a port, if there is one.

        Those that are `old` had ended before the wait began, and may have been replaced since.
        """
        jobs, entrypoint = self._commands.jobs(), self._entrypoint
        if not jobs or not all(job.over for job in jobs):
            return None
        job = entrypoint if entrypoint is not None and _has_failed(entrypoint) else jobs[-1]
        if job is entrypoint and _has_failed(job) and job not in old:
            return job
        if self._system.has_init:  # It may have asked systemd for the server.
            is_suspect = _has_failed(job) and (job is entrypoint or job not in old)
        else:
            is_suspect = _has_failed(job) or job is entrypoint
        return (
            job if is_suspect and not self._cgroups.pids() else None
        )  # It may have left a daemon.

    def _poll(
        self,
        seconds: float,
        is_done: Callable[[], bool],
        then: Callable[[], None],
        parked: Call | None = None,
    ) -> None:
        deadline = time.monotonic() + seconds

        def check(delay: float) -> None:
            if is_done() or (left := deadline - time.monotonic()) <= 0:
                return then()
            longer = min(2 * delay, _LAST_POLL_SECONDS)
            timer = self._loop.later(min(delay, left), lambda: check(longer))
            return None if parked is None else parked.park(timer.cancel)

        check(_FIRST_POLL_SECONDS)


def _has_failed(job: Process) -> bool:
    return job.exit is not None and job.exit["exit_code"] != 0


def _listens(port: int) -> bool:
    """A connection would tell too, but a server might log it, or take it for its only client."""
    for table in ("tcp", "tcp6"):
        with contextlib.suppress(FileNotFoundError), open(f"/proc/net/{table}", "rb") as file:
            next(file)
            for _, local, _, state, *_ in map(bytes.split, file):
                if state != _LISTENING:  # The listeners come first.
                    break
                if int(local.rpartition(b":")[2], 16) == port:
                    return True
    return False

"""One command, from its request to its exit status."""

import contextlib
import os
import signal
import time
from collections.abc import Callable
from typing import NamedTuple

from .calls import Call
from .cgroups import Cgroup
from .loop import READ, Loop, Timer
from .pipes import Input, Output
from .replay import Budget

_REAP_SECONDS = 10  # How long a kill waits for processes that are stuck in the kernel.
_MAX_LISTED_COMMAND = 500


class Spec(NamedTuple):
    """A command as the host sends it. With `script`, `argv` is empty."""

    id: str
    argv: list[bytes]
    script: bytes | None
    env: dict[str, str]
    cwd: bytes | None
    user: str | None
    login: bool
    merge_stderr: bool
    timeout: float | None
    stdin: bytes
    stdin_open: bool
    pty: list[int] | None
    name: str | None
    keep_awake: bool
    shell: str | None


class Started(NamedTuple):
    """A running program and the agent's ends of its streams."""

    pid: int
    stdin: int | None
    stdout: int | None
    stderr: int | None


def watch_exit(loop: Loop, pid: int, exited: Callable[[int], object]) -> None:
    """Reap `pid` when it ends, and pass on its status: negative for a signal."""
    pidfd = os.pidfd_open(pid)

    def reap() -> None:
        reaped, status = os.waitpid(pid, os.WNOHANG)
        if reaped:
            loop.close(pidfd)
            exited(os.waitstatus_to_exitcode(status))

    loop.watch(pidfd, READ, reap)


class Process:
    """A command. With a `reader` it is a run: its output ends when its first process does."""

    def __init__(self, loop: Loop, budget: Budget, spec: Spec, reader: str | None) -> None:
        self._loop = loop
        self._spec = spec._replace(argv=[], script=None, env={}, stdin=b"")
        self._command = (spec.script or b" ".join(spec.argv))[:_MAX_LISTED_COMMAND]
        self._began, self._started_at = time.monotonic(), time.time()
        self._waiting: dict[Call, Callable[[], object | None]] = {}
        self._deadline: Timer | None = None
        self._timed_out = self._reaped = self.killed = False
        self.id, self.name, self.keep_awake = spec.id, spec.name, spec.keep_awake
        self.is_run = reader is not None
        self.cgroup: Cgroup | None = None
        self.pid: int | None = None
        self.error: Exception | None = None
        self.exit: dict[str, object] | None = None
        self.on_exit: list[Callable[[], object]] = []
        self.stdin = Input(loop)
        self.outputs = [Output(loop, budget, self._answer_waiting, reader) for _ in range(2)]
        if spec.stdin or not spec.stdin_open:
            self.stdin.send(spec.stdin, not spec.stdin_open, None)

    @property
    def over(self) -> bool:
        return self.exit is not None or self.error is not None

    def started(self, started: Started) -> None:
        self.pid = started.pid
        self.stdin.open(started.stdin, terminal=self._spec.pty is not None)
        self.outputs[0].open(started.stdout)
        self.outputs[1].open(started.stderr)
        if self._spec.timeout is not None:
            self._set_deadline(self._spec.timeout, self._time_out)
        if self.killed:
            self.kill()
        self._answer_waiting()

    def could_not_execute(self, status: int, text: bytes) -> None:
        merged = self._spec.merge_stderr or self._spec.pty is not None
        self.outputs[0 if merged else 1].buffer.append(text)
        self.started(Started(0, None, None, None))
        self.exited(status)

    def could_not_start(self, error: Exception) -> None:
        self.error = error
        self._finish()

    def exited(self, status: int) -> None:
        """Note the end of the first process. After a kill, the exit waits for all the others."""
        self._reaped = True
        if self.killed:
            self.when_empty(lambda: self._record_exit(status))
        else:
            self._record_exit(status)

    def kill(self) -> None:
        self.killed = True
        if self.pid and self.cgroup is not None:
            with contextlib.suppress(FileNotFoundError):
                self.cgroup.kill()
            # It may have moved itself to another cgroup. A shell's group holds its earlier jobs.
            self.send_signal(signal.SIGKILL, group=self._spec.shell is None)
            if not self.over:
                self._set_deadline(_REAP_SECONDS, self._give_up)

    def send_signal(self, number: int, *, group: bool = True) -> None:
        """Signal the process group, which holds a shell's pipeline as well as the shell."""
        if self.pid and not self._reaped:
            with contextlib.suppress(ProcessLookupError):
                os.kill(-self.pid if group else self.pid, number)

    def when_empty(self, callback: Callable[[], object], waited: float = 0) -> None:
        try:
            empty = self.cgroup is None or self.cgroup.count() == 0
        except FileNotFoundError:
            empty = True
        if empty or waited > _REAP_SECONDS:
            callback()
        else:
            delay = min(0.002 + waited / 4, 0.1)
            self._loop.later(delay, lambda: self.when_empty(callback, waited + delay))

    def answer_when(self, call: Call, ready: Callable[[], object | None]) -> None:
        """Answer `call` with the first value of `ready` that is not None."""
        if not self._answer(call, ready):
            self._waiting[call] = ready
            call.park(lambda: self._waiting.pop(call, None))

    def describe(self) -> dict[str, object]:
        return {
            "id": self.id,
            "name": self.name,
            "pid": self.pid or None,
            "command": self._command.decode(errors="replace"),
            "pty": self._spec.pty is not None,
            "started_at": self._started_at,
            "exit": self.exit,
        }

    def discard(self) -> None:
        for output in self.outputs:
            output.cut()
            output.buffer.clear()
        self._answer_waiting()

    def _set_deadline(self, seconds: float, callback: Callable[[], object]) -> None:
        if self._deadline is not None:
            self._deadline.cancel()
        self._deadline = self._loop.later(seconds, callback)

    def _give_up(self) -> None:
        """Stop waiting for a killed process that is stuck in the kernel, as on a frozen disk."""
        for output in self.outputs:
            output.cut()
        self._record_exit(-signal.SIGKILL)

    def _time_out(self) -> None:
        self._timed_out = True
        self.kill()

    def _record_exit(self, status: int) -> None:
        if self.over:
            return
        if self._deadline is not None:
            self._deadline.cancel()
        try:
            oom_killed, out_of_pids = self.cgroup.limits_hit() if self.cgroup else (False, False)
        except FileNotFoundError:
            oom_killed = out_of_pids = False
        self.exit = {
            "exit_code": status if status >= 0 else 128 - status,
            "signal": -status if status < 0 else None,
            "timed_out": self._timed_out,
            "oom_killed": oom_killed,
            "process_limit_hit": out_of_pids,
            "duration": time.monotonic() - self._began,
        }
        if self.is_run:
            for output in self.outputs:
                output.cut()
        self._finish()

    def _finish(self) -> None:
        self.stdin.close()
        self._answer_waiting()
        while self.on_exit:
            self.on_exit.pop(0)()

    def _answer_waiting(self) -> None:
        for call, ready in list(self._waiting.items()):
            if self._answer(call, ready):
                del self._waiting[call]

    def _answer(self, call: Call, ready: Callable[[], object | None]) -> bool:
        if self.error is not None:
            call.fail(self.error)
        elif (value := ready()) is not None:
            call.reply(value)
        else:
            return False
        return True

"""The requests about commands, and the table of the processes that they started."""

import functools
from collections.abc import Callable
from typing import Any

from . import programs, shells
from .calls import Call, Refusal
from .cgroups import Cgroups
from .launch import CannotExecute, Launcher
from .loop import Loop, Timer
from .pipes import Output
from .process import Process, Spec, Started, watch_exit
from .replay import Budget
from .system import System
from .wire import CHUNK, FIRST_CHUNK
from .workers import Workers

_MAX_PROCESSES = 1024  # Running, or with output that an attached reader has yet to take.
_MAX_FINISHED = 256  # The oldest are forgotten first.
_MAX_SHELLS = 64
_MAX_SHOWN = 32
_SHOWN_OUTPUT = 2048

# A new host process has this long to resume the last one's readers before they are dropped.
_INHERITED_READER_SECONDS = 60


class Commands:
    def __init__(self, loop: Loop, system: System, cgroups: Cgroups) -> None:
        self._loop = loop
        self._system = system
        self._cgroups = cgroups
        self._workers = Workers(loop)
        self._launcher = Launcher()
        self._budget = Budget(cgroups.output_budget)
        self._table: dict[str, Process] = {}
        self._finished: dict[str, Process] = {}
        self._shells: dict[str, shells.Shell] = {}
        self._inherited: set[str] = set()
        self._inheritance: Timer | None = None

    def usage(self) -> dict[str, object]:
        keep_awake = any(each.keep_awake and not each.over for each in self._table.values())
        return {"keep_awake": keep_awake, "output": self._budget.written}

    def run(self, call: Call, spec: dict[str, Any], reader: str, eager: bool) -> None:
        """Start a command unless it has started already, and answer as `poll` would."""
        process = self.start(spec, reader)
        if spec["stdin_open"]:
            process.answer_when(call, lambda: self._output(process, [0, 0], CHUNK))
        else:
            self.poll(call, process.id, reader, [0, 0], True, eager)

    def spawn(self, call: Call, spec: dict[str, Any]) -> None:
        process = self.start(spec, None)
        process.answer_when(call, lambda: None if process.pid is None else process.describe())

    def poll(
        self,
        call: Call,
        id: str,
        reader: str | None,
        offsets: list[int | None],
        wait: bool,
        eager: bool,
    ) -> None:
        """Answer with the streams' data from `offsets`, which `reader` thereby acknowledges."""
        process = self._get(id)
        asked = [(o, at) for o, at in zip(process.outputs, offsets, strict=True) if at is not None]
        if reader is not None:
            self._inherited.discard(reader)
            for output, offset in asked:
                output.acknowledge(reader, offset)

        def ready() -> object | None:
            ended = all(output.ended for output, _ in asked)
            finished = process.over if process.is_run and len(asked) == 2 else ended
            if not wait or finished or any(_worth_sending(*each, eager) for each in asked):
                return self._output(process, offsets, FIRST_CHUNK if reader is None else CHUNK)
            return None

        process.answer_when(call, ready)

    def wait(self, call: Call, id: str) -> None:
        process = self._get(id)
        process.answer_when(call, lambda: process.exit)

    def write(self, call: Call, id: str, data: bytes) -> None:
        self._get(id).stdin.send(data, False, call)

    def close_stdin(self, call: Call, id: str) -> None:
        self._get(id).stdin.send(b"", True, None)
        call.reply()

    def signal(self, call: Call, id: str, number: int) -> None:
        self._get(id).send_signal(number)
        call.reply()

    def resize(self, call: Call, id: str, rows: int, columns: int) -> None:
        self._get(id).stdin.resize(rows, columns)
        call.reply()

    def kill(self, call: Call, id: str, forget: bool) -> None:
        """End a command and all that it started, and answer when they are gone."""
        if (process := self._table.get(id)) is None:
            return call.reply()
        process.kill()
        done = functools.partial(self.forget, call, id) if forget else call.reply
        return process.when_empty(done) if process.over else process.on_exit.append(done)

    def forget(self, call: Call, id: str) -> None:
        if id in self._finished:
            self._forget(id)
        call.reply()

    def release(self, call: Call, prefix: str) -> None:
        """Detach every reader, and close every shell, whose id starts with `prefix`."""
        self._detach_readers(lambda reader: reader.startswith(prefix))
        for id in [id for id in self._shells if id.startswith(prefix)]:
            self._shells.pop(id).close()
        call.reply()

    def processes(self, call: Call, key: str | None) -> None:
        """List the spawned processes, or the one whose id is `key`, or else the newest so named."""
        found = [job for job in self.jobs() if job.pid is not None]
        if key is not None:
            found = [p for p in found if key == p.id] or [p for p in found if key == p.name][-1:]
        call.reply({"processes": [process.describe() for process in found]})

    def jobs(self) -> list[Process]:
        """Return the spawned processes, oldest first, with those that are still starting."""
        return [each for each in self._table.values() if not each.is_run and each.error is None]

    def running(self) -> list[dict[str, object]]:
        """Describe the newest commands that are running, each with the end of its output."""
        found = [p for p in self._table.values() if p.pid and not p.over][-_MAX_SHOWN:]
        return [
            {**p.describe(), "stdout": tail(p.outputs[0]), "stderr": tail(p.outputs[1])}
            for p in found
        ]

    def open_shell(self, call: Call, id: str, login: bool, **setting: Any) -> None:
        if len(self._shells) >= _MAX_SHELLS:
            raise Refusal("capacity", f"a sandbox takes at most {_MAX_SHELLS} open shells")
        self._shells[id] = shell = shells.Shell(
            id, login, self._loop, self._workers, self._launcher, self._cgroups
        )

        def opened(_: object, error: Exception | None) -> None:
            if error is not None:
                self._shells.pop(id, None)
            call.settle(None, error)

        self._workers.submit(lambda: shell.open(self._system.defaults, **setting), opened)

    def new_epoch(self) -> None:
        """Detach the readers in a clone, where nobody holds the original's handles."""
        self._detach_readers(lambda reader: True)
        for process in self._table.values():
            if process.is_run:
                process.stdin.close()
        while self._shells:
            self._shells.popitem()[1].abandon()

    def new_owner(self) -> None:
        if self._inheritance is not None:
            self._inheritance.cancel()
        self._inherited = {
            reader
            for process in self._table.values()
            for output in process.outputs
            for reader in output.buffer.readers
        }
        if self._inherited:
            self._inheritance = self._loop.later(
                _INHERITED_READER_SECONDS,
                lambda: self._detach_readers(self._inherited.__contains__),
            )

    def _detach_readers(self, chosen: Callable[[str], bool]) -> None:
        for process in self._table.values():
            for output in process.outputs:
                for reader in [reader for reader in output.buffer.readers if chosen(reader)]:
                    output.detach(reader)

    def _get(self, id: str) -> Process:
        if id not in self._table:
            raise Refusal("missing", f"the sandbox has no process {id}")
        return self._table[id]

    def start(self, fields: dict[str, Any], reader: str | None, *, keep: bool = False) -> Process:
        """Start a command unless it has started already. With `keep`, it is never forgotten."""
        spec = Spec(**fields)
        if spec.id in self._table:
            return self._table[spec.id]
        if len(self._table) >= _MAX_PROCESSES + len(self._finished):
            raise Refusal("capacity", f"a sandbox runs at most {_MAX_PROCESSES} commands at once")
        if spec.name and any(p.name == spec.name and not p.over for p in self._table.values()):
            raise Refusal("exists", f"a process named {spec.name!r} is running")
        if spec.shell is not None and spec.shell not in self._shells:
            raise Refusal("stale", "the shell is closed")
        process = Process(self._loop, self._budget, spec, reader)
        process.on_exit.append(lambda: self._retire(process, keep))
        if spec.shell is None:
            self._launch(process, spec)
        else:
            self._shells[spec.shell].run(process, spec)
        self._table[spec.id] = process
        return process

    def _launch(self, process: Process, spec: Spec) -> None:
        process.cgroup = cgroup = self._cgroups.take()

        def started(result: Started, error: Exception | None) -> None:
            if isinstance(error, CannotExecute):
                process.could_not_execute(error.status, error.text)
            elif error is not None:
                process.could_not_start(error)
            else:
                process.started(result)
                watch_exit(self._loop, result.pid, process.exited)

        defaults = self._system.defaults
        self._workers.submit(
            lambda: programs.start(self._launcher, defaults, spec, cgroup), started
        )

    def _retire(self, process: Process, keep: bool) -> None:
        if process.cgroup is not None and self._cgroups.give_back(process.cgroup):
            process.cgroup = None
        if keep and process.error is None:
            return
        self._finished[process.id] = process
        excess = len(self._finished) - _MAX_FINISHED
        if excess > 0:
            unread = [id for id, old in self._finished.items() if not _has_reader(old)]
            for id in unread[:excess] or list(self._finished)[: max(0, excess - _MAX_PROCESSES)]:
                self._forget(id)

    def _forget(self, id: str) -> None:
        del self._table[id]
        self._finished.pop(id).discard()

    def _output(self, process: Process, offsets: list[int | None], limit: int) -> dict[str, object]:
        pairs = zip(process.outputs, offsets, strict=True)
        chunks = [
            None if offset is None else output.chunk(offset, limit) for output, offset in pairs
        ]
        return {"chunks": chunks, "exit": process.exit}


def _worth_sending(output: Output, offset: int, eager: bool) -> bool:
    unsent = output.buffer.end - offset
    return unsent > 0 and (eager or unsent >= CHUNK or output.buffer.room <= 0)


def _has_reader(process: Process) -> bool:
    return any(any(output.buffer.readers) for output in process.outputs)


def tail(output: Output) -> bytes:
    return output.buffer.read(output.buffer.end - _SHOWN_OUTPUT, _SHOWN_OUTPUT)[1]

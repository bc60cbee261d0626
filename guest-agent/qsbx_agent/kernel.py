"""One Jupyter kernel, and the cells that wait for it."""

import os
import signal
import socket
from collections import deque
from collections.abc import Callable

from . import kernelspecs, users
from .calls import Refusal
from .cell import Cell
from .commands import tail
from .jupyter import Connection, Message
from .kernelspecs import Kernelspec
from .loop import Loop, Timer
from .process import Process
from .users import User
from .workers import Workers

START_SECONDS, INTERRUPT_SECONDS = 300, 20
_CONNECT_SECONDS, _GREET_SECONDS = 0.1, 0.2
_LAST_OUTPUT_SECONDS, _EXIT_SECONDS = 5, 10
_KINDS = {"shell": b"DEALER", "control": b"DEALER", "iopub": b"SUB"}
_OUTPUTS = {
    *(b"stream", b"error", b"execute_result"),
    *(b"display_data", b"update_display_data", b"clear_output"),
}


class Kernel:
    """`on_settled` is called once it is ready, or will never be."""

    def __init__(self, id: str, name: str, language: str, loop: Loop, workers: Workers) -> None:
        self.id, self.name, self.language = id, name, language
        self.is_ready = False
        self.error: Exception | None = None
        self.death: dict[str, object] | None = None
        self.on_settled: list[Callable[[], object]] = []
        self._loop = loop
        self._workers = workers
        self._process: Process | None = None
        self._takes_messages = False
        self._connections: dict[str, Connection] = {}
        self._cells: deque[Cell] = deque()  # The first is running.
        self._is_heard = False
        self._killed_for = ""
        self._timer: Timer | None = None

    @property
    def is_over(self) -> bool:
        return self.error is not None or self.death is not None

    def fail(self, error: Exception) -> None:
        self.error = error
        self._end()

    def started(self, process: Process, spec: Kernelspec, user: User) -> None:
        self._process, self._takes_messages = process, spec.takes_messages
        process.on_exit.append(lambda: self._exited(process))
        self._kill_after(START_SECONDS, f"it did not answer within {START_SECONDS} s")
        self._connect(user)

    def run(self, cell: Cell, timeout: float | None) -> None:
        def time_out() -> None:
            cell.timed_out = True
            self.stop(cell)

        if self.is_over:
            return cell.end(self.death)
        cell.timer = None if timeout is None else self._loop.later(timeout, time_out)
        self._cells.append(cell)
        return self._send_next() if len(self._cells) == 1 else None

    def stop(self, cell: Cell) -> None:
        """Interrupt a cell, or keep it from running. A kernel that does not heed that is killed."""
        if cell.is_over or cell.is_stopping:
            return
        cell.is_stopping = True
        if cell is not self._cells[0]:
            self._cells.remove(cell)
            cell.end()
            return
        why = f"its cell went on for {INTERRUPT_SECONDS} s after an interrupt"
        self._kill_after(INTERRUPT_SECONDS, why)
        if cell.has_begun:
            self._keep_interrupting(cell)

    def stop_running_cell(self) -> None:
        if self._cells:
            self.stop(self._cells[0])

    def kill(self, then: Callable[[], object]) -> None:
        if self._process is None or self.is_over:
            then()
        else:
            self._process.on_exit.append(then)
            self._process.kill()

    def _keep_interrupting(self, cell: Cell) -> None:
        """A kernel ignores an interrupt that comes just before it runs the code."""
        if cell.is_over or self._process is None:
            return
        if self._takes_messages:
            self._connections["control"].send(b"interrupt_request", os.urandom(8).hex().encode())
        else:
            self._process.send_signal(signal.SIGINT)
            # In a cell that awaits, ipykernel acts on the signal only when something wakes it.
            self._connections["shell"].send(b"kernel_info_request", os.urandom(8).hex().encode())
        self._loop.later(INTERRUPT_SECONDS / 3, lambda: self._keep_interrupting(cell))

    def _kill_after(self, seconds: float, why: str) -> None:
        def kill() -> None:
            self._killed_for = why
            self.kill(lambda: None)

        self._cancel_timer()
        self._timer = self._loop.later(seconds, kill)

    def _cancel_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()

    def _connect(self, user: User) -> None:
        def connected(sockets: dict[str, socket.socket], error: Exception | None) -> None:
            if self.is_over:
                return
            if error is not None:
                self._loop.later(_CONNECT_SECONDS, lambda: self._connect(user))
                return
            for name, sock in sockets.items():
                receive = self._take_output if name == "iopub" else self._take_reply
                self._connections[name] = Connection(
                    self._loop, sock, _KINDS[name], receive, self._hung_up
                )
            self._greet()

        self._workers.submit(lambda: _dial(self.id, user), connected)

    def _hung_up(self) -> None:
        self._kill_after(_EXIT_SECONDS, "it closed its sockets, and did not exit")

    def _greet(self) -> None:
        """Output is lost until the kernel has taken the subscription, so ask until some comes."""
        if not self.is_ready and not self.is_over:
            self._connections["shell"].send(b"kernel_info_request", os.urandom(8).hex().encode())

    def _send_next(self) -> None:
        if self._cells:
            cell = self._cells[0]
            self._connections["shell"].send(b"execute_request", cell.message_id, cell.request)

    def _take_reply(self, message: Message) -> None:
        if message.type == b"kernel_info_reply" and not self._is_heard:
            self._loop.later(_GREET_SECONDS, self._greet)
        elif message.type == b"kernel_info_reply" and not self.is_ready:
            self.is_ready = True
            self._cancel_timer()
            self._settle()
        elif self._cells and (cell := self._cells[0]).message_id == message.parent:
            self._expect_end(cell)

    def _expect_end(self, cell: Cell) -> None:
        """The message that ends a cell's output can be dropped too, among a flood of others."""

        def check() -> None:
            if self._is_heard:
                self._expect_end(cell)
            else:
                self._finish(is_truncated=True)

        if cell.timer is not None:
            cell.timer.cancel()
        self._is_heard = False
        cell.timer = self._loop.later(_LAST_OUTPUT_SECONDS, check)

    def _take_output(self, message: Message) -> None:
        if not self._cells or (cell := self._cells[0]).message_id != message.parent:
            self._is_heard |= not self.is_ready
            return
        self._is_heard = True
        if message.type in _OUTPUTS:
            cell.add(message)
        elif message.type == b"status" and b'"idle"' in (message.content or b""):
            self._finish(is_truncated=False)
        elif message.type == b"execute_input" and not cell.has_begun:
            cell.begin(message)
            if cell.is_stopping:
                self._keep_interrupting(cell)

    def _finish(self, *, is_truncated: bool) -> None:
        self._cancel_timer()
        self._cells.popleft().end(is_truncated=is_truncated)
        self._send_next()

    def _exited(self, process: Process) -> None:
        while "iopub" in self._connections and self._connections["iopub"].read():
            pass
        if process.error is not None:
            self.error = process.error
        else:
            output = tail(process.outputs[0])
            self.death = {"exit": process.exit, "output": output, "killed_for": self._killed_for}
        self._end()

    def _end(self) -> None:
        self._cancel_timer()
        while self._connections:
            self._connections.popitem()[1].close()
        while self._cells:
            self._cells.popleft().end(self.death)
        self._workers.submit(lambda: kernelspecs.clear(self.id), lambda *_: None)
        self._settle()

    def _settle(self) -> None:
        while self.on_settled:
            self.on_settled.pop()()


def _dial(id: str, user: User) -> dict[str, socket.socket]:
    paths = {name: kernelspecs.socket_path(id, name) for name in _KINDS}
    if not all(map(os.path.exists, paths.values())):
        raise Refusal("missing", "the kernel is not listening yet")
    sockets = {name: socket.socket(socket.AF_UNIX) for name in paths}
    with users.acting_as(user):
        for name, sock in sockets.items():
            sock.setblocking(False)
            sock.connect(paths[name])
    return sockets

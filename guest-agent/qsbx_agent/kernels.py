"""The requests about interpreters, and the table of their kernels."""

from typing import Any

from . import kernelspecs, launch
from .calls import Call, Refusal
from .cell import Cell
from .commands import Commands
from .kernel import Kernel
from .kernelspecs import Kernelspec
from .loop import Loop
from .system import System
from .users import User
from .workers import Workers

_MAX_KERNELS = 64  # As many that have died are remembered.
_MAX_HANDLES = 1024


class Kernels:
    def __init__(self, loop: Loop, workers: Workers, system: System, commands: Commands) -> None:
        self._loop = loop
        self._workers = workers
        self._system = system
        self._commands = commands
        self._kernels: dict[str, Kernel] = {}
        self._cells: dict[str, tuple[Kernel, Cell]] = {}  # The newest of each handle.

    def open(self, call: Call, name: str, language: str, spec: dict[str, Any]) -> None:
        """Start a kernel unless one of that name runs, and answer when it is ready or dead."""
        running = (k for k in self._kernels.values() if k.name == name and not k.is_over)
        found = self._kernels.get(spec["id"]) or next(running, None)
        kernel = found or self._start(name, language, spec)
        if kernel.language != language:
            raise Refusal("exists", f"the interpreter {name!r} runs {kernel.language}")

        def answer() -> None:
            if kernel.error is None:
                call.reply({"kernel": kernel.id, "death": kernel.death})
            else:
                call.fail(kernel.error)

        if kernel.is_ready or kernel.is_over:
            answer()
        else:
            kernel.on_settled.append(answer)
            call.park(lambda: kernel.on_settled.remove(answer))

    def run(
        self,
        call: Call,
        kernel: str,
        handle: str,
        id: str,
        code: str,
        timeout: float | None,
        eager: bool,
    ) -> None:
        """Queue a cell unless that has been done, and answer as `poll` would."""
        if handle not in self._cells or self._cells[handle][1].id != id:
            chosen = self._get(kernel)
            self._drop(handle)
            if len(self._cells) >= _MAX_HANDLES:
                raise Refusal("capacity", f"at most {_MAX_HANDLES} interpreters can be open")
            self._cells[handle] = (chosen, cell := Cell(id, code, eager))
            chosen.run(cell, timeout)
        self.poll(call, handle, id, 0)

    def poll(self, call: Call, handle: str, id: str, offset: int) -> None:
        if handle not in self._cells or (cell := self._cells[handle][1]).id != id:
            raise Refusal("stale", "the cell was given up, after a long absence of its caller")
        cell.poll(call, offset)

    def interrupt(self, call: Call, kernel: str) -> None:
        self._get(kernel).stop_running_cell()
        call.reply()

    def kill(self, call: Call, kernel: str) -> None:
        if kernel in self._kernels:
            self._kernels[kernel].kill(call.reply)
        else:
            call.reply()

    def release(self, prefix: str) -> None:
        for handle in [handle for handle in self._cells if handle.startswith(prefix)]:
            self._drop(handle)

    def new_epoch(self) -> None:
        """In a clone, cells run on as commands do, and nobody reads their output."""
        while self._cells:
            self._cells.popitem()[1][1].discard()

    def _drop(self, handle: str) -> None:
        if handle in self._cells:
            kernel, cell = self._cells.pop(handle)
            cell.discard()
            kernel.stop(cell)

    def _get(self, id: str) -> Kernel:
        if id not in self._kernels:
            raise Refusal("stale", "the interpreter's state was lost to a restore or a reboot")
        return self._kernels[id]

    def _start(self, name: str, language: str, spec: dict[str, Any]) -> Kernel:
        dead = [id for id, each in self._kernels.items() if each.is_over]
        if len(self._kernels) - len(dead) >= _MAX_KERNELS:
            raise Refusal("capacity", f"a sandbox runs at most {_MAX_KERNELS} interpreters")
        for id in dead[:-_MAX_KERNELS]:
            del self._kernels[id]
        kernel = Kernel(spec["id"], name, language, self._loop, self._workers)
        self._kernels[kernel.id] = kernel
        defaults = self._system.defaults

        def prepare() -> tuple[Kernelspec, User]:
            setting = launch.resolve(defaults, spec["user"], spec["cwd"], spec["env"])
            return kernelspecs.prepare(kernel.id, language, setting), setting.user

        def prepared(result: tuple[Kernelspec, User], error: Exception | None) -> None:
            try:
                if error is not None:
                    raise error
                words = {"argv": result[0].argv, "env": {**result[0].env, **spec["env"]}}
                kernel.started(self._commands.start({**spec, **words}, None), *result)
            except Exception as failure:
                kernel.fail(failure)

        self._workers.submit(prepare, prepared)
        return kernel

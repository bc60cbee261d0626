"""The handle on an interpreter."""

import math

import attrs
import trio

from .._model import cells, guest
from .._model.checks import check_text
from .._model.errors import InvalidOption, KernelDied, NotFound, OutcomeUnknown, StaleHandle
from .._model.names import new_id
from .._model.results import CellResult
from .._model.units import Duration, format_size, parse_duration, parse_size
from .cell_output import Collector
from .link import Link
from .running import DEFAULT_MAX_OUTPUT, MAX_COMMAND, OutputCallback
from .sources import check_callback, deliver

_ALIASES = {"py": "python", "js": "javascript", "node": "javascript", "ts": "typescript"}
_ALLOWANCE_SECONDS = 45  # For the agent to interrupt a cell, or else to kill its kernel.
_NO_KERNEL = (
    'create the sandbox with image="data", which has Python, JavaScript and more; '
    "or install a kernel in it, as `pip install ipykernel` does"
)


def parse_language(language: object) -> str:
    name = check_text("language", language).strip().casefold()
    return _ALIASES.get(name, name)


class Interpreter:
    """A Jupyter kernel in a sandbox. Its state lasts until it is killed or the guest reboots.

    Kernels are looked for in JUPYTER_PATH, the environments on PATH, the user's home and then the
    system. Each is among the sandbox's processes as "interpreter-NAME". `input()` fails at once. In
    Bash, a cell whose last command fails has the error ExitStatus.

    Attributes:
        name: What finds it again, in this sandbox and in its forks.
    """

    def __init__(self, link: Link, name: str, language: str, spec: guest.Command) -> None:
        self._link = link
        self._spec = spec
        self._handle = link.new_resource_id()
        self._kernel: str | None = None
        self._turn = trio.StrictFIFOLock()
        self.name: str = name
        self.language: str = language

    def __repr__(self) -> str:
        return f"<qsbx.Interpreter {self.name}>"

    async def run(
        self,
        code: str,
        *,
        timeout: Duration | None = None,
        max_output: str = DEFAULT_MAX_OUTPUT,
        on_stdout: OutputCallback | None = None,
        on_stderr: OutputCallback | None = None,
    ) -> CellResult:
        """Run a cell. An exception in it is the result's `error`. Calls that overlap take turns.

        A timeout, or cancelling this call, interrupts the cell and keeps the state. If the state is
        lost this raises KernelDied, or after a reboot StaleHandle, and the next call starts anew.

        Args:
            max_output: How much of each stream to keep: its start and its end, half each.
            on_stdout: Given each piece of stdout as bytes, as it is printed. It may be async.
        """
        if len(check_text("code", code, empty=True).encode()) > MAX_COMMAND:
            message = f"the cell is longer than {format_size(MAX_COMMAND)}"
            raise InvalidOption(message, hint="pass large data through `files.write`")
        check_callback("on_stdout", on_stdout)
        check_callback("on_stderr", on_stderr)
        seconds = None if timeout is None else parse_duration(timeout, "timeout")
        collector = Collector(parse_size(max_output, "max_output"))
        async with self._turn:
            request = cells.RunCell(
                sandbox=self._link.sandbox,
                kernel=self._kernel or await self._open(),
                handle=self._handle,
                id=new_id(),
                code=code,
                timeout=seconds,
                eager=on_stdout is not None or on_stderr is not None,
            )
            try:
                end = await self._collect(request, collector, (on_stdout, on_stderr))
            except BaseException as error:
                if isinstance(error, StaleHandle):
                    self._kernel = None
                await self._close()
                raise
            result = collector.result(timed_out=end.timed_out, truncated=end.truncated)
            if end.death is not None:
                self._kernel = None
                raise self._died(end.death, result)
            return result

    async def interrupt(self) -> None:
        """Interrupt the cell that is running, whoever started it."""
        if self._kernel is not None:
            sandbox = self._link.sandbox
            await self._link.call(cells.InterruptKernel(sandbox=sandbox, kernel=self._kernel))

    async def kill(self) -> None:
        """End it and all that it started, and so give up its state. A later cell starts anew."""
        if (kernel := self._kernel) is not None:
            await self._link.call(cells.KillKernel(sandbox=self._link.sandbox, kernel=kernel))
            self._kernel = None

    async def _open(self) -> str:
        request = cells.OpenKernel(
            sandbox=self._link.sandbox,
            name=self.name,
            language=self.language,
            spec=attrs.evolve(self._spec, id=new_id(), name=f"interpreter-{self.name}"),
        )
        try:
            opened = await self._link.call(request)
        except NotFound as error:
            if "Jupyter" in error.message:
                error.hint = _NO_KERNEL
            raise
        if opened.death is not None:
            raise self._died(opened.death, CellResult())
        self._kernel = opened.kernel
        return opened.kernel

    async def _close(self) -> None:
        await self._link.release(self._handle)
        self._handle = self._link.new_resource_id()  # The release may yet be on its way.

    async def _collect(
        self,
        first: cells.RunCell,
        collector: Collector,
        callbacks: tuple[OutputCallback | None, ...],
    ) -> cells.CellOutput:
        request: guest.GuestRequest[cells.CellOutput] = first
        offset, left = 0, math.inf if first.timeout is None else first.timeout + _ALLOWANCE_SECONDS
        while left > 0:
            asked = trio.current_time()
            with trio.move_on_after(left) as waiting:
                output = await self._link.call(request)
            if waiting.cancelled_caught:
                break
            left -= trio.current_time() - asked  # The callbacks' time does not count.
            for index, data in collector.feed(output.data):
                await deliver(callbacks[index], data)
            if output.last:
                return output
            offset += len(output.data)
            request = cells.PollCell(
                sandbox=first.sandbox,
                epoch=output.epoch,
                handle=first.handle,
                id=first.id,
                offset=offset,
            )
        raise OutcomeUnknown("the guest has not ended a cell whose time is up", hint="reboot it")

    def _died(self, death: cells.Death, result: CellResult) -> KernelDied:
        how = f"was killed: {death.killed_for[:200]}" if death.killed_for else death.exit.describe()
        error = KernelDied(
            f"the interpreter {self.name!r} {how}",
            stderr=death.output[-2048:].decode(errors="replace"),
            hint="its state is lost, and the next cell starts a new one",
        )
        error.exit, error.result = death.exit, result
        return error

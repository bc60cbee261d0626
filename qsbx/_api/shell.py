"""The handle on a persistent shell."""

import attrs
import trio

from .._model.errors import InvalidOption
from .._model.results import Result
from .._model.units import Duration
from . import running
from .link import Link
from .running import DEFAULT_MAX_OUTPUT, OutputCallback


class Shell:
    """A bash whose directory, variables, functions, aliases and options last between commands.

    A command that ends the shell, by `exit`, `exec`, `set -e`, a timeout or a cancellation, costs
    none of that state: a new bash takes over. Only the job table, traps, open descriptors, and the
    changes made by a command that was killed, are lost.

    A syntax error is status 2. If the directory has gone, a new bash starts in /. A redirection of
    stdout or stderr by `exec` lasts for that command only.
    """

    def __init__(self, link: Link, epoch: str, id: str) -> None:
        self._link = link
        self._epoch = epoch
        self._id = id
        self._turn = trio.Lock()

    async def run(
        self,
        command: str,
        *,
        timeout: Duration | None = None,
        check: bool = False,
        merge_stderr: bool = False,
        max_output: str = DEFAULT_MAX_OUTPUT,
        on_stdout: OutputCallback | None = None,
        on_stderr: OutputCallback | None = None,
    ) -> Result:
        """Run a command in this shell, with stdin at end-of-file, as `Sandbox.run` would.

        Calls that overlap take turns. A timeout or cancellation spares earlier background jobs.
        """
        if not isinstance(command, str):
            raise InvalidOption("a shell takes a string", hint="shlex.join makes one of a list")
        spec = running.make_command(command, timeout=timeout, merge_stderr=merge_stderr)
        spec = attrs.evolve(spec, shell=self._id)
        async with self._turn:
            run = running.Running(self._link, spec, max_output, on_stdout, on_stderr)
            return await run.to_end(None, check=check, epoch=self._epoch)

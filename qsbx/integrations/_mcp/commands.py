"""The tools for commands and background processes."""

import codecs
from typing import Annotated

import trio
from pydantic import Field

import qsbx
from qsbx.cli import tilde

from .._output import transcript, with_note
from .session import MAIN, MAX_OUTPUT, Name, SandboxName, Session

_MAX_SECONDS = 3600
_STDIN_SECONDS = 30

Command = Annotated[str, Field(description="runs under bash")]
Seconds = Annotated[float, Field(gt=0, le=_MAX_SECONDS, description="seconds")]
Folder = Annotated[str | None, Field(description="by default, the working directory")]


class CommandTools:
    def __init__(self, session: Session) -> None:
        self._get = session.get

    async def run(
        self,
        command: Command,
        cwd: Folder = None,
        stdin: str | None = None,
        timeout: Seconds = 120,
        sandbox: SandboxName = MAIN,
    ) -> str:
        """Run a command in a new shell, and return its stdout and stderr together, and its status.

        Long output loses its middle: send it to a file to read all of it. At the timeout the
        command is killed, so use `start_process` for a server or a long job.
        """
        sb = self._get(sandbox)
        result = await sb.run(
            command,
            cwd=cwd and await tilde.expand(sb, cwd),
            stdin=stdin,
            timeout=timeout,
            merge_stderr=True,
            max_output=f"{MAX_OUTPUT} B",
        )
        return with_note(transcript(result), result.describe())

    async def start_process(
        self, name: Name, command: Command, cwd: Folder = None, sandbox: SandboxName = MAIN
    ) -> str:
        """Start a command in the background, under a name that no running process has."""
        sb = self._get(sandbox)
        cwd = cwd and await tilde.expand(sb, cwd)
        process = await sb.spawn(command, name=name, cwd=cwd, merge_stderr=True)
        return f"started {name}, with pid {process.pid}"

    async def read_process(
        self,
        name: str,
        offset: Annotated[int, Field(ge=0, description="the last read's next offset")] = 0,
        wait: Annotated[
            float, Field(ge=0, le=_MAX_SECONDS, description="seconds to wait for it to end first")
        ] = 0,
        sandbox: SandboxName = MAIN,
    ) -> str:
        """Return a background process's output from a byte offset, and whether it has ended."""
        source = self._get(sandbox)
        process = await source.attach(name)
        if wait:
            with trio.move_on_after(wait):
                await process.wait()
        ended = next((p.exit for p in await source.processes() if p.id == process.id), None)
        output = await process.read(offset)
        data, more = output.data[:MAX_OUTPUT], len(output.data) > MAX_OUTPUT
        decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        text = decoder.decode(data, final=output.eof and not more)
        next_offset = output.offset + len(data) - len(decoder.getstate()[0])
        if output.lost:
            text = f"[truncated: {output.lost} earlier bytes were overwritten]\n{text}"
        note = f"{_state(ended)}; next offset {next_offset}"
        return with_note(text, f"truncated: there is more; {note}" if more else note)

    async def write_process(
        self, name: str, text: str, close: bool = False, sandbox: SandboxName = MAIN
    ) -> str:
        """Send text, with no newline added, to a background process's stdin. `close` ends stdin."""
        process, data = await self._get(sandbox).attach(name), text.encode()
        try:
            with trio.fail_after(_STDIN_SECONDS):
                await process.stdin.send_all(data)
        except trio.BrokenResourceError:
            raise qsbx.InvalidOption(f"the stdin of {name} is closed") from None
        except trio.TooSlowError:
            raise qsbx.CapacityError(f"{name} is not reading, and may get only a part") from None
        if close:
            await process.stdin.aclose()
        return f"sent {len(data)} bytes"

    async def stop_process(
        self,
        name: str,
        signal: Annotated[str | None, Field(description='such as "TERM" or "INT"')] = None,
        sandbox: SandboxName = MAIN,
    ) -> str:
        """Kill a background process and all that it started, or only send it a signal."""
        process = await self._get(sandbox).attach(name)
        await (process.kill() if signal is None else process.send_signal(signal))
        return f"{'killed' if signal is None else 'signalled'} {name}"

    async def list_processes(self, sandbox: SandboxName = MAIN) -> str:
        """List the background processes, newest first, with those that ended recently."""
        processes = reversed(await self._get(sandbox).processes())
        lines = (f"{p.name or p.id}: {_state(p.exit)}: {p.command[:100]!r}" for p in processes)
        return "\n".join(lines) or "there are none"


def _state(ended: qsbx.Exit | None) -> str:
    return "running" if ended is None else ended.describe()

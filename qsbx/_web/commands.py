"""The routes of commands, processes, terminals and cells."""

import base64
import codecs
import functools
from typing import Annotated, Any, Literal

import attrs
import trio
from fastapi import Depends, Query, Response

from .. import _tasks
from .._api.process import Process
from .._api.running import DEFAULT_MAX_OUTPUT
from .._model.errors import InvalidOption, LimitExceeded, OutputLost
from .._model.results import CellResult, Exit, ProcessInfo
from .._model.units import MiB, format_size, parse_size
from . import context
from .context import Body, Key, Named, Paged, Size, Time, Upload
from .replies import (
    NO_CONTENT,
    TAKES_BYTES,
    Emit,
    by_age,
    gives,
    gives_lines,
    gives_page,
    lines,
    reply,
)

MAX_OUTPUT = 64 * MiB  # The server holds a whole result.

router = context.router("commands", "/sandboxes/{sandbox}")

Stream = Literal["stdout", "stderr"]
Encoding = Literal["utf-8", "base64"]
_STREAMS: tuple[Stream, ...] = ("stdout", "stderr")


class _Command(Body):
    command: str | list[str]
    env: dict[str, str] | None = None
    cwd: str | None = None
    user: str | None = None
    timeout: Time | None = None
    merge_stderr: bool = False
    login: bool = False


class StreamedCommand(_Command):
    """A text runs under bash, and a list as it is. `encoding` is of stdin and of the output."""

    stdin: str = ""
    encoding: Encoding = "utf-8"

    def options(self) -> dict[str, Any]:
        given = {name: value for name, value in self.given().items() if name != "encoding"}
        try:
            is_text = self.encoding == "utf-8"
            return {
                **given,
                "stdin": self.stdin if is_text else base64.b64decode(self.stdin, validate=True),
            }
        except ValueError:
            raise InvalidOption("stdin is not in base64") from None


class Command(StreamedCommand):
    """`max_output` is how much of each stream to keep: its start and its end, half each."""

    max_output: Size = DEFAULT_MAX_OUTPUT


class TerminalSize(Body):
    rows: int
    columns: int


class NewProcess(_Command):
    """With `pty` it has a terminal, and all its output is on stdout."""

    name: str | None = None
    pty: TerminalSize | None = None
    keep_awake: bool = False


class Signal(Body):
    signal: int | str


class Cell(Body):
    """Interpreters of one `name` share their state. By default that is the language."""

    code: str
    language: str = "python"
    name: str | None = None
    timeout: Time | None = None


@attrs.frozen(kw_only=True)
class CommandResult(Exit):
    """A finished command. `truncated` says that the middle of a stream was left out."""

    stdout: str
    stderr: str
    truncated: bool


@attrs.frozen
class Printed:
    """A piece of output."""

    stream: Stream
    data: str


@attrs.frozen
class Ended:
    """The last line of a stream that does not fail."""

    exit: Exit


@attrs.frozen
class Lost:
    """Output that nobody was reading has been overwritten. The stream goes on after it."""

    lost: Stream


@attrs.frozen
class ProcessOutput:
    """`lost` counts the bytes that were asked for, and have been overwritten."""

    data: str
    next_offset: int
    lost: int
    eof: bool


class _Printer:
    """Sends a stream's pieces, and never splits a character between two."""

    def __init__(self, emit: Emit, stream: Stream, encoding: Encoding) -> None:
        self._emit = emit
        self._stream = stream
        self._decoder = (
            codecs.getincrementaldecoder("utf-8")("replace") if encoding == "utf-8" else None
        )

    async def __call__(self, data: bytes) -> None:
        """b"" is the end."""
        text = self._decoder.decode(data, not data) if self._decoder else _text(data, "base64")
        if text:
            await self._emit(Printed(self._stream, text))


def _text(data: bytes, encoding: Encoding) -> str:
    return data.decode(errors="replace") if encoding == "utf-8" else base64.b64encode(data).decode()


def _exit(ended: Exit) -> dict[str, Any]:
    return {name: getattr(ended, name) for name in attrs.fields_dict(Exit)}


async def _process(sb: Named, process: Key) -> Process:
    return await sb.attach(process)


Attached = Annotated[Process, Depends(_process)]
Offset = Annotated[int, Query(ge=0, le=1 << 53)]


@router.post("/commands", **gives(CommandResult))
async def run_command(sb: Named, body: Command) -> Response:
    """Run a command to its end. Leaving before then kills it, with all that it started."""
    if parse_size(body.max_output, "max_output") > MAX_OUTPUT:
        raise LimitExceeded(f"max_output is at most {format_size(MAX_OUTPUT)}", hint="stream it")
    result = await sb.run(**body.options())
    stdout, stderr = (_text(x, body.encoding) for x in (result.stdout_bytes, result.stderr_bytes))
    return reply(
        CommandResult(**_exit(result), stdout=stdout, stderr=stderr, truncated=result.truncated)
    )


@router.post("/commands/stream", **gives_lines(Printed | Ended))
async def stream_command(sb: Named, body: StreamedCommand) -> Response:
    """Run a command, and send its output as it comes. It waits for a slow reader."""

    async def produce(emit: Emit) -> None:
        out, err = _Printer(emit, "stdout", body.encoding), _Printer(emit, "stderr", body.encoding)
        result = await sb.run(**body.options(), max_output="0B", on_stdout=out, on_stderr=err)
        await out(b"")
        await err(b"")
        await emit(Ended(Exit(**_exit(result))))

    return lines(produce)


@router.post("/processes", **gives(ProcessInfo, 201))
async def start_process(sb: Named, body: NewProcess) -> Response:
    """Start a command, or a terminal, that goes on after the request."""
    size = (body.pty.rows, body.pty.columns) if body.pty else None
    options: dict[str, Any] = {**body.given(), "pty": size}
    return reply((await sb.spawn(**options))._info, 201)


@router.get("/processes", **gives_page(ProcessInfo))
async def list_processes(sb: Named, paging: Paged) -> Response:
    """List those that were started so, oldest first, with those that ended recently."""
    return paging.page(await sb.processes(), lambda each: by_age(each.started_at, each.id))


@router.get("/processes/{process}", **gives(ProcessInfo))
async def get_process(process: Attached) -> Response:
    """Describe a process. `exit` is null while it runs."""
    return reply(process._info)


@router.delete("/processes/{process}", **NO_CONTENT)
async def kill_process(process: Attached) -> None:
    """Kill it and all that it started."""
    await process.kill()


@router.get("/processes/{process}/output", **gives(ProcessOutput))
async def read_output(
    process: Attached, stream: Stream = "stdout", offset: Offset = 0, encoding: Encoding = "utf-8"
) -> Response:
    """Return up to 256 KiB of its output from a byte offset, without waiting."""
    output, held = await process.read(offset, stream=stream), 0
    if encoding == "utf-8":
        text, used = codecs.utf_8_decode(output.data, "replace", output.eof)
        held = len(output.data) - used
    else:
        text = _text(output.data, encoding)
    return reply(ProcessOutput(text, output.next_offset - held, output.lost, output.eof))


@router.get("/processes/{process}/stream", **gives_lines(Printed | Lost | Ended))
async def follow_process(
    sb: Named,
    process: Key,
    offset: Offset = 0,
    stderr_offset: Offset = 0,
    encoding: Encoding = "utf-8",
) -> Response:
    """Send its output from byte offsets until it ends. Leaving lets it go on."""
    attached = await sb.attach(process, offset=offset, stderr_offset=stderr_offset)

    async def follow(emit: Emit, stream: Stream) -> None:
        printer, source, data = _Printer(emit, stream, encoding), getattr(attached, stream), None
        while data != b"":
            try:
                await printer(data := await source.receive_some())
            except OutputLost:
                await emit(Lost(stream))

    async def produce(emit: Emit) -> None:
        await emit(None)
        await _tasks.gather(functools.partial(follow, emit, each) for each in _STREAMS)
        await emit(Ended(await attached.wait()))

    return lines(produce)


@router.post("/processes/{process}/stdin", **NO_CONTENT, **TAKES_BYTES)
async def write_stdin(process: Attached, body: Upload, close: bool = False) -> None:
    """Send the body to its stdin or terminal. `close` then ends its input."""
    try:
        async for data in body:
            await process.stdin.send_all(data)
    except trio.BrokenResourceError:
        raise InvalidOption("the process has closed its stdin") from None
    if close:
        await process.stdin.aclose()


@router.post("/processes/{process}/signal", **NO_CONTENT)
async def signal_process(process: Attached, body: Signal) -> None:
    """Signal its process group, by number or by a name such as "TERM"."""
    await process.send_signal(body.signal)


@router.put("/processes/{process}/size", **NO_CONTENT)
async def resize_terminal(process: Attached, body: TerminalSize) -> None:
    """Change the size of its terminal."""
    await process.resize(body.rows, body.columns)


@router.post("/cells", **gives(CellResult))
async def run_cell(sb: Named, body: Cell) -> Response:
    """Run code in an interpreter. A result's `data` has its forms by MIME type."""
    async with sb.interpreter(body.language, body.name) as interpreter:
        return reply(await interpreter.run(body.code, timeout=body.timeout))

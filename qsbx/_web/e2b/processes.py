"""E2B's routes for commands and terminals."""

import base64
import shlex
from typing import Annotated, Any, Literal

import trio
from fastapi import APIRouter, Header, Response
from pydantic import Base64Bytes, Field

from ..._api.process import Process
from ..._model.errors import OutputLost
from ..._model.results import ProcessInfo
from ..context import Upload
from ..replies import Emit, reply
from .guest import Guest, OwnGuest, valid_text
from .wire import Message, Refused, frames, messages, only_message

_KEEP_ALIVE: dict[str, Any] = {"event": {"keepalive": {}}}

router = APIRouter(prefix="/process.Process")


class Size(Message):
    rows: int
    cols: int


class Terminal(Message):
    size: Size


class Config(Message):
    cmd: str
    args: list[str] = Field(default_factory=list)
    envs: dict[str, str] = Field(default_factory=dict)
    cwd: str = ""


class Start(Message):
    process: Config
    pty: Terminal | None = None
    tag: str | None = None
    stdin: bool = True


class Selector(Message):
    pid: int | None = None
    tag: str | None = None


class Selected(Message):
    process: Selector


class Resize(Selected):
    pty: Terminal


class Input(Message):
    stdin: Base64Bytes = b""
    pty: Base64Bytes = b""


class Piece(Message):
    input: Input


class SendInput(Selected, Piece):
    pass


class StreamedInput(Message):
    start: Selected | None = None
    data: Piece | None = None
    keepalive: Message | None = None


class SendSignal(Selected):
    signal: Literal["SIGNAL_SIGTERM", "SIGNAL_SIGKILL"]


async def _running(guest: Guest) -> list[ProcessInfo]:
    found = await guest.sb.processes()
    return [x for x in found if x.exit is None and not (x.name or "").startswith("interpreter-")]


async def _find(guest: Guest, selector: Selector) -> Process:
    for each in await _running(guest):
        if each.pid == selector.pid or (selector.tag is not None and each.name == selector.tag):
            return await guest.sb.attach(each.id)
    raise Refused(404, f"the process {selector.pid or selector.tag!s:.200} was not found")


async def _follow(emit: Emit, process: Process) -> None:
    fields = ("pty" if process._info.pty else "stdout", "stderr")

    async def relay(index: int, data: bytes) -> None:
        await emit({"event": {"data": {fields[index]: base64.b64encode(data).decode()}}})

    await emit({"event": {"start": {"pid": process.pid}}})
    try:
        ended = await process._follow(relay)
    except OutputLost as lost:
        raise Refused(500, lost.message, "data_loss") from None
    if ended.timed_out:
        raise Refused(504, f"the command {ended.describe()}", "deadline_exceeded")
    end = {
        "exitCode": ended.exit_code if ended.signal is None else -1,
        "exited": ended.signal is None,
        "status": ended.describe(),
        **({} if ended.ok else {"error": ended.describe()}),
    }
    await emit({"event": {"end": end}})


@router.post("/Start")
async def start(
    guest: OwnGuest, body: Upload, connect_timeout_ms: Annotated[int, Header(ge=0, le=1 << 53)] = 0
) -> Response:
    async def produce(emit: Emit) -> None:
        asked = await only_message(Start, body)
        try:
            process = await guest.sb.spawn(
                [asked.process.cmd, *asked.process.args],
                pty=(asked.pty.size.rows, asked.pty.size.cols) if asked.pty else None,
                name=asked.tag,
                env=asked.process.envs,
                cwd=await guest.path(asked.process.cwd),
                user=guest.user,
                timeout=connect_timeout_ms / 1000 or None,
                stdin=asked.stdin,
            )
        except OSError as error:
            raise Refused(400, str(error)) from None
        await _follow(emit, process)

    return frames(produce, _KEEP_ALIVE)


@router.post("/Connect")
async def connect(guest: OwnGuest, body: Upload) -> Response:
    async def produce(emit: Emit) -> None:
        await _follow(emit, await _find(guest, (await only_message(Selected, body)).process))

    return frames(produce, _KEEP_ALIVE)


def _listed(process: ProcessInfo) -> dict[str, Any]:
    try:
        cmd, *args = shlex.split(valid_text(process.command))
    except ValueError:  # A long one is kept only in part.
        cmd, args = valid_text(process.command), []
    tag = {} if process.name is None else {"tag": process.name}
    return {"pid": process.pid, "config": {"cmd": cmd, "args": args}, **tag}


@router.post("/List")
async def list_processes(guest: OwnGuest) -> Response:
    return reply({"processes": [*map(_listed, await _running(guest))]})


@router.post("/Update")
async def resize(guest: OwnGuest, body: Resize) -> Response:
    await (await _find(guest, body.process)).resize(body.pty.size.rows, body.pty.size.cols)
    return reply({})


async def _send(process: Process, piece: Piece) -> None:
    try:
        await process.stdin.send_all(piece.input.stdin + piece.input.pty)
    except trio.BrokenResourceError:
        raise Refused(409, "the process's stdin is closed") from None


@router.post("/SendInput")
async def send_input(guest: OwnGuest, body: SendInput) -> Response:
    await _send(await _find(guest, body.process), body)
    return reply({})


@router.post("/StreamInput")
async def stream_input(guest: OwnGuest, body: Upload) -> Response:
    async def produce(emit: Emit) -> None:
        next_message = messages(StreamedInput, body)
        if (first := await next_message()) is None or first.start is None:
            raise Refused(400, "the stream does not start with a process")
        process = await _find(guest, first.start.process)
        while (message := await next_message()) is not None:
            if message.data is not None:
                await _send(process, message.data)
        await emit({})

    return frames(produce)


@router.post("/CloseStdin")
async def close_stdin(guest: OwnGuest, body: Selected) -> Response:
    await (await _find(guest, body.process)).stdin.aclose()
    return reply({})


@router.post("/SendSignal")
async def send_signal(guest: OwnGuest, body: SendSignal) -> Response:
    process = await _find(guest, body.process)
    await (process.kill() if body.signal == "SIGNAL_SIGKILL" else process.send_signal("TERM"))
    return reply({})

"""The routes of E2B's code interpreter. A context is an interpreter of that name."""

import codecs
import contextlib
import time
import weakref
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from typing import Annotated, Any

import attrs
import pydantic
import trio
from fastapi import APIRouter, Path, Response

from ..._api.interpreter import Interpreter, parse_language
from ..._api.running import checked_env
from ..._model.errors import Error, SandboxGone
from ..._model.names import new_id
from ..._model.results import CellError, CellResult, Display
from ..replies import Streamed, Write, encode, reply
from .env_cells import env_cells
from .guest import Guest, OwnGuest
from .wire import Message, Refused

MAX_CONTEXTS = 256
# In the guest's memory, so that the list is forked, restored and lost together with the kernels.
_FOLDER = "/run/qsbx-contexts"
_DEFAULTS = ("python", "javascript")
_FORMS = {
    "text/plain": "text",
    "text/html": "html",
    "text/markdown": "markdown",
    "text/latex": "latex",
    "image/svg+xml": "svg",
    "image/png": "png",
    "image/jpeg": "jpeg",
    "application/pdf": "pdf",
    "application/json": "json",
    "application/javascript": "javascript",
    "e2b/chart": "chart",
    "e2b/data": "data",
}
_STARTUP = {"PYTHONSTARTUP": "/usr/local/lib/qsbx/e2b_startup.py"}  # In the image `data`.
_UNDO_SECONDS = 60
_turns = weakref.WeakValueDictionary[tuple[str, str], trio.Lock]()
_ID = "^[a-z0-9]{1,64}$"

router = APIRouter()


class NewContext(Message):
    language: str = "python"
    cwd: str = ""


class Context(Message):
    id: str = pydantic.Field(pattern=_ID)
    language: str
    cwd: str

    def open(self, guest: Guest) -> AbstractAsyncContextManager[Interpreter]:
        env = _STARTUP if self.language == "python" else None
        return guest.sb.interpreter(self.language, self.id, env=env, cwd=self.cwd, user=guest.user)


class Execute(Message):
    code: str
    context_id: str | None = pydantic.Field(None, pattern=_ID)
    language: str | None = None
    env_vars: dict[str, str] | None = None


ContextId = Annotated[str, Path(pattern=_ID)]


async def _default(guest: Guest, language: str) -> Context:
    language = parse_language(language)
    return Context.model_construct(id=language, language=language, cwd=await guest.home())


async def _find(guest: Guest, id: str) -> Context:
    if id in _DEFAULTS:
        return await _default(guest, id)
    try:
        text = await guest.sb.files.read_bytes(f"{_FOLDER}/{id}", max_size="64K", user="root")
        return Context.model_validate_json(text)
    except (FileNotFoundError, pydantic.ValidationError):
        raise Refused(404, f"the context {id} was not found") from None


async def _made(guest: Guest) -> list[str]:
    with contextlib.suppress(FileNotFoundError):
        return [each.name for each in await guest.sb.files.list(_FOLDER, user="root")]
    return []


@router.post("/contexts")
async def create_context(guest: OwnGuest, body: NewContext) -> Response:
    if len(await _made(guest)) >= MAX_CONTEXTS:
        raise Refused(429, f"a sandbox takes {MAX_CONTEXTS} contexts")
    language, cwd = parse_language(body.language), await guest.path(body.cwd)
    async with (context := Context(id=new_id(), language=language, cwd=cwd)).open(guest):
        path = f"{_FOLDER}/{context.id}"
        await guest.sb.files.write(path, context.model_dump_json(), user="root")
    return reply(context.model_dump())


@router.get("/contexts")
async def list_contexts(guest: OwnGuest) -> Response:
    ids = [*_DEFAULTS, *(await _made(guest))[:MAX_CONTEXTS]]
    return reply([(await _find(guest, id)).model_dump() for id in ids])


@router.post("/contexts/{id}/restart")
async def restart_context(guest: OwnGuest, id: ContextId) -> Response:
    async with (await _find(guest, id)).open(guest) as interpreter:
        await interpreter.kill()  # The next cell starts another.
    return reply({})


@router.delete("/contexts/{id}")
async def remove_context(guest: OwnGuest, id: ContextId) -> Response:
    await restart_context(guest, id)
    await guest.sb.files.remove(f"{_FOLDER}/{id}", missing_ok=True, user="root")
    return reply({})


def _result(display: Display) -> dict[str, Any]:
    forms = {_FORMS[kind]: value for kind, value in display.data.items() if kind in _FORMS}
    extra = {kind: value for kind, value in display.data.items() if kind not in _FORMS}
    if isinstance(text := forms.get("text"), str) and text[:1] + text[1:][-1:] in ("''", '""'):
        forms["text"] = text[1:-1]  # E2B shows a string without its quotes.
    return {"type": "result", **forms, "extra": extra, "is_main_result": display.is_value}


async def _with_env(
    interpreter: Interpreter, env: dict[str, str], run: Callable[[], Awaitable[CellResult]]
) -> CellResult:
    set_them, undo = env_cells(interpreter.language, env)
    try:
        if not (setting := await interpreter.run(set_them)).ok:
            return setting
        return await run()
    finally:
        with trio.move_on_after(_UNDO_SECONDS, shield=True):
            await interpreter.run(undo)


@router.post("/execute")
async def execute(guest: OwnGuest, body: Execute) -> Response:
    """Silence is not filled, since the SDKs time a cell out by it. Their leaving ends it."""
    env = checked_env(body.env_vars)
    if body.context_id is None:
        context = await _default(guest, body.language or "python")
    else:
        context = await _find(guest, body.context_id)

    async def produce(write: Write) -> None:
        async def emit(value: dict[str, Any]) -> None:
            await write(encode(value) + b"\n")

        def printer(stream: str) -> Callable[[bytes], Awaitable[None]]:
            decode = codecs.getincrementaldecoder("utf-8")("replace").decode
            return lambda x: emit({"type": stream, "text": decode(x), "timestamp": time.time_ns()})

        async def run() -> CellResult:
            out, err = printer("stdout"), printer("stderr")
            return await interpreter.run(body.code, on_stdout=out, on_stderr=err)

        turn = _turns.setdefault((guest.sb.id, context.id), trio.Lock())
        async with turn, context.open(guest) as interpreter:
            await write(b"")
            try:
                result = await (_with_env(interpreter, env, run) if env else run())
            except SandboxGone:
                raise
            except Error as failed:
                error = CellError(name=type(failed).__name__, value=failed.message, traceback="")
                result = CellResult(error=error)
        if result.truncated:
            await printer("stderr")(b"qsbx: the cell's output is too large, so some may be lost\n")
        if result.number is not None:
            await emit({"type": "number_of_executions", "execution_count": result.number})
        for display in result.results:
            await emit(_result(display))
        if result.error is not None:
            await emit({"type": "error", **attrs.asdict(result.error)})

    return Streamed(produce, "application/jsonl")

"""Offering the tools through the MCP SDK."""

import base64
import inspect
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from types import SimpleNamespace
from typing import Any, cast

import pydantic
import trio
from mcp import types
from mcp.server.lowlevel import Server
from mcp.server.stdio import stdio_server

import qsbx
from qsbx.cli import stdio

from .._output import with_note
from .code import CodeTools
from .commands import CommandTools
from .files import FileTools
from .replies import Reply
from .session import MAX_OUTPUT, Session

Tool = Callable[..., Awaitable[str | Reply]]

_READ_ONLY = ("read_process", "list_processes", "read_file", "status")
_MAX_REPLY = MAX_OUTPUT + 200  # Characters. A tool that pages its output adds a note to it.
_INSTRUCTIONS = (
    "These tools act in a Linux VM, not on the user's machine. It is destroyed when this session "
    "ends. Its network reaches only what `status` lists. Take a checkpoint before a risky step, "
    "and fork to try alternatives."
)


async def serve(session: Session, options: dict[str, Any], lines: AsyncIterator[str]) -> None:
    """Answer until `lines` ends. The handshake does not wait for the sandbox, but tools do."""
    server = _build(session)
    # The part of a text file's interface that the SDK writes to.
    output = SimpleNamespace(
        write=lambda text: stdio.write(1, text.encode()), flush=trio.lowlevel.checkpoint
    )
    async with trio.open_nursery() as nursery:
        nursery.start_soon(session.start, options)
        async with stdio_server(cast(Any, lines), cast(Any, output)) as (read, send):
            await server.run(read, send, server.create_initialization_options())
        nursery.cancel_scope.cancel()


def _tools(session: Session) -> list[Tool]:
    commands, files = CommandTools(session), FileTools(session)
    tools: list[Tool] = [
        commands.run,
        CodeTools(session).run_code,
        commands.start_process,
        commands.read_process,
        commands.write_process,
        commands.stop_process,
        commands.list_processes,
        files.read_file,
        files.write_file,
        files.edit_file,
        session.status,
        session.reboot,
    ]
    if session.max_checkpoints:
        tools += [session.checkpoint, session.rollback]
    if session.max_sandboxes > 1:
        tools += [session.fork, session.destroy_fork]
    return tools


def _build(session: Session) -> Server[Any]:
    tools = _tools(session)
    described = [_describe(tool) for tool in tools]
    checked = {tool.__name__: pydantic.validate_call(tool) for tool in tools}

    async def list_tools(_: object, __: object) -> types.ListToolsResult:
        return types.ListToolsResult(tools=described)

    async def call_tool(_: object, params: types.CallToolRequestParams) -> types.CallToolResult:
        if params.name not in checked:
            return _result(Reply(f"there is no tool {params.name!r}", failed=True))
        await session.started.wait()
        try:
            reply = await checked[params.name](**params.arguments or {})
        except (pydantic.ValidationError, qsbx.Error, OSError) as error:
            reply = Reply(_explain(error), failed=True)
        return _result(Reply(reply) if isinstance(reply, str) else reply)

    return Server(
        "qsbx",
        version=qsbx.__version__,
        instructions=_INSTRUCTIONS,
        on_list_tools=list_tools,
        on_call_tool=call_tool,
    )


def _describe(tool: Tool) -> types.Tool:
    schema = pydantic.TypeAdapter(cast(Any, tool)).json_schema()
    for parameter in schema["properties"].values():
        parameter.pop("title", None)  # It only repeats the name.
    return types.Tool(
        name=tool.__name__,
        description=" ".join((inspect.getdoc(tool) or "").split()),
        input_schema=schema,
        annotations=types.ToolAnnotations(read_only_hint=tool.__name__ in _READ_ONLY),
    )


def _explain(error: pydantic.ValidationError | qsbx.Error | OSError) -> str:
    if isinstance(error, pydantic.ValidationError):
        return "\n".join(f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors())
    if isinstance(error, OSError):
        place = "" if error.filename is None else f"{os.fsdecode(error.filename)}: "
        return f"{place}{error.strerror}"
    hint = "use `reboot` or `rollback`" if isinstance(error, qsbx.NotRunning) else error.hint
    return f"{error.message}\nhint: {hint}" if hint else error.message


def _result(reply: Reply) -> types.CallToolResult:
    if (excess := len(text := reply.text) - _MAX_REPLY) > 0:
        text = with_note(text[:_MAX_REPLY], f"truncated: {excess} more characters")
    text = text.encode(errors="backslashreplace").decode()  # A guest's names need not be UTF-8.
    images = (
        types.ImageContent(mime_type=each.mime_type, data=base64.b64encode(each.data).decode())
        for each in reply.images
    )
    content: list[types.ContentBlock] = [types.TextContent(text=text), *images]
    return types.CallToolResult(content=content, is_error=reply.failed)

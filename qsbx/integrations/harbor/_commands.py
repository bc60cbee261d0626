"""Running a command as Harbor's Docker environment does."""

import codecs
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from harbor.environments.base import ExecResult

import qsbx.aio

from .._output import transcript

Show = Callable[[str, str], Awaitable[None]]


async def run(
    sb: qsbx.aio.Sandbox,
    argv: Sequence[str],
    timeout: int | None,
    show: Show | None,
    **options: Any,
) -> ExecResult:
    """There stderr is part of stdout, and a timeout is a RuntimeError."""
    decoder = codecs.getincrementaldecoder("utf-8")("replace")

    async def pass_on(data: bytes) -> None:
        if show is not None and (text := decoder.decode(data)):
            await show(text, "stdout")

    streamed = None if show is None else pass_on
    try:
        result = await sb.run(
            argv, timeout=timeout or None, merge_stderr=True, on_stdout=streamed, **options
        )
    except qsbx.InvalidOption as error:  # Such as a missing user or folder.
        return ExecResult(stdout=f"{error}\n", return_code=126)
    if result.timed_out:
        raise RuntimeError(f"Command timed out after {timeout} seconds")
    return ExecResult(stdout=transcript(result) or None, return_code=result.exit_code)

"""Running a command on this process's own streams, with or without a terminal in the guest."""

import contextlib
import functools
import math
import os
import signal
from typing import TYPE_CHECKING, Any

import trio

import qsbx

from . import stdio
from .output import complain

if TYPE_CHECKING:
    from .._quick.client import Started

TIMED_OUT = 124

_SHELL = [
    *("/bin/sh", "-c"),
    "case $SHELL in */nologin|*/false) exec sh; esac; "
    'exec "${SHELL:-$(command -v bash || echo sh)}"',
]
_POLL_SECONDS = (0.5, 1, 2)
_HANG_UP_SECONDS = 5
# Images seldom have more terminal descriptions than these, and the agent's default suits others.
_COMMON_TERMINALS = ("dumb", "linux", "screen", "screen-256color", "vt100", "xterm")


def status_of(ended: qsbx.Exit) -> int:
    if ended.timed_out or ended.oom_killed or ended.process_limit_hit:
        complain("warning", f"the command {ended.describe()}")
    return TIMED_OUT if ended.timed_out else ended.exit_code


async def on_pipes(
    sb: qsbx.Sandbox, command: str | list[str], *, stdin: bool = True, **options: Any
) -> qsbx.Exit:
    """Run a command, which is killed if this is cancelled."""
    return await sb.run(
        command,
        stdin=stdio.chunks() if stdin else None,
        max_output="0B",
        on_stdout=functools.partial(stdio.write, 1),
        on_stderr=functools.partial(stdio.write, 2),
        **options,
    )


async def take_over(started: "Started") -> qsbx.Exit:
    """Like `on_pipes`, for a command that the quick client has started."""
    from .._quick import takeover

    stdout, stderr = (functools.partial(stdio.write, fd) for fd in (1, 2))
    return await takeover.finish(started, stdio.chunks(), stdout, stderr)


async def on_terminal(
    sb: qsbx.Sandbox, command: str | list[str], *, keep_awake: bool = True, **options: Any
) -> qsbx.Exit:
    """Run a command on a guest terminal of this one's size. If cancelled, kill it or send HUP."""
    if (kind := os.environ.get("TERM")) in _COMMON_TERMINALS:
        options["env"] = {"TERM": kind, **options.get("env", {})}
    with trio.open_signal_receiver(signal.SIGWINCH) as resizes:
        process = await sb.spawn(
            command, pty=stdio.terminal_size(), keep_awake=keep_awake, **options
        )

        async def resize() -> None:
            async for _ in resizes:
                await process.resize(*stdio.terminal_size())

        try:
            with stdio.raw_terminal():
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(resize)
                    nursery.start_soon(feed, process)
                    await _show(sb, process, keep_awake)
                    nursery.cancel_scope.cancel()
            return await process.wait()
        except BaseException:
            with trio.move_on_after(_HANG_UP_SECONDS, shield=True), contextlib.suppress(qsbx.Error):
                await (process.kill() if keep_awake else process.send_signal("HUP"))
            raise


async def shell(sb: qsbx.Sandbox, **options: Any) -> qsbx.Exit:
    """Run the user's shell: on a terminal, unless stdin is a script for it."""
    if os.isatty(0):
        return await on_terminal(sb, _SHELL, keep_awake=False, **options)
    return await on_pipes(sb, _SHELL, **options)


async def feed(process: qsbx.Process) -> None:
    """Copy this program's stdin to `process`, until either end closes."""
    with contextlib.suppress(trio.BrokenResourceError):
        while data := await stdio.read():
            await process.stdin.send_all(data)
        await process.stdin.aclose()


async def _show(sb: qsbx.Sandbox, process: qsbx.Process, keep_polling: bool) -> None:
    """Copy the output of `process` until it ends, even if a background job keeps its terminal.

    `wait` would keep the sandbox awake, so this polls for the end a few times after any output.
    """
    polls = 0
    while True:
        last = _POLL_SECONDS[-1] if keep_polling else math.inf
        with trio.move_on_after(_POLL_SECONDS[polls] if polls < len(_POLL_SECONDS) else last) as t:
            data = await process.stdout.receive_some()
        if not t.cancelled_caught:
            if not data:
                return
            await stdio.write(1, data)
            polls = 0
        elif all(each.exit for each in await sb.processes() if each.id == process.id):
            await stdio.write(1, (await process.read(process.stdout.offset)).data)
            await process.stdout.aclose()
            return
        else:
            polls += 1

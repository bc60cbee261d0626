"""Carrying out what a key asked for."""

import time

import qsbx

from . import formats
from .board import Action, Board, Notice
from .feed import Feed

_IN_PROGRESS = {
    "sleep": "saving",
    "wake": "waking",
    "pause": "pausing",
    "checkpoint": "saving",
    "fork": "forking",
    "destroy": "ending",
}


async def perform(action: Action, board: Board, feed: Feed) -> Notice:
    """Do it, and tell the board how it went."""
    row = action.row
    row.in_progress.append(_IN_PROGRESS[action.verb])
    try:
        notice = Notice.of(await _call(action, await feed.handle(row)), time.time())
    except qsbx.Error as error:
        text = f"cannot {action.verb} {row.info.name}: {formats.error_text(error)}"
        notice = Notice.of(text, time.time(), failed=True)
    finally:
        row.in_progress.remove(_IN_PROGRESS[action.verb])
    board.notice = notice
    feed.relist()
    return notice


async def _call(action: Action, sb: qsbx.Sandbox) -> str:
    began = time.monotonic()
    if action.verb == "sleep":
        await sb.sleep()
        done = f"put {sb.name} to sleep"
    elif action.verb == "pause":
        await sb.pause()
        done = f"paused {sb.name}"
    elif action.verb == "wake" and action.row.info.state in ("stopped", "failed"):
        await sb.start()
        done = f"booted {sb.name}"
    elif action.verb == "wake":
        await sb.wake()
        done = f"woke {sb.name}"
    elif action.verb == "checkpoint":
        checkpoint = await sb.checkpoint(action.name or None)
        done = f"saved {sb.name} as the checkpoint {checkpoint.name or checkpoint.id}"
    elif action.verb == "fork":
        options: qsbx.ForkOptions = {"name": action.name} if action.name else {}
        options["persistent"] = True  # As with `qsbx fork`. It would else end with this screen.
        (child,) = await sb.fork(**options)
        done = f"forked {sb.name} as {child.name}"
    else:
        await sb.destroy()
        done = f"destroyed {sb.name}"
    return f"{done} in {formats.latency(time.monotonic() - began)}"

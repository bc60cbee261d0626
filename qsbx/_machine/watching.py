"""Looking at a sandbox. None of this counts as use."""

import contextlib
import time

import trio

from .._model.errors import Error
from .._model.guest import Status
from .._model.transport import R
from .._model.watching import Peek, Stats
from .._qemu import watchdog
from .._store import files
from . import activity
from .machine import Machine

_ANSWER_SECONDS = 3.0
_CONSOLE_BYTES = 64 << 10


async def stats(machine: Machine) -> Stats:
    status = await _ask(machine, "status", Status)
    awake = await activity.kept_awake_by(machine, _ANSWER_SECONDS) if status else ()
    manifest, stored = machine.manifest, 0
    for name in manifest.own_files():
        with contextlib.suppress(FileNotFoundError):  # A transition is replacing it.
            stored += files.allocated([machine.folder / name])
    connections = machine.gate.connections()
    return Stats(
        at=time.time(),
        state=manifest.state,
        cpu_seconds=status.cpu_seconds if status else None,
        memory_used=status.memory_used if status else None,
        disk_used=status.disk_used if status else None,
        stored=stored,
        sent=machine.gate.sent_before + sum(each.sent for each in connections),
        received=machine.gate.received_before + sum(each.received for each in connections),
        connections=connections,
        woke_at=machine.woke_at,
        wake_seconds=machine.wake_seconds,
        kept_awake_by=awake,
    )


async def peek(machine: Machine) -> Peek | None:
    return await _ask(machine, "peek", Peek)


def console(machine: Machine) -> str:
    try:
        text = (machine.folder / watchdog.LOGS[0]).read_bytes()
    except FileNotFoundError:
        return ""
    return text[-_CONSOLE_BYTES:].decode(errors="replace")


async def _ask(machine: Machine, op: str, reply: type[R]) -> R | None:
    await trio.lowlevel.checkpoint()
    if machine.answering:
        with trio.move_on_after(_ANSWER_SECONDS), contextlib.suppress(Error, OSError):
            return await machine.channel.call(op, {}, reply)
    return None

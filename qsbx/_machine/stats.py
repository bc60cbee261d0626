"""A sandbox's statistics, processes and console. Reading them never keeps it awake."""

import contextlib
import time

import trio

from .._model.errors import Error
from .._model.guest import Status
from .._model.transport import R
from .._model.watching import Peek, Stats
from .._qemu import watchdog
from .machine import Machine

_ANSWER_SECONDS = 3.0
_CONSOLE_BYTES = 64 << 10


async def stats(machine: Machine) -> Stats:
    status = await _ask(machine, "status", Status)
    awake = await machine.activity.kept_awake_by(machine.channel, _ANSWER_SECONDS) if status else ()
    manifest, (woke_at, wake_seconds) = machine.manifest, machine.last_wake or (None, None)
    connections = machine.gate.connections()
    saved = filter(None, (manifest.memory, manifest.changes))
    own_memory = filter(machine.folder.is_only_holder, saved)
    return Stats(
        at=time.time(),
        state=manifest.state,
        cpu_seconds=status.cpu_seconds if status else None,
        memory_used=status.memory_used if status else None,
        disk_used=status.disk_used if status else None,
        stored=machine.folder.allocated([*manifest.own_files(), *own_memory]),
        sent=machine.gate.sent_before + sum(each.sent for each in connections),
        received=machine.gate.received_before + sum(each.received for each in connections),
        connections=connections,
        woke_at=woke_at,
        wake_seconds=wake_seconds,
        kept_awake_by=awake,
    )


async def peek(machine: Machine) -> Peek | None:
    return await _ask(machine, "peek", Peek)


def console(machine: Machine) -> str:
    try:
        text = machine.folder.read_bytes(watchdog.LOGS[0])
    except FileNotFoundError:
        return ""
    return text[-_CONSOLE_BYTES:].decode(errors="replace")


async def _ask(machine: Machine, op: str, reply: type[R]) -> R | None:
    await trio.lowlevel.checkpoint()
    if machine.is_answering:
        with trio.move_on_after(_ANSWER_SECONDS), contextlib.suppress(Error, OSError):
            return await machine.channel.call(op, {}, reply)
    return None

"""Passing a guest's lookups and outgoing connections to its gate, which applies the rules."""

import contextlib
import functools
from typing import Any

import trio

from .._model import traffic
from .._model.errors import Error, StaleHandle
from .._model.guest import GuestRequest
from .._model.transport import Migrated
from .._net.lookups import Answer
from .._net.pace import Bucket
from .._net.stream import Connection
from . import lifecycle
from .machine import Machine

_REQUESTS_PER_SECOND = 1000  # Denied ones too: each costs the host a task and an event.
_MAX_UNREAD_ANSWERS, _RECORD_OVERHEAD = 4 << 20, 200  # Bytes. Programs ask again for the rest.
_RETRY_SECONDS = 1.0
_STALLED_SECONDS = 5.0  # After this, bytes that the guest does not take no longer keep it awake.


async def listen(machine: Machine) -> None:
    """Hand the guest's lookups and connections to its gate, for as long as one VM runs."""
    epoch, pace = machine.manifest.epoch, Bucket(_REQUESTS_PER_SECOND)
    call, clients, unread = functools.partial(_call, machine), machine.clients, 0

    def answer(number: int, found: Answer) -> None:
        nonlocal unread
        size = sum(_RECORD_OVERHEAD + len(data) for _, _, data in found.records or ())

        def taken(_: object) -> None:
            nonlocal unread
            unread -= size

        if _is_current(machine, epoch) and unread + size <= _MAX_UNREAD_ANSWERS:
            unread += size
            records = {} if found.records is None else {"records": found.records}
            args = {"number": number, "outcome": found.outcome, **records}
            machine.channel.post_for_reply("answer_lookup", args, type(None), taken)

    while _is_current(machine, epoch):
        try:
            args = {"after": clients.last_outbound}
            reply = await machine.channel.call("next_wishes", args, traffic.OutboundRequests)
        except (Error, OSError):
            await trio.sleep(_RETRY_SECONDS)
            continue
        for request in reply.wishes:
            if request.number > clients.last_outbound and _is_current(machine, epoch):
                clients.note_outbound(request.number)
                if request.port is None:
                    machine.gate.look_up(request, functools.partial(answer, request.number))
                else:
                    client = Connection(call, machine.id, epoch, f"out.{request.number}")
                    await machine.gate.connect(request, client)
        await pace.spend(len(reply.wishes) or 1)


def _is_current(machine: Machine, epoch: str | None) -> bool:
    return machine.manifest.epoch == epoch and machine.state.has_memory


async def _call(machine: Machine, request: GuestRequest[Any]) -> Any:
    """Make a request about an outgoing connection, of the guest wherever it now is."""
    if machine.onward is None:
        with contextlib.suppress(Migrated):
            return await _call_here(machine, request)
    assert machine.onward is not None
    return await machine.onward.call(request.but(resumed=True))


async def _call_here(machine: Machine, request: GuestRequest[Any]) -> Any:
    """Only data, or the outcome of a slow `connect`, wakes the guest and keeps it awake."""
    args = request.arguments()

    async def ask() -> Any:
        if not _is_current(machine, request.epoch):
            raise StaleHandle("the sandbox was restored, rebooted or stopped")
        if machine.onward is not None:
            raise machine.refusal()
        if isinstance(request, traffic.Disconnect):
            return machine.channel.post(request.op, args)
        return await machine.channel.call(request.op, args, request.reply)

    has_data = isinstance(request, traffic.Send) and bool(request.data)
    if has_data or (isinstance(request, traffic.WatchAttempt) and not request.wait):
        async with lifecycle.in_use(machine):
            with trio.move_on_after(_STALLED_SECONDS):
                return await ask()
    reply = await ask()
    if has_data or (isinstance(reply, traffic.Received) and reply.data):
        machine.activity.touch()
    return reply

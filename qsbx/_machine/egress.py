"""Passing a guest's lookups and outgoing connections to its gate, which applies the rules."""

import contextlib
import functools
from typing import Any

import trio

from .._model import traffic
from .._model.errors import Error, StaleHandle
from .._model.guest import GuestRequest
from .._model.transport import Migrated
from .._net.pace import Bucket
from .._net.stream import Connection
from . import lifecycle
from .machine import Machine

_REQUESTS_PER_SECOND = 1000  # Denied ones too: each costs the host a task and an event.
_RETRY_SECONDS = 1.0
_STALLED_SECONDS = 5.0  # After this, bytes that the guest does not take no longer keep it awake.


async def listen(machine: Machine) -> None:
    """Hand the guest's lookups and connections to its gate, for as long as one VM runs."""
    epoch, pace = machine.manifest.epoch, Bucket(_REQUESTS_PER_SECOND)
    call, clients = functools.partial(_call, machine), machine.clients

    def answer(number: int, outcome: str) -> None:
        if _is_current(machine, epoch):
            machine.channel.post("answer_lookup", {"number": number, "outcome": outcome})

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
    """Only data keeps the guest awake; an open connection does not."""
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
    if has_data:
        async with lifecycle.in_use(machine):
            with trio.move_on_after(_STALLED_SECONDS):
                return await ask()
    reply = await ask()
    if has_data or (isinstance(reply, traffic.Received) and reply.data):
        machine.activity.touch()
    return reply

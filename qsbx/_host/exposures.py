"""Changing which ports of a sandbox the gateway serves."""

import time

from .._machine.machine import Machine, Transition
from .._model.errors import CapacityError, NotFound
from .._model.exposure import Expose
from .._model.records import MAX_EXPOSURES, Exposed


def live(machine: Machine) -> tuple[Exposed, ...]:
    now, all_ = time.time(), machine.manifest.exposures
    return tuple(each for each in all_ if now < (each.exposure.expires_at or now + 1))


async def expose(machine: Machine, request: Expose) -> str:
    async def work(t: Transition) -> str:
        if len(others := live(machine)) >= MAX_EXPOSURES:
            message = f"a sandbox can have {MAX_EXPOSURES} exposed URLs"
            raise CapacityError(message, hint="`unexpose` one")
        exposed, url = machine.context.gateway.add(
            machine.id, request.port, request.ttl, request.embed
        )
        await _commit(t, (*others, exposed))
        return url

    return await machine.transition(work, wait_out=True, needs_files=False)


async def unexpose(machine: Machine, key: str) -> None:
    async def work(t: Transition) -> None:
        before = live(machine)
        others = tuple(e for e in before if key not in (e.exposure.id, e.exposure.origin))
        if others == before:
            raise NotFound(f"{machine.manifest.name} has nothing exposed as {key!r}")
        await _commit(t, others)

    await machine.transition(work, wait_out=True, needs_files=False)


async def _commit(t: Transition, exposures: tuple[Exposed, ...]) -> None:
    try:
        await t.commit(exposures=exposures)
    finally:
        t.machine.context.gateway.follow(t.manifest.id, t.manifest.exposures)

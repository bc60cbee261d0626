"""Changing which ports of a sandbox the gateway serves."""

import time

from .._gateway.gateway import Gateway
from .._machine.machine import Machine
from .._model.errors import CapacityError, NotFound
from .._model.exposure import Expose
from .._model.records import MAX_EXPOSURES, Exposed


def live(machine: Machine) -> tuple[Exposed, ...]:
    now, all_ = time.time(), machine.manifest.exposures
    return tuple(each for each in all_ if now < (each.exposure.expires_at or now + 1))


async def expose(gateway: Gateway, machine: Machine, request: Expose) -> str:
    async def work() -> str:
        if len(others := live(machine)) >= MAX_EXPOSURES:
            message = f"a sandbox can have {MAX_EXPOSURES} exposed URLs"
            raise CapacityError(message, hint="`unexpose` one")
        exposed, url = gateway.add(machine.manifest.id, request.port, request.ttl)
        await _commit(gateway, machine, (*others, exposed))
        return url

    return await machine.transition(work, wait_out=True)


async def unexpose(gateway: Gateway, machine: Machine, key: str) -> None:
    async def work() -> None:
        before = live(machine)
        others = tuple(e for e in before if key not in (e.exposure.id, e.exposure.origin))
        if others == before:
            raise NotFound(f"{machine.manifest.name} has nothing exposed as {key!r}")
        await _commit(gateway, machine, others)

    await machine.transition(work, wait_out=True)


async def _commit(gateway: Gateway, machine: Machine, exposures: tuple[Exposed, ...]) -> None:
    try:
        await machine.commit(exposures=exposures)
    finally:
        gateway.follow(machine.manifest.id, machine.manifest.exposures)

"""An adapter that lets the commands for one host use a fleet."""

import contextlib
from collections.abc import AsyncIterator
from typing import Any, NoReturn

import qsbx
from qsbx.fleet import Fleet


def _refuse(what: str) -> NoReturn:
    raise qsbx.InvalidOption(
        f"a fleet has no {what} of its own: each node does",
        hint="give --host the URL of one, from `qsbx fleet nodes`",
    )


async def _host_of(fleet: Fleet, sandbox: str | None, what: str) -> qsbx.Host:
    if sandbox is None:
        _refuse(what)
    return await fleet.host(await fleet.locate(sandbox))


class _Audit:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet

    def __getattr__(self, name: str) -> NoReturn:
        _refuse("audit log")

    @contextlib.asynccontextmanager
    async def follow(self, sandbox: str | None = None, **filters: Any) -> AsyncIterator[object]:
        host = await _host_of(self._fleet, sandbox, "audit log")
        async with host.audit.follow(sandbox, **filters) as entries:
            yield entries


class FleetAsHost:
    """Passes calls about one sandbox to its node, and refuses calls about a whole host."""

    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self.create, self.get, self.list = fleet.create, fleet.get, fleet.list
        self.recover, self.store_info = fleet.recover, fleet.store_info
        self.audit = _Audit(fleet)

    def __getattr__(self, name: str) -> NoReturn:
        _refuse(name)

    @contextlib.asynccontextmanager
    async def events(self, *, sandbox: str | None = None) -> AsyncIterator[object]:
        host = await _host_of(self._fleet, sandbox, "events")
        async with host.events(sandbox=sandbox) as events:
            yield events

"""The hosts that sandboxes have gone to: the records of how to reach them, and calls to them.

`departures/` has only each sandbox's last move, and only while it is away. Tokens made for an
earlier move may still work at its destination, so the way there is kept for revocations.
"""

import contextlib
import time

import attrs
import trio

from .._model.errors import HostUnreachable
from .._model.records import Departure, Route
from .._model.transport import R, Request
from .._remote.remote import visit
from .._store import owners
from .._store.home import Home, blocking
from .._tasks import Spawn

KEPT_SECONDS = 30 * 86400.0  # For the record of where a sandbox went.


async def call(route: Route, request: Request[R], spawn: Spawn, seconds: float) -> R:
    """Make one call, and raise HostUnreachable if it is not answered in time."""
    with trio.move_on_after(seconds):
        for way in ways_to(route):
            with contextlib.suppress(HostUnreachable):
                async with visit(way, spawn) as remote:
                    return await remote.call(request)
    raise HostUnreachable(f"{route.url} does not answer")


def ways_to(route: Route) -> list[Route]:
    """An embedded host's socket goes with its program. Any later owner of its home can answer."""
    if not route.is_embedded:
        return [route]
    sockets = owners.live_sockets_beside(route.url.removeprefix("unix://"))
    return [attrs.evolve(route, url=f"unix://{each}") for each in sockets]


def list_all(home: Home) -> list[Departure]:
    """Return every departure that is on record, some of them twice. This blocks."""
    # In this order, since a record is copied to the second before it goes from the first.
    return [*home.departures.all(), *home.routes.all()]


def keep(home: Home, departure: Departure) -> None:
    """Keep the way to a move's destination, whatever becomes of the sandbox. This blocks."""
    if departure.leaving.move not in home.routes:
        home.add(departure, home.routes.folder(departure.leaving.move))


def close_departure(home: Home, sandbox: str) -> None:
    """Stop sending clients after a sandbox that has come back or has ended. This blocks."""
    folder = home.departures.folder(sandbox)
    if (departure := folder.read_if_whole(Departure)) is not None:
        keep(home, departure)
    home.remove(folder)


async def discard_old(home: Home) -> None:
    for folder, departure in await blocking(
        lambda: [*home.departures.items(), *home.routes.items()]
    ):
        if time.time() - departure.at > KEPT_SECONDS:
            await home.discard(folder)

"""The hosts that sandboxes have gone to: the records of how to reach them, and calls to them.

`departures/` has only each sandbox's last move, and only while it is away. Tokens made for an
earlier move may still work at its destination, so the way there is kept for revocations.
"""

import contextlib
import time
from pathlib import Path

import attrs
import trio

from .. import _sockets
from .._model.errors import HostUnreachable
from .._model.names import new_id
from .._model.records import Departure, Route
from .._model.transport import R, Request
from .._remote.remote import visit
from .._store import files, folders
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
    path = Path(route.url.removeprefix("unix://"))
    with contextlib.suppress(OSError):
        if route.is_embedded and not _sockets.is_listening(path):
            others = path.parents[1].glob("*/socket")
            return [attrs.evolve(route, url=f"unix://{other}") for other in others]
    return [route]


def list_all(home: Home) -> list[Departure]:
    """Return every departure that is on record, some of them twice. This blocks."""
    # In this order, since a record is copied to the second before it goes from the first.
    places = (home.departures, _routes(home))
    return [each for place in places for _, each in folders.read_all(Departure, place)]


def keep(home: Home, departure: Departure) -> None:
    """Keep the way to a move's destination, whatever becomes of the sandbox. This blocks."""
    if not (folder := _routes(home) / departure.leaving.move).exists():
        publish(home, departure, folder)


def close_departure(home: Home, sandbox: str) -> None:
    """Stop sending clients after a sandbox that has come back or has ended. This blocks."""
    folder = home.departures / sandbox
    if (departure := folders.read_if_whole(Departure, folder)) is not None:
        keep(home, departure)
    folders.remove(folder)


def publish(home: Home, record: folders.Record, folder: Path) -> None:
    """Store a record durably, unless its folder exists. This blocks."""
    folder.parent.mkdir(0o700, exist_ok=True)
    files.sync(home.path)
    (draft := home.scratch / new_id()).mkdir(0o700)
    try:
        with contextlib.suppress(FileExistsError):
            folders.publish(draft, record, folder)
    finally:
        folders.remove(draft)


async def discard_old(home: Home) -> None:
    places = (home.departures, _routes(home))
    found = await blocking(lambda: [e for at in places for e in folders.read_all(Departure, at)])
    for folder, departure in found:
        if time.time() - departure.at > KEPT_SECONDS:
            await home.discard(folder)


def _routes(home: Home) -> Path:
    return home.path / "routes"

"""The hosts that sandboxes have gone to: the records of how to reach them, and calls to them.

`departures/` has only each sandbox's last move, and only while it is away. Tokens made for an
earlier move may still work at its destination, so the route is kept for revocations.
"""

import contextlib
import functools
import logging
import time
from collections.abc import Iterable

import attrs
import trio

from .._machine.context import Context
from .._model import migration as m
from .._model.errors import Error, HostUnreachable, InvalidOption, NotFound, PermissionDenied
from .._model.names import new_id
from .._model.records import Departure, Leaving, Route
from .._model.transport import R, Request
from .._remote.remote import visit
from .._store import owners
from .._store.folders import Folder
from .._store.home import Home, blocking
from .._tasks import Spawn

KEPT_SECONDS = 30 * 86400.0  # For the record of where a sandbox went.

RETRY_FOR_SECONDS = 30 * 86400.0  # So that a host which is gone for good leaves nothing here.
_FIRST_RETRY, _LONGEST_RETRY = 0.5, 60.0
_SEND_SECONDS = 30.0
_POLL_SECONDS = 60.0  # For what another owner has left unsent.

_log = logging.getLogger("qsbx")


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
    """Keep the route to a move's destination, whatever becomes of the sandbox. This blocks."""
    if departure.leaving.move not in home.routes:
        home.add(departure, home.routes.folder(departure.leaving.move))


def keep_last(home: Home, sandbox: str) -> None:
    """Like `keep`, for a sandbox's last move from here, if that is on record."""
    if (departure := home.departures.folder(sandbox).read_if_whole(Departure)) is not None:
        keep(home, departure)


def close_departure(home: Home, sandbox: str) -> Folder:
    """Stop sending clients after a sandbox that has come back or has ended. This blocks.

    Returns the record, for `discard`. After `keep_last`, this does not wait for the disk.
    """
    keep_last(home, sandbox)
    with contextlib.suppress(FileNotFoundError):
        return home.owners.take(home.departures.folder(sandbox))
    return home.owners.unused()


async def discard_old(home: Home) -> None:
    found = await blocking(lambda: [*home.departures.items(), *home.routes.items()])
    for folder, departure in found:
        if time.time() - departure.at > KEPT_SECONDS:
            await home.discard(folder)


class Outbox:
    """The revocations and cancelled moves that other hosts have yet to be told of.

    Each is stored until it is answered, so any later owner of the home goes on sending it. Two
    owners may both send one, which does no harm. Each host has a task, so none holds up another.
    """

    def __init__(self, context: Context) -> None:
        self._home, self._spawn = context.home, context.spawn
        self._queues: dict[str, dict[str, m.Withdrawal]] = {}  # By URL, and then by id.

    async def add(self, moves: Iterable[Leaving], holder: str | None) -> None:
        """Queue `Withdraw(holder)` once for each host that these moves went to."""
        hosts: dict[tuple[str, str], dict[str, str]] = {}
        for each in moves:
            hosts.setdefault((each.to.url, each.to.ca_certs), {})[each.move] = each.to.token
        for (url, ca_certs), invitations in hosts.items():
            withdrawal = m.Withdrawal(
                url=url, ca_certs=ca_certs, invitations=invitations, holder=holder, at=time.time()
            )
            id = new_id()
            try:
                await blocking(self._home.add, withdrawal, self._home.outbox.folder(id))
            except OSError as error:
                _log.warning("a revocation for %s will not outlast this process: %s", url, error)
            self._queue(id, withdrawal)

    async def keep_sending(self) -> None:
        while True:
            with contextlib.suppress(OSError):
                for folder, withdrawal in self._home.outbox.items():
                    self._queue(folder.name, withdrawal)
            await trio.sleep(_POLL_SECONDS)

    def _queue(self, id: str, withdrawal: m.Withdrawal) -> None:
        if (url := withdrawal.url) not in self._queues:
            self._queues[url] = {}
            self._spawn(functools.partial(self._send_all, url))
        self._queues[url][id] = withdrawal

    async def _send_all(self, url: str) -> None:
        queue, delay = self._queues[url], _FIRST_RETRY
        try:
            while queue:
                id, withdrawal = next(iter(queue.items()))
                if time.time() - withdrawal.at > RETRY_FOR_SECONDS:
                    _log.warning("%s has never answered a revocation, which is given up", url)
                elif not await self._send(withdrawal):
                    queue[id] = queue.pop(id)  # To the back, in case the fault is with this one.
                    await trio.sleep(delay)
                    delay = min(2 * delay, _LONGEST_RETRY)
                    continue
                with contextlib.suppress(OSError):  # It is then sent once more.
                    await self._home.discard(self._home.outbox.folder(id))
                del queue[id]
        finally:
            del self._queues[url]

    async def _send(self, withdrawal: m.Withdrawal) -> bool:
        """Return whether the host has answered, so that no retry is needed."""
        for move, token in withdrawal.invitations.items():
            route = Route(url=withdrawal.url, token=token, ca_certs=withdrawal.ca_certs)
            request = m.Withdraw(move=move, holder=withdrawal.holder)
            try:
                await call(route, request, self._spawn, _SEND_SECONDS)
            except (PermissionDenied, NotFound, InvalidOption):
                continue  # That invitation has gone, with all that was made from it.
            except Error:
                return False
            break
        return True

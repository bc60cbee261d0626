"""A transport that follows sandboxes to the hosts that they migrate to."""

import contextlib
import copy
import functools
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager
from typing import Any, cast

import attrs
import trio

from .. import _tasks
from .._model import requests
from .._model.errors import Error, HostUnreachable, NotFound, PermissionDenied, SandboxGone
from .._model.guest import GuestRequest
from .._model.info import Removal, SandboxInfo
from .._model.migration import BindLifetime, Locate, WatchMoves
from .._model.records import Route
from .._model.transport import Migrated, MigratedMeanwhile, R, Request, Transport
from .._tasks import Spawn
from .remote import Remote
from .wire import Dialler

_MAX_HOPS = 64
_MAX_KNOWN = 1 << 17  # A sandbox that is forgotten is still followed, at its next call.
_MAX_GONE = 256
_WATCH_AGAIN_SECONDS = 1.0
_IDLE_LOOK_SECONDS = 0.05
CHECK_SECONDS = 30.0  # How long a connection outlasts the last sandbox that it was for.


@attrs.define(eq=False)
class _Hop:
    """A connection to another host. `scope` ends the watch on that host."""

    remote: Remote
    route: Route
    scope: trio.CancelScope = attrs.Factory(trio.CancelScope)


class RedirectingTransport:
    """It hears of each move as it begins, so it is connected in time, and follows even if idle.

    Attributes:
        route: How another host can reach `home`, or None if that is in this process.
    """

    def __init__(
        self, home: Transport, spawn: Spawn, reconnect_timeout: float, route: Route | None = None
    ) -> None:
        self.client = home.client
        self.route = route
        self._home = home
        self._spawn = spawn
        self._patience = reconnect_timeout
        self._known: dict[str, bool] = {}  # Whether each is to end with this client.
        self._hops: dict[str, _Hop] = {}
        self._ready: dict[str, _Hop] = {}
        self._turns: dict[str, trio.Lock] = {}
        self._gone: dict[str, str] = {}  # Why each that had moved is no more.
        self._closed = False
        self._watching = trio.CancelScope()

    def watch(self, *known: str) -> None:
        """Start to listen for moves."""
        self._known.update(dict.fromkeys(known, False))
        self._spawn(self._watch_home)

    async def call(self, request: Request[R]) -> R:
        id = request.sandbox if isinstance(request, requests.SandboxRequest) else None
        asked: Request[Any] = request
        for _ in range(_MAX_HOPS):
            if id in self._gone:  # Its first host, which would be asked, may be off by now.
                await trio.lowlevel.checkpoint()
                if isinstance(request, requests.Destroy):
                    return cast(R, Removal())
                raise SandboxGone(self._gone[id])
            via = self._way_to(id)
            try:
                result: R = await via.call(asked)
            except Migrated as gone:
                if id is None:
                    raise
                if isinstance(gone, MigratedMeanwhile) and isinstance(asked, GuestRequest):
                    asked = asked.but(resumed=True)
                try:
                    await self._in_background(id, via)
                except NotFound:  # It has come back already.
                    await trio.sleep(_IDLE_LOOK_SECONDS)
            except Error:
                # It has been cut off from a host that the sandbox has left.
                if via is self._way_to(id) or not request.repeatable:
                    raise
            else:
                self._note(asked, result, id)
                return result
        raise HostUnreachable(f"the sandbox {id} has moved {_MAX_HOPS} times during one call")

    def open_stream(self, request: Request[R]) -> AbstractAsyncContextManager[AsyncIterator[R]]:
        only = request.sandbox if isinstance(request, requests.Events) else None
        return self._way_to(only).open_stream(request)

    def abandon(self, url: str, reason: str) -> None:
        hops = (*self._hops.values(), *self._ready.values())
        for way in (self._home, *(hop.remote for hop in hops)):
            if isinstance(way, Remote) and str(way.dialler.endpoint) == url:
                way.abandon(reason)

    async def aclose(self) -> None:
        """End the sandboxes that this client made and that have moved. This is never cancelled."""
        self._closed = True
        self._watching.cancel()
        for hop in self._hops.values():
            hop.remote.stop_reconnecting()

        async def destroy(id: str) -> None:
            with contextlib.suppress(Error):
                await self.call(requests.Destroy(sandbox=id, why="its client has gone"))

        with trio.CancelScope(shield=True):
            tied = [
                id for id, hop in self._hops.items() if self._known.get(id) and hop.remote.connected
            ]
            await _tasks.gather(functools.partial(destroy, id) for id in tied)
            hops = {*self._hops.values(), *self._ready.values()}
            await _tasks.gather(functools.partial(_close, hop) for hop in hops)

    def _way_to(self, id: str | None) -> Transport:
        return self._hops[id].remote if id in self._hops else self._home

    def _note(self, request: Request[Any], result: Any, id: str | None) -> None:
        if isinstance(request, requests.Create | requests.Fork | requests.Find):
            infos: tuple[SandboxInfo, ...] = result if isinstance(result, tuple) else (result,)
            for info in infos:
                made = not isinstance(request, requests.Find) and not info.persistent
                self._known[info.id] = made or self._known.get(info.id, False)
                if id in self._hops:
                    self._hops[info.id] = self._hops[id]
            while len(self._known) > _MAX_KNOWN:
                del self._known[next(iter(self._known))]
        elif isinstance(request, requests.Destroy) and id is not None:
            self._forget(id, f"the sandbox {id} has been destroyed")

    def _forget(self, id: str, why: str) -> None:
        self._known.pop(id, None)
        self._turns.pop(id, None)
        if id in self._hops:
            self._gone[id] = why
            if len(self._gone) > _MAX_GONE:
                del self._gone[next(iter(self._gone))]
        self._retire(self._ready.pop(id, None))
        self._retire(self._hops.pop(id, None))

    async def _watch_home(self) -> None:
        with self._watching:
            await self._watch(self._home)

    async def _watch(self, transport: Transport) -> None:
        while True:
            try:
                async with transport.open_stream(WatchMoves()) as moves:
                    async for move in moves:
                        id = move.sandbox
                        if id in self._known and self._way_to(id) is transport:
                            self._spawn(functools.partial(self._try, id, transport, move.done))
            except (PermissionDenied, SandboxGone):
                return
            except Error:
                await trio.sleep(_WATCH_AGAIN_SECONDS)

    async def _attend(self, hop: _Hop) -> None:
        """Watch the moves from a hop's host, and notice the sandboxes that end there unasked."""
        with hop.scope:
            async with _tasks.open_nursery() as nursery:
                nursery.start_soon(self._watch, hop.remote)
                while True:
                    await trio.sleep(CHECK_SECONDS)
                    for id in [id for id, each in self._hops.items() if each is hop]:
                        await self._check(id, hop)

    async def _check(self, id: str, hop: _Hop) -> None:
        try:
            if hop.remote.connected:
                await hop.remote.call(requests.Info(sandbox=id))
        except Error as error:
            has_ended = isinstance(error, SandboxGone) and not isinstance(error, Migrated)
            # With no connection, the error speaks of that and not of the sandbox.
            if has_ended and hop.remote.connected and self._hops.get(id) is hop:
                self._forget(id, error.message)

    async def _in_background(self, id: str, via: Transport) -> None:
        """Follow in a task of its own, which one caller's cancellation cannot leave half way."""
        ended, failures = trio.Event(), []

        async def work() -> None:
            failures.append(await self._try(id, via, True))
            ended.set()

        self._spawn(work)
        await ended.wait()
        if failures[0] is not None:
            raise copy.copy(failures[0])

    async def _try(self, id: str, via: Transport, done: bool) -> Error | None:
        try:
            async with self._turns.setdefault(id, trio.Lock()):
                if self._way_to(id) is via:
                    await self._follow(id, via, done)
        except Error as error:
            return error
        return None

    async def _follow(self, id: str, via: Transport, done: bool) -> None:
        route = await via.call(Locate(id=id))
        hop = self._ready.get(id)
        if hop is None or hop.route != route:
            self._retire(self._ready.pop(id, None))
            reconnect_timeout = 0 if route.is_embedded else self._patience
            hop = _Hop(Remote(Dialler.of(route), self.client, reconnect_timeout), route)
            await hop.remote.connect(self._spawn)
            self._ready[id] = hop
            self._spawn(functools.partial(self._attend, hop))
        if done:
            before, self._hops[id] = self._hops.get(id), self._ready.pop(id)
            self._spawn(functools.partial(self._tie, id, hop, before))

    async def _tie(self, id: str, hop: _Hop, before: _Hop | None) -> None:
        if before is not None:
            with contextlib.suppress(Error):  # It may come back before that session has ended.
                await before.remote.call(BindLifetime(sandbox=id, destroy=False))
            self._retire(before)
        with contextlib.suppress(Error):
            await self.call(BindLifetime(sandbox=id, destroy=self._known.get(id, False)))

    def _retire(self, hop: _Hop | None) -> None:
        if hop is not None and hop not in self._hops.values() and not self._closed:
            self._spawn(functools.partial(_close_when_idle, hop))


async def _close_when_idle(hop: _Hop) -> None:
    while hop.remote.busy:  # As with the call that has moved the sandbox on.
        await trio.sleep(_IDLE_LOOK_SECONDS)
    await _close(hop)


async def _close(hop: _Hop) -> None:
    hop.scope.cancel()
    await hop.remote.aclose()

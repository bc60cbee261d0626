"""Where one client's sandboxes have migrated to, and its connections to those hosts."""

import contextlib
import copy
import functools
from collections.abc import Iterable
from typing import Any

import attrs
import trio

from .. import _tasks
from .._model import requests
from .._model.errors import Error, NotFound, PermissionDenied, SandboxGone
from .._model.info import SandboxInfo
from .._model.migration import BindLifetime, Locate, WatchMoves
from .._model.records import Route
from .._model.storing import Recover
from .._model.transport import Migrated, Request, Transport
from .remote import Remote
from .wire import Dialler

_MAX_KNOWN = 1 << 17  # A sandbox that is forgotten is still followed, at its next call.
_MAX_ENDED = 256
_WATCH_AGAIN_SECONDS = 1.0
_POLL_SECONDS = 0.05
CHECK_SECONDS = 30.0  # How long a connection outlasts the last sandbox that it was for.


@attrs.define(eq=False)
class _Destination:
    """A connection to another host. Cancelling `scope` ends the task that monitors it."""

    remote: Remote
    route: Route
    scope: trio.CancelScope = attrs.Factory(trio.CancelScope)

    async def aclose(self) -> None:
        self.scope.cancel()
        await self.remote.aclose()

    async def close_when_idle(self) -> None:
        while self.remote.busy:  # Such as with the very call that moved the sandbox away.
            await trio.sleep(_POLL_SECONDS)
        await self.aclose()


class MovedSandboxes:
    """Watches each host for moves, so as to be connected to the next before the handover.

    Its tasks belong to `spawn`, and end at `aclose`. A `host` of None is the router's home.

    Attributes:
        ended: For each sandbox that ended after it had moved, the reason.
    """

    def __init__(
        self, router: Transport, spawn: _tasks.Spawn, reconnect_timeout: float, known: Iterable[str]
    ) -> None:
        self.ended: dict[str | None, str] = {}
        self._router = router
        self._spawn = spawn
        self._reconnect_timeout = reconnect_timeout
        self._known = dict.fromkeys(known, False)  # Whether each is to end with this client.
        self._current: dict[str, _Destination] = {}
        self._upcoming: dict[str, _Destination] = {}  # For moves that are under way.
        self._locks: dict[str, trio.Lock] = {}
        self._closed = False
        self._watching = trio.CancelScope()
        spawn(self._watch_home)

    def host_of(self, id: str | None) -> Remote | None:
        return self._current[id].remote if id in self._current else None

    def remotes(self) -> list[Remote]:
        return [each.remote for each in self._destinations()]

    def note_reply(self, request: Request[Any], reply: Any, id: str | None) -> None:
        """Keep track of the sandboxes that a call about the sandbox `id` made, found or ended."""
        if isinstance(request, requests.Create | requests.Fork | requests.Find | Recover):
            infos: tuple[SandboxInfo, ...] = reply if isinstance(reply, tuple) else (reply,)
            for info in infos:
                made = not isinstance(request, requests.Find) and not info.persistent
                self._known[info.id] = made or self._known.get(info.id, False)
                if id in self._current:
                    self._current[info.id] = self._current[id]
                elif isinstance(request, Recover):  # It is at home again, wherever it had gone.
                    self.ended.pop(info.id, None)
                    self._close_if_unused(self._current.pop(info.id, None))
            while len(self._known) > _MAX_KNOWN:
                del self._known[next(iter(self._known))]
        elif isinstance(request, requests.Destroy) and id is not None:
            self._forget(id, f"the sandbox {id} has been destroyed")

    async def follow(self, id: str, host: Remote | None) -> None:
        """Switch to the host that a sandbox has left `host` for. If cancelled, that goes on."""
        done, failures = trio.Event(), []

        async def work() -> None:
            failures.append(await self._connect_to_next(id, host, switch=True))
            done.set()

        self._spawn(work)
        await done.wait()
        if isinstance(failures[0], NotFound):  # It has come back already.
            await trio.sleep(_POLL_SECONDS)
        elif failures[0] is not None:
            raise copy.copy(failures[0])

    async def switch(self, id: str, host: Remote | None, route: Route) -> None:
        """Switch to the host that has recovered a sandbox of `host`'s."""
        async with self._locks.setdefault(id, trio.Lock()):
            if self.host_of(id) is host:
                await self._connect(id, route)
                before, self._current[id] = self._current.get(id), self._upcoming.pop(id)
                self._close_if_unused(before)

    async def aclose(self) -> None:
        """Destroy the sandboxes that this client made and that have moved, and disconnect."""
        self._closed = True
        self._watching.cancel()
        for each in self._current.values():
            each.remote.stop_reconnecting()
        await _tasks.gather(
            functools.partial(self._tell, requests.Destroy(sandbox=id, why="its client has gone"))
            for id, each in self._current.items()
            if self._known.get(id) and each.remote.connected
        )
        await _tasks.gather(each.aclose for each in self._destinations())

    def _destinations(self) -> set[_Destination]:
        return {*self._current.values(), *self._upcoming.values()}

    async def _tell(self, request: Request[Any], host: Remote | None = None) -> None:
        with contextlib.suppress(Error):
            await (host or self._router).call(request)

    def _forget(self, id: str, why: str) -> None:
        self._known.pop(id, None)
        self._locks.pop(id, None)
        if id in self._current:
            self.ended[id] = why
            if len(self.ended) > _MAX_ENDED:
                del self.ended[next(iter(self.ended))]
        self._close_if_unused(self._upcoming.pop(id, None))
        self._close_if_unused(self._current.pop(id, None))

    async def _watch_home(self) -> None:
        with self._watching:
            await self._watch_moves(None)

    async def _watch_moves(self, host: Remote | None) -> None:
        while True:
            try:
                async with (host or self._router).open_stream(WatchMoves()) as moves:
                    async for move in moves:
                        id, done = move.sandbox, move.done
                        if id in self._known and self.host_of(id) is host:
                            self._spawn(functools.partial(self._connect_to_next, id, host, done))
            except (PermissionDenied, SandboxGone):
                return
            except Error:
                await trio.sleep(_WATCH_AGAIN_SECONDS)

    async def _monitor(self, destination: _Destination) -> None:
        """Watch a host's moves, and notice the sandboxes that end there, as by their deadline."""
        with destination.scope:
            async with _tasks.open_nursery() as nursery:
                nursery.start_soon(self._watch_moves, destination.remote)
                while True:
                    await trio.sleep(CHECK_SECONDS)
                    for id in [id for id, each in self._current.items() if each is destination]:
                        await self._forget_if_ended(id, destination.remote)

    async def _forget_if_ended(self, id: str, host: Remote) -> None:
        try:
            if host.connected:
                await host.call(requests.Info(sandbox=id))
        except Error as error:
            has_ended = isinstance(error, SandboxGone) and not isinstance(error, Migrated)
            # With no connection, the error speaks of that and not of the sandbox.
            if has_ended and host.connected and self.host_of(id) is host:
                self._forget(id, error.message)

    async def _connect_to_next(self, id: str, host: Remote | None, switch: bool) -> Error | None:
        """Connect to where a sandbox is going from `host`, and return the failure, if any."""
        try:
            async with self._locks.setdefault(id, trio.Lock()):
                if self.host_of(id) is host:
                    await self._connect(id, await (host or self._router).call(Locate(id=id)))
                    if switch:
                        before, self._current[id] = self._current.get(id), self._upcoming.pop(id)
                        self._spawn(functools.partial(self._bind_lifetime, id, before))
        except Error as error:
            return error
        return None

    async def _connect(self, id: str, route: Route) -> None:
        if id not in self._upcoming or self._upcoming[id].route != route:
            self._close_if_unused(self._upcoming.pop(id, None))
            timeout = 0 if route.is_embedded else self._reconnect_timeout
            remote = Remote(Dialler.of(route), self._router.client, timeout)
            await remote.connect(self._spawn)
            self._upcoming[id] = _Destination(remote, route)
            self._spawn(functools.partial(self._monitor, self._upcoming[id]))

    async def _bind_lifetime(self, id: str, before: _Destination | None) -> None:
        """Tell the new host whether to destroy the sandbox when this client goes."""
        if before is not None:  # Unbind it there: it may come back before that session has ended.
            await self._tell(BindLifetime(sandbox=id, destroy=False), before.remote)
            self._close_if_unused(before)
        await self._tell(BindLifetime(sandbox=id, destroy=self._known.get(id, False)))

    def _close_if_unused(self, destination: _Destination | None) -> None:
        if destination and destination not in self._current.values() and not self._closed:
            self._spawn(destination.close_when_idle)

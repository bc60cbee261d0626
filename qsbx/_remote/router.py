"""The transport that takes each request to wherever its sandbox is.

A host that does not have the sandbox answers with a redirect, and `Router.call` sends the request
again. `Moved` names another process of the same home, and `Migrated` stands for another host.
"""

import contextlib
import functools
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from typing import Any, Protocol, cast

import attrs
import trio

from .. import _tasks
from .._model import requests
from .._model.address import Endpoint
from .._model.errors import Error, HostUnreachable, OutcomeUnknown, SandboxGone
from .._model.guest import GuestRequest
from .._model.info import Removal
from .._model.records import Route
from .._model.transport import Migrated, MigratedMeanwhile, Moved, Principal, R, Request
from .moved import MovedSandboxes
from .pending import Disconnected
from .remote import Remote
from .wire import Dialler

_MAX_MIGRATIONS = 64  # Followed during one call.
_HANDOVER_SECONDS = 180  # A closing owner first puts its sandboxes to sleep.
_RETRY_SECONDS = 0.02


class Dispatcher(Protocol):
    """The host in this process."""

    async def call(self, principal: Principal, request: Request[R]) -> R: ...

    def open_stream(
        self, principal: Principal, request: Request[R]
    ) -> AbstractAsyncContextManager[AsyncIterator[R]]: ...

    async def release(self, principal: Principal) -> None: ...


class Local:
    """A transport to the host in this process. It follows no redirect."""

    def __init__(self, dispatcher: Dispatcher, principal: Principal) -> None:
        self.client = principal.client
        self.principal = principal
        self._dispatcher = dispatcher

    async def call(self, request: Request[R]) -> R:
        return await self._dispatcher.call(self.principal, request)

    def open_stream(self, request: Request[R]) -> AbstractAsyncContextManager[AsyncIterator[R]]:
        return self._dispatcher.open_stream(self.principal, request)

    async def aclose(self) -> None:
        """Release all that this client holds open in any guest. This is never cancelled."""
        await _tasks.shielded(self._dispatcher.release, self.principal)


class _Owner(Remote):
    """A connection to another process of this home."""

    def error_for(self, op: str, lost: Disconnected) -> Error:
        return _owner_lost(op)


@attrs.define
class _Attempt:
    """How far one call has got. `owner` is set while it is redirected within the home."""

    request: Request[Any]
    owner: _Owner | None = None
    handover_deadline: float | None = None
    migrations: int = 0
    may_have_arrived: bool = True


class Router:
    """Sends requests to `home`, and follows its redirects. Closing this closes `home`.

    Until `follow_migrations` it raises Migrated, as a server must to its own clients.

    Attributes:
        route: How another host can reach `home`, or None if that is in this process.
        find_recovered: Says which host has a sandbox of one that was abandoned, if any.
    """

    def __init__(
        self, home: Local | Remote, spawn: _tasks.Spawn, route: Route | None = None
    ) -> None:
        self.client = home.client
        self.route = route
        self.find_recovered: Callable[[str], Awaitable[Route | None]] | None = None
        self._home = home
        self._spawn = spawn
        self._owners: dict[str, _Owner] = {}
        self._moved: MovedSandboxes | None = None

    def follow_migrations(self, reconnect_timeout: float, *known: str) -> None:
        """Follow sandboxes to other hosts. Those made or found here, or `known`, even when idle."""
        self._moved = MovedSandboxes(self, self._spawn, reconnect_timeout, known)

    async def call(self, request: Request[R]) -> R:
        id = request.sandbox if isinstance(request, requests.SandboxRequest) else None
        attempt = _Attempt(request)
        while not (self._moved and id in self._moved.ended):
            host = self._home if attempt.owner else self._way_to(id)
            send = attempt.owner.send if attempt.owner else host.call
            attempt.may_have_arrived = not (isinstance(host, Remote) and host.is_abandoned)
            try:
                result: R = await send(attempt.request)
            except (Error, Disconnected) as error:
                if not await self._redirect(attempt, id, host, error):
                    raise
            else:
                if self._moved:
                    self._moved.note_reply(request, result, id)
                return result
        await trio.lowlevel.checkpoint()  # No host is asked: its first may be off by now.
        if isinstance(request, requests.Destroy):
            return cast(R, Removal())
        raise SandboxGone(self._moved.ended[id])

    @contextlib.asynccontextmanager
    async def open_stream(self, request: Request[R]) -> AsyncIterator[AsyncIterator[R]]:
        host = self._way_to(request.sandbox if isinstance(request, requests.Events) else None)
        async with contextlib.AsyncExitStack() as stack:
            try:
                items = await stack.enter_async_context(host.open_stream(request))
            except Moved as moved:
                if not isinstance(host, Local):
                    raise
                opening = self._owner_at(moved.message, host).open_stream(request)
                try:
                    items = await stack.enter_async_context(opening)
                except Moved:
                    raise _owner_lost(request.op) from None
            yield items

    def abandon(self, url: str, reason: str) -> None:
        """Have calls to the server at `url`, now and later, raise SandboxGone."""
        for host in (self._home, *(self._moved.remotes() if self._moved else ())):
            if isinstance(host, Remote) and str(host.dialler.endpoint) == url:
                host.abandon(reason)

    async def aclose(self) -> None:
        """End this client's session with every host and owner. This is never cancelled."""
        with trio.CancelScope(shield=True):
            if self._moved:
                await self._moved.aclose()
            await self._home.aclose()
            await _tasks.gather(functools.partial(o.aclose, 1.0) for o in self._owners.values())

    async def _redirect(
        self, attempt: _Attempt, id: str | None, host: Local | Remote, error: Exception
    ) -> bool:
        """Point a call that has failed with `error` at the next place, if it can be sent again."""
        owner, attempt.owner, request = attempt.owner, None, attempt.request
        match error:
            case Moved() if isinstance(host, Local):  # Only this process may name a socket's path.
                if owner is None:
                    attempt.owner = self._owner_at(error.message, host)
                else:
                    await trio.sleep(_RETRY_SECONDS)
            case Disconnected():  # The owner has died or is closing, so this host may take over.
                if error.sent or attempt.handover_deadline is None:
                    attempt.handover_deadline = trio.current_time() + _HANDOVER_SECONDS
                too_late = trio.current_time() > attempt.handover_deadline
                if too_late or (error.sent and not request.repeatable):
                    raise _owner_lost(request.op) from None
                await trio.sleep(_RETRY_SECONDS)
            case Migrated() if self._moved and id is not None:
                if isinstance(error, MigratedMeanwhile) and isinstance(request, GuestRequest):
                    attempt.request = request.but(resumed=True)
                await self._moved.follow(id, None if host is self._home else cast(Remote, host))
                attempt.migrations += 1
                if attempt.migrations == _MAX_MIGRATIONS:
                    message = f"the sandbox {id} has moved {_MAX_MIGRATIONS} times during one call"
                    raise HostUnreachable(message) from None
            case SandboxGone() if await self._follow_recovery(id, host):
                # The guest is back at its stored state, so it would not know a repeat for one.
                is_safe = request.repeatable and not isinstance(request, GuestRequest)
                if attempt.may_have_arrived and not is_safe:
                    raise OutcomeUnknown(
                        f"the sandbox's host died during {request.op}",
                        hint="the sandbox has been recovered on another, as it was last stored",
                    ) from None
            case _:  # It may have been cut off from a host that the sandbox has left.
                return host is not self._way_to(id) and request.repeatable
        return True

    async def _follow_recovery(self, id: str | None, host: Local | Remote) -> bool:
        if not (id and self._moved and self.find_recovered):
            return False
        if not (isinstance(host, Remote) and host.is_abandoned):
            return False
        if host is self._way_to(id) and (route := await self.find_recovered(id)):
            await self._moved.switch(id, None if host is self._home else host, route)
        return host is not self._way_to(id)

    def _way_to(self, id: str | None) -> Local | Remote:
        return (self._moved and self._moved.host_of(id)) or self._home

    def _owner_at(self, path: str, home: Local) -> _Owner:
        self._owners = {key: each for key, each in self._owners.items() if each.closed is None}
        if path not in self._owners:
            dialler = Dialler(Endpoint("unix", path))
            self._owners[path] = _Owner(dialler, self.client, 0, home.principal.name)
            self._owners[path].start(self._spawn)
        return self._owners[path]


def _owner_lost(op: str) -> OutcomeUnknown:
    return OutcomeUnknown(f"contact with the sandbox's owner was lost during {op}")

"""The front of an embedded host: it audits each request, and hands it to its row in `handlers`."""

import contextlib
import inspect
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from functools import partial
from typing import Any, cast

import trio

from .._machine import lifecycle
from .._machine.context import Context
from .._model import requests as r
from .._model.errors import InvalidOption, SandboxGone
from .._model.guest import GuestRequest
from .._model.info import Removal
from .._model.migration import BindLifetime
from .._model.names import new_id
from .._model.storing import Recover
from .._model.transport import Done, Items, Migrated, Principal, R, Request, Use
from .._remote.router import Local, Router
from .._store.home import storage_errors
from .._tasks import Spawn
from . import audit_events, handlers
from .bus import Bus


class Dispatcher:
    """Serves this process's sandboxes. For others it raises Moved, for a `router`.

    `make_context` gets the dispatcher, since private networks and exposed URLs call it.
    """

    def __init__(
        self, spawn: Spawn, bus: Bus, make_context: Callable[["Dispatcher"], Context]
    ) -> None:
        self._spawn, self._emit = spawn, bus.emit
        self._calls: set[trio.CancelScope] = set()
        self._drained = trio.Event()
        self._stopping = self._closed = False
        self.services = handlers.Services(make_context(self), bus)

    def router(self, name: str, client: str | None = None) -> Router:
        """Return a transport to every sandbox of the home, under `name` in the audit log."""
        return Router(Local(self, Principal(name, client or new_id())), self._spawn)

    def find_peer(self, asker: str, network: str, name: str) -> str | None:
        return self.services.registry.find_peer(asker, network, name)

    async def call(self, principal: Principal, request: Request[R]) -> R:
        await trio.lowlevel.checkpoint_if_cancelled()
        with self._while_open():
            if isinstance(request, r.SandboxRequest):
                result = await self._call_sandbox(principal, request)
            else:
                with audit_events.recorded(self._emit, principal, request), storage_errors():
                    await trio.lowlevel.checkpoint()
                    await self.services.store.bring_named(request, _tenant_of(request))
                    result = await _answer(handlers.HOST_CALLS, request, self.services)
            if replication := self.services.store.replication:
                replication.note_answered(request)
            if isinstance(request, r.Create | r.Fork | Recover):
                # A new sandbox's own log also says who made it.
                for info in cast(Any, result if isinstance(result, tuple) else [result]):
                    self._emit(audit_events.requested(principal, request, info.id))
            return cast(R, Done() if request.reply is Done else result)
        raise SandboxGone("the host has closed")

    @contextlib.asynccontextmanager
    async def open_stream(self, principal: Principal, request: Request[R]) -> AsyncIterator[Any]:
        async with contextlib.AsyncExitStack() as stack:
            with audit_events.recorded(self._emit, principal, request) as asked, storage_errors():
                if (handler := handlers.STREAMS.get(type(request))) is None:
                    raise InvalidOption(f"{request.op} is not a stream")
                await self.services.store.bring_named(request, _tenant_of(request))
                items = await stack.enter_async_context(handler(self.services, request))
            if asked is not None:
                items = Items(partial(audit_events.next_recorded, self._emit, asked, items))
            yield items

    async def release(self, principal: Principal) -> None:
        """Let go of all that a client holds open in the guests."""
        if not self._stopping:
            for machine in self.services.registry.owned.values():
                machine.clients.end_session(principal)

    def begin_stopping(self) -> None:
        """Keep what clients hold open when their sessions end, for the next owner."""
        self._stopping = True

    async def close(self) -> None:
        """Refuse further calls, end those in flight, and give up every sandbox."""
        self._closed = True
        for scope in self._calls:
            scope.cancel()
        if self._calls:
            await self._drained.wait()
        if replication := self.services.store.replication:
            await replication.stop()
        await self.services.creator.pools.aclose()
        await self.services.moves.arrivals.close()
        await self.services.registry.close()
        if replication:
            await replication.close()

    @contextlib.contextmanager
    def _while_open(self) -> Iterator[None]:
        if self._closed:
            raise SandboxGone("the host has closed")
        with trio.CancelScope() as scope:
            self._calls.add(scope)
            try:
                yield
            finally:
                self._calls.remove(scope)
                if self._closed and not self._calls:
                    self._drained.set()

    async def _call_sandbox(self, principal: Principal, request: r.SandboxRequest[Any]) -> object:
        try:
            with storage_errors():
                machine = await self.services.registry.machine(request.sandbox)
        except Migrated:
            if isinstance(request, GuestRequest) and request.use is Use.POSTED:
                self.services.moves.forwarding.pass_on(request)
                return None
            raise
        except SandboxGone:
            if isinstance(request, r.Destroy):
                return Removal()
            raise
        with audit_events.recorded(self._emit, principal, request):
            if isinstance(request, GuestRequest | BindLifetime):
                machine.clients.add(principal)
            if isinstance(request, GuestRequest):
                return await lifecycle.call(machine, request)
            if isinstance(request, BindLifetime) and request.destroy:
                machine.clients.bind_to(principal.client)
            with storage_errors():
                await self.services.store.bring_named(request, machine.manifest.tenant)
                return await _answer(handlers.SANDBOX_CALLS, request, self.services, machine)


def _tenant_of(request: Request[Any]) -> str | None:
    tenant: str | None = getattr(getattr(request, "options", request), "tenant", None)
    return tenant


async def _answer(
    table: Mapping[type, Callable[..., object]], request: Request[Any], *args: object
) -> object:
    if (handler := table.get(type(request))) is None:
        raise InvalidOption(f"{request.op} is not a call")
    result = handler(*args, request)
    return await result if inspect.isawaitable(result) else result

"""A transport that takes each request to whichever process owns the sandbox."""

import contextlib
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager
from typing import Protocol

import trio

from .._model.address import Endpoint
from .._model.errors import OutcomeUnknown
from .._model.transport import Moved, Principal, R, Request
from .._tasks import Spawn
from .client import Client, Translated
from .ledger import Disconnected
from .wire import Dialler

_HANDOVER_SECONDS = 180  # A closing owner first puts its sandboxes to sleep.


class Local(Protocol):
    async def call(self, principal: Principal, request: Request[R]) -> R: ...

    def open_stream(
        self, principal: Principal, request: Request[R]
    ) -> AbstractAsyncContextManager[AsyncIterator[R]]: ...

    async def release(self, principal: Principal) -> None: ...


class Router:
    """When an owner dies or closes, this host claims the sandbox and repeats what is safe to."""

    def __init__(self, local: Local, principal: Principal, spawn: Spawn) -> None:
        self.client = principal.client
        self._local = local
        self._principal = principal
        self._spawn = spawn
        self._peers: dict[str, Client] = {}

    async def call(self, request: Request[R]) -> R:
        deadline = None
        while True:
            try:
                return await self._local.call(self._principal, request)
            except Moved as moved:
                peer = self._peer(moved.message)
            try:
                return await peer.call(request)
            except Moved:
                pass
            except Disconnected as lost:
                if lost.sent or deadline is None:
                    deadline = trio.current_time() + _HANDOVER_SECONDS
                if (lost.sent and not request.repeatable) or trio.current_time() > deadline:
                    raise _lost(request.op) from None
            await trio.sleep(0.02)

    @contextlib.asynccontextmanager
    async def open_stream(self, request: Request[R]) -> AsyncIterator[AsyncIterator[R]]:
        async with contextlib.AsyncExitStack() as stack:
            try:
                opening = self._local.open_stream(self._principal, request)
                items = await stack.enter_async_context(opening)
            except Moved as moved:
                opening = self._peer(moved.message).open_stream(request)
                try:
                    items = Translated(
                        await stack.enter_async_context(opening), lambda _: _lost(request.op)
                    )
                except (Disconnected, Moved):
                    raise _lost(request.op) from None
            yield items

    async def aclose(self) -> None:
        """Let go of all that this client holds open in any guest. This is never cancelled."""
        with trio.CancelScope(shield=True):
            await self._local.release(self._principal)
            async with trio.open_nursery() as nursery:
                for peer in self._peers.values():
                    nursery.start_soon(peer.leave, 1.0)

    def _peer(self, path: str) -> Client:
        self._peers = {key: peer for key, peer in self._peers.items() if peer.closed is None}
        if path not in self._peers:
            dialler = Dialler(Endpoint("unix", path))
            self._peers[path] = Client(dialler, self.client, name=self._principal.name)
            self._spawn(self._peers[path].run)
        return self._peers[path]


def _lost(op: str) -> OutcomeUnknown:
    return OutcomeUnknown(f"contact with the sandbox's owner was lost during {op}")

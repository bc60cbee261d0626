"""A transport that takes each request to whichever process owns the sandbox."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import Protocol

import trio

from .._model.errors import OutcomeUnknown
from .._model.seam import Moved, Principal, R, Request
from .client import Disconnected, Peer

_HANDOVER_SECONDS = 180  # A closing owner first puts its sandboxes to sleep.


class Local(Protocol):
    async def call(self, principal: Principal, request: Request[R]) -> R: ...

    def open_stream(
        self, principal: Principal, request: Request[R]
    ) -> AbstractAsyncContextManager[AsyncIterator[R]]: ...


class Router:
    """When an owner dies or closes, this host claims the sandbox and repeats what is safe to."""

    def __init__(
        self,
        local: Local,
        principal: Principal,
        spawn: Callable[[Callable[[], Awaitable[object]]], None],
    ) -> None:
        self.client = principal.client
        self._local = local
        self._principal = principal
        self._spawn = spawn
        self._peers: dict[str, Peer] = {}

    async def call(self, request: Request[R]) -> R:
        deadline = None
        while True:
            try:
                return await self._local.call(self._principal, request)
            except Moved as moved:
                peer = self._peer(moved.message)
            try:
                return await peer.call(request)
            except Disconnected as lost:
                if lost.sent or deadline is None:
                    deadline = trio.current_time() + _HANDOVER_SECONDS
                if (lost.sent and not request.repeatable) or trio.current_time() > deadline:
                    message = f"contact with the sandbox's owner was lost during {request.op}"
                    raise OutcomeUnknown(message) from None
            await trio.sleep(0.02)

    def open_stream(self, request: Request[R]) -> AbstractAsyncContextManager[AsyncIterator[R]]:
        return self._local.open_stream(self._principal, request)

    def _peer(self, path: str) -> Peer:
        self._peers = {key: peer for key, peer in self._peers.items() if not peer.closed}
        if path not in self._peers:
            self._peers[path] = Peer(Path(path), self.client)
            self._spawn(self._peers[path].run)
        return self._peers[path]

"""One request and its reply: cancelling it if its client leaves, stalls or loses its token."""

import contextlib
from collections.abc import Callable

import trio
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from .._model.errors import PermissionDenied
from . import listener

_RECHECK_SECONDS = 0.5


class Exchange:
    """A reply that is left unfinished ends its connection, so that it cannot pass for whole."""

    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._scope = scope
        self._receive_next, self._send = receive, send
        self._passing, self._passed = trio.open_memory_channel[Message](1)
        self._is_answered = False

    async def run(self, app: ASGIApp, check: Callable[[], None]) -> None:
        try:
            with self._passing, self._passed:
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(self._listen, nursery.cancel_scope)
                    nursery.start_soon(self._recheck, check, nursery.cancel_scope)
                    await app(self._scope, self._receive, self._answer)
                    nursery.cancel_scope.cancel()
        finally:
            if not self._is_answered:
                self._scope["state"]["hang_up"]()

    async def _listen(self, scope: trio.CancelScope) -> None:
        while (message := await self._receive_next())["type"] != "http.disconnect":
            with contextlib.suppress(trio.BrokenResourceError):  # The rest is not wanted.
                await self._passing.send(message)
        if not self._is_answered:
            scope.cancel()

    async def _recheck(self, check: Callable[[], None], scope: trio.CancelScope) -> None:
        with contextlib.suppress(PermissionDenied):
            while True:
                await trio.sleep(_RECHECK_SECONDS)
                check()
        scope.cancel()

    async def _receive(self) -> Message:
        with trio.move_on_after(listener.STALL_SECONDS):
            return await self._passed.receive()
        return {"type": "http.disconnect"}

    async def _answer(self, message: Message) -> None:
        if message["type"] == "http.response.body" and not message.get("more_body"):
            self._is_answered = True
            self._passed.close()
        await self._send(message)

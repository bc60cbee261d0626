"""The transport of `qsbx.connect`."""

import contextlib
import copy
import functools
from collections.abc import AsyncIterator, Awaitable, Callable

from .._model.errors import Error, HostUnreachable, OutcomeUnknown, SandboxGone
from .._model.seam import R, Request
from .client import Client, Translated
from .ledger import Disconnected
from .wire import Dialler

_LEAVE_SECONDS = 120  # The server first destroys the client's sandboxes.


class Remote:
    def __init__(self, dialler: Dialler, client: str, patience: float) -> None:
        self.client = client
        self.dialler = dialler
        self._client = Client(dialler, client, patience=patience)
        self._left = False

    async def connect(self, spawn: Callable[[Callable[[], Awaitable[object]]], None]) -> None:
        """Make the first connection, with no second attempt."""
        spawn(self._client.run)
        await self._client.tried.wait()
        if isinstance(why := self._client.closed, Error):
            raise copy.copy(why)
        if why is not None:
            raise self._translated("connect", Disconnected(why, sent=False))

    async def call(self, request: Request[R]) -> R:
        try:
            return await self._client.call(request)
        except Disconnected as lost:
            raise self._translated(request.op, lost) from None

    @contextlib.asynccontextmanager
    async def open_stream(self, request: Request[R]) -> AsyncIterator[AsyncIterator[R]]:
        translate = functools.partial(self._translated, request.op)
        async with contextlib.AsyncExitStack() as stack:
            try:
                items = await stack.enter_async_context(self._client.open_stream(request))
            except Disconnected as lost:
                raise translate(lost) from None
            yield Translated(items, translate)

    async def aclose(self) -> None:
        """Have the server clear up after this client. This is never cancelled."""
        self._left = True
        await self._client.leave(_LEAVE_SECONDS)

    def _translated(self, op: str, lost: Disconnected) -> Error:
        url = self.dialler.endpoint
        if self._left:
            return SandboxGone("the host has closed")
        if lost.sent:
            return OutcomeUnknown(f"contact with {url} was lost during {op}: {lost.why}")
        hint = "give its authority in ca_certs" if "certificate" in lost.why else ""
        return HostUnreachable(
            f"cannot reach {url}: {lost.why}", hint=hint or "is `qsbx serve` running there?"
        )

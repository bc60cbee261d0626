"""The transport of `qsbx.connect`."""

import contextlib
import copy
import functools
from collections.abc import AsyncIterator

from .._model.errors import Error, HostUnreachable, OutcomeUnknown, SandboxGone
from .._model.names import new_id
from .._model.records import Route
from .._model.transport import R, Request
from .._tasks import Spawn
from .client import Client, Translated
from .ledger import Disconnected
from .wire import Dialler

_LEAVE_SECONDS = 120  # The server first destroys the client's sandboxes.


class Remote:
    """`busy` counts the calls in flight."""

    def __init__(self, dialler: Dialler, client: str, reconnect_timeout: float) -> None:
        self.client = client
        self.dialler = dialler
        self._client = Client(dialler, client, reconnect_timeout=reconnect_timeout)
        self._left = False
        self.busy = 0

    @property
    def connected(self) -> bool:
        return self._client.connected

    def stop_reconnecting(self) -> None:
        self._client.reconnect_timeout = 0

    def abandon(self, reason: str) -> None:
        self._client.abandon(SandboxGone(reason))

    def start(self, spawn: Spawn) -> None:
        spawn(self._client.run)

    async def connect(self, spawn: Spawn) -> None:
        """Like `start`, but wait for the first connection, which gets no second attempt."""
        self.start(spawn)
        await self._client.tried.wait()
        if isinstance(why := self._client.closed, Error):
            raise copy.copy(why)
        if why is not None:
            raise self._translated("connect", Disconnected(why, sent=False))

    async def call(self, request: Request[R]) -> R:
        self.busy += 1
        try:
            return await self._client.call(request)
        except Disconnected as lost:
            raise self._translated(request.op, lost) from None
        finally:
            self.busy -= 1

    @contextlib.asynccontextmanager
    async def open_stream(self, request: Request[R]) -> AsyncIterator[AsyncIterator[R]]:
        translate = functools.partial(self._translated, request.op)
        async with contextlib.AsyncExitStack() as stack:
            try:
                items = await stack.enter_async_context(self._client.open_stream(request))
            except Disconnected as lost:
                raise translate(lost) from None
            yield Translated(items, translate)

    async def aclose(self, seconds: float = _LEAVE_SECONDS) -> None:
        """Have the server clear up after this client. This is never cancelled."""
        self._left = True
        await self._client.leave(seconds)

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


@contextlib.asynccontextmanager
async def visit(route: Route, spawn: Spawn) -> AsyncIterator[Remote]:
    """Yield a connection for a few calls, which is not made again if it breaks."""
    remote = Remote(Dialler.of(route), new_id(), reconnect_timeout=0)
    try:
        await remote.connect(spawn)
        yield remote
    finally:
        await remote.aclose(1.0)

"""A server's HTTP side: at a given address, or else on loopback once its user asks for the console.

The extra `http` is imported only then.
"""

import contextlib
import functools
import importlib
import math
import ssl
from typing import TYPE_CHECKING

import trio

from .. import _extras, _listening, _tasks
from .._api.host import Host
from .._host.dispatch import Dispatcher
from .._model.address import Endpoint
from .._model.errors import InvalidOption
from .._server.authenticator import Authenticator

if TYPE_CHECKING:
    from .app import App

_IN_USE_SECONDS = 3600  # After a request, since a page in the background makes none.


class HttpSide:
    def __init__(
        self, host: Dispatcher, authenticator: Authenticator, gateway: Endpoint | None, public: bool
    ) -> None:
        self._host, self._authenticator = host, authenticator
        self._gateway, self._public = gateway, public
        self._stack, self._opening = contextlib.AsyncExitStack(), trio.Lock()
        self._app: App | None = None
        self._linked_at = -math.inf
        self.url: str | None = None

    async def serve(
        self, at: trio.SocketListener, where: Endpoint, tls: ssl.SSLContext | None
    ) -> None:
        from . import listener
        from .app import App
        from .e2b.lifetime import pause_when_due
        from .e2b.ports import Ports

        context, own = self._host.services.context, Host(self._host.router("the server"))
        ports = Ports(self._authenticator, own, self._gateway, self._public)
        context.gateway.find_other = ports.find
        self._app = App(self._authenticator, ports, context.spawn)
        pausing = _tasks.running(context.spawn, functools.partial(pause_when_due, own))
        await self._stack.enter_async_context(pausing)
        serving = listener.serving(self._app, at, tls if where.encrypted else None, context.spawn)
        await self._stack.enter_async_context(serving)
        self.url = str(where)

    async def find(self, may_open: bool) -> str:
        async with self._opening:
            if self.url is None and may_open:
                _extras.require("http", "the console")
                await trio.to_thread.run_sync(importlib.import_module, ".app", __package__)
                self._host.services.sessions.bind_to_this_process()
                bound = self._stack.enter_context(_listening.listen(Endpoint("http", "127.0.0.1")))
                await self.serve(*bound, None)
        if self.url is None:
            raise InvalidOption("the server has no HTTP address", hint="start it with --http")
        self._linked_at = trio.current_time()
        return self.url

    def has_console_open(self) -> bool:
        """Whether a link was made lately, or a session used."""
        last = max(self._linked_at, self._app.session_used_at if self._app else -math.inf)
        return trio.current_time() - last < _IN_USE_SECONDS

    async def aclose(self) -> None:
        await self._stack.aclose()

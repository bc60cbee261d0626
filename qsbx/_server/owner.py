"""An embedded host, wired to the other owners of its home."""

import contextlib
import os
from collections.abc import AsyncIterator, Sequence
from contextlib import AbstractAsyncContextManager

import trio

from .. import _http, _sockets
from .._gateway.gateway import Gateway
from .._host.dispatch import Dispatcher
from .._host.registry import SOCKET
from .._host.service import open_embedded
from .._model.names import new_id
from .._model.network import Bridge
from .._model.options import check_range
from .._model.transport import Principal, R, Request, Transport
from .._model.units import parse_size
from .._net.host_network import HostNetwork
from .._net.uplink import Proxy
from .._qemu.settings import Settings
from .._remote.redirecting import RedirectingTransport
from .._remote.router import Router
from .._remote.server import Caller, Server
from .._store.home import locate

_RECONNECT_SECONDS = 60.0  # For a host that a sandbox has migrated to.


class Owner:
    def __init__(self, dispatcher: Dispatcher) -> None:
        self.dispatcher = dispatcher
        self.context = dispatcher.context

    def begin_stopping(self) -> None:
        """Keep what clients hold open when their sessions end, since they will be back."""
        self.dispatcher.stopping = True

    def router(self, name: str, client: str | None = None) -> Router:
        """Return a way to every sandbox of the home, under `name` in the audit log."""
        return Router(self.dispatcher, Principal(name, client or new_id()), self.context.spawn)

    @contextlib.asynccontextmanager
    async def own_transport(self) -> AsyncIterator[Transport]:
        """Yield this process's own way to the host."""
        router = self.router(f"uid {os.geteuid()}, pid {os.getpid()}")
        following = RedirectingTransport(router, self.context.spawn, _RECONNECT_SECONDS)
        async with contextlib.aclosing(router), contextlib.aclosing(following):
            following.watch()
            yield following


@contextlib.asynccontextmanager
async def open_owner(
    home: str | os.PathLike[str] | None,
    *,
    max_running: int | None,
    max_memory: str | None,
    syslog: str | os.PathLike[str] | None,
    proxy: str | None,
    bridges: Sequence[str] | None,
    confinement: Settings,
    gateway: Gateway | None = None,
) -> AsyncIterator[Owner]:
    check_range("max_running", max_running, 1, 1 << 20)
    memory = None if max_memory is None else parse_size(max_memory, "max_memory")
    path, gateway = locate(home), gateway or Gateway()
    given = os.environ.get("QSBX_BRIDGES", "") if bridges is None else bridges
    names = given.replace(",", " ").split() if isinstance(given, str) else given
    permitted = [Bridge(name).name for name in names]
    host_network = HostNetwork(path, None if proxy is None else Proxy.parse(proxy), permitted)
    opening = open_embedded(path, max_running, memory, syslog, host_network, gateway, confinement)
    async with opening as dispatcher:
        owner = Owner(dispatcher)
        host_network.transport = owner.router("its private network")
        host_network.peer_named = owner.dispatcher.registry.find_peer
        gateway.start(owner.router("the HTTP gateway"), owner.context.spawn)
        plain = _sockets.listen(owner.context.home.scratch / SOCKET)
        with trio.socket.from_stdlib_socket(plain) as sock:
            # Its peers repeat their own calls, so nothing is kept for one that has gone.
            server = Server(_Private(dispatcher), grace=0)
            async with server.serving([(trio.SocketListener(sock), None)], owner.context.spawn):
                try:
                    yield owner
                finally:
                    owner.begin_stopping()


class _Private:
    """The reception of an owner's socket, whose folder keeps other users out."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher

    def admit(self, caller: Caller) -> "_Peer":
        return _Peer(self._dispatcher, caller.origin)

    async def page(self, path: str, caller: Caller) -> str:
        raise _http.Refusal(404, "there is no such page")


class _Peer:
    def __init__(self, dispatcher: Dispatcher, origin: str) -> None:
        self._dispatcher = dispatcher
        self.key = origin

    def check(self) -> None:
        pass

    def tunnel(self, move: str, name: str) -> trio.abc.Stream:
        return self._dispatcher.moves.arrivals.connect(move, name)

    @contextlib.asynccontextmanager
    async def open(self, client: str, name: str | None) -> AsyncIterator[Transport]:
        principal = Principal(name or self.key, client)
        try:
            yield _Direct(self._dispatcher, principal)
        finally:
            with trio.CancelScope(shield=True):
                await self._dispatcher.release(principal)


class _Direct:
    """It raises Moved for a sandbox that is not here, which the peer then looks for again."""

    def __init__(self, dispatcher: Dispatcher, principal: Principal) -> None:
        self.client = principal.client
        self._dispatcher = dispatcher
        self._principal = principal

    async def call(self, request: Request[R]) -> R:
        return await self._dispatcher.call(self._principal, request)

    def open_stream(self, request: Request[R]) -> AbstractAsyncContextManager[AsyncIterator[R]]:
        return self._dispatcher.open_stream(self._principal, request)

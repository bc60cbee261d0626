"""Opening and closing an embedded host, and serving the other owners of its home."""

import contextlib
import os
from collections.abc import AsyncIterator, Sequence
from contextlib import AbstractAsyncContextManager

import attrs
import trio

from .. import _http, _sockets, _tasks
from .._audit.syslog import open_syslog
from .._audit.writer import Writer
from .._gateway.gateway import Gateway, Site
from .._machine.capacity import Capacity
from .._machine.context import Context
from .._model.checks import check_range
from .._model.network import Bridge
from .._model.transport import Principal, Transport
from .._model.units import parse_size
from .._net.host_network import HostNetwork, Peers
from .._net.uplink import Proxy
from .._qemu.confinement import Confiner
from .._qemu.qmp import AsyncioThread
from .._qemu.settings import Settings
from .._remote.router import Local, Router
from .._remote.server import Caller, Server
from .._store import locks
from .._store.home import locate, open_home, storage_errors
from .bus import Bus
from .dispatch import Dispatcher
from .storing import StoreSettings

_RECONNECT_SECONDS = 60.0  # For a host that a sandbox has migrated to.


@contextlib.asynccontextmanager
async def open_embedded(
    home_path: str | os.PathLike[str] | None,
    *,
    max_running: int | None,
    max_memory: str | None,
    syslog: str | os.PathLike[str] | None,
    proxy: str | None,
    bridges: Sequence[str] | None,
    confinement: Settings,
    store: StoreSettings | None,
    site: Site | None = None,
) -> AsyncIterator[tuple[Dispatcher, Router]]:
    """Yield a host, and this process's transport to it. All its tasks end with the block."""
    check_range("max_running", max_running, 1, 1 << 20)
    memory = None if max_memory is None else parse_size(max_memory, "max_memory")
    path, permitted = locate(home_path), _permitted(bridges)
    upstream, confiner = None if proxy is None else Proxy.parse(proxy), Confiner(confinement, path)
    if confinement.mode == "strict" or confinement.cgroup is not None:
        await confiner.plan()  # So that a server which cannot meet them does not start.
    async with contextlib.AsyncExitStack() as stack:
        home = await stack.enter_async_context(open_home(path))
        lifeline = stack.enter_context(locks.lifeline())
        audit = Writer(home.audit, home.owner, await open_syslog(syslog))
        stack.callback(audit.close)
        qmp_thread, bus = AsyncioThread(), Bus(audit.record)
        stack.push_async_callback(qmp_thread.aclose)
        spawn = await stack.enter_async_context(_tasks.open_services())

        def make_context(host: Dispatcher) -> Context:
            peers = Peers(host.find_peer, host.router("its private network"))
            return Context(
                home=home,
                spawn=spawn,
                emit=bus.emit,
                audit=audit,
                qmp_thread=qmp_thread,
                confiner=confiner,
                capacity=Capacity(max_running, memory),
                lifeline=lifeline,
                host_network=HostNetwork(home.authority, upstream, permitted, peers),
                gateway=Gateway(site, host.router("the HTTP gateway"), spawn),
            )

        host = Dispatcher(spawn, bus, make_context)
        registry, moves = host.services.registry, host.services.moves
        bus.listeners.append(moves.retirement.note)
        with storage_errors():
            await registry.sweep()
        stack.push_async_callback(_tasks.shielded, host.close)
        if store is not None:
            with storage_errors():
                await host.services.store.open(store, host.services.context, registry, bus)
        for task in (registry.keep_sweeping, registry.keep_enforcing_limits, audit.keep_settled):
            spawn(task)
        moves.start()
        plain = _sockets.listen(home.owners.socket(home.owner))
        listener = trio.SocketListener(stack.enter_context(trio.socket.from_stdlib_socket(plain)))
        # Other owners repeat their own calls, so nothing is kept for one that has gone.
        server = Server(_OtherOwners(host), grace=0)
        await stack.enter_async_context(server.serving([(listener, None)], spawn))
        stack.callback(host.begin_stopping)
        router = host.router(f"uid {os.geteuid()}, pid {os.getpid()}")
        async with contextlib.aclosing(router):
            router.follow_migrations(_RECONNECT_SECONDS)
            yield host, router


def _permitted(bridges: Sequence[str] | None) -> list[str]:
    given = os.environ.get("QSBX_BRIDGES", "") if bridges is None else bridges
    names = given.replace(",", " ").split() if isinstance(given, str) else given
    return [Bridge(name).name for name in names]


@attrs.frozen
class _OtherOwners:
    """Admits whoever reaches this owner's socket, whose folder keeps other users out."""

    host: Dispatcher

    def admit(self, caller: Caller) -> "_OtherOwner":
        return _OtherOwner(self.host, caller.origin)

    async def page(self, path: str, caller: Caller) -> str:
        raise _http.Refusal(404, "there is no such page")


@attrs.frozen
class _OtherOwner:
    host: Dispatcher
    key: str

    def check(self) -> None:
        pass

    def tunnel(self, move: str, name: str) -> trio.abc.Stream:
        return self.host.services.moves.arrivals.connect(move, name)

    def open(self, client: str, name: str | None) -> AbstractAsyncContextManager[Transport]:
        return contextlib.aclosing(Local(self.host, Principal(name or self.key, client)))

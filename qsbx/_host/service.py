"""Opening and closing an embedded host."""

import contextlib
import os
from collections.abc import AsyncIterator
from pathlib import Path

import trio

from .. import _tasks
from .._audit.syslog import open_syslog
from .._audit.writer import Writer
from .._gateway.gateway import Gateway
from .._machine.capacity import Capacity
from .._machine.context import Context
from .._net.host_network import HostNetwork
from .._qemu.confinement import Confiner
from .._qemu.qmp import AsyncioThread
from .._qemu.settings import Settings
from .._store import locks
from .._store.home import open_home, storage_errors
from .bus import Bus
from .dispatch import Dispatcher


@contextlib.asynccontextmanager
async def open_embedded(
    path: Path,
    max_running: int | None,
    max_memory: int | None,
    syslog: str | os.PathLike[str] | None,
    host_network: HostNetwork,
    gateway: Gateway,
    confinement: Settings,
) -> AsyncIterator[Dispatcher]:
    async with contextlib.AsyncExitStack() as stack:
        confiner = Confiner(confinement, path)
        if confinement.mode == "strict" or confinement.cgroup is not None:
            await confiner.plan()  # So that a server which cannot meet them does not start.
        home = await stack.enter_async_context(open_home(path))
        lifeline, held_end = os.pipe()
        stack.callback(os.close, lifeline)
        stack.callback(locks.close, locks.keep_from_forks(held_end))
        audit = Writer(home.audit, home.owner, await open_syslog(syslog))
        stack.callback(audit.close)
        qmp_thread, bus = AsyncioThread(), Bus(audit.record)
        stack.push_async_callback(qmp_thread.aclose)
        async with _tasks.open_services() as spawn:
            capacity = Capacity(max_running, max_memory)
            context = Context(
                home=home,
                spawn=spawn,
                emit=bus.emit,
                audit=audit,
                qmp_thread=qmp_thread,
                confiner=confiner,
                capacity=capacity,
                lifeline=lifeline,
                host_network=host_network,
                gateway=gateway,
            )
            dispatcher = Dispatcher(context, bus)
            bus.listeners.append(dispatcher.moves.retirement.note)
            with storage_errors():
                await dispatcher.registry.sweep()
            spawn(dispatcher.registry.keep_sweeping)
            spawn(dispatcher.registry.keep_house)
            spawn(audit.keep_settled)
            dispatcher.moves.start()
            try:
                yield dispatcher
            finally:
                with trio.CancelScope(shield=True):
                    await dispatcher.close()

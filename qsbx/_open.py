"""The entry points, which wire the handles to a host."""

import contextlib
import os
from collections.abc import AsyncIterator
from typing import Unpack

from ._api.host import Host
from ._api.network import read_options
from ._api.sandbox import Sandbox
from ._host import doctor
from ._host.service import open_embedded
from ._model.info import Check
from ._model.names import new_id
from ._model.options import SandboxOptions, check_range
from ._model.seam import Principal
from ._model.units import parse_size
from ._net.uplink import Proxy
from ._net.world import World
from ._remote.router import Router
from ._remote.server import serving
from ._store.home import locate


@contextlib.asynccontextmanager
async def open_host(
    home: str | os.PathLike[str] | None = None,
    *,
    max_running: int | None = None,
    max_memory: str | None = None,
    syslog: str | os.PathLike[str] | None = None,
    proxy: str | None = None,
) -> AsyncIterator[Host]:
    """Run a host in this process. On exit its sandboxes are destroyed, or sleep if persistent.

    Args:
        home: Where everything is stored; by default $QSBX_HOME, else `qsbx` in the XDG data folder.
            Any number of processes can share one.
        max_running: The most VMs that this host runs at once. Callers queue for room.
        max_memory: The most guest memory that they have together.
        syslog: Where to copy the audit log: a socket such as "/dev/log", or "udp://host:port".
            By default $QSBX_SYSLOG; "" for nowhere.
        proxy: The URL of an HTTP proxy through which its sandboxes reach public addresses.
    """
    check_range("max_running", max_running, 1, 1 << 20)
    memory = None if max_memory is None else parse_size(max_memory, "max_memory")
    principal = Principal(f"uid {os.geteuid()}, pid {os.getpid()}", new_id())
    path = locate(home)
    world = World(path, None if proxy is None else Proxy.parse(proxy))
    embedded = open_embedded(path, max_running, memory, syslog, world)
    async with embedded as (dispatcher, spawn, socket):
        world.transport = Router(dispatcher, Principal("its private network", new_id()), spawn)
        try:
            async with serving(socket, dispatcher, spawn):
                yield Host(Router(dispatcher, principal, spawn))
        finally:
            await dispatcher.release(principal.client)


@contextlib.asynccontextmanager
async def open_sandbox(
    *,
    home: str | os.PathLike[str] | None = None,
    proxy: str | None = None,
    **options: Unpack[SandboxOptions],
) -> AsyncIterator[Sandbox]:
    """Make one sandbox in a host of its own, and destroy it on exit. See `Host.create`."""
    read_options(options, SandboxOptions.__annotations__)
    async with open_host(home, proxy=proxy) as host, await host.create(**options) as sandbox:
        yield sandbox


async def diagnose(home: str | os.PathLike[str] | None = None) -> list[Check]:
    """Check QEMU, KVM, the image builder's tools and the home, and give the fix for each fault."""
    return await doctor.diagnose(locate(home))

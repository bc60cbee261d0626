"""The entry points, which wire the handles to a host.

The host is imported only by those that run one, since a client of a server needs none of it.
"""

import contextlib
import os
from collections.abc import AsyncIterator, Sequence
from typing import Any, Unpack

import attrs

from . import _tasks
from ._api.host import Host
from ._api.local import require_linux
from ._api.options import read_options
from ._api.sandbox import Sandbox
from ._model.address import parse_endpoint
from ._model.errors import InvalidOption
from ._model.info import Check
from ._model.names import new_id
from ._model.options import SandboxOptions
from ._model.records import Route
from ._model.units import Duration, parse_duration
from ._remote.remote import Remote
from ._remote.router import Router
from ._remote.wire import Dialler
from ._store.location import locate
from ._text import without_bom


@contextlib.asynccontextmanager
async def open_host(
    home: str | os.PathLike[str] | None = None,
    *,
    max_running: int | None = None,
    max_memory: str | None = None,
    syslog: str | os.PathLike[str] | None = None,
    proxy: str | None = None,
    bridges: Sequence[str] | None = None,
    confinement: str | None = None,
    cgroup: str | os.PathLike[str] | None = None,
    disk_bandwidth: str | None = None,
    disk_iops: int | None = None,
    store: str | None = None,
    store_interval: Duration = "5m",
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
        bridges: The Linux bridges that its sandboxes may join. By default $QSBX_BRIDGES.
        confinement: "auto" jails QEMU by bubblewrap or else Landlock, or refuses to start it.
            "strict" needs every layer, and "off" leaves only seccomp. By default $QSBX_CONFINEMENT.
        cgroup: The path of a delegated cgroup, under which each QEMU gets its own. By default
            $QSBX_CGROUP, else one that systemd has delegated.
        disk_bandwidth: The most that one sandbox reads and writes in a second; by default "1G".
        disk_iops: The most requests that its disks serve in a second; by default 50,000.
        store: The replicated store, as "s3://BUCKET/PREFIX". By default $QSBX_STORE; "" for none.
        store_interval: How often a persistent sandbox is stored while it runs.
    """
    require_linux("a host", "`connect` to a server")
    from ._host.embedded import open_embedded
    from ._host.storing import read_store
    from ._qemu.settings import read_settings

    opening = open_embedded(
        home,
        max_running=max_running,
        max_memory=max_memory,
        syslog=syslog,
        proxy=proxy,
        bridges=bridges,
        confinement=read_settings(confinement, cgroup, disk_bandwidth, disk_iops),
        store=read_store(store, store_interval),
    )
    async with opening as (_, transport):
        yield Host(transport)


@contextlib.asynccontextmanager
async def connect(
    url: str,
    token: str | None = None,
    *,
    ca_certs: str | bytes | os.PathLike[str] | None = None,
    reconnect: Duration = "60s",
) -> AsyncIterator[Host]:
    """Use the host of a server. On exit the sandboxes made here are destroyed, unless persistent.

    Raises HostUnreachable if it cannot be reached now. Later, a broken connection is made again,
    and calls go on with nothing lost or done twice.

    Args:
        url: As in `qsbx serve --listen`: unix:///path, ws://host:port or wss://host:port.
        token: Needed over TCP, and by any user but the server's own.
        ca_certs: The authority that wss:// trusts in place of the system's: PEM text, or a Path.
        reconnect: How long a call waits for a server that is out of reach.
    """
    if not isinstance(token, str | None):
        raise InvalidOption("the token must be text", hint="give the token's `secret`")
    route = Route(
        url=str(parse_endpoint(url, "url")),
        token=without_bom((token or "").strip()).strip(),
        ca_certs=read_options({"ca_certs": ca_certs}, ["ca_certs"]).ca_certs or "",
    )
    reconnect_timeout = parse_duration(reconnect, "reconnect")
    remote = Remote(Dialler.of(route), new_id(), reconnect_timeout)
    async with (
        _tasks.open_services() as spawn,
        contextlib.aclosing(Router(remote, spawn, route)) as router,
    ):
        await remote.connect(spawn)
        router.follow_migrations(reconnect_timeout)
        yield Host(router)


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


def check_options(**options: Unpack[SandboxOptions]) -> dict[str, Any]:
    """Check the options of `Host.create` as far as can be done without a host.

    Return them as a host would hold them: sizes in bytes, times in seconds or as infinity for
    never, and rules and keys in their normal form.
    """
    checked = attrs.asdict(read_options(options, SandboxOptions.__annotations__), recurse=False)
    return {name: checked[name] for name in options}


async def diagnose(home: str | os.PathLike[str] | None = None) -> list[Check]:
    """Check QEMU, KVM, confinement, the builder's tools and the home, with a fix for each fault."""
    from ._host import doctor

    return await doctor.diagnose(locate(home))

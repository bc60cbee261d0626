"""Running a server. Its parts are imported when it opens, since a client needs none."""

import contextlib
import functools
import logging
import os
import ssl
from collections.abc import AsyncIterator, Callable, Sequence

import trio

from . import _extras, _listening, _tasks
from ._api.host import Host
from ._api.local import require_linux
from ._model.address import Endpoint, parse_endpoint
from ._model.checks import check_flag
from ._model.errors import AlreadyExists, Error, InvalidOption
from ._model.units import Duration, parse_duration
from ._store.location import local_url, locate

_LOOK_SECONDS = 0.25

_log = logging.getLogger("qsbx")


class Server:
    """A server that is running.

    Attributes:
        urls: Where it listens, with the ports filled in. The last is `local_url`.
        http_url: Where its HTTP API is, if it has one.
        host: The host that it serves, for this process's own use.
    """

    def __init__(
        self, urls: list[str], http_url: str | None, host: Host, in_use: Callable[[], bool]
    ) -> None:
        self.urls: list[str] = urls
        self.http_url: str | None = http_url
        self.host: Host = host
        self._in_use = in_use

    async def wait_unused(self, duration: Duration) -> None:
        """Return once it has had no client, and owned no sandbox, for so long."""
        seconds, since = parse_duration(duration), trio.current_time()
        while True:
            await trio.sleep(min(_LOOK_SECONDS, seconds))
            if self._in_use():
                since = trio.current_time()
            elif trio.current_time() - since >= seconds:
                return


@contextlib.asynccontextmanager
async def open_server(
    home: str | os.PathLike[str] | None = None,
    *,
    listen: str | Sequence[str] = (),
    http: str | None = None,
    insecure_http: bool = False,
    tls_cert: str | os.PathLike[str] | None = None,
    tls_key: str | os.PathLike[str] | None = None,
    gateway: str | None = None,
    gateway_domain: str | None = None,
    public_ports: bool = False,
    grace: Duration = "60s",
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
) -> AsyncIterator[Server]:
    """Run a host, as `open_host` does, and serve it. A home has one server at most.

    It adopts the persistent sandboxes that have no owner.

    Args:
        listen: URLs to listen at besides `local_url`: unix:///path, ws:// on loopback, or wss://.
        http: Where to serve the HTTP API: http:// on loopback, or https://.
        insecure_http: Let `http` be plain HTTP on any address, as behind a proxy that ends TLS.
        tls_cert: The PEM file of the certificate for wss:// and https://, with its chain.
        tls_key: The PEM file of its key, unless that is in `tls_cert`.
        gateway: The http:// or https:// address to serve `Sandbox.expose` at.
        gateway_domain: The domain whose subdomains all lead to `gateway`. Behind a reverse proxy,
            give it with the scheme and port that browsers use.
        public_ports: Let sandboxes of E2B's API serve their ports, at `gateway`, with no token.
        grace: How long a client may be out of touch before its sandboxes are destroyed, unless
            they are persistent.
    """
    require_linux("a server", "`connect` to one")
    from ._gateway.gateway import Site
    from ._host.embedded import open_embedded
    from ._host.storing import read_store
    from ._qemu.settings import read_settings
    from ._remote import server as remote
    from ._server.authenticator import Authenticator
    from ._store.home import Home
    from ._web.side import HttpSide

    own = parse_endpoint(local_url(home), "home")
    urls = [listen] if isinstance(listen, str) else listen
    endpoints = [e for url in urls if (e := parse_endpoint(url, "listen")) != own] + [own]
    site = None if gateway is None else parse_endpoint(gateway, "gateway", ("http", "https"))
    if site is None and gateway_domain is not None:
        raise InvalidOption("gateway_domain needs a gateway to listen at")
    web = _http_endpoint(http, check_flag("insecure_http", insecure_http))
    if check_flag("public_ports", public_ports) and not (site and web):
        raise InvalidOption("public_ports needs both http and a gateway")
    tls = _context([*endpoints, *filter(None, [site, web])], tls_cert, tls_key)
    seconds = parse_duration(grace, "grace")
    async with contextlib.AsyncExitStack() as stack:
        if not stack.enter_context(Home(path := locate(home)).as_only_server()):
            raise AlreadyExists(f"{path} has a server already", hint=f"use {local_url(path)}")
        bound = [stack.enter_context(_listening.listen(endpoint)) for endpoint in endpoints]
        for_http = web and stack.enter_context(_listening.listen(web))
        shared = None
        if site is not None:
            listener, site = stack.enter_context(_listening.listen(site))
            shared = Site.at(listener, site, tls if site.encrypted else None, gateway_domain)
        opening = open_embedded(
            home,
            max_running=max_running,
            max_memory=max_memory,
            syslog=syslog,
            proxy=proxy,
            bridges=bridges,
            confinement=read_settings(confinement, cgroup, disk_bandwidth, disk_iops),
            store=read_store(store, store_interval),
            site=shared,
        )
        dispatcher, transport = await stack.enter_async_context(opening)
        host, services = Host(transport), dispatcher.services
        authenticator = Authenticator(dispatcher, count_clients=lambda: server.clients)
        server: remote.Server = remote.Server(authenticator, seconds)
        listeners = [(listener, tls if at.encrypted else None) for listener, at in bound]
        await stack.enter_async_context(server.serving(listeners, services.context.spawn))
        side = HttpSide(dispatcher, authenticator, shared.public if shared else None, public_ports)
        stack.push_async_callback(side.aclose)
        services.find_console = side.find
        if for_http:
            await side.serve(*for_http, tls)
        stack.callback(dispatcher.begin_stopping)
        adopt = functools.partial(_adopt, Host(dispatcher.router("the server")))
        await _tasks.gather(functools.partial(adopt, info.id) for info in await host.list())
        owned = services.registry.owned
        urls = [str(at) for _, at in bound]
        yield Server(
            urls, side.url, host, lambda: bool(server.clients or owned or side.has_console_open())
        )


def _http_endpoint(url: str | None, in_clear: bool) -> Endpoint | None:
    if url is None:
        if in_clear:
            raise InvalidOption("insecure_http needs an address in http")
        return None
    _extras.require("http", "the HTTP API")
    try:
        return parse_endpoint(url, "http", ("http", "https"), in_clear=in_clear)
    except InvalidOption as error:
        if "needs TLS" in error.message:
            error.hint += "; or behind a proxy that ends TLS, set insecure_http, or --insecure-http"
        raise


async def _adopt(host: Host, id: str) -> None:
    try:
        await host.get(id)
    except Error as error:
        _log.warning("cannot adopt the sandbox %s: %s", id, error)


def _context(
    endpoints: Sequence[Endpoint],
    certificate: str | os.PathLike[str] | None,
    key: str | os.PathLike[str] | None,
) -> ssl.SSLContext | None:
    encrypted = [endpoint for endpoint in endpoints if endpoint.encrypted]
    if encrypted and certificate is None:
        raise InvalidOption(f"{encrypted[0]} needs a certificate", hint="give tls_cert and tls_key")
    if not encrypted and (certificate or key):
        raise InvalidOption("a certificate is given, but nothing listens at wss:// or https://")
    return None if certificate is None else _listening.server_context(certificate, key)

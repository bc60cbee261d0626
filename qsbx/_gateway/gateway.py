"""The exposures that one host serves, and the addresses that it listens at for them."""

import contextlib
import functools
import ipaddress
import logging
import os
import secrets
import ssl
import time
from collections.abc import AsyncIterator, Iterator, Sequence

import attrs
import trio

from .. import _listening, _tasks
from .._http import Headers
from .._model.address import Endpoint, parse_endpoint
from .._model.errors import Error, InvalidOption
from .._model.names import new_id
from .._model.records import Exposed, Exposure
from .._model.rules import normalise_name, parse_address
from .._model.transport import Transport
from .._net import stream
from . import credential, proxy

_MAX_CONNECTIONS, _MAX_SHARED_CONNECTIONS = 256, 4096  # More wait in the listener's queue.

_log = logging.getLogger("qsbx")


@attrs.frozen
class Site:
    """One listener for all exposures, each of which has a subdomain of `public`."""

    listener: trio.SocketListener
    tls: ssl.SSLContext | None
    public: Endpoint

    @classmethod
    def at(
        cls,
        listener: trio.SocketListener,
        at: Endpoint,
        tls: ssl.SSLContext | None,
        domain: str | None,
    ) -> "Site":
        if domain is None and not at.local:
            raise InvalidOption(f"a gateway at {at} needs a gateway_domain")
        domain = (domain or "localhost").strip().replace("*.", "", 1)
        public = attrs.evolve(at, host=domain)
        if "://" in domain:
            public = parse_endpoint(domain, "gateway_domain", ("http", "https"))
        return cls(listener, tls, attrs.evolve(public, host=normalise_name(public.host)))


class _Route:
    """One exposure that is being served. Ending it cuts its connections."""

    def __init__(self, transport: Transport, sandbox: str, exposed: Exposed) -> None:
        self._transport = transport
        self._scopes: set[trio.CancelScope] = set()
        self._ended = False
        self.sandbox = sandbox
        self.exposure = exposed.exposure
        self._digest = exposed.digest

    @property
    def live(self) -> bool:
        expires_at = self.exposure.expires_at
        return not self._ended and (expires_at is None or time.time() < expires_at)

    @contextlib.asynccontextmanager
    async def admit(
        self, method: bytes, target: bytes, headers: Headers
    ) -> AsyncIterator[tuple[credential.Admitted, proxy.Connect]]:
        origin, embed = self.exposure.origin, self.exposure.embed
        admitted = credential.admit(method, target, headers, origin, self._digest, embed)
        with self.until_ended():
            yield admitted, self._connect

    async def _connect(self) -> stream.Connection:
        id = f"{self._transport.client}-{new_id()}"
        return await stream.connect(self._transport.call, self.sandbox, id, self.exposure.port)

    @contextlib.contextmanager
    def until_ended(self) -> Iterator[None]:
        with trio.CancelScope() as scope:
            if (expires_at := self.exposure.expires_at) is not None:
                scope.relative_deadline = max(0, expires_at - time.time())
            if self._ended:
                scope.cancel()
            self._scopes.add(scope)
            try:
                yield
            finally:
                self._scopes.remove(scope)

    async def serve(self, listener: trio.SocketListener, closing: contextlib.ExitStack) -> None:
        """Serve it at an address of its own until it ends, and then close `closing`."""
        handle = functools.partial(proxy.serve, find=lambda _: self if self.live else None)
        with closing, self.until_ended():
            await _tasks.accept_forever(listener, handle, _MAX_CONNECTIONS)

    def end(self) -> None:
        self._ended = True
        for scope in self._scopes:
            scope.cancel()


class Gateway:
    """With no `site`, each exposure has a loopback address of its own, which needs no DNS.

    Attributes:
        find_other: Finds the route of a subdomain of the site that is no exposure's.
    """

    def __init__(self, site: Site | None, transport: Transport, spawn: _tasks.Spawn) -> None:
        self._site = site
        self.find_other: proxy.Find = lambda _: None
        self._routes: dict[str, dict[str, _Route]] = {}
        self._by_id: dict[str, _Route] = {}
        self._transport, self._spawn = transport, spawn
        if site is not None:
            handle = functools.partial(self._serve_shared, site)
            spawn(lambda: _tasks.accept_forever(site.listener, handle, _MAX_SHARED_CONNECTIONS))

    def add(
        self, sandbox: str, port: int, ttl: float | None, embed: tuple[str, ...]
    ) -> tuple[Exposed, str]:
        """Serve a new exposure, and return its record and its URL. `follow` may end it again."""
        id, now, secret = new_id(), time.time(), credential.PREFIX + secrets.token_hex(24)
        stack, listener = contextlib.ExitStack(), None
        if self._site is None:
            middle = 1 + secrets.randbelow(254)
            address = ipaddress.IPv4Address(bytes([127, middle]) + os.urandom(1) + bytes([middle]))
            listener, at = stack.enter_context(_listening.listen(Endpoint("http", str(address))))
        else:
            at = attrs.evolve(self._site.public, host=f"{id}.{self._site.public.host}")
        exposure = Exposure(
            id=id,
            port=port,
            origin=str(at),
            created_at=now,
            expires_at=ttl and now + ttl,
            embed=embed,
        )
        exposed = Exposed(exposure=exposure, digest=credential.digest(secret.encode()))
        route = self._register(sandbox, exposed)
        if listener is not None:
            self._spawn(functools.partial(route.serve, listener, stack))
        return exposed, f"{at}/?{credential.NAME}={secret}"

    def follow(self, sandbox: str, wanted: Sequence[Exposed]) -> None:
        """Serve exactly these for a sandbox. The connections of any other are cut."""
        routes = self._routes.get(sandbox, {})
        for id in routes.keys() - {each.exposure.id for each in wanted}:
            routes.pop(id).end()
            del self._by_id[id]
        for exposed in wanted:
            if exposed.exposure.id not in routes:
                self._reopen(sandbox, exposed)
        if not routes and not wanted:
            self._routes.pop(sandbox, None)

    def _reopen(self, sandbox: str, exposed: Exposed) -> None:
        route, stack = self._register(sandbox, exposed), contextlib.ExitStack()
        scheme, _, authority = exposed.exposure.origin.partition("://")
        host, _, port = authority.partition(":")
        if (address := parse_address(host)) is not None and address.is_loopback:
            try:
                at = Endpoint(scheme, host, int(port))
                listener, _ = stack.enter_context(_listening.listen(at))
            except (Error, ValueError) as error:
                _log.warning("the sandbox %s is no longer exposed: %s", sandbox, error)
            else:
                self._spawn(functools.partial(route.serve, listener, stack))

    def _register(self, sandbox: str, exposed: Exposed) -> _Route:
        route = _Route(self._transport, sandbox, exposed)
        self._routes.setdefault(sandbox, {})[route.exposure.id] = route
        self._by_id[route.exposure.id] = route
        return route

    async def _serve_shared(self, site: Site, accepted: trio.SocketStream) -> None:
        def find(host: bytes) -> proxy.Route | None:
            route = self._by_id.get((name := host.partition(b".")[0].lower()).decode("latin-1"))
            return route if route is not None and route.live else self.find_other(name)

        if site.tls is None:
            return await proxy.serve(accepted, find)
        secured = trio.SSLStream(accepted, site.tls, server_side=True, https_compatible=True)
        return await proxy.serve(secured, find)

"""One TCP connection from a guest to the outside."""

import contextlib
import ssl
import typing
from collections.abc import Callable
from typing import Any

import attrs
import trio

from .. import _http
from .._model import events
from .._model.errors import Error
from .._model.network import Network
from .._model.rules import Address, join_port, parse_address
from .._model.watching import OpenConnection
from . import relay, secrets, uplink
from .explain import explain
from .host_filter import Head, HostNameFilter, Protocol
from .host_network import HostNetwork, verifying_context
from .pace import Bucket
from .policy import Denied, Policy, is_public_name
from .responses import Responses
from .stream import Connection, piece_size, put_back
from .uplink import Unreachable

_MAX_ADDRESSES = 4  # Tried for one connection.
_HANDSHAKE_SECONDS = 60
_RESOLVE_BEHIND_PROXY_SECONDS = 3
_HOLD_SECONDS = 1.0  # For the rest of what may be a secret, outside HTTP.
_PLAIN_HTTP_PORT = 80  # Few proxies tunnel to it, so requests go to the proxy itself.


class Egress(typing.Protocol):
    """What a sandbox's connections share. Its `Gate` provides this."""

    sandbox: str
    network: Network
    host_network: HostNetwork
    emit: events.Emit
    values: dict[str, str]
    bandwidth: Bucket
    threads: trio.CapacityLimiter

    @property
    def policy(self) -> Policy: ...

    async def resolve(self, name: str) -> list[Address]: ...


class _Intercept(Exception):
    """The guest has begun TLS to a host that has secrets."""


class Flow:
    """Checks a connection against the policy, dials its server, and relays the filtered bytes."""

    def __init__(self, gate: Egress, client: Connection, host: str, port: int) -> None:
        self._gate = gate
        self.id = client._id
        self._guest = client
        self._client: trio.abc.Stream = client
        self._server: trio.abc.Stream | None = None
        self._host = host
        self._port = port
        self._address: Address | None = None
        self._route = ""
        self._filtered = self._has_secrets = False
        self._filter: HostNameFilter | None = None
        self._mask = secrets.Mask()
        self._responses = Responses(self._mask)
        self._opened_at: float | None = None
        self._reason = ""
        self._scope = trio.CancelScope()
        self.done = trio.Event()

    def describe(self) -> OpenConnection:
        sent, received = self._guest.bytes_received, self._guest.bytes_sent
        return OpenConnection(host=self._host, port=self._port, sent=sent, received=received)

    def cut(self, reason: str = "", *, override: bool = False) -> None:
        """End it now. An earlier reason for its end stays, unless `override`."""
        self._reason = reason if override else self._reason or reason
        self._scope.cancel()

    def objection(self) -> str:
        """Return why the present policy would not have made this connection as it is, or ""."""
        if self._route in ("", "private"):
            return ""
        policy = self._gate.policy
        try:
            filtered = policy.check(self._host, self._address, self._port)
        except Denied as denied:
            return denied.reason
        has_secrets = bool(policy.secrets_for(self._host, self._port))
        stricter = filtered > self._filtered or has_secrets > self._has_secrets
        return "it would now be inspected" if stricter else ""

    async def run(self, refusal: Denied | None) -> None:
        """Relay the connection, or explain `refusal`. Either way both ends are closed after."""
        try:
            with self._scope:
                try:
                    if refusal is not None:
                        raise refusal
                    await self._open()
                    await self._transfer()
                except (Denied, Unreachable) as problem:
                    await self._refuse(problem)
                except Error as error:
                    await self._refuse(Unreachable(error.message))
                except (trio.BrokenResourceError, trio.ClosedResourceError) as error:
                    self._reason = uplink.describe(error) or "it was reset"
        finally:
            await self._drop_server()
            await self._guest.abort()
            if self._opened_at is not None:
                self._emit(
                    events.ConnectionClosed,
                    sent=self._guest.bytes_received,
                    received=self._guest.bytes_sent,
                    duration=trio.current_time() - self._opened_at,
                    reason=self._reason,
                )

    def _emit(self, kind: Callable[..., events.Event], **fields: Any) -> None:
        gate = self._gate
        gate.emit(kind(sandbox=gate.sandbox, host=self._host, port=self._port, **fields))

    async def _refuse(self, problem: Denied | Unreachable) -> None:
        self._reason = problem.reason if isinstance(problem, Denied) else str(problem)
        if isinstance(problem, Denied):
            self._emit(events.ConnectionDenied, reason=problem.reason, rule=problem.rule)
        else:
            self._emit(events.ConnectionFailed, reason=self._reason)
        await self._drop_server()
        seen = self._filter.protocol if self._filter else Protocol.UNKNOWN
        await explain(self._client, problem, seen)

    async def _drop_server(self) -> None:
        if (server := self._server) is not None:
            self._server = None
            await relay.abort(getattr(server, "transport_stream", server))

    async def _open(self) -> None:
        gate = self._gate
        if peer := gate.host_network.find_peer(gate.sandbox, gate.network, self._host):
            self._route = "private"
            self._server = await gate.host_network.connect_peer(peer, self._port)
        else:
            await self._dial(await self._addresses())
        self._opened_at = trio.current_time()
        address = "" if self._address is None else str(self._address)
        self._emit(events.ConnectionOpened, address=address, route=self._route)

    async def _addresses(self) -> list[Address | None]:
        if (literal := parse_address(self._host)) is not None:
            return [literal]
        self._gate.policy.check_name(self._host, self._port)
        if self._gate.host_network.proxy is None or not is_public_name(self._host):
            return list(await self._gate.resolve(self._host))
        # Behind a proxy, often only the proxy can resolve public names.
        with trio.move_on_after(_RESOLVE_BEHIND_PROXY_SECONDS), contextlib.suppress(Unreachable):
            return list(await self._gate.resolve(self._host))
        return [None]

    async def _dial(self, addresses: list[Address | None]) -> None:
        """Connect to the first address that the policy admits and that answers."""
        denial, failures = None, list[str]()
        for address in addresses:
            policy, proxy = self._gate.policy, self._gate.host_network.proxy
            try:
                by_name = policy.check(self._host, address, self._port)
            except Denied as denied:
                denial = denial or denied
                continue
            self._address = address
            self._has_secrets = bool(policy.secrets_for(self._host, self._port))
            self._filtered = by_name or self._has_secrets
            local = address and (policy.pinned(self._host) or policy.closed(address))
            if proxy is not None and not local:
                self._route = "proxy"
                self._server = server = await proxy.connect(self._gate.threads)
                if self._port != _PLAIN_HTTP_PORT:
                    await proxy.tunnel(server, self._host, self._port)
                return
            assert address is not None
            self._route = "direct"
            try:
                with trio.fail_after(uplink.DIAL_SECONDS):
                    self._server = await uplink.dial(address, self._port)
                return
            except (OSError, trio.TooSlowError) as error:
                failures.append(uplink.describe(error))
                if len(failures) == _MAX_ADDRESSES:
                    break
        if denial is not None and not failures:
            raise denial
        raise Unreachable(f"cannot connect to {join_port(self._host, self._port)}: {failures[0]}")

    async def _transfer(self) -> None:
        if self._route == "proxy" and self._port == _PLAIN_HTTP_PORT:
            self._filter = HostNameFilter(self._host, self._for_proxy, only_http=True)
        elif self._filtered:
            self._filter = HostNameFilter(self._host)
        try:
            await self._relay()
        except _Intercept:
            await self._intercept()
            await self._relay()
        assert self._server is not None
        with trio.move_on_after(_HANDSHAKE_SECONDS):
            await self._server.aclose()
            await self._client.aclose()

    async def _relay(self) -> None:
        assert self._server is not None
        await relay.relay(self._client, self._server, self._from_client, self._from_server)

    async def _receive(self, stream: trio.abc.Stream) -> bytes:
        size = piece_size(stream, self._guest)
        return await relay.receive_from(stream, min(size, self._gate.bandwidth.rate or size))

    async def _from_client(self) -> bytes:
        while data := await self._receive(self._client):
            await self._gate.bandwidth.spend(len(data))
            if self._filter is None:
                return data
            if data := self._filter.feed(data):
                is_outermost = self._client is self._guest
                if self._filter.protocol is Protocol.TLS and self._has_secrets and is_outermost:
                    put_back(self._guest, data)
                    raise _Intercept
                return data
        return b""

    async def _from_server(self) -> bytes:
        assert self._server is not None
        while True:
            data = b""
            with trio.move_on_after(_HOLD_SECONDS if self._responses.needs_flush else float("inf")):
                data = await self._receive(self._server)
            if not data:
                return self._responses.flush()
            await self._gate.bandwidth.spend(len(data))
            if data := self._responses.feed(data):
                return data

    def _for_proxy(self, head: Head) -> Head:
        proxy = self._gate.host_network.proxy
        assert proxy is not None
        self._mask.add(proxy.credentials)  # A proxy's error page may quote the request.
        if proxy.credentials:
            self._responses.expect(head.method)
        origin = join_port(self._host, self._port).removesuffix(":80").encode()
        path = head.target if head.target.startswith(b"/") else b"/" + head.target
        headers = _http.without(head.headers, b"proxy-authorization") + proxy.headers()
        return attrs.evolve(head, target=b"http://" + origin + path, headers=headers)

    async def _intercept(self) -> None:
        """Terminate the guest's TLS here, and open verified TLS to the real server."""
        assert self._server is not None
        as_server = self._gate.host_network.authority.context_for(self._host)
        self._filter = HostNameFilter(self._host, self._with_secrets)
        for name in self._gate.policy.secrets_for(self._host, self._port):
            self._mask.add(self._gate.values.get(name, "").encode())
        self._client = client = trio.SSLStream(self._guest, as_server, server_side=True)
        as_client = await trio.to_thread.run_sync(verifying_context, self._gate.network.ca_certs)
        self._server = server = trio.SSLStream(
            self._server, as_client, server_hostname=self._host, https_compatible=True
        )
        with trio.move_on_after(_HANDSHAKE_SECONDS):
            await client.do_handshake()
            try:
                await server.do_handshake()
            except trio.BrokenResourceError as error:
                if isinstance(cause := error.__cause__, ssl.SSLCertVerificationError):
                    reason = f"the certificate of {self._host} is not trusted"
                    raise Denied(f"{reason}: {cause.verify_message}") from None
                raise Unreachable(f"TLS with {self._host} failed: {cause}") from None
            return
        raise Unreachable(f"TLS with {self._host} failed: no answer in time")

    def _with_secrets(self, head: Head) -> Head:
        gate, used = self._gate, []

        def fetch(name: str) -> bytes:
            used.append(name)
            return secrets.usable(name, gate.network.secrets[name], gate.values.get(name))

        names = self._gate.policy.secrets_for(self._host, self._port)
        head = secrets.swap(head, names, fetch, self._mask)
        self._responses.expect(head.method)
        for name in used:
            self._emit(events.SecretUsed, name=name)
        return head

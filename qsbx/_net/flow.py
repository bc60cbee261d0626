"""One connection from a guest to the outside: TCP, or the datagrams between two ends."""

import contextlib
import math
import ssl
import typing
from collections.abc import AsyncIterator, Callable
from typing import Any

import attrs
import trio

from .. import _http, _tasks
from .._model import events
from .._model.errors import Error
from .._model.rules import join_port
from .._model.watching import OpenConnection
from . import relay, secrets, stream, udp, uplink
from .explain import explain
from .host_filter import Head, HostNameFilter, Protocol, claimed_host
from .host_network import verifying_context
from .pace import Bucket
from .policy import Denied
from .responses import Responses
from .stream import Connection, piece_size, put_back
from .uplink import Unreachable
from .way import PLAIN_HTTP_PORT, Destination, Dialling, Way

_HANDSHAKE_SECONDS = 60
_HOLD_SECONDS = 1.0  # For the rest of what may be a secret, outside HTTP.
_QUICK_SECONDS = 0.5  # An opening that takes longer is watched, since its program may give up.
_RESTING_SECONDS = 1.0
_DNS_PORT = 53


class Egress(Dialling, typing.Protocol):
    """What a sandbox's connections share. Its `Gate` provides this."""

    values: dict[str, str]
    bandwidth: Bucket

    async def wait_for_room(self, flow: "Flow") -> None: ...


class _Intercept(Exception):
    """The guest has begun TLS to a host that has secrets."""


class _Reopen(Exception):
    """The guest's first bytes are for a name that is reached in another way."""


class Flow:
    """Checks a connection against the policy, reaches its server, and relays the filtered bytes.

    If it `is_held`, its program's `connect` waits until the server has accepted.
    """

    def __init__(
        self, gate: Egress, client: Connection, wanted: Destination, *, is_held: bool
    ) -> None:
        self._gate = gate
        self.id, self.is_udp = client._id, wanted.udp
        self._guest = client
        self._client: trio.abc.Stream = client
        self._way = Way(gate, wanted)
        self._is_held = is_held
        self._is_named = self._is_announced = self._is_answered = False
        self._filter: HostNameFilter | udp.HandshakeFilter | None = None
        self._mask = secrets.Mask()
        self._responses = Responses(self._mask)
        self._opened_at: float | None = None
        self._reason = ""
        self._refusal = "later" if wanted.udp else "refused"
        self._scope = trio.CancelScope()
        self._idle = trio.CancelScope()
        self.last_used = trio.current_time()
        self.done = trio.Event()

    @property
    def is_resting(self) -> bool:
        """Whether the server has had the last word, a while ago."""
        return self._is_answered and trio.current_time() - self.last_used > _RESTING_SECONDS

    def describe(self) -> OpenConnection:
        sent, received = self._guest.bytes_received, self._guest.bytes_sent
        return OpenConnection(
            host=self._way.host, port=self._way.port, sent=sent, received=received
        )

    def cut(self, reason: str = "", *, override: bool = False) -> None:
        """End it now. An earlier reason for its end stays, unless `override`."""
        self._reason = reason if override else self._reason or reason
        self._scope.cancel()

    def objection(self) -> str:
        return self._way.objection()

    async def run(self, refusal: Denied | None) -> None:
        """Relay the connection, or refuse it. Either way both ends are closed after."""
        try:
            with self._scope:
                try:
                    if refusal is not None:
                        raise refusal
                    self._way.choose_host()
                    await self._open()
                    await (self._exchange() if self.is_udp else self._transfer())
                except (Denied, Unreachable) as problem:
                    await self._refuse(problem)
                except Error as error:
                    await self._refuse(Unreachable(error.message))
                except (trio.BrokenResourceError, trio.ClosedResourceError) as error:
                    self._reason = uplink.describe(error) or "it was reset"
        finally:
            await self._way.close()
            await stream.refuse(self._guest, self._refusal if self._is_held else None)
            if self._opened_at is not None:
                self._announce()
                self._emit(
                    events.ConnectionClosed,
                    sent=self._guest.bytes_received,
                    received=self._guest.bytes_sent,
                    duration=trio.current_time() - self._opened_at,
                    reason=self._reason,
                )

    def _emit(self, kind: Callable[..., events.Event], **fields: Any) -> None:
        where = {"host": self._way.host, "port": self._way.port}
        protocol = "udp" if self.is_udp else "tcp"
        self._gate.emit(kind(sandbox=self._gate.sandbox, protocol=protocol, **where, **fields))

    def _announce(self) -> None:
        if not self._is_announced:
            self._is_announced, address = True, self._way.address
            self._emit(events.ConnectionOpened, address=str(address or ""), route=self._way.route)

    async def _refuse(self, problem: Denied | Unreachable) -> None:
        is_waiting = self._is_held and self._opened_at is None
        if isinstance(problem, Unreachable):
            self._reason, self._refusal = str(problem), problem.how
            self._emit(events.ConnectionFailed, reason=self._reason)
        elif is_waiting and self._way.port == _DNS_PORT and not self.is_udp:
            self._refusal = "resolver"  # As a query by UDP is, whichever server it is for.
        else:
            if self._opened_at is not None:
                self._announce()
            self._reason, self._refusal = problem.reason, "refused"
            self._emit(events.ConnectionDenied, reason=problem.reason, rule=problem.rule)
        await self._way.close()
        if not (is_waiting or self.is_udp):
            seen = getattr(self._filter, "protocol", Protocol.UNKNOWN)
            await explain(self._client, problem, seen)

    async def _open(self) -> None:
        async with self._unless_abandoned():
            await self._gate.wait_for_room(self)
            self._way.choose_host()  # The rules may have changed meanwhile.
            await self._way.open()
        self._opened_at = trio.current_time()
        if not self._way.is_ambiguous:
            self._announce()

    @contextlib.asynccontextmanager
    async def _unless_abandoned(self) -> AsyncIterator[None]:
        """Fail a slow block if its program gives up. After one, wake the guest for the outcome."""

        async def watch() -> None:
            await trio.sleep(_QUICK_SECONDS)
            if await stream.is_abandoned(self._guest, wait=True):
                raise Unreachable("the program gave up waiting", "later")

        began = trio.current_time()
        try:
            async with _tasks.open_nursery() as nursery:
                if self._is_held and not self.is_udp:
                    nursery.start_soon(watch)
                yield
                nursery.cancel_scope.cancel()
        finally:
            if self._is_held and trio.current_time() - began > _QUICK_SECONDS:
                await stream.is_abandoned(self._guest, wait=False)

    async def _exchange(self) -> None:
        if self._way.is_filtered:
            self._filter = udp.HandshakeFilter(self._way.host)
        self._is_named = True
        with self._idle:
            self._note_use()
            await self._relay()

    async def _transfer(self) -> None:
        if not self._way.may_be_for_another:
            self._start_filter()
        try:
            try:
                await self._relay()
            except _Reopen:
                await self._way.close()
                await self._way.open()
                self._start_filter()
                await self._relay()
        except _Intercept:
            await self._intercept()
            await self._relay()
        assert self._way.server is not None
        with trio.move_on_after(_HANDSHAKE_SECONDS):
            await self._way.server.aclose()
            await self._client.aclose()

    def _start_filter(self) -> None:
        way, self._is_named = self._way, True
        if way.route == "proxy" and way.port == PLAIN_HTTP_PORT:
            self._filter = HostNameFilter(way.host, self._for_proxy, only_http=True)
        elif way.is_filtered:
            self._filter = HostNameFilter(way.host)
        self._announce()

    async def _relay(self) -> None:
        assert self._way.server is not None
        await relay.relay(self._client, self._way.server, self._from_client, self._from_server)

    def _note_use(self, *, by_server: bool = False) -> None:
        self.last_used, self._is_answered = trio.current_time(), by_server
        self._idle.deadline = self.last_used + udp.IDLE_SECONDS if self.is_udp else math.inf

    async def _receive(self, source: trio.abc.Stream) -> bytes:
        size = piece_size(source, self._guest)
        return await relay.receive_from(source, min(size, self._gate.bandwidth.rate or size))

    async def _read_name(self) -> None:
        """Go under the rule of the name in the client's first bytes, which are left unread."""
        way, start, claimed = self._way, b"", None
        must_know = way.is_filtered or bool(self._gate.network.secrets)
        while claimed is None and (data := await self._receive(self._client)):
            claimed = claimed_host(start := start + data)
            if not must_know:
                break
        put_back(self._guest, start)
        if claimed and await way.rename(claimed):
            raise _Reopen
        self._start_filter()

    async def _from_client(self) -> bytes:
        if not self._is_named:
            await self._read_name()
        while data := await self._receive(self._client):
            self._note_use()
            await self._gate.bandwidth.spend(len(data))
            if self._filter is None:
                return data
            if data := self._filter.feed(data):
                is_tls = getattr(self._filter, "protocol", None) is Protocol.TLS
                if is_tls and self._way.has_secrets and self._client is self._guest:
                    put_back(self._guest, data)
                    raise _Intercept
                return data
        return b""

    async def _from_server(self) -> bytes:
        assert self._way.server is not None
        while True:
            data = b""
            with trio.move_on_after(_HOLD_SECONDS if self._responses.needs_flush else math.inf):
                data = await self._receive(self._way.server)
            if not data:
                return self._responses.flush()
            self._announce()
            self._note_use(by_server=True)
            await self._gate.bandwidth.spend(len(data))
            if data := self._responses.feed(data):
                return data

    def _for_proxy(self, head: Head) -> Head:
        proxy = self._gate.host_network.proxy
        assert proxy is not None
        self._mask.add(proxy.credentials)  # A proxy's error page may quote the request.
        if proxy.credentials:
            self._responses.expect(head.method)
        origin = join_port(self._way.host, self._way.port).removesuffix(":80").encode()
        path = head.target if head.target.startswith(b"/") else b"/" + head.target
        headers = _http.without(head.headers, b"proxy-authorization") + proxy.headers()
        return attrs.evolve(head, target=b"http://" + origin + path, headers=headers)

    async def _intercept(self) -> None:
        """Terminate the guest's TLS here, and open verified TLS to the real server."""
        assert self._way.server is not None
        as_server = self._gate.host_network.authority.context_for(self._way.host)
        self._filter = HostNameFilter(self._way.host, self._with_secrets)
        for name in self._gate.policy.secrets_for(self._way.host, self._way.port):
            self._mask.add(self._gate.values.get(name, "").encode())
        self._client = client = trio.SSLStream(self._guest, as_server, server_side=True)
        as_client = await trio.to_thread.run_sync(verifying_context, self._gate.network.ca_certs)
        self._way.server = server = trio.SSLStream(
            self._way.server, as_client, server_hostname=self._way.host, https_compatible=True
        )
        with trio.move_on_after(_HANDSHAKE_SECONDS):
            await client.do_handshake()
            try:
                await server.do_handshake()
            except trio.BrokenResourceError as error:
                if isinstance(cause := error.__cause__, ssl.SSLCertVerificationError):
                    reason = f"the certificate of {self._way.host} is not trusted"
                    raise Denied(f"{reason}: {cause.verify_message}") from None
                raise Unreachable(f"TLS with {self._way.host} failed: {cause}") from None
            return
        raise Unreachable(f"TLS with {self._way.host} failed: no answer in time")

    def _with_secrets(self, head: Head) -> Head:
        gate, used = self._gate, []

        def fetch(name: str) -> bytes:
            used.append(name)
            return secrets.usable(name, gate.network.secrets[name], gate.values.get(name))

        names = self._gate.policy.secrets_for(self._way.host, self._way.port)
        head = secrets.swap(head, names, fetch, self._mask)
        self._responses.expect(head.method)
        for name in used:
            self._emit(events.SecretUsed, name=name)
        return head

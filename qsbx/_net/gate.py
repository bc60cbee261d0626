"""One sandbox's access to the network: its policy, limits, secrets and open connections."""

import functools
import logging
from collections.abc import Callable, Mapping

import trio

from .. import _tasks
from .._model import events
from .._model.errors import Error, InvalidOption
from .._model.network import Network, Secret
from .._model.rules import Address, normalise_host, normalise_name
from .._model.traffic import OutboundRequest
from .._model.watching import OpenConnection
from . import uplink
from .flow import Flow
from .host_network import HostNetwork
from .pace import Bucket
from .policy import Denied, Policy
from .stream import Connection
from .uplink import NoSuchName, Unreachable

_MAX_REFUSING = 64  # Connections that are being told of the limit. More are only reset.
_MAX_RESOLVING = 256  # Lookups that are waiting for the resolver.
_RESOLVER_THREADS = 8
_MAX_RESOLVED = 256
_RESOLVED_SECONDS = 10  # Long enough for a connection to use the answer to its lookup.

_log = logging.getLogger("qsbx")


class Gate:
    """Answers a guest's lookups and connections, each in a task of `spawn`'s.

    With none open, it holds no task and no descriptor.

    Attributes:
        values: The secrets' values, which exist nowhere else.
        sent_before: The bytes that the guest sent over connections that have closed.
    """

    def __init__(
        self,
        sandbox: str,
        network: Network,
        host_network: HostNetwork,
        spawn: _tasks.Spawn,
        emit: events.Emit,
    ) -> None:
        self.sandbox = sandbox
        self.host_network = host_network
        self.emit = emit
        self.values: dict[str, str] = {}
        self.sent_before = self.received_before = 0
        self.threads = trio.CapacityLimiter(_RESOLVER_THREADS)
        self._spawn = spawn
        self._flows: set[Flow] = set()
        self._refusing: set[Flow] = set()
        self._resolving = 0
        self._resolved: dict[str, tuple[float, list[Address]]] = {}
        self._policy: Policy | None = None
        self._set_network(network)

    @property
    def policy(self) -> Policy:
        self._policy = self._policy or Policy(self.network, uplink.is_own)
        return self._policy

    def begin(self, given: Mapping[str, Secret] | None, inherited: Mapping[str, str]) -> None:
        """Give a new sandbox the values of its secrets, or else its parent's."""
        self.values = dict(inherited)
        self._set_secrets(given, announce=self.network != Network())

    async def change(self, network: Network, given: Mapping[str, Secret] | None) -> None:
        """Apply new settings, and return once the connections that they forbid are closed."""
        if network == self.network and not given:
            return
        self._set_network(network)
        self._set_secrets(given, announce=True)
        cut = [(flow, why) for flow in self._flows if (why := flow.objection())]
        for flow, why in cut:
            flow.cut(f"the policy changed: {why}", override=True)
        for flow, _ in cut:
            await flow.done.wait()

    def close_all(self, reason: str) -> None:
        for flow in self._flows | self._refusing:
            flow.cut(reason)

    def connections(self) -> tuple[OpenConnection, ...]:
        return tuple(flow.describe() for flow in self._flows)

    def connection_ids(self) -> list[str]:
        return [flow.id for flow in self._flows]

    def look_up(self, request: OutboundRequest, answer: Callable[[str], None]) -> None:
        """Have `answer` called with "found", "missing", "failed" or "refused"."""
        if limit := self._lookup_limit():
            self._note_lookup(_printable(request.host), False, f"over the limit of {limit}")
            return answer("refused")

        async def work() -> None:
            try:
                answer(await self._look_up(request.host))
            except Error:
                answer("failed")
            finally:
                self._resolving -= 1

        self._resolving += 1
        return self._spawn(work)

    async def connect(self, request: OutboundRequest, client: Connection) -> None:
        """Take charge of a connection that a program in the guest has made, and return at once."""
        assert request.port is not None
        refusal, limit = None, self.network.max_connections
        try:
            host = normalise_host(request.host.decode("ascii", errors="backslashreplace"))
        except InvalidOption as error:
            host, refusal = _printable(request.host), Denied(error.message)
        flows = self._flows
        if len(flows) >= limit:
            flows, refusal = self._refusing, Denied(f"over the limit of {limit} open connections")
        flow = Flow(self, client, host, request.port)
        if flows is self._refusing and len(flows) >= _MAX_REFUSING:
            flow.cut()
            return await flow.run(refusal)

        async def work() -> None:
            try:
                await flow.run(refusal)
            except Exception:  # Whatever a guest provokes must not end its host.
                _log.exception("a connection of the sandbox %s failed", self.sandbox)
            finally:
                flows.remove(flow)
                self.sent_before += client.bytes_received
                self.received_before += client.bytes_sent
                flow.done.set()

        flows.add(flow)
        return self._spawn(work)

    async def resolve(self, name: str, *, counted: bool = False) -> list[Address]:
        """Return the unchecked addresses of an allowed name, or raise Unreachable."""
        if (pinned := self.policy.pinned(name)) is not None:
            return [pinned]
        until, addresses = self._resolved.get(name, (0.0, []))
        if not addresses or trio.current_time() >= until:
            if not counted:
                await self._lookups.spend(1)
                self.policy.check_name(name, None)
            addresses = await uplink.addresses_of(name, self.threads)
            self._resolved[name] = (trio.current_time() + _RESOLVED_SECONDS, addresses)
            if len(self._resolved) > _MAX_RESOLVED:
                del self._resolved[next(iter(self._resolved))]
        return addresses

    def _lookup_limit(self) -> str:
        """Count a lookup, or return the limit that it is over."""
        if self._resolving >= _MAX_RESOLVING:
            return f"{_MAX_RESOLVING} lookups waiting for the resolver"
        return "" if self._lookups.take() else f"{self.network.max_lookups} lookups a second"

    async def _look_up(self, asked: bytes) -> str:
        try:
            name = normalise_name(asked.decode("ascii", errors="backslashreplace"))
        except InvalidOption as error:
            self._note_lookup(_printable(asked), False, error.message)
            return "missing"
        note = functools.partial(self._note_lookup, name)
        try:
            if not self.host_network.find_peer(self.sandbox, self.network, name):
                self.policy.check_name(name, None)
                if self.host_network.proxy is None:
                    await self.resolve(name, counted=True)
        except Denied as denied:
            # The guest still gets an address, so that its connection can be told the reason.
            note(False, denied.reason, denied.rule)
        except Unreachable as error:
            note(True, str(error))
            return "missing" if isinstance(error, NoSuchName) else "failed"
        else:
            note(True)
        return "found"

    def _note_lookup(self, name: str, allowed: bool, reason: str = "", rule: str = "") -> None:
        self.emit(
            events.Lookup(
                sandbox=self.sandbox, name=name, allowed=allowed, reason=reason, rule=rule
            )
        )

    def _set_network(self, network: Network) -> None:
        self.network = network
        self._policy = None
        self._lookups = Bucket(network.max_lookups)
        self.bandwidth = Bucket(network.bandwidth)

    def _set_secrets(self, given: Mapping[str, Secret] | None, *, announce: bool) -> None:
        if given is not None:
            self.values = {name: secret.value for name, secret in given.items()}
        if announce:
            network = self.network
            self.emit(
                events.PolicyChanged(
                    sandbox=self.sandbox,
                    allow=network.allow,
                    extra_hosts=dict(network.extra_hosts),
                    secrets={name: grant.hosts for name, grant in network.secrets.items()},
                    ca_certs=network.ca_certs.count("-----BEGIN"),
                    private_network=network.private_network,
                    max_connections=network.max_connections,
                    max_lookups=network.max_lookups,
                    bandwidth=network.bandwidth or None,
                )
            )


def _printable(name: bytes) -> str:
    return repr(name[:255])[2:-1]

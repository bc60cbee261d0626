"""One sandbox's access to the network: its policy, limits, secrets and open connections."""

import contextlib
import logging
from collections.abc import Callable, Mapping

import trio

from .. import _tasks
from .._model import events
from .._model.errors import Error, InvalidOption
from .._model.network import DEFAULT_CONNECTIONS, MAX_CONNECTIONS, Network, Secret
from .._model.rules import normalise_host, normalise_name, parse_address
from .._model.traffic import OutboundRequest, Where
from .._model.watching import OpenConnection
from . import stream, uplink
from .flow import Flow
from .host_network import HostNetwork
from .lookups import Answer, Lookups
from .pace import Bucket
from .policy import Denied, Policy
from .stream import Connection
from .way import Destination, Way

# Beyond these a guest is not answered, and its programs ask again by themselves.
_MAX_WAITING = 1024  # Connections that are not open yet.
_MAX_RESOLVING = 1024
_REVIEW_SECONDS = 0.25
_DNS_PORT = 53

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
        self.lookups = Lookups(self)
        self._spawn = spawn
        self._flows: set[Flow] = set()
        self._open: set[Flow] = set()
        self._counted: set[Flow] = set()  # Those of the open that have a place in the room.
        self._queue = trio.StrictFIFOLock()
        self._room = trio.CapacityLimiter(network.max_connections)
        self._resolving = 0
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
        for flow in self._flows:
            flow.cut(reason)

    def connections(self) -> tuple[OpenConnection, ...]:
        return tuple(flow.describe() for flow in self._open)

    def connection_ids(self) -> list[str]:
        return [flow.id for flow in self._flows]

    def look_up(self, request: OutboundRequest, answer: Callable[[Answer], None]) -> None:
        if request.server is not None and self._admits_name_server(request.server):
            return answer(Answer("pass on"))
        if self._resolving >= _MAX_RESOLVING:
            return None

        async def work() -> None:
            try:
                answer(await self.lookups.answer(request.host, request.type))
            except Error:
                answer(Answer("failed"))
            finally:
                self._resolving -= 1

        self._resolving += 1
        return self._spawn(work)

    async def connect(self, request: OutboundRequest, client: Connection) -> None:
        """Take charge of a connection that a program in the guest is making, and return at once."""
        assert request.port is not None
        if len(self._flows) - len(self._open) >= _MAX_WAITING:
            return await stream.refuse(client, "later" if request.held else None)
        wanted, refusal = _destination(request, request.port, udp=request.udp)
        flow = Flow(self, client, wanted, is_held=request.held)

        async def work() -> None:
            try:
                await flow.run(refusal)
            except Exception:  # Whatever a guest provokes must not end its host.
                _log.exception("a connection of the sandbox %s failed", self.sandbox)
            finally:
                self._flows.remove(flow)
                if flow in self._counted:
                    self._counted.remove(flow)
                    self._room.release_on_behalf_of(flow)
                elif flow in self._open and not flow.is_udp:
                    self.host_network.resting.release_on_behalf_of(flow)
                self._open.discard(flow)
                self.sent_before += client.bytes_received
                self.received_before += client.bytes_sent
                flow.done.set()

        self._flows.add(flow)
        return self._spawn(work)

    async def wait_for_room(self, flow: Flow) -> None:
        """TCP waits its turn. UDP has no end to wait for, so it takes the quietest one's place."""
        if not flow.is_udp:
            async with self._queue:
                while True:
                    with trio.move_on_after(_REVIEW_SECONDS):
                        await self._room.acquire_on_behalf_of(flow)
                        self._counted.add(flow)
                        break
                    self._stop_counting_the_resting()
        elif len(others := [x for x in self._open if x.is_udp]) >= self.network.max_connections:
            self._open.remove(quietest := min(others, key=lambda other: other.last_used))
            quietest.cut("a newer one took its place")
        self._open.add(flow)

    def _stop_counting_the_resting(self) -> None:
        """Clients keep connections for later, and those that wait would wait for them for ever.

        A limit that its user has chosen stays strict.
        """
        if self.network.max_connections == DEFAULT_CONNECTIONS:
            for flow in [each for each in self._counted if each.is_resting]:
                is_full = len(self._open - self._counted) + DEFAULT_CONNECTIONS >= MAX_CONNECTIONS
                if is_full or not self.host_network.resting.available_tokens:
                    break
                self.host_network.resting.acquire_on_behalf_of_nowait(flow)
                self._counted.remove(flow)
                self._room.release_on_behalf_of(flow)

    def _admits_name_server(self, server: Where) -> bool:
        wanted, refusal = _destination(server, _DNS_PORT, udp=True)
        with contextlib.suppress(Denied):
            if refusal is None:
                Way(self, wanted).choose_host()
                return True
        return False

    def _set_network(self, network: Network) -> None:
        self.network = network
        self._policy = None
        self._room.total_tokens = network.max_connections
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


def _destination(where: Where, port: int, *, udp: bool) -> tuple[Destination, Denied | None]:
    """Return what a guest has named, and a refusal if that is not even a host."""
    try:
        host = normalise_host(where.host.decode("ascii", errors="backslashreplace"))
    except InvalidOption as error:
        printable = repr(where.host[:255])[2:-1]
        return Destination(host=printable, port=port, udp=udp), Denied(error.message)
    names = []
    for name in where.names if parse_address(host) else ():
        with contextlib.suppress(InvalidOption):
            names.append(normalise_name(name.decode("ascii", errors="backslashreplace")))
    return Destination(host=host, port=port, names=tuple(names), udp=udp), None

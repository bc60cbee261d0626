"""Choosing and opening the way to a connection's destination.

A guest connects to an address, and says which names it was given that address for. Those are only
hints. A name's rule admits an address that the host itself has found for that name, and no other.
"""

import typing

import attrs
import trio

from .._model.rules import Address, join_port, parse_address
from . import relay, uplink
from .lookups import Lookups, Settings
from .policy import Denied
from .udp import DatagramStream
from .uplink import Unreachable

PLAIN_HTTP_PORT = 80  # Few proxies tunnel to it, so requests go to the proxy itself.
_MAX_ADDRESSES = 4  # Tried for one connection.


class Dialling(Settings, typing.Protocol):
    lookups: Lookups


@attrs.frozen(kw_only=True)
class Destination:
    """`host` is a name or an address. For an address, `names` are the guest's hints."""

    host: str
    port: int
    names: tuple[str, ...] = ()
    udp: bool = False


class Way:
    """How one connection leaves the host.

    Attributes:
        host: The name or address under whose rule it goes.
        is_filtered: Whether its traffic must keep to that name.
    """

    def __init__(self, gate: Dialling, wanted: Destination) -> None:
        self._gate = gate
        self._wanted = wanted
        self._literal = parse_address(wanted.host)
        self.host, self.port, self.udp = wanted.host, wanted.port, wanted.udp
        self.address: Address | None = None
        self.route = ""
        self.is_filtered = self.has_secrets = self._is_renamed = False
        self.server: trio.abc.Stream | None = None

    @property
    def may_be_for_another(self) -> bool:
        """Whether the traffic may show that the connection is for another name of its address."""
        return bool(self._wanted.names) and not self.udp

    @property
    def is_ambiguous(self) -> bool:
        return self.may_be_for_another and len(self._wanted.names) > 1

    def choose_host(self) -> None:
        """Take the newest name that may reach the address, or else that. Raise Denied."""
        if self._peer() is not None:
            return
        names, literal = self._wanted.names, self._literal
        candidates = [*names, self._wanted.host]
        self.host = next(filter(self._admits, candidates), candidates[0])
        self._gate.policy.check(self.host, literal, self.port, udp=self.udp)

    async def open(self) -> None:
        """Reach the server, or raise Denied or Unreachable."""
        gate = self._gate
        if peer := self._peer():
            self.route = "private"
            self.server = await gate.host_network.connect_peer(peer, self.port, udp=self.udp)
            return
        literal = self._literal
        if literal is None or not await self._is_at(literal):
            # The name has moved on from an address that a program remembers, or has none.
            await self._dial(await gate.lookups.resolve(self.host), uplink.DIAL_SECONDS)
        else:
            await self._dial([literal], uplink.LONGEST_DIAL_SECONDS)

    async def _is_at(self, literal: Address) -> bool:
        """Return whether to dial the guest's address, having taken a host that may be there."""
        if parse_address(self.host) is not None:
            return True
        hints = [] if self._is_renamed else filter(self._admits, self._wanted.names)
        for name in dict.fromkeys([self.host, *hints]):
            if await self._gate.lookups.has(name, literal):
                self.host = name
                return True
        if is_enough := self._needs_no_name(self.host):
            self.host = str(literal)
        return is_enough

    def _needs_no_name(self, name: str) -> bool:
        """Whether the guest's address serves by itself. A proxy and a secret go by the name."""
        is_direct = self._gate.host_network.proxy is None
        return is_direct and self._admits(self._wanted.host) and not self._has_secrets(name)

    async def rename(self, claimed: str) -> bool:
        """Go under the rule of what the traffic names, if that may have the address.

        Returns whether the server must be reached anew.
        """
        if claimed == self.host or self.address is None:
            return False
        literal, is_name = str(self.address), parse_address(claimed) is None
        is_allowed = is_name and self._gate.policy.admits(claimed, None, self.port)
        if is_allowed and await self._gate.lookups.has(claimed, self.address):
            host = claimed
        elif is_allowed and claimed in self._wanted.names and not self._needs_no_name(claimed):
            self.host, self._is_renamed = claimed, True
            return True
        else:
            host = literal
        if not self._gate.policy.admits(host, self.address, self.port):
            return False
        self.host, self._is_renamed = host, True
        self._check(self.address)
        return self.route == "proxy"

    def objection(self) -> str:
        """Return why the present policy would not have made this way as it is, or ""."""
        if self.route in ("", "private"):
            return ""
        try:
            is_filtered, has_secrets = self._terms(self.address)
        except Denied as denied:
            is_plain = self.route == "direct" and not self.has_secrets and self._literal is not None
            is_free = is_plain and self.address == self._literal and self._admits(self._wanted.host)
            return "" if is_free else denied.reason
        stricter = is_filtered > self.is_filtered or has_secrets > self.has_secrets
        return "it would now be inspected" if stricter else ""

    async def close(self) -> None:
        """Reset the server's end. This is never cancelled."""
        if (server := self.server) is not None:
            self.server = None
            await relay.abort(getattr(server, "transport_stream", server))

    def _peer(self) -> str | None:
        gate = self._gate
        return gate.host_network.find_peer(gate.sandbox, gate.network, self._wanted.host)

    def _admits(self, host: str) -> bool:
        return self._gate.policy.admits(host, self._literal, self.port, udp=self.udp)

    def _has_secrets(self, host: str) -> bool:
        return not self.udp and bool(self._gate.policy.secrets_for(host, self.port))

    def _terms(self, address: Address | None) -> tuple[bool, bool]:
        """Return whether traffic is filtered and has secrets, or raise Denied."""
        policy, has_secrets = self._gate.policy, self._has_secrets(self.host)
        by_name = policy.check(self.host, address, self.port, udp=self.udp)
        if by_name and self._literal is not None and address is not None:
            by_name = not policy.admits(str(address), address, self.port, udp=self.udp)
        return by_name or has_secrets, has_secrets

    def _check(self, address: Address | None) -> None:
        self.is_filtered, self.has_secrets = self._terms(address)
        self.address = address

    async def _dial(self, addresses: list[Address | None], seconds: float) -> None:
        """Connect to the first address that the policy admits and that answers."""
        denial, failures = None, list[Exception]()
        for address in addresses:
            try:
                self._check(address)
            except Denied as denied:
                denial = denial or denied
                continue
            try:
                return await self._dial_checked(address, seconds)
            except (OSError, trio.TooSlowError) as error:
                failures.append(error)
                if len(failures) == _MAX_ADDRESSES:
                    break
        if denial is not None and not failures:
            raise denial
        where, why = join_port(self.host, self.port, udp=self.udp), uplink.describe(failures[0])
        raise Unreachable(f"cannot connect to {where}: {why}", uplink.how_it_failed(failures[0]))

    async def _dial_checked(self, address: Address | None, seconds: float) -> None:
        policy, proxy = self._gate.policy, self._gate.host_network.proxy
        is_local = address and (policy.pinned(self.host) or policy.closed(address))
        if proxy is not None and not is_local:
            self.route = "proxy"
            if self.udp:
                raise Unreachable("the upstream proxy carries no UDP", "no route")
            self.server = server = await proxy.connect(self._gate.lookups.threads)
            if self.port != PLAIN_HTTP_PORT:
                await proxy.tunnel(server, self.host, self.port)
            return
        assert address is not None
        self.route = "direct"
        if self.udp:
            self.server = DatagramStream(await uplink.dial_udp(address, self.port))
            return
        with trio.fail_after(seconds):
            self.server = await uplink.dial(address, self.port)

"""What a sandbox may reach. No I/O."""

import ipaddress
from collections.abc import Callable

from .._model.network import Network
from .._model.rules import EVERYTHING, Address, Rule, Subnet, join_port, parse_address, parse_rule

# The first match counts. A rule opens one of these only if it lies wholly inside it, so neither
# 0.0.0.0/0 nor 169.254.0.0/16 admits a metadata service.
_CLOSED = [
    (ipaddress.ip_network(subnet), kind)
    for kind, subnets in {
        "a cloud's metadata address": "169.254.169.254 169.254.170.2 169.254.170.23 168.63.129.16 "
        "100.100.100.200 192.0.0.192 fd00:ec2::254 fd00:ec2::23 fd20:ce::254",
        "a loopback address": "127.0.0.0/8 ::1",
        "a link-local address": "169.254.0.0/16 fe80::/10",
        "a private address": "10.0.0.0/8 172.16.0.0/12 192.168.0.0/16 100.64.0.0/10 fc00::/7",
        "a reserved address": "0.0.0.0/8 192.0.0.0/24 192.0.2.0/24 192.88.99.0/24 198.18.0.0/15 "
        "198.51.100.0/24 203.0.113.0/24 224.0.0.0/3 2001::/23 2001:db8::/32 2002::/16 3fff::/20 "
        "::/3 4000::/2 8000::/1",
    }.items()
    for subnet in subnets.split()
]
_NAT64 = ipaddress.ip_network("64:ff9b::/96")
_LOCAL_SUFFIXES = (".internal", ".local", ".localhost", ".home.arpa")


class Denied(Exception):
    """Why something may not pass, and the rule that would admit it, if one would.

    With `for_guest`, the guest is told that instead of either.
    """

    def __init__(self, reason: str, rule: str = "", *, for_guest: str = "") -> None:
        super().__init__(for_guest or reason)
        self.for_guest = for_guest
        self.reason = reason
        self.rule = rule


def is_public_name(name: str) -> bool:
    return "." in name and not name.endswith(_LOCAL_SUFFIXES)


class Policy:
    """Every `host` here is normalised. `is_own` says whether an address is this host's."""

    def __init__(self, network: Network, is_own: Callable[[Address], bool]) -> None:
        self._rules = [parse_rule(text) for text in network.allow]
        self._pinned = {name: parse_address(text) for name, text in network.extra_hosts.items()}
        self._secrets = {
            name: [parse_rule(text) for text in grant.hosts]
            for name, grant in network.secrets.items()
        }
        self._is_own = is_own

    def pinned(self, name: str) -> Address | None:
        return self._pinned.get(name)

    def check_name(self, name: str, port: int | None, *, udp: bool = False) -> None:
        """Raise Denied unless `name` may be resolved: to reach `port`, or with None any port."""
        rules = [rule for rule in self._rules if self._admits_name(rule, name)]
        if not any(rule.has_port(port, udp=udp) for rule in rules):
            wanted = name if port is None else join_port(name, port, udp=udp)
            reason = f"{name} is allowed, but not on {'UDP ' * udp}port {port}"
            raise Denied(reason if rules else f"no rule allows {name}", wanted)

    def check(
        self, host: str, address: Address | None, port: int | None, *, udp: bool = False
    ) -> bool:
        """Raise Denied unless `host` may be reached at `address`, which is None behind a proxy.

        Returns whether only its name admits it, in which case the traffic must be filtered.
        No `port` stands for any.
        """
        named = parse_address(host) is None
        if named:
            self.check_name(host, port, udp=udp)
        rules = [r for r in self._rules if r.has_port(port, udp=udp)]
        rule = str(address) if port is None else join_port(str(address), port, udp=udp)
        everything = any(r.hosts == EVERYTHING for r in rules)
        if address is None:
            return not everything
        subnets = [r.hosts for r in rules if not isinstance(r.hosts, str) and address in r.hosts]
        if (closed := self.closed(address)) is None:
            if not (named or everything or subnets):
                raise Denied(f"no rule allows {'UDP to ' * udp}{address}", rule)
            return not (everything or subnets)
        if any(subnet.prefixlen >= closed[0].prefixlen for subnet in subnets):
            return named
        if named and self.pinned(host) == address:
            return True
        kind = closed[1]
        if not named:
            raise Denied(f"{address} is {kind}", rule)
        # The address would let a guest map the internal network.
        vague = f"{host} resolves to {kind}"
        raise Denied(f"{host} resolves to {address}, which is {kind}", rule, for_guest=vague)

    def admits(
        self, host: str, address: Address | None, port: int | None, *, udp: bool = False
    ) -> bool:
        try:
            self.check(host, address, port, udp=udp)
        except Denied:
            return False
        return True

    def closed(self, address: Address) -> tuple[Subnet, str] | None:
        """Return the range that keeps `address` from being public, and what it is."""
        if address in _NAT64:
            inner = self.closed(ipaddress.IPv4Address(int(address) & 0xFFFFFFFF))
            return inner and (ipaddress.ip_network(address), inner[1])
        for subnet, kind in _CLOSED:
            if address in subnet:
                return subnet, kind
        own = self._is_own(address)
        return (ipaddress.ip_network(address), "this host's own address") if own else None

    def secrets_for(self, host: str, port: int) -> list[str]:
        return [
            name
            for name, rules in self._secrets.items()
            if any(rule.names(host) and rule.has_port(port) for rule in rules)
        ]

    def covers(self, wanted: Rule) -> bool:
        """Whether all the names of a name or wildcard rule are allowed, on some port of its."""
        name = str(wanted.hosts)
        rules = (rule for rule in self._rules if not rule.udp)
        return any(self._admits_name(r, name) and r.has_port(wanted.port) for r in rules)

    def _admits_name(self, rule: Rule, name: str) -> bool:
        if rule.hosts == EVERYTHING:
            return is_public_name(name) or name in self._pinned
        return rule.names(name)

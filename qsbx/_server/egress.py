"""Whether a tenant's network settings stay within what its token permits. No I/O."""

import ipaddress
from collections.abc import Callable, Mapping, Sequence

import attrs

from .._model.errors import PermissionDenied
from .._model.network import Network
from .._model.rules import EVERYTHING, Address, Rule, Subnet, parse_rule
from .._net.policy import Policy, is_public_name


def require_within(
    permitted: Sequence[str],
    allow: Sequence[str],
    extra_hosts: Mapping[str, str],
    is_own: Callable[[Address], bool],
) -> None:
    """Raise PermissionDenied if the settings would admit anything that `permitted` does not."""
    granted, wanted = [*map(parse_rule, permitted)], [*map(parse_rule, allow)]
    policy = Policy(Network(), is_own)

    def require(rule: Rule, what: str) -> None:
        if not any(_covers(each, rule, policy) for each in granted):
            listed = ", ".join(permitted[:20]) or "no egress"
            raise PermissionDenied(f"the token does not permit {what}", hint=f"it permits {listed}")

    for rule in wanted:
        require(rule, str(rule))
    # A pinned name leads to its address, on every port that a rule could give the name.
    for name, address in extra_hosts.items():
        ports = {rule.port for rule in granted if rule.hosts == EVERYTHING or rule.names(name)}
        for port in ports:
            pinned = attrs.evolve(parse_rule(address), port=port)
            require(pinned, f"{pinned}, to which extra_hosts leads {name}")


def _covers(granted: Rule, wanted: Rule, policy: Policy) -> bool:
    if granted.port not in (None, wanted.port):
        return False
    if granted.hosts == wanted.hosts:
        return True
    if isinstance(wanted.hosts, str):
        if granted.hosts == EVERYTHING:
            return is_public_name(wanted.hosts)
        return granted.names(wanted.hosts)
    # A narrower subnet can open a closed range that a wider one leaves shut.
    closed = policy.closed(wanted.hosts.network_address)
    opens = closed is not None and wanted.hosts.prefixlen >= closed[0].prefixlen
    if isinstance(granted.hosts, str):
        return granted.hosts == EVERYTHING and not opens
    if closed is not None and opens and granted.hosts.prefixlen < closed[0].prefixlen:
        return False
    return _inside(wanted.hosts, granted.hosts)


def _inside(inner: Subnet, outer: Subnet) -> bool:
    same_kind = isinstance(inner, ipaddress.IPv4Network) == isinstance(outer, ipaddress.IPv4Network)
    return same_kind and inner.prefixlen >= outer.prefixlen and inner.network_address in outer

"""A sandbox's network settings: as callers give them, and as its manifest records them."""

import contextlib
import functools
import hashlib
import ipaddress
import re
import ssl
from collections.abc import Iterable
from typing import Any

import attrs

from .checks import as_dict
from .errors import InvalidOption, quoted
from .rules import EVERYTHING, MAX_RULES, normalise_name, parse_address, parse_rule, parse_rules
from .units import Duration, KiB, parse_duration, parse_size

DEFAULT_CONNECTIONS = 128  # Each is a descriptor in the host, whose limit is often 1024.
MAX_CONNECTIONS = 1024  # Each can have two of the channel's 4096 calls waiting.
DEFAULT_LOOKUPS = 100
MAX_LOOKUPS = 1000
MIN_BANDWIDTH = 1 * KiB
UNLIMITED = 0
MAX_SECRETS = 64
MAX_SECRET_BYTES = 16 * KiB  # More than servers take in a header.
MAX_CA_BYTES = 512 * KiB  # Room for a whole system bundle, within one message to the guest.
MAX_NAMESERVERS = 3  # The C library reads no more.

_INTERFACE = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,14}")
_VARIABLE = re.compile(r"[A-Za-z_][A-Za-z0-9_]{0,127}")
_CERTIFICATE = re.compile(
    r"-----BEGIN CERTIFICATE-----([A-Za-z0-9+/=\s]+)-----END CERTIFICATE-----"
)
_DER = re.compile(rb"\x30\x82..\x30[\x81\x82]", re.DOTALL)  # How a binary certificate starts.


def _secret_value(value: str) -> str:
    """No message here may quote the value."""
    if not isinstance(value, str) or not value:
        raise InvalidOption("a secret's value must be non-empty text")
    if not value.isprintable() or value != value.strip():
        raise InvalidOption(
            "a secret's value has a control character, or space at an end, unlike a header",
            hint="if it was read from a file, strip the final newline",
        )
    if len(value.encode()) > MAX_SECRET_BYTES:
        raise InvalidOption(f"a secret's value is longer than {MAX_SECRET_BYTES} bytes")
    return value


def _secret_hosts(hosts: str | Iterable[str]) -> tuple[str, ...]:
    rules = parse_rules(hosts, "a secret's hosts")
    parsed = map(parse_rule, rules)
    if not rules or any(
        not isinstance(r.hosts, str) or r.hosts == EVERYTHING or r.udp for r in parsed
    ):
        raise InvalidOption(
            "a secret needs the names of the hosts that may have it",
            hint='give hosts=["api.example.com"]; "*", addresses and UDP will not do',
        )
    return rules


def _secret_ttl(ttl: Duration | None) -> float | None:
    return None if ttl is None else parse_duration(ttl, "a secret's ttl")


@attrs.frozen
class Secret:
    """A credential that the guest can use and cannot read. See docs/secrets.md.

    Attributes:
        hosts: The names or `*.` wildcards, each with an optional port, that it is sent to.
        ttl: How long it works, from when a sandbox is given it.
    """

    value: str = attrs.field(repr=False, converter=_secret_value)
    hosts: tuple[str, ...] = attrs.field(kw_only=True, converter=_secret_hosts)
    ttl: float | None = attrs.field(default=None, kw_only=True, converter=_secret_ttl)


def _bridge_name(name: str) -> str:
    if not isinstance(name, str) or not _INTERFACE.fullmatch(name.strip()):
        raise InvalidOption(f"{quoted(name)} cannot be the name of a bridge", hint="such as br0")
    return name.strip()


def _ip(text: object) -> str:
    if (address := parse_address(str(text).strip())) is None:
        raise InvalidOption(f"{quoted(text)} is not an IP address")
    return str(address)


def _optional_ip(text: str | None) -> str | None:
    return None if text is None else _ip(text)


def _ips(texts: str | Iterable[str]) -> tuple[str, ...]:
    return tuple(map(_ip, texts.split(",") if isinstance(texts, str) else texts))


def _address_with_prefix(text: str | None) -> str | None:
    if text is None:
        return None
    with contextlib.suppress(ValueError):
        if "/" in str(text) and "%" not in str(text):
            return str(ipaddress.ip_interface(str(text).strip()))
    raise InvalidOption(
        f"{quoted(text)} is not an address with a prefix", hint="such as 10.0.0.5/24"
    )


@attrs.frozen
class Bridge:
    """A Linux bridge of the host's for a network card. With no `address`, the guest uses DHCP."""

    name: str = attrs.field(converter=_bridge_name)
    address: str | None = attrs.field(default=None, kw_only=True, converter=_address_with_prefix)
    gateway: str | None = attrs.field(default=None, kw_only=True, converter=_optional_ip)
    nameservers: tuple[str, ...] = attrs.field(default=(), kw_only=True, converter=_ips)

    def __attrs_post_init__(self) -> None:
        if self.address is None and (self.gateway or self.nameservers):
            raise InvalidOption("a gateway or nameservers need an address: DHCP brings its own")
        if len(self.nameservers) > MAX_NAMESERVERS:
            raise InvalidOption(f"a guest uses at most {MAX_NAMESERVERS} nameservers")
        subnet = ipaddress.ip_interface(self.address or "::/0").network
        if self.gateway is not None and ipaddress.ip_address(self.gateway) not in subnet:
            raise InvalidOption(f"the gateway {self.gateway} is not in {subnet}")


@functools.lru_cache(64)  # Every listing reads every manifest, and most have the same rules.
def _check_stored_rules(rules: tuple[str, ...]) -> None:
    if len(rules) > MAX_RULES:
        raise InvalidOption(f"there are more than {MAX_RULES} rules")
    for rule in rules:
        parse_rule(rule)


@attrs.frozen(kw_only=True)
class Grant:
    """What is stored of a secret: where and until when it may be used, and never its value."""

    hosts: tuple[str, ...]
    expires_at: float | None

    def __attrs_post_init__(self) -> None:
        _check_stored_rules(self.hosts)


@attrs.frozen(kw_only=True)
class Network:
    """What a sandbox may reach. `max_lookups` and `bandwidth` are for each second."""

    allow: tuple[str, ...] = ()
    extra_hosts: dict[str, str] = attrs.Factory(dict)
    secrets: dict[str, Grant] = attrs.Factory(dict)
    ca_certs: str = ""
    private_network: str | None = None
    max_connections: int = DEFAULT_CONNECTIONS
    max_lookups: int = DEFAULT_LOOKUPS
    bandwidth: int = UNLIMITED
    bridge: Bridge | None = None

    def __attrs_post_init__(self) -> None:
        """Check again, since settings from a peer or a record bypass the parsers below."""
        _check_stored_rules(self.allow)
        if len(self.ca_certs) > MAX_CA_BYTES or not self.ca_certs.isascii():
            raise InvalidOption(f"ca_certs is not PEM text of up to {MAX_CA_BYTES} bytes")
        if not (
            0 < self.max_connections <= MAX_CONNECTIONS
            and 0 < self.max_lookups <= MAX_LOOKUPS
            and self.bandwidth >= 0
        ):
            raise InvalidOption("max_connections, max_lookups or bandwidth is out of range")


def placeholder(name: str) -> str:
    """Return what the guest sees of a secret. It outlasts rotation, forks and checkpoints."""
    return f"qsbx_secret_{hashlib.sha256(name.encode()).hexdigest()[:24]}"


def _mapping(value: object, option: str, limit: int) -> dict[Any, Any]:
    if len(mapping := as_dict(value, option)) > limit:
        raise InvalidOption(f"{option} has more than {limit} entries")
    return mapping


def parse_extra_hosts(value: object, option: str) -> dict[str, str]:
    pinned = {}
    for name, text in _mapping(value, option, MAX_RULES).items():
        if not isinstance(name, str) or (address := parse_address(str(text).strip())) is None:
            raise InvalidOption(
                f"{option} maps {quoted(name)} to {quoted(text)}, "
                "which is not a name to an address",
                hint='write {"mirror.test": "127.0.0.1"}',
            )
        pinned[normalise_name(name.strip())] = str(address)
    return pinned


def parse_secrets(value: object, option: str) -> dict[str, Secret]:
    secrets = _mapping(value, option, MAX_SECRETS)
    for name, secret in secrets.items():
        if not isinstance(name, str) or not _VARIABLE.fullmatch(name):
            raise InvalidOption(
                f"a name in {option} cannot be that of a variable",
                hint="use letters, digits and '_', as in API_KEY",
            )
        if not isinstance(secret, Secret):
            raise InvalidOption(
                f"{option}[{name!r}] must be a Secret, not {type(secret).__name__}",
                hint='write qsbx.Secret(value, hosts=["api.example.com"])',
            )
    return secrets


def is_binary_certificate(data: bytes) -> bool:
    return _DER.match(data) is not None


def parse_ca_certs(value: object, option: str) -> str:
    """Return the certificates alone, so that a private key beside them goes no further."""
    texts = value if isinstance(value, list | tuple) else [value]
    blocks: dict[str, None] = {}
    for text in texts:
        if isinstance(text, bytes):
            is_der = is_binary_certificate(text)
            text = ssl.DER_cert_to_PEM_cert(text) if is_der else text.decode(errors="replace")
        if not isinstance(text, str) or not (bodies := _CERTIFICATE.findall(text)):
            raise InvalidOption(
                f"an entry of {option} has no certificate in it",
                hint="give PEM text, or a PEM or DER file as a pathlib.Path",
            )
        blocks.update(dict.fromkeys("\n".join(body.split()) for body in bodies))
    pem = "".join(f"-----BEGIN CERTIFICATE-----\n{b}\n-----END CERTIFICATE-----\n" for b in blocks)
    if len(pem) > MAX_CA_BYTES:
        raise InvalidOption(f"{option} is larger than {MAX_CA_BYTES} bytes")
    return pem


def parse_bandwidth(value: object, option: str) -> int:
    if value == "unlimited":
        return UNLIMITED
    size = parse_size(value.strip().removesuffix("/s") if isinstance(value, str) else value, option)
    if size < MIN_BANDWIDTH:
        raise InvalidOption(f"{option} is below 1 KiB a second", hint='for none, give "unlimited"')
    return size

"""Host names and egress rules as people type them. Rules and requests share one normaliser."""

import ipaddress
import re
from collections.abc import Iterable

import attrs

from .._text import without_bom
from .errors import InvalidOption

Address = ipaddress.IPv4Address | ipaddress.IPv6Address
Subnet = ipaddress.IPv4Network | ipaddress.IPv6Network

MAX_RULES = 4096  # Each connection is compared with all of them, and the manifest holds them.
_MAX_ENTRIES = 4 * MAX_RULES  # With comments and repeats, which cost time though they add no rule.
_MAX_RULE = 512  # Characters.
EVERYTHING = "*"

_UDP = "udp://"
_LABEL = re.compile(r"[a-z0-9_-]{1,63}")
_NUMBER = re.compile(r"[0-9]+|0x[0-9a-f]*")  # The C library takes "0x7f.1" for an address.
_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*)://([^/?#]*)(.*)")
_SCHEME_PORTS = {"http": 80, "ws": 80, "https": 443, "wss": 443, "ssh": 22, "git": 9418}
_FORMS = "write example.com, *.example.com, 192.0.2.7 or 10.0.0.0/8, each with an optional :PORT"


@attrs.frozen
class Rule:
    """`hosts` is a subnet, a name, "*." and a name, or "*". No `port` means any."""

    hosts: str | Subnet
    port: int | None = None
    udp: bool = False

    def __str__(self) -> str:
        hosts = self.hosts
        single = not isinstance(hosts, str) and hosts.num_addresses == 1
        text = str(hosts).partition("/")[0] if single else str(hosts)
        return text if self.port is None else join_port(text, self.port, udp=self.udp)

    def has_port(self, port: int | None, *, udp: bool = False) -> bool:
        """None stands for any port, of either protocol."""
        return port is None or (self.port in (None, port) and self.udp == udp)

    def names(self, name: str) -> bool:
        """Whether this is a rule for `name`, or a wildcard over it. The rule "*" is neither."""
        if not isinstance(self.hosts, str):
            return False
        return name.endswith(self.hosts[1:]) if self.hosts[:2] == "*." else name == self.hosts


def join_port(host: str, port: int, *, udp: bool = False) -> str:
    return _UDP * udp + (f"[{host}]:{port}" if ":" in host else f"{host}:{port}")


def normalise_name(text: str) -> str:
    """Return a host name in lower-case ASCII with no final dot, or raise InvalidOption."""

    def refuse(why: str) -> InvalidOption:
        return InvalidOption(f"{text[:300]!r} is not a host name: {why}", hint=_FORMS)

    if len(text) > _MAX_RULE:
        raise refuse("it is too long")
    if not text.isprintable():
        raise refuse("it has a control or invisible character")
    name = text
    if not name.isascii():
        import idna

        try:
            name = idna.encode(name, uts46=True).decode()
        except UnicodeError as error:
            raise refuse(str(error)) from None
    name = name.lower().removesuffix(".")
    if stray := re.search(r"[^a-z0-9_.-]", name):
        causes = {" ": "it has a space", "*": "a wildcard can only be a whole first label"}
        raise refuse(causes.get(stray[0], f"it has the character {stray[0]!r}"))
    labels = name.split(".")
    if len(name) > 253 or not all(map(_LABEL.fullmatch, labels)):
        raise refuse("a label is empty" if "" in labels else "it is too long")
    if _NUMBER.fullmatch(labels[-1]):
        raise refuse("it ends in a number, yet is not a valid address")
    return name


def parse_address(text: str) -> Address | None:
    """Return the address that `text` spells, if any. An IPv4-mapped one comes out as IPv4."""
    try:
        address = ipaddress.ip_address(text)
    except ValueError:
        return None
    return None if "%" in text else getattr(address, "ipv4_mapped", None) or address


def normalise_host(text: str) -> str:
    """Like `normalise_name`, for what may also be an address."""
    address = parse_address(text)
    return normalise_name(text) if address is None else str(address)


def split_port(text: str) -> tuple[str, int | None]:
    """Split "host", "host:port", "[address]:port" or a bare IPv6 address."""
    match = re.fullmatch(r"\[([^\]]*)\](?::(.*))?", text) or re.fullmatch(r"([^:]*):([^:]*)", text)
    if match is None or match[2] is None:
        return match[1] if match else text, None
    if not re.fullmatch(r"[0-9]{1,5}", match[2]) or not 0 < int(match[2]) < 65536:
        raise InvalidOption(f"the port in {text[:300]!r} is not a number from 1 to 65535")
    return match[1], int(match[2])


def parse_rule(text: str) -> Rule:
    if "@" in text:  # Not quoted, since it may hold a password.
        raise InvalidOption("a rule has a user name or password in it", hint="give only the host")
    if len(text) > _MAX_RULE:
        raise InvalidOption(f"the rule that starts {text[:40]!r} is too long", hint=_FORMS)
    if text.lower().startswith(_UDP):
        rule = parse_rule(rest := text[len(_UDP) :])
        if rule.port is None or "://" in rest:
            raise InvalidOption(
                f"the rule {text!r} needs a host and a port", hint="write udp://HOST:PORT"
            )
        return attrs.evolve(rule, udp=True)
    if url := _URL.fullmatch(text):
        return _parse_url(*url.groups())
    host, port = split_port(text)
    if host == EVERYTHING:
        return Rule(host, port)
    if host.startswith("*."):
        return Rule(f"*.{normalise_name(host[2:])}", port)
    first, slash, rest = host.partition("/")
    if (address := parse_address(first)) is not None:
        return Rule(_parse_subnet(f"{address}{slash}{rest}"), port)
    if slash:
        return _parse_url("", first + (f":{port}" if port else ""), slash + rest)
    return Rule(normalise_name(host), port)


def _parse_url(scheme: str, authority: str, path: str) -> Rule:
    rule = parse_rule(authority)
    if scheme and rule.port is None:
        if scheme.lower() not in _SCHEME_PORTS:
            raise InvalidOption(f"the port of {scheme}:// is unknown", hint=f"write {rule}:PORT")
        rule = Rule(rule.hosts, _SCHEME_PORTS[scheme.lower()])
    if path not in ("", "/"):
        raise InvalidOption(
            f"the rule for {authority} has a path, but a rule admits a whole host",
            hint=f"if that is what you want, write {rule}",
        )
    return rule


def _parse_subnet(text: str) -> Subnet:
    try:
        subnet = ipaddress.ip_network(text, strict=False)
    except ValueError:
        raise InvalidOption(f"{text!r} has no valid prefix length", hint=_FORMS) from None
    if str(subnet.network_address) != (address := text.partition("/")[0]):
        raise InvalidOption(
            f"{text} is not the start of its subnet", hint=f"write {subnet} or {address}"
        )
    return subnet


def parse_rules(value: object, option: str) -> tuple[str, ...]:
    """Return the canonical rules in a text, or in several.

    A text has rules on separate lines or between commas, and `#` starts a comment.
    """
    if isinstance(value, bytes | dict) or not isinstance(value, Iterable):
        raise InvalidOption(f"{option} must be a list of rules, not {type(value).__name__}")
    rules: dict[str, None] = {}
    entries = 0
    for text in [value] if isinstance(value, str) else value:
        if not isinstance(text, str):
            raise InvalidOption(f"a rule in {option} must be text, not {type(text).__name__}")
        entries += 1 + text.count(",") + max(text.count("\n"), text.count("\r"))
        if entries > _MAX_ENTRIES:
            raise InvalidOption(f"{option} has more than {_MAX_ENTRIES} lines and commas")
        lines = re.split(r"\r\n|\n|\r", without_bom(text))
        for number, line in enumerate(lines, start=1):
            try:
                rules.update(dict.fromkeys(str(parse_rule(each)) for each in _entries(line)))
            except InvalidOption as error:
                where = f"{option}, line {number}" if len(lines) > 1 else option
                raise InvalidOption(f"{where}: {error.message}", hint=error.hint) from None
            if len(rules) > MAX_RULES:
                raise InvalidOption(f"{option} has more than {MAX_RULES} rules")
    return tuple(rules)


def _entries(line: str) -> list[str]:
    entries = re.split(r"(?:^|\s)#", line, maxsplit=1)[0].split(",")
    return [entry.strip() for entry in entries if entry.strip()]

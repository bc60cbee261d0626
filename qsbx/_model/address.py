"""Where a server listens, as a URL."""

import re
import urllib.parse

import attrs

from .errors import InvalidOption, quoted
from .rules import join_port, parse_address

_PORTS = {"ws": 80, "wss": 443, "http": 80, "https": 443}
_HOST = re.compile(r"[a-z0-9_.-]{1,254}|[0-9a-f.]*:[0-9a-f:.]+(%[\w.-]+)?", re.ASCII | re.I)


@attrs.frozen
class Endpoint:
    """With the scheme "unix", `host` is the socket's path."""

    scheme: str
    host: str
    port: int = 0

    def __str__(self) -> str:
        if self.scheme == "unix":
            return f"unix://{self.host}"
        return f"{self.scheme}://{self.authority}"

    @property
    def authority(self) -> str:
        whole = join_port(self.host, self.port)
        return whole.rpartition(":")[0] if self.port == _PORTS[self.scheme] else whole

    @property
    def encrypted(self) -> bool:
        return self.scheme in ("wss", "https")

    @property
    def local(self) -> bool:
        """Whether its traffic stays on this machine."""
        if self.scheme == "unix" or self.host == "localhost":
            return True
        return (address := parse_address(self.host)) is not None and address.is_loopback


def parse_endpoint(
    url: object,
    option: str,
    schemes: tuple[str, ...] = ("unix", "ws", "wss"),
    *,
    in_clear: bool = False,
) -> Endpoint:
    """Return the endpoint of a URL. One that would cross a network `in_clear` needs that flag."""
    forms = ("unix:///path" if each == "unix" else f"{each}://host:port" for each in schemes)
    hint = "write " + " or ".join(forms)
    if not isinstance(url, str) or not url.strip().isprintable():
        raise InvalidOption(f"{option}={quoted(url)} is not a URL", hint=hint)
    scheme, _, rest = url.strip().partition("://")
    if (scheme := scheme.lower()) == "unix" and scheme in schemes and rest.startswith("/"):
        return Endpoint(scheme, rest)
    if "@" in url or "?" in url:  # Not quoted, since it may hold a token.
        raise InvalidOption(f"{option} has a user name or a query in it", hint=hint)
    try:
        parts = urllib.parse.urlsplit(url.strip())
        host, port = (parts.hostname or "").encode("idna").decode(), parts.port
    except ValueError as error:
        message = f"{option}={quoted(url)} is not a URL: {error!s:.200}"
        raise InvalidOption(message, hint=hint) from None
    only_a_host = _HOST.fullmatch(host) and parts.path in ("", "/")
    if scheme not in schemes or scheme == "unix" or not only_a_host:
        raise InvalidOption(f"{option}={quoted(url)} is not a server's URL", hint=hint)
    endpoint = Endpoint(scheme, host, _PORTS[scheme] if port is None else port)
    if not (endpoint.local or endpoint.encrypted or in_clear):
        raise InvalidOption(
            f"{endpoint} is not on loopback, so it needs TLS",
            hint=f"write {scheme}s://{join_port(host, endpoint.port)}",
        )
    return endpoint

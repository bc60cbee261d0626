"""The host's real network. Every query and connection made for a guest starts here."""

import base64
import errno
import socket
import urllib.parse
from typing import TYPE_CHECKING

import attrs
import h11
import trio

from .._model.errors import InvalidOption
from .._model.rules import Address, join_port, normalise_host, parse_address

if TYPE_CHECKING:
    import dns.resolver

RESOLVE_SECONDS = 15
DIAL_SECONDS = 10  # For each of several addresses.
LONGEST_DIAL_SECONDS = 130  # For one that the guest chose. Linux gives up after about as long.
_PROXY_SECONDS = 30
_MAX_PROXY_HEAD = 16 << 10
_NOT_LOCAL = (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT, errno.ENETUNREACH, errno.EHOSTUNREACH)
_REFUSALS = {errno.ECONNREFUSED: "refused", errno.EHOSTUNREACH: "no host", errno.ETIMEDOUT: "later"}


class Unreachable(Exception):
    """What was allowed could not be reached. `how` is one of `Disconnect`'s refusals."""

    def __init__(self, message: str, how: str = "no host") -> None:
        super().__init__(message)
        self.how = how


class NoSuchName(Unreachable):
    pass


class NoAddress(NoSuchName):
    """The name exists, with records of other kinds."""


async def resolve(name: str, threads: trio.CapacityLimiter) -> list[str]:
    """Ask the system's resolver, in `threads`, so that slow names hold up no other work."""
    found = await trio.to_thread.run_sync(
        lambda: socket.getaddrinfo(name.encode(), None, type=socket.SOCK_STREAM),
        abandon_on_cancel=True,
        limiter=threads,
    )
    return [str(entry[4][0]) for entry in found]


async def dial(address: Address, port: int) -> trio.SocketStream:
    sock = trio.socket.socket(socket.AF_INET if address.version == 4 else socket.AF_INET6)
    try:
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        await sock.connect((str(address), port))
        return trio.SocketStream(sock)
    except BaseException:
        sock.close()
        raise


async def dial_udp(address: Address, port: int) -> trio.socket.SocketType:
    family = socket.AF_INET if address.version == 4 else socket.AF_INET6
    sock = trio.socket.socket(family, socket.SOCK_DGRAM)
    try:
        await sock.connect((str(address), port))
        return sock
    except BaseException:
        sock.close()
        raise


async def query(name: str, kind: int, threads: trio.CapacityLimiter) -> "dns.resolver.Answer":
    """Ask the system's name servers for records that the C library has no call for."""
    import dns.rdatatype
    import dns.resolver

    def ask() -> dns.resolver.Answer:
        resolver, wanted = dns.resolver.Resolver(), dns.rdatatype.RdataType.make(kind)
        return resolver.resolve(
            f"{name}.", wanted, raise_on_no_answer=False, lifetime=RESOLVE_SECONDS
        )

    return await trio.to_thread.run_sync(ask, abandon_on_cancel=True, limiter=threads)


def how_it_failed(error: Exception) -> str:
    """Return the refusal that gives a guest's program the same error."""
    code = getattr(error, "errno", errno.ETIMEDOUT)
    return _REFUSALS.get(code, "no route" if code in _NOT_LOCAL else "no host")


def is_own(address: Address) -> bool:
    """Whether `address` is one of this host's. No packet is sent."""
    family = socket.AF_INET if address.version == 4 else socket.AF_INET6
    try:
        with socket.socket(family, socket.SOCK_DGRAM) as sock:
            sock.bind((str(address), 0))
        # With ip_nonlocal_bind any address binds. The route to one's own starts at itself.
        with socket.socket(family, socket.SOCK_DGRAM) as sock:
            sock.connect((str(address), 9))
            return parse_address(sock.getsockname()[0]) == address
    except OSError as error:  # When in doubt, as with no descriptor left, it is.
        return error.errno not in _NOT_LOCAL


async def addresses_of(name: str, threads: trio.CapacityLimiter) -> list[Address]:
    """Return a name's addresses, or raise Unreachable. IPv4 is first, as it is broken less."""
    try:
        with trio.fail_after(RESOLVE_SECONDS):
            texts = await resolve(name, threads)
    except (OSError, trio.TooSlowError) as error:
        if (code := getattr(error, "errno", None)) == socket.EAI_NONAME:
            raise NoSuchName(f"{name} has no address") from None
        if code != socket.EAI_NODATA:
            raise Unreachable(f"cannot resolve {name}: {describe(error)}") from None
        texts = []
    if not (found := [a for a in dict.fromkeys(map(parse_address, texts)) if a is not None]):
        raise NoAddress(f"{name} has no address")
    return sorted(found, key=lambda address: address.version)


def describe(error: Exception) -> str:
    if isinstance(error, trio.TooSlowError):
        return "no answer in time"
    return getattr(error, "strerror", None) or str(error.__cause__ or error)


@attrs.frozen
class Proxy:
    """An upstream HTTP proxy. `credentials` is Base64, as in Basic authentication."""

    host: str
    port: int
    credentials: bytes = attrs.field(default=b"", repr=False)

    @classmethod
    def parse(cls, url: object) -> "Proxy":
        """No error quotes the URL, which may hold a password."""
        wrong = InvalidOption(
            "proxy is not the URL of an HTTP proxy",
            hint="write http://proxy.example.com:3128, or http://USER:PASSWORD@ and the same",
        )
        if not isinstance(url, str):
            raise wrong
        try:
            parts = urllib.parse.urlsplit(url.strip() if "://" in url else f"http://{url.strip()}")
            host, port = normalise_host(parts.hostname or ""), parts.port or 80
        except ValueError:
            raise wrong from None
        if parts.scheme != "http" or parts.path not in ("", "/") or parts.query or parts.fragment:
            raise wrong
        login = urllib.parse.unquote_to_bytes(f"{parts.username}:{parts.password or ''}")
        return cls(host, port, base64.b64encode(login) if parts.username else b"")

    def headers(self) -> list[tuple[bytes, bytes]]:
        return [(b"Proxy-Authorization", b"Basic " + self.credentials)] if self.credentials else []

    async def connect(self, threads: trio.CapacityLimiter) -> trio.SocketStream:
        literal, problem = parse_address(self.host), ""
        for address in [literal] if literal else await addresses_of(self.host, threads):
            try:
                with trio.fail_after(DIAL_SECONDS):
                    return await dial(address, self.port)
            except (OSError, trio.TooSlowError) as error:
                problem = describe(error)
        raise Unreachable(f"cannot connect to the upstream proxy: {problem}")

    async def tunnel(self, stream: trio.SocketStream, host: str, port: int) -> None:
        """Have the proxy at the other end of `stream` connect it to `host`."""
        target = join_port(host, port).encode()
        client = h11.Connection(h11.CLIENT, max_incomplete_event_size=_MAX_PROXY_HEAD)
        headers = [(b"Host", target), *self.headers()]
        request = client.send(h11.Request(method=b"CONNECT", target=target, headers=headers))
        try:
            with trio.fail_after(_PROXY_SECONDS):
                await stream.send_all(request + client.send(h11.EndOfMessage()))
                while not isinstance(response := client.next_event(), h11.Response):
                    # A byte at a time, since what follows the head is the server's.
                    client.receive_data(bytes(await stream.receive_some(1)))
        except (h11.RemoteProtocolError, trio.BrokenResourceError, trio.TooSlowError):
            raise Unreachable("the upstream proxy gave no proper answer") from None
        if response.status_code // 100 != 2:
            status = response.status_code
            raise Unreachable(f"the upstream proxy answered with status {status}", "refused")

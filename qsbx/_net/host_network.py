"""What the gates of one host share: its proxy, its certificate authority and its sandboxes."""

import contextlib
import functools
import resource
import ssl
from collections.abc import Callable, Collection
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import attrs
import trio

from .. import _extras
from .._model import traffic
from .._model.errors import ConnectionRefused, Error, InvalidOption, PermissionDenied
from .._model.guest import GuestRequest
from .._model.names import new_id
from .._model.network import Network
from .._model.transport import Transport
from . import stream
from .stream import Connection
from .uplink import Proxy, Unreachable

if TYPE_CHECKING:
    from .authority import Authority

PRIVATE_SUFFIX = ".internal"


class Peers(NamedTuple):
    """The sandboxes of a home, whoever owns them: `find(asker, network, name)` gives one's id."""

    find: Callable[[str, str, str], str | None]
    transport: Transport


@attrs.define(eq=False, slots=False)
class HostNetwork:
    _authority_file: Path
    proxy: Proxy | None
    _bridges: Collection[str] = ()
    _peers: Peers | None = None

    @functools.cached_property
    def resting(self) -> trio.CapacityLimiter:
        """The descriptors that all sandboxes together may hold beyond their own limits."""
        return trio.CapacityLimiter(resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4)

    def require_permitted(self, bridge: str) -> None:
        if bridge not in self._bridges:
            raise PermissionDenied(
                f"the host does not permit the bridge {bridge}",
                hint="its operator can, with bridges=, `qsbx serve --bridge` or QSBX_BRIDGES",
            )

    @functools.cached_property
    def authority(self) -> "Authority":
        _extras.require("secrets", "a secret")
        from .authority import Authority

        return Authority(self._authority_file)

    def authority_pem(self) -> str:
        """Return the authority's certificate, or "" if there can be none.

        This is on the way of a wake, which should neither load `cryptography` nor fail for it.
        """
        with contextlib.suppress(OSError, ValueError):
            stored = self._authority_file.read_text()
            return stored[stored.index("-----BEGIN CERTIFICATE-----") :]
        with contextlib.suppress(Error):
            return self.authority.pem
        return ""

    def find_peer(self, asker: str, network: Network, host: str) -> str | None:
        """Return the id of the sandbox on a private network that `host` names.

        Each tenant has its own networks, whatever their names.
        """
        name = network.private_network
        if name is None or self._peers is None or not host.endswith(PRIVATE_SUFFIX):
            return None
        return self._peers.find(asker, name, host.removesuffix(PRIVATE_SUFFIX))

    async def connect_peer(self, id: str, port: int, *, udp: bool) -> Connection:
        assert self._peers is not None
        transport = self._peers.transport

        async def call(request: GuestRequest[Any]) -> Any:
            if isinstance(request, traffic.Connect):
                kind = traffic.ConnectPeerUdp if udp else traffic.ConnectPeer
                request = kind(sandbox=id, id=request.id, port=port)
            elif isinstance(request, traffic.Disconnect):
                request = traffic.DisconnectPeer(
                    sandbox=id, epoch=request.epoch, id=request.id, reset=request.reset
                )
            return await transport.call(request)

        try:
            return await stream.connect(call, id, f"{transport.client}-{new_id()}", port)
        except Error as error:
            is_closed = isinstance(error, ConnectionRefused | InvalidOption)
            raise Unreachable(error.message, "refused" if is_closed else "no host") from None


@functools.lru_cache(16)
def verifying_context(ca_certs: str) -> ssl.SSLContext:
    """Return a client's context that trusts the system's authorities and `ca_certs`. It blocks."""
    context = ssl.create_default_context()
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # Python 3.13 asks more than OpenSSL does.
    context.set_alpn_protocols(["http/1.1"])
    if ca_certs:
        context.load_verify_locations(cadata=ca_certs)
    return context

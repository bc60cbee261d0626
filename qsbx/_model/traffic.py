"""Requests to the agent about lookups and connections, and its replies."""

from typing import Any

import attrs

from .guest import EXEC, GuestRequest, Opened, Written
from .transport import Done, Use, request

MAX_OUTBOUND_REQUESTS = 64


_SHORT: Any = attrs.validators.max_len(512)
_16_BITS = attrs.validators.optional([attrs.validators.ge(0), attrs.validators.le(65535)])


@attrs.frozen(kw_only=True)
class Where:
    """A name or an address. `names` are those that the guest says it was given that address for."""

    host: bytes = attrs.field(validator=_SHORT)
    names: tuple[bytes, ...] = attrs.field(
        default=(), validator=attrs.validators.deep_iterable(_SHORT, attrs.validators.max_len(8))
    )


@attrs.frozen(kw_only=True)
class OutboundRequest(Where):
    """A program in the guest is connecting to `host`, or with no `port` is looking it up.

    An agent before version 3 sends none of the fields that have defaults.

    Attributes:
        held: Whether the program waits. Reading or writing the connection then admits it.
        type: The kind of record that is looked up.
        server: The name server that the program has asked, unless that is the guest's own.
    """

    number: int
    port: int | None = attrs.field(validator=_16_BITS)
    held: bool = False
    udp: bool = False
    type: int | None = attrs.field(default=None, validator=_16_BITS)
    server: Where | None = None


@attrs.frozen(kw_only=True)
class OutboundRequests:
    wishes: tuple[OutboundRequest, ...] = attrs.field(
        validator=attrs.validators.max_len(MAX_OUTBOUND_REQUESTS)
    )


@attrs.frozen(kw_only=True)
class Received:
    """No `data` is the end of the stream, or with `broken` a reset."""

    data: bytes
    broken: bool


@request("connect", EXEC, audit="id port")
class Connect(GuestRequest[Opened]):
    id: str
    port: int


@request("receive", EXEC, use=Use.PASSIVE)
class Receive(GuestRequest[Received]):
    """Read a connection from `offset`, which acknowledges all before it."""

    id: str
    offset: int


@request("send", EXEC)
class Send(GuestRequest[Written]):
    """Write to a connection. What the guest already has of `data` is skipped."""

    id: str
    offset: int
    data: bytes
    eof: bool


@request("watch_attempt", EXEC, use=Use.PASSIVE)
class WatchAttempt(GuestRequest[Written]):
    """Ask whether a program has given up on a connection that is held; with `wait`, once it has."""

    id: str
    wait: bool


@request("disconnect", EXEC, audit="id sent received", use=Use.POSTED)
class Disconnect(GuestRequest[Done]):
    """Close a connection, over which the guest has `sent` and `received` so many bytes.

    One that is still held fails by its `refusal`: "refused", "no host" or "no route". Or it is
    tried again "later", or it goes to the guest's own "resolver".
    """

    id: str
    reset: bool
    sent: int
    received: int
    refusal: str | None = None


# A guest can cause these at will. So they are recorded as its own events, which the audit log
# rations, rather than as requests.


@request("connect_peer", EXEC)
class ConnectPeer(GuestRequest[Opened]):
    """A `Connect` for another sandbox on the private network."""

    id: str
    port: int


@request("connect_peer_udp", EXEC)
class ConnectPeerUdp(GuestRequest[Opened]):
    """The same for datagrams, which its bytes carry as the agent's `datagrams` describes."""

    id: str
    port: int


@request("disconnect_peer", EXEC, use=Use.POSTED)
class DisconnectPeer(GuestRequest[Done]):
    id: str
    reset: bool

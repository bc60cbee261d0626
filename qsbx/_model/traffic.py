"""Requests to the agent about lookups and connections, and its replies."""

import attrs

from .guest import EXEC, GuestRequest, Opened, Written
from .transport import Done, Use, request

MAX_OUTBOUND_REQUESTS = 64


@attrs.frozen(kw_only=True)
class OutboundRequest:
    """A program in the guest has connected to `host`, or with no `port` has looked it up."""

    number: int
    host: bytes = attrs.field(validator=attrs.validators.max_len(512))
    port: int | None = attrs.field(
        validator=attrs.validators.optional([attrs.validators.ge(0), attrs.validators.le(65535)])
    )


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


@request("disconnect", EXEC, audit="id sent received", use=Use.POSTED)
class Disconnect(GuestRequest[Done]):
    """Close a connection, over which the guest has `sent` and `received` so many bytes."""

    id: str
    reset: bool
    sent: int
    received: int


# A guest can cause these at will. So they are recorded as its own events, which the audit log
# rations, rather than as requests.


@request("connect_peer", EXEC)
class ConnectPeer(GuestRequest[Opened]):
    """A `Connect` for another sandbox on the private network."""

    id: str
    port: int


@request("disconnect_peer", EXEC, use=Use.POSTED)
class DisconnectPeer(GuestRequest[Done]):
    id: str
    reset: bool

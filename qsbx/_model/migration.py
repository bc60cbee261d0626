"""Requests about moving a sandbox to another host.

The caller sends `invite` to the destination and `migrate` to the source. The source sends `offer`,
`put`, `prepare_arrival` and `take_over`, and `settle` if it hears no answer to that. QEMU's two
streams cross the same port, each as an HTTP upgrade to `qsbx-tunnel`.

A client learns of a move from the stream `moves`, or from the error `Migrated` or
`MigratedMeanwhile`. It asks the old host to `locate` the sandbox, connects with the same client id,
sends `tie`, and repeats its calls. The old host gets the client's stand-in with `delegate`. Later
the source sends `is_alive` to learn of the sandbox's end, and `withdraw` to pass on a revocation or
call off a move.
"""

import attrs

from .errors import InvalidOption
from .network import MAX_CONNECTIONS
from .options import MAX_DISK
from .records import Manifest, Route, Snapshot
from .requests import ADMIN, ANY, READ, SandboxRequest
from .tokens import TokenInfo
from .transport import Access, Done, Key, R, Request, refers_to, request, request_base
from .units import parse_duration

INVITATION = Access.INVITATION


@attrs.frozen(kw_only=True)
class Migration:
    """A move that has been made, to the host at `url`.

    Attributes:
        live: Whether the guest ran meanwhile.
        sent: The bytes of memory, disks and files that crossed.
        downtime: The seconds from the guest's stop here to its agent's first word there.
    """

    sandbox: str
    name: str
    url: str
    live: bool
    sent: int
    duration: float
    downtime: float


@attrs.frozen(kw_only=True)
class Drained:
    """What a drain moved, and what it left that would be out of reach with the host off.

    Attributes:
        failed: For each sandbox that is still here, by name, the reason. A name that tenants
            share is given as `TENANT/NAME`.
        relayed: Connections of guests that have left, which this host still carries.
        kept: Named checkpoints and free volumes, as entries such as "volume data".
    """

    moved: tuple[Migration, ...]
    failed: dict[str, str]
    relayed: int
    kept: tuple[str, ...]

    @property
    def safe_to_stop(self) -> bool:
        return not self.failed and not self.relayed


@attrs.frozen(kw_only=True)
class Invitation:
    """The token for one move, whose id is the move's. `url` is the host's private socket."""

    move: str
    token: str = attrs.field(repr=False)
    url: str


@request("invite", ADMIN, audit="id", repeatable=False)
class Invite(Request[Invitation]):
    """Asked of the destination by the caller, whose own token the source then never sees."""

    id: str


@request("migrate", ADMIN, audit="move url timeout", repeatable=False, access=ANY)
class Migrate(SandboxRequest[Migration]):
    move: str
    url: str
    token: str = attrs.field(repr=False)
    ca_certs: str
    timeout: float

    def __attrs_post_init__(self) -> None:
        parse_duration(self.timeout, "timeout")
        if not self.token:
            raise InvalidOption("a move needs the token of the destination's invitation")


@request("reclaim", ADMIN, audit="", access=ANY)
class Reclaim(SandboxRequest[Done]): ...


@request("set_draining", ADMIN, audit="draining")
class SetDraining(Request[Done]):
    draining: bool


@attrs.frozen(kw_only=True)
class PendingRelays:
    """What a host still does for sandboxes that have left: connections, and clients to tell."""

    relayed: int
    telling: bool


@request("duties", ADMIN)
class CountRelays(Request[PendingRelays]): ...


# Between a client and the hosts that its sandbox passes through.


@attrs.frozen(kw_only=True)
class MoveNotice:
    """A sandbox is about to leave, or with `done` has left."""

    sandbox: str
    done: bool


@request("moves", READ, stream=True, access=ANY)
class WatchMoves(Request[MoveNotice]):
    """A stream: the moves of the sandboxes that this client sees."""


@request("locate", READ, access=ANY)
class Locate(Request[Route]):
    """Ask where a sandbox has gone, or is going. The server puts the caller's token in `holder`."""

    id: str = refers_to(Key.SANDBOX_ID)
    holder: TokenInfo | None = None


@request("tie", READ)
class BindLifetime(SandboxRequest[Done]):
    """Say that this client has followed. With `destroy`, the sandbox is to end with it."""

    destroy: bool


# From the source to the destination.


@request_base
class MoveRequest(Request[R]):
    """Besides the operator, only the invitation `move` may ask."""

    move: str


@attrs.frozen(kw_only=True)
class Listed:
    """A file. One with no `digest` is still changing, and comes through QEMU."""

    size: int = attrs.field(validator=[attrs.validators.ge(0), attrs.validators.le(2 * MAX_DISK)])
    used: int
    digest: str | None


@request("offer", ADMIN, audit="move", access=INVITATION)
class Offer(MoveRequest[tuple[str, ...]]):
    """Ask for a place, and be told which of the `files` to send."""

    manifest: Manifest
    checkpoints: tuple[Snapshot, ...]
    files: dict[str, Listed]


@attrs.frozen(kw_only=True)
class Piece:
    name: str
    offset: int = attrs.field(validator=attrs.validators.ge(0))
    data: bytes


@request("put", ADMIN, access=INVITATION)
class Put(MoveRequest[Done]):
    """Parts of files, or with `audit` of the sandbox's log. With none, a heartbeat."""

    pieces: tuple[Piece, ...]
    audit: bool


@request("prepare_arrival", ADMIN, access=INVITATION)
class PrepareArrival(MoveRequest[Done]):
    """Check the files, and for a live move start the QEMU that takes the rest."""


@request("sum_memory", ADMIN, access=INVITATION)
class SumMemory(MoveRequest[bytes]):
    """Once the guest is loaded: the number and CRC-32 of some of its blocks of 64 KiB.

    The source can then `Put` those that differ. A piece with no data stands for zeros.

    Attributes:
        blocks: Their numbers, in four bytes each. With None, all that are not all zeros.
    """

    blocks: bytes | None = None


@attrs.frozen(kw_only=True)
class Carried:
    """The state of a sandbox that is not stored, and so is sent at the handover.

    Attributes:
        owner: Whom the agent takes for its owner. A new one would make it reset its connections.
        last_wish: The number of the guest's last outbound request that was handled.
        clients: Those that may hold something open in the guest.
        tied_to: The one with which the sandbox is to end.
        relayed: For each connection that an earlier host carries, that host's client id.
        commands: The text of each command whose end is not yet in the audit log, by id.
        timeouts: The seconds that are left to each command that has a timeout, if any has.
    """

    secrets: dict[str, str] = attrs.field(repr=False)
    owner: str
    last_wish: int
    clients: tuple[str, ...]
    tied_to: str | None
    relayed: dict[str, str] = attrs.field(validator=attrs.validators.max_len(4 * MAX_CONNECTIONS))
    commands: dict[str, str]
    timeouts: dict[str, float] | None = None


@request("take_over", ADMIN, access=INVITATION)
class TakeOver(MoveRequest[Done]):
    """The handover. `audit` is the rest of the log, and `audit_files` all that it now has."""

    carried: Carried
    audit: tuple[Piece, ...]
    audit_files: tuple[str, ...]


@request("settle", ADMIN, access=INVITATION)
class Settle(MoveRequest[bool]):
    """Ask whether the handover happened. If it has not, it now never will."""


@request("delegate", ADMIN, audit="move", access=INVITATION)
class Delegate(MoveRequest[str]):
    """Make a token for the moving sandbox, with no more rights than `holder` had at the source."""

    holder: TokenInfo | None


@request("withdraw", ADMIN, audit="move holder", access=INVITATION)
class Withdraw(MoveRequest[Done]):
    """Revoke the tokens that stand for the source's `holder`, or with None call off the move."""

    holder: str | None


@request("is_alive", ADMIN, access=INVITATION)
class IsAlive(MoveRequest[bool]):
    """Ask whether the sandbox, or a fork of it, may still exist there or at a later host.

    The destination waits up to `seconds` for the next host, and with no answer says that it may.
    """

    seconds: float


@attrs.frozen(kw_only=True)
class Withdrawal:
    """A `Withdraw` that is stored until the host at `url` has answered it.

    Attributes:
        invitations: By move, the tokens for that host. Any one that it still takes will do.
    """

    url: str
    ca_certs: str
    invitations: dict[str, str] = attrs.field(repr=False)
    holder: str | None
    at: float

    def files(self) -> list[str]:
        return []


TUNNELS = ("ram.sock", "disks.sock")
"""The sockets of the destination's QEMU, which the source reaches at /tunnel/MOVE/NAME."""

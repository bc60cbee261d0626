"""What happens in a host, as typed events."""

import time
from collections.abc import Callable
from typing import ClassVar

import attrs

from .results import Exit
from .states import State


@attrs.frozen(kw_only=True)
class Event:
    """The base of all events. `sandbox` is an id, or None for what concerns the whole host."""

    sandbox: str | None = None
    at: float = attrs.Factory(time.time)


@attrs.frozen(kw_only=True)
class StateChanged(Event):
    """A sandbox entered `state`. `reason` says why, when nobody asked for it."""

    state: State
    reason: str = ""
    name: str = ""


@attrs.frozen(kw_only=True)
class Requested(Event):
    """`principal` asked for `operation`. `details` never holds file contents or variables."""

    principal: str
    operation: str
    details: dict[str, str]


@attrs.frozen(kw_only=True)
class RequestFailed(Event):
    """The request with this `operation` and these `details` raised `error`."""

    operation: str
    details: dict[str, str]
    error: str


@attrs.frozen(kw_only=True)
class RequestDenied(Event):
    """A server refused `principal` this `operation`, or with "hello" a connection."""

    from_guest: ClassVar[bool] = True  # Strangers too can cause it at will, so it is rationed.

    principal: str
    operation: str
    details: dict[str, str]
    reason: str
    allowed: bool = False


@attrs.frozen(kw_only=True)
class SignedIn(Event):
    """`principal` began a session of the console."""

    principal: str


@attrs.frozen(kw_only=True)
class SignedOut(Event):
    """`principal` ended one."""

    principal: str


@attrs.frozen(kw_only=True)
class CommandEnded(Event):
    """The command requested with this `id` ended. If `exit` is None, `unknown` says why."""

    id: str
    command: str
    exit: Exit | None
    unknown: str = ""


@attrs.frozen(kw_only=True)
class Departed(Event):
    """The sandbox has migrated to the host at `url`, in the move with the id `move`."""

    url: str
    move: str


@attrs.frozen(kw_only=True)
class Arrived(Event):
    """The sandbox has migrated to this host."""

    move: str


@attrs.frozen(kw_only=True)
class Persisted(Event):
    """The store has the sandbox as it was at `stored_at`. That took `sent` bytes."""

    stored_at: float
    sent: int


@attrs.frozen(kw_only=True)
class Recovered(Event):
    """This host has taken the sandbox from the store, as `host` had it at `stored_at`."""

    host: str
    stored_at: float


@attrs.frozen(kw_only=True)
class StoreChanged(Event):
    """The store now has this `problem`, or with "" works again."""

    problem: str


@attrs.frozen(kw_only=True)
class Progress(Event):
    """Long work, such as an image build, has reached `step`, or has ended if `done`.

    `fraction` is how much of it is behind, from 0 to 1, if that is known.
    """

    task: str
    step: str
    done: bool = False
    fraction: float | None = None


@attrs.frozen(kw_only=True)
class Timed(Event):
    """A "create", "wake", "sleep", "checkpoint" or "migrate" has ended.

    Attributes:
        phases: The seconds that each part took, in order. Their names may change between releases.
        paused: For a checkpoint or a move, the seconds for which the guest was stopped.
    """

    operation: str
    phases: dict[str, float]
    paused: float = 0.0


@attrs.frozen(kw_only=True)
class EventsLost(Event):
    """This subscriber fell behind, and missed `count` events here."""

    count: int


@attrs.frozen(kw_only=True)
class PolicyChanged(Event):
    """The sandbox's network settings are now these. `secrets` has each one's hosts."""

    allow: tuple[str, ...]
    extra_hosts: dict[str, str]
    secrets: dict[str, tuple[str, ...]]
    ca_certs: int
    private_network: str | None
    max_connections: int
    max_lookups: int
    bandwidth: int | None


@attrs.frozen(kw_only=True)
class Lookup(Event):
    """The guest looked up `name`. `reason` says why that was denied or failed.

    `rule` would allow it, or is "" if no rule would. `record` is "A" for either kind of address.
    """

    from_guest: ClassVar[bool] = True

    name: str
    allowed: bool
    reason: str = ""
    rule: str = ""
    record: str = "A"


@attrs.frozen(kw_only=True)
class ConnectionEvent(Event):
    """The base of the events about a connection from the guest to `host`, a name or address.

    `protocol` is "tcp", or "udp" for the datagrams between one socket and one destination.
    """

    from_guest: ClassVar[bool] = True

    host: str
    port: int
    protocol: str = "tcp"


@attrs.frozen(kw_only=True)
class ConnectionOpened(ConnectionEvent):
    """`route` is "direct", "proxy" or "private". `address` is the one checked, if there is one."""

    address: str
    route: str
    allowed: bool = True


@attrs.frozen(kw_only=True)
class ConnectionDenied(ConnectionEvent):
    """It was refused, at once or for what it sent. `rule` is as in `Lookup`."""

    reason: str
    rule: str = ""
    allowed: bool = False


@attrs.frozen(kw_only=True)
class ConnectionFailed(ConnectionEvent):
    """It was allowed, but its destination could not be reached."""

    reason: str


@attrs.frozen(kw_only=True)
class ConnectionClosed(ConnectionEvent):
    """The guest `sent` and `received` so many bytes. `reason` is "" if it ended in good order."""

    sent: int
    received: int
    duration: float
    reason: str = ""


@attrs.frozen(kw_only=True)
class SecretUsed(ConnectionEvent):
    """The secret `name` was put into a request."""

    name: str


Emit = Callable[[Event], None]

UNAUDITED = (Progress, Timed, EventsLost)

EVENTS: dict[str, type[Event]] = {
    kind.__name__: kind
    for kind in (
        *(StateChanged, Requested, RequestFailed, CommandEnded, Progress, EventsLost),
        *(Departed, Arrived, RequestDenied, PolicyChanged, Lookup, SecretUsed, Timed),
        *(ConnectionOpened, ConnectionDenied, ConnectionFailed, ConnectionClosed),
        *(Persisted, Recovered, StoreChanged, SignedIn, SignedOut),
    )
}

"""What happens in a host, as typed events."""

import time
from collections.abc import Callable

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
class CommandEnded(Event):
    """The command requested with this `id` ended. If `exit` is None, `unknown` says why."""

    id: str
    command: str
    exit: Exit | None
    unknown: str = ""


@attrs.frozen(kw_only=True)
class Progress(Event):
    """Long work, such as an image build, has reached `step`, or has ended if `done`."""

    task: str
    step: str
    done: bool = False


@attrs.frozen(kw_only=True)
class EventsLost(Event):
    """This subscriber fell behind, and missed `count` events here."""

    count: int


Emit = Callable[[Event], None]

EVENTS: dict[str, type[Event]] = {
    kind.__name__: kind
    for kind in (StateChanged, Requested, RequestFailed, CommandEnded, Progress, EventsLost)
}

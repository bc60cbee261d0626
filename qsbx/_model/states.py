"""The lifecycle of a sandbox, as two tables: of its guest's states, and of its owner's phases."""

import enum


class State(enum.StrEnum):
    """Where a sandbox is in its life. Members compare equal to their lower-case names."""

    CREATING = "creating"
    RUNNING = "running"
    PAUSED = "paused"
    ASLEEP = "asleep"
    STOPPED = "stopped"
    FAILED = "failed"
    DESTROYED = "destroyed"

    @property
    def has_process(self) -> bool:
        return self in (State.RUNNING, State.PAUSED)

    @property
    def has_memory(self) -> bool:
        return self.has_process or self is State.ASLEEP


_ENDINGS = {State.STOPPED, State.FAILED, State.DESTROYED}

# A restore leads to ASLEEP from every state that has a disk.
_NEXT = {
    State.CREATING: {State.RUNNING, State.DESTROYED},
    State.RUNNING: {State.PAUSED, State.ASLEEP, *_ENDINGS},
    State.PAUSED: {State.RUNNING, State.ASLEEP, *_ENDINGS},
    State.ASLEEP: {State.RUNNING, *_ENDINGS},
    State.STOPPED: {State.RUNNING, State.ASLEEP, *_ENDINGS},
    State.FAILED: {State.RUNNING, State.ASLEEP, *_ENDINGS},
    State.DESTROYED: set(),
}


def can_become(old: State, new: State) -> bool:
    return new is old or new in _NEXT[old]


class Phase(enum.Enum):
    """What the owning process is doing with a sandbox, whatever its guest's `State`."""

    SPARE = enum.auto()  # A pool's guest, which nothing lists, waiting to be taken by a create.
    ARRIVING = enum.auto()  # On its way in from another host, and not listed yet.
    OWNED = enum.auto()
    ANSWERING = enum.auto()  # A move, in or out, has the turn, and lets calls reach the guest.
    HELD = enum.auto()  # It may have been handed over, so it must not run until that is known.
    ENDING = enum.auto()  # Being destroyed, or given up by a host that closes.
    MOVED = enum.auto()  # Handed over. This host only relays its connections.


_NEXT_PHASE = {
    Phase.SPARE: {Phase.ENDING},
    Phase.ARRIVING: {Phase.OWNED, Phase.ENDING},
    Phase.OWNED: {Phase.ANSWERING, Phase.HELD, Phase.ENDING},
    Phase.ANSWERING: {Phase.OWNED, Phase.HELD, Phase.ENDING},
    Phase.HELD: {Phase.OWNED, Phase.ENDING},
    Phase.ENDING: {Phase.MOVED},
    Phase.MOVED: set(),
}


def can_enter(old: Phase, new: Phase) -> bool:
    return new is old or new in _NEXT_PHASE[old]

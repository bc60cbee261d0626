"""The lifecycle of a sandbox, as one table."""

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

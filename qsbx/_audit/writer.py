"""Recording events: which chain takes each, how many a guest may cause, and what was left out."""

import logging
import time
from collections import Counter, OrderedDict
from collections.abc import Callable, Mapping
from pathlib import Path

import attrs
import trio

from .._model.errors import InvalidOption
from .._model.events import UNAUDITED, Event, StateChanged
from .._model.names import check_name
from .._net.pace import Bucket
from . import fields, lines
from .chain import Chain, Rotation
from .folder import GUEST, MAIN, OWNERS_PREFIX
from .syslog import Syslog

# For each sandbox, type of event and verdict, so that a flood of one kind hides no other kind.
# The burst is room for a large `pip install`.
GUEST_BURST = 1000
GUEST_PER_SECOND = 20

SETTLE_SECONDS = 1  # How long a count of what was left out waits for its entry.
_MAX_REMEMBERED = 4096  # Chains. One that was forgotten is found again in its files.

_log = logging.getLogger("qsbx")


@attrs.define(eq=False)
class _ChainState:
    """A chain, and counts of the events that were left out of it and are not yet on record."""

    chain: Chain
    name: str = ""
    buckets: dict[tuple[str, bool], Bucket] = attrs.Factory(dict)
    suppressed: Counter[str] = attrs.Factory(Counter)
    suppressed_denials: int = 0
    unwritten: Counter[str] = attrs.Factory(Counter)  # By lane.
    error: str = ""  # Why writing fails, until it works again.


@attrs.define(eq=False, slots=False)
class Writer:
    """Writes one owner's events under `root`. Run `keep_settled` in a task, and close this."""

    _root: Path
    _owner: str
    _syslog: Syslog | None = None
    _rotation: Rotation = attrs.Factory(Rotation)
    _clock: Callable[[], float] = time.monotonic
    _states: OrderedDict[str, _ChainState] = attrs.Factory(OrderedDict)
    _diverted: dict[str, str] = attrs.Factory(dict)
    _with_gaps: set[_ChainState] = attrs.Factory(set)
    _gap_noted: trio.Event = attrs.Factory(trio.Event)

    def record(self, event: Event) -> None:
        """Write an event's entry before returning, or count it as left out. Never raises."""
        if isinstance(event, UNAUDITED):
            return
        state = self._state_of(self._diverted.get(event.sandbox or "", event.sandbox))
        kind = type(event).__name__
        lane = GUEST if getattr(event, "from_guest", False) else MAIN
        if lane == GUEST and not self._within_rate(state, kind, event):
            return
        if isinstance(event, StateChanged):
            state.name = _valid_name(getattr(event, "name", "")) or state.name
        data = fields.of_event(event, fields.GUEST if lane == GUEST else fields.CALLER)
        if self._record_unwritten(state) and self._append(state, lane, kind, event.at, data):
            return
        state.unwritten[lane] += 1
        self._note_gap(state)
        if self._syslog is not None:
            text = lines.to_json({"unwritten": True, "at": event.at, "type": kind, "data": data})
            self._syslog.send(state.chain.id, state.chain.head.last, text.encode())

    def divert(self, sandbox: str, chain: str | None) -> None:
        """Put a sandbox's entries in another chain of the same name, or with None in its own."""
        self.settle()
        self._diverted.pop(sandbox, None)
        if chain is not None:
            own = self._state_of(sandbox)
            self._state_of(chain).name = own.name or own.chain.head.name
            self._diverted[sandbox] = chain
            if len(self._diverted) > _MAX_REMEMBERED:
                del self._diverted[next(iter(self._diverted))]

    async def keep_settled(self) -> None:
        """Write the counts of what was left out soon after, even if no event follows."""
        while True:
            await self._gap_noted.wait()
            await trio.sleep(SETTLE_SECONDS)
            self._gap_noted = trio.Event()
            self.settle()

    def settle(self) -> None:
        """Write the counts of what was left out, where that is possible now."""
        with_gaps, self._with_gaps = self._with_gaps, set()
        for state in with_gaps:
            if not (self._record_unwritten(state) and self._record_suppressed(state)):
                self._note_gap(state)

    def close(self) -> None:
        self.settle()
        for state in self._with_gaps:
            count = state.unwritten.total() + state.suppressed.total()
            _log.warning(
                "the audit log of %s lacks %d entries, and does not say so: %s",
                *(state.chain.id, count, state.error),
            )
        if self._syslog is not None:
            self._syslog.close()

    def _state_of(self, sandbox: str | None) -> _ChainState:
        if sandbox is not None and sandbox in self._states:
            self._states.move_to_end(sandbox)
            return self._states[sandbox]
        id = _valid_name(sandbox) or OWNERS_PREFIX + self._owner
        if id not in self._states:
            if len(self._states) >= _MAX_REMEMBERED:
                self._states.popitem(last=False)  # `_with_gaps` keeps it until `settle`.
            self._states[id] = _ChainState(Chain(self._root / id, self._rotation, self._syslog))
        return self._states[id]

    def _within_rate(self, state: _ChainState, kind: str, event: Event) -> bool:
        verdict = {name: getattr(event, name, None) for name in ("allowed", "denied")}
        key = kind, (denied := lines.is_denial(verdict))
        if key not in state.buckets:
            state.buckets[key] = Bucket(GUEST_PER_SECOND, GUEST_BURST, self._clock)
        if state.buckets[key].take():
            return True
        state.suppressed[kind] += 1
        state.suppressed_denials += denied
        self._note_gap(state)
        return False

    def _note_gap(self, state: _ChainState) -> None:
        self._with_gaps.add(state)
        self._gap_noted.set()

    def _record_unwritten(self, state: _ChainState) -> bool:
        for lane, count in list(state.unwritten.items()):
            data = {"count": count, "error": state.error}
            if not self._append(state, lane, lines.UNWRITTEN, time.time(), data):
                return False
            del state.unwritten[lane]
        return True

    def _record_suppressed(self, state: _ChainState) -> bool:
        if counts := state.suppressed:
            data = {"count": counts.total(), "denied": state.suppressed_denials, "types": counts}
            if not self._append(state, GUEST, lines.SUPPRESSED, time.time(), data):
                return False
            state.suppressed, state.suppressed_denials = Counter(), 0
        return True

    def _append(
        self, state: _ChainState, lane: str, kind: str, at: float, data: Mapping[str, object]
    ) -> bool:
        chain = state.chain
        try:
            chain.append(lane, kind, at, data, name=state.name, wait=not state.error)
        except (OSError, lines.TooNew) as error:
            reason = getattr(error, "strerror", None) or str(error)
            if reason != state.error:
                _log.warning("cannot write the audit log of %s: %s", chain.id, reason)
            state.error = reason
            return False
        if not state.unwritten:
            state.error = ""
        return True


def _valid_name(name: object) -> str:
    try:
        return check_name(name, "sandbox")
    except InvalidOption:
        return ""

"""The state that the screen shows: a row for each sandbox, and the selection. No I/O."""

import enum
import math
from collections import deque
from collections.abc import Callable, Sequence
from typing import Literal

import attrs

import qsbx

_SAMPLES = 60  # More than the widest sparkline.
_MAX_ENTRIES = 500  # Of each kind, for the selected sandbox alone.
_MIN_SECONDS = 0.3  # The guest counts CPU time in hundredths, so a shorter step is noise.
Verb = Literal["sleep", "wake", "pause", "checkpoint", "fork", "destroy", "shell"]

_NOTICE_SECONDS, _FAILURE_SECONDS = 6, 30
_HEAD_START = 30  # Seconds by which a visible row is measured ahead of a hidden one.
_MAX_RETRIES = 8  # Per tick, so that sandboxes that hang do not crowd out the others.


def _clamp(value: float, most: float) -> float:
    return min(max(value, 0.0), most) if math.isfinite(value) else 0.0


@attrs.define(eq=False)
class Row:
    """A sandbox in the table.

    Attributes:
        cpu: How many CPUs it keeps busy, or None unless it runs and answers.
        disk: What its root filesystem held when it last answered.
        problem: Why the last measurement failed, or "".
        in_progress: The actions that are under way, such as "forking".
        due: When it is next measured, on the feed's clock.
    """

    info: qsbx.SandboxInfo
    stats: qsbx.Stats | None = None
    cpu: float | None = None
    memory: int | None = None
    disk: int | None = None
    cpu_history: deque[float] = attrs.Factory(lambda: deque(maxlen=_SAMPLES))
    memory_history: deque[float] = attrs.Factory(lambda: deque(maxlen=_SAMPLES))
    problem: str = ""
    in_progress: list[str] = attrs.Factory(list)
    due: float = -math.inf
    _baseline: tuple[float, float] | None = None

    def describe(self, info: qsbx.SandboxInfo) -> None:
        if info.state != self.info.state:
            self.due, self.problem = -math.inf, ""
        self.info = info
        if info.state != "running":
            self.cpu = self._baseline = None
        if not info.state.has_process:
            self.memory = None

    def measure(self, stats: qsbx.Stats) -> None:
        self.stats, self.problem = stats, ""
        if stats.disk_used is not None:
            self.disk = stats.disk_used
        if stats.cpu_seconds is None or self.info.state != "running":
            self.cpu = self._baseline = None
            return
        self.memory = int(_clamp(stats.memory_used or 0, self.info.memory))
        if self._baseline is not None:
            elapsed = stats.at - self._baseline[0]
            if 0 <= elapsed < _MIN_SECONDS:
                return
            self.cpu = _clamp((stats.cpu_seconds - self._baseline[1]) / elapsed, self.info.cpus)
            self.cpu_history.append(self.cpu / self.info.cpus)
            self.memory_history.append(self.memory / self.info.memory)
        self._baseline = stats.at, stats.cpu_seconds

    def fail(self, why: str) -> None:
        self.problem = why
        self.cpu = self.memory = self._baseline = None


def _entries() -> deque[qsbx.AuditEntry]:
    return deque(maxlen=_MAX_ENTRIES)


@attrs.define(eq=False)
class Detail:
    """What has been fetched for one tab of the selected sandbox.

    Attributes:
        process_cpu: How many CPUs each pid kept busy between the last two peeks.
        problem: Why the last fetch failed, or "".
    """

    loaded: bool = False
    problem: str = ""
    peek: qsbx.Peek | None = None
    process_cpu: dict[int, float] = attrs.Factory(dict)
    console: str = ""
    entries: deque[qsbx.AuditEntry] = attrs.Factory(_entries)
    denials: deque[qsbx.AuditEntry] = attrs.Factory(_entries)
    _peeked_at: float = 0.0

    def see(self, peek: qsbx.Peek | None, at: float, cpus: int) -> None:
        before = {each.pid: each.cpu_seconds for each in self.peek.processes} if self.peek else {}
        elapsed = max(at - self._peeked_at, _MIN_SECONDS)
        self.process_cpu = {
            each.pid: _clamp((each.cpu_seconds - before[each.pid]) / elapsed, cpus)
            for each in (peek.processes if peek else ())
            if each.pid in before
        }
        self.peek, self._peeked_at = peek, at


class Tab(enum.StrEnum):
    PROCESSES = "Processes"
    COMMANDS = "Commands"
    NETWORK = "Network"
    AUDIT = "Audit"
    CONSOLE = "Console"
    INFO = "Info"


_STATES = ("running", "creating", "paused", "failed", "asleep", "stopped", "destroyed")

# Ties stay oldest first, so that rows do not trade places for nothing.
ORDERS: dict[str, Callable[[Row], float | str]] = {
    "age": lambda row: 0,
    "state": lambda row: _STATES.index(row.info.state),
    "cpu": lambda row: 1 if row.cpu is None else -round(row.cpu, 2),
    "memory": lambda row: -(row.memory or 0),
    "name": lambda row: row.info.name.lower(),
}


@attrs.frozen
class Action:
    verb: Verb
    row: Row
    name: str = ""


@attrs.define
class Prompt:
    """A question on the last line. With no `action`, it edits the filter."""

    action: Action | None
    text: str = ""


@attrs.frozen
class Notice:
    text: str
    failed: bool
    until: float

    @classmethod
    def of(cls, text: str, now: float, *, failed: bool = False) -> "Notice":
        return cls(text, failed, now + (_FAILURE_SECONDS if failed else _NOTICE_SECONDS))


@attrs.define(eq=False)
class Board:
    """The sandboxes, and where the user is among them.

    Attributes:
        shown: The rows that pass the filter, in order.
        problem: Why the list may be out of date, or "".
        top: The index in `shown` of the first row on the screen, and `page` how many fit.
        scroll: The first line of the tab on the screen, or None for the tab's default.
        scroll_range: The default and the greatest `scroll`, as last drawn.
    """

    rows: dict[str, Row] = attrs.Factory(dict)
    shown: list[Row] = attrs.Factory(list)
    loaded: bool = False
    problem: str = ""
    selected: Row | None = None
    order: str = "age"
    filter: str = ""
    top: int = 0
    page: int = 1
    tab: Tab = Tab.PROCESSES
    detail: Detail = attrs.Factory(Detail)
    zoomed: bool = False
    scroll: int | None = None
    scroll_range: tuple[int, int] = (0, 0)
    show_help: bool = False
    prompt: Prompt | None = None
    notice: Notice | None = None

    def update(self, infos: Sequence[qsbx.SandboxInfo], now: float) -> None:
        """Take a new list. The selection stays on its sandbox, or else in its place."""
        self.rows = {info.id: self.rows.get(info.id) or Row(info) for info in infos}
        for info in infos:
            self.rows[info.id].describe(info)
        self.loaded, self.problem = True, ""
        gone = self.selected is not None and self.selected.info.id not in self.rows
        if self.selected and gone and (self.notice is None or self.notice.until < now):
            self.notice = Notice.of(f"{self.selected.info.name} is gone", now)
        self.arrange()

    def arrange(self) -> None:
        place = self.index
        words = self.filter.lower().split()
        rows = [row for row in self.rows.values() if not words or _matches(row.info, words)]
        self.shown = sorted(rows, key=ORDERS[self.order])
        if self.selected not in self.shown:
            self.zoomed = False
            self.select(place)

    @property
    def index(self) -> int:
        return self.shown.index(self.selected) if self.selected in self.shown else 0

    def select(self, index: int) -> None:
        row = self.shown[min(max(index, 0), len(self.shown) - 1)] if self.shown else None
        if row is not self.selected:
            self.selected, self.detail, self.scroll = row, Detail(), None

    def open(self, tab: Tab) -> None:
        if tab is not self.tab:
            self.tab, self.detail, self.scroll = tab, Detail(), None

    def window(self, height: int) -> list[Row]:
        """Return the rows for `height` lines, scrolled no more than the selection needs."""
        self.page, index = max(height, 1), self.index
        self.top = max(min(self.top, index, len(self.shown) - self.page), index - self.page + 1, 0)
        return self.shown[self.top : self.top + height]

    def due(self, now: float) -> list[Row]:
        """Return the awake rows to measure besides the selection, the most urgent first."""
        visible = set(self.shown[self.top : self.top + self.page])
        rows = [
            row
            for row in self.rows.values()
            if row.info.state.has_process and row.due <= now and row is not self.selected
        ]
        rows.sort(key=lambda row: (row.due - _HEAD_START * (row in visible), row not in visible))
        retries = [row for row in rows if row.problem][:_MAX_RETRIES]
        return retries + [row for row in rows if not row.problem]


def _matches(info: qsbx.SandboxInfo, words: list[str]) -> bool:
    labels = (f"{key}={value}" for key, value in info.labels.items())
    text = " ".join((info.name, info.state, info.image, *labels)).lower()
    return all(word in text or (len(word) > 3 and info.id.startswith(word)) for word in words)

"""What is known of one sandbox."""

import math
from collections import deque

import attrs

import qsbx

_SAMPLES = 60  # More than the widest sparkline.
_MAX_ENTRIES = 500  # Of each kind, for the selected sandbox alone.
_MIN_SECONDS = 0.3  # The guest counts CPU time in hundredths, so a shorter step is noise.


def _within(value: float, most: float) -> float:
    return min(max(value, 0.0), most) if math.isfinite(value) else 0.0


@attrs.define(eq=False)
class Row:
    """A sandbox in the table.

    Attributes:
        cpu: How many CPUs it keeps busy, or None unless it runs and answers.
        disk: What its root filesystem held when it last answered.
        trouble: Why the last measurement failed, or "".
        doing: The actions that are under way, such as "forking".
        due: When it is next measured, on the feed's clock.
    """

    info: qsbx.SandboxInfo
    stats: qsbx.Stats | None = None
    cpu: float | None = None
    memory: int | None = None
    disk: int | None = None
    cpu_history: deque[float] = attrs.Factory(lambda: deque(maxlen=_SAMPLES))
    memory_history: deque[float] = attrs.Factory(lambda: deque(maxlen=_SAMPLES))
    trouble: str = ""
    doing: list[str] = attrs.Factory(list)
    due: float = -math.inf
    _baseline: tuple[float, float] | None = None

    def describe(self, info: qsbx.SandboxInfo) -> None:
        if info.state != self.info.state:
            self.due, self.trouble = -math.inf, ""
        self.info = info
        if info.state != "running":
            self.cpu = self._baseline = None
        if not info.state.has_process:
            self.memory = None

    def measure(self, stats: qsbx.Stats) -> None:
        self.stats, self.trouble = stats, ""
        if stats.disk_used is not None:
            self.disk = stats.disk_used
        if stats.cpu_seconds is None or self.info.state != "running":
            self.cpu = self._baseline = None
            return
        self.memory = int(_within(stats.memory_used or 0, self.info.memory))
        if self._baseline is not None:
            elapsed = stats.at - self._baseline[0]
            if 0 <= elapsed < _MIN_SECONDS:
                return
            self.cpu = _within((stats.cpu_seconds - self._baseline[1]) / elapsed, self.info.cpus)
            self.cpu_history.append(self.cpu / self.info.cpus)
            self.memory_history.append(self.memory / self.info.memory)
        self._baseline = stats.at, stats.cpu_seconds

    def fail(self, why: str) -> None:
        self.trouble = why
        self.cpu = self.memory = self._baseline = None


def _entries() -> deque[qsbx.AuditEntry]:
    return deque(maxlen=_MAX_ENTRIES)


@attrs.define(eq=False)
class Detail:
    """What has been fetched for one tab of the selected sandbox.

    Attributes:
        process_cpu: How many CPUs each pid kept busy between the last two peeks.
        trouble: Why the last fetch failed, or "".
    """

    loaded: bool = False
    trouble: str = ""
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
            each.pid: _within((each.cpu_seconds - before[each.pid]) / elapsed, cpus)
            for each in (peek.processes if peek else ())
            if each.pid in before
        }
        self.peek, self._peeked_at = peek, at

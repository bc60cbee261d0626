"""The server's metrics, in Prometheus's text format. No label has a name that a user chose."""

import bisect
import contextlib
import itertools
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping

from .._model import events
from .._model.info import SandboxInfo
from .._model.states import State

_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 60)
_OUTCOMES = {
    events.ConnectionOpened: "opened",
    events.ConnectionDenied: "denied",
    events.ConnectionFailed: "failed",
}


class Metrics:
    def __init__(self) -> None:
        self._buckets: dict[str, list[int]] = defaultdict(lambda: [0] * (len(_BUCKETS) + 1))
        self._seconds: dict[str, float] = defaultdict(float)
        self._errors = Counter[str]()
        self._changes = Counter[str]()
        self._connections = Counter(dict.fromkeys(_OUTCOMES.values(), 0))
        self._bytes = Counter(sent=0, received=0)
        self._denied = 0

    @contextlib.contextmanager
    def timing(self, op: str) -> Iterator[None]:
        began = time.monotonic()
        try:
            yield
        except Exception:
            self._errors[op] += 1
            raise
        finally:
            self._buckets[op][bisect.bisect_left(_BUCKETS, took := time.monotonic() - began)] += 1
            self._seconds[op] += took

    def note(self, event: events.Event) -> None:
        if isinstance(event, events.StateChanged):
            self._changes[event.state] += 1
        elif isinstance(event, events.ConnectionClosed):
            self._bytes.update(sent=event.sent, received=event.received)
        elif isinstance(event, events.RequestDenied):
            self._denied += 1
        elif type(event) in _OUTCOMES:
            self._connections[_OUTCOMES[type(event)]] += 1

    def render(self, sandboxes: list[SandboxInfo], clients: int, free: int) -> str:
        states = {s.value: sum(i.state is s for i in sandboxes) for s in State if s != "destroyed"}
        awake = [info for info in sandboxes if info.state.has_process]
        families = [
            _family("sandboxes", "Sandboxes in the home.", states, "state"),
            _family("awake_cpus", "vCPUs of those with a process.", sum(i.cpus for i in awake)),
            _family("awake_memory_bytes", "Their memory.", sum(i.memory for i in awake)),
            _family("clients", "Clients, with those in their time of grace.", clients),
            _family("disk_free_bytes", "Free space for the home.", free),
            _family("state_changes_total", "Times a state was entered.", self._changes, "state"),
            _family("connections_total", "Connections from guests.", self._connections, "outcome"),
            _family("egress_bytes_total", "Bytes of closed ones.", self._bytes, "direction"),
            _family("denials_total", "Requests and callers that were refused.", self._denied),
            _family("request_errors_total", "Requests that failed.", self._errors, "operation"),
            self._histogram(),
        ]
        return "\n".join(itertools.chain(*families)) + "\n"

    def _histogram(self) -> Iterator[str]:
        name = "qsbx_request_seconds"
        yield f"# HELP {name} How long clients' requests took."
        yield f"# TYPE {name} histogram"
        for op, counts in sorted(self._buckets.items()):
            for bound, count in zip((*_BUCKETS, "+Inf"), itertools.accumulate(counts), strict=True):
                yield f'{name}_bucket{{operation="{op}",le="{bound}"}} {count}'
            yield f'{name}_sum{{operation="{op}"}} {self._seconds[op]}'
            yield f'{name}_count{{operation="{op}"}} {sum(counts)}'


def _family(name: str, text: str, value: int | Mapping[str, int], label: str = "") -> Iterable[str]:
    yield f"# HELP qsbx_{name} {text}"
    yield f"# TYPE qsbx_{name} {'counter' if name.endswith('_total') else 'gauge'}"
    if isinstance(value, int):
        yield f"qsbx_{name} {value}"
    else:
        yield from (f'qsbx_{name}{{{label}="{key}"}} {n}' for key, n in sorted(value.items()))

"""What every scenario uses: timing, recording samples, and making sandboxes."""

import contextlib
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping
from typing import Any, TypeVar

import attrs
import trio

import qsbx

from .baseline import Baseline
from .floor import Floor, open_floor
from .peer import Peer
from .settings import Settings
from .stats import Row
from .system import Setup

T = TypeVar("T")
MiB = 1 << 20

_EVENT_SECONDS = 5  # An event is sent before its call returns, but by another stream.
_DESTROYED_AT_ONCE = 8
_SETTLE_SECONDS = 0.5  # Less than any model thinks for, and enough for a host to start a QEMU.
_GUESTS_PHASES = ("greet the agent", "configure")  # All of a wake after its first instruction.


class WrongResult(qsbx.Error):
    """A sample's operation did not do what it should."""


class Unavailable(qsbx.Error):
    """A scenario cannot be measured on this host, which is no fault."""


def require(condition: bool, what: str) -> None:
    if not condition:
        raise WrongResult(f"the benchmark got a wrong result: {what}")


async def true(sb: qsbx.Sandbox) -> None:
    await sb.run(["true"], check=True)


async def require_state(sb: qsbx.Sandbox, state: str) -> None:
    require((found := (await sb.info()).state) == state, f"{found}, not {state}")


async def for_all(
    items: Iterable[T], act: Callable[[T], Awaitable[object]], at_once: int | None = None
) -> None:
    """Act on the items concurrently: on all, or on `at_once` at a time."""
    waiting = iter(listed := list(items))

    async def work() -> None:
        for item in waiting:
            await act(item)

    async with trio.open_nursery() as nursery:
        for _ in range(at_once or len(listed)):
            nursery.start_soon(work)


@attrs.define(kw_only=True)
class Bench:
    """One scenario's host, settings and samples. It owns the sandboxes that it makes."""

    scenario: str
    host: qsbx.Host
    shape: dict[str, Any]
    settings: Settings
    setup: Setup
    on_this_machine: bool
    peer: Peer | None = None
    baseline: Baseline | None = None
    store: str = ""
    rows: dict[str, Row] = attrs.Factory(dict)
    notes: list[str] = attrs.Factory(list)
    _made: dict[str, qsbx.Sandbox] = attrs.field(factory=dict, init=False)

    def add(self, name: str, value: float, unit: str = "ms") -> None:
        row = self.rows.setdefault(name, Row(scenario=self.scenario, name=name, unit=unit))
        row.values.append(round(value, 4))

    def add_all(self, figures: Mapping[str, float], unit: str, prefix: str = "") -> None:
        for name, value in figures.items():
            self.add(prefix + name, value, unit)

    async def settle(self) -> None:
        """Wait, untimed, as a caller does between two calls."""
        await trio.sleep(_SETTLE_SECONDS)

    async def timed(self, name: str, operation: Callable[..., Awaitable[T]], *args: object) -> T:
        began = time.perf_counter()
        result = await operation(*args)
        self.add(name, (time.perf_counter() - began) * 1000)
        return result

    @contextlib.asynccontextmanager
    async def events(self, host: qsbx.Host | None = None) -> AsyncIterator["Phases"]:
        """Follow a host from now on, for the phases of what is timed in the block."""
        async with contextlib.AsyncExitStack() as stack:
            try:
                events = await stack.enter_async_context((host or self.host).events())
            except (qsbx.InvalidOption, qsbx.PermissionDenied):  # A fleet, or a narrow token.
                events = None
            yield Phases(self, events)

    async def timed_in_phases(
        self, name: str, sb: qsbx.Sandbox, operation: Callable[[], Awaitable[T]], kind: str
    ) -> T:
        async with self.events() as phases:
            result = await self.timed(name, operation)
            await phases.add(name, sb, kind)
        return result

    async def ask_peer(self, name: str, step: str) -> None:
        """Take a sample of the peer, if there is one that works."""
        if self.peer is not None and (seconds := await self.peer.take(step)) is not None:
            self.add(f"peer: {name}", seconds * 1000)

    async def open_baseline(self, *, as_server: bool = False) -> None:
        """Make the baseline ready for the rest of the scenario, if there is one."""
        if self.baseline is not None:
            await self.baseline.open(as_server=as_server)

    async def ask_baseline(self, step: str) -> None:
        """Settle and take a sample of the baseline, if there is one that works."""
        if self.baseline is not None:
            await self.settle()
            for name, seconds in (await self.baseline.take(step)).items():
                self.add(f"baseline: {name}", seconds * 1000)

    async def take_baseline(self, step: str, unit: str, **details: object) -> None:
        """Like `ask_baseline`, for one of `steps`, whose figures are in `unit` already."""
        if self.baseline is not None:
            self.add_all(await self.baseline.take(step, **details), unit, "baseline: ")

    @contextlib.asynccontextmanager
    async def floor(self, *, awake: bool) -> AsyncIterator[Floor | None]:
        """Boot the floor, a bare QEMU to compare with. With a remote host there is none."""
        if self.setup.remote:
            self.notes.append("the floor is left out: it needs a local home")
            yield None
            return
        async with open_floor(await self.create()) as floor:
            if awake:
                await floor.wake()
                await floor.send(MiB)  # An emulator is slow the first time through any code.
                await floor.receive(MiB)
                await floor.through_disk(MiB)
            yield floor

    def require_local(self) -> None:
        if self.setup.remote:
            raise Unavailable("it needs a local home")

    def require_this_machine(self) -> None:
        if not self.on_this_machine:
            raise Unavailable("it needs a local home, or a server on a Unix socket")

    async def create(self, **options: Any) -> qsbx.Sandbox:
        wanted: dict[str, Any] = {**self.shape, "idle": None, **options}
        sb = await self.host.create(**wanted)
        self._made[sb.id] = sb
        return sb

    async def clone(self, checkpoint: qsbx.Checkpoint) -> qsbx.Sandbox:
        sb = await self.host.create(checkpoint=checkpoint.id, idle=None)
        self._made[sb.id] = sb
        return sb

    async def fork(self, parent: qsbx.Sandbox, count: int) -> list[qsbx.Sandbox]:
        children = await parent.fork(count)
        self._made.update({child.id: child for child in children})
        return children

    async def destroy(self, *sandboxes: qsbx.Sandbox) -> None:
        """Destroy all of them, even if cancelled or if that fails for some."""
        errors = []

        async def destroy(sb: qsbx.Sandbox) -> None:
            try:
                await sb.destroy()
                del self._made[sb.id]
            except qsbx.Error as error:
                errors.append(error)

        with trio.CancelScope(shield=True):
            await for_all(sandboxes, destroy, _DESTROYED_AT_ONCE)
        if errors:
            raise errors[0]

    async def aclose(self) -> None:
        await self.destroy(*self._made.values())


class Phases:
    def __init__(self, bench: Bench, events: AsyncIterator[qsbx.Event] | None) -> None:
        self._bench = bench
        self._events = events
        self._seen: dict[tuple[str | None, str], qsbx.Timed] = {}

    async def add(self, name: str, sb: qsbx.Sandbox, operation: str) -> qsbx.Timed | None:
        """Give a row the phases of an operation that has ended, and of the wake within it."""
        with trio.move_on_after(_EVENT_SECONDS):
            while self._events is not None and (sb.id, operation) not in self._seen:
                if isinstance(event := await anext(self._events), qsbx.Timed):
                    self._seen[event.sandbox, event.operation] = event
        if (sb.id, operation) not in self._seen:
            self._bench.notes.append(f"the host did not tell the phases of a {operation}")
        for kind in dict.fromkeys([operation, "wake"]):
            if (timed := self._seen.get((sb.id, kind))) is not None:
                phases = self._bench.rows[name].phases.setdefault(kind, {})
                for phase, seconds in timed.phases.items():
                    phases.setdefault(phase, []).append(round(seconds * 1000, 4))
        return self._seen.get((sb.id, operation))

    def add_hosts_share(self, name: str, sb: qsbx.Sandbox) -> None:
        """After `add`, record a row's last sample less the guest's part of the wake within it."""
        if (wake := self._seen.get((sb.id, "wake"))) is not None:
            guests = sum(wake.phases.get(phase, 0) for phase in _GUESTS_PHASES) * 1000
            self._bench.add(f"{name}: host's share", self._bench.rows[name].values[-1] - guests)

"""Limits on how many VMs run at once and with how much memory, and the queue of callers."""

import contextlib
import math
import os
from collections import deque
from collections.abc import AsyncIterator, Callable, Collection

import attrs
import trio

from .._model.errors import CapacityError
from .._model.info import HostInfo
from .._model.units import MiB, format_size
from .._qemu import probe
from .._store.home import Home

# Guests are paused below this much free space. They start only with room above it to save all their
# memory, so a host that runs short of memory can always put them to sleep.
DISK_FLOOR = 256 * MiB
# Going to sleep may use the room below the floor, down to this.
DISK_RESERVE = 16 * MiB
# Guests are put to sleep below this much available memory, or this share of all if that is more.
MEMORY_FLOOR, _MEMORY_SHARE = 256 * MiB, 32


def spare_memory() -> int:
    """Return how much of the host's memory is available above the floor. It may be negative."""
    total, available = probe.memory()
    return available - max(MEMORY_FLOOR, total // _MEMORY_SHARE)


def require_memory(size: int) -> None:
    """Raise CapacityError unless a guest could come to own all of its memory."""
    if (spare := spare_memory()) < size:
        raise CapacityError(
            f"the host has {format_size(max(0, spare))} of memory to spare, "
            f"and this guest can come to own {format_size(size)}",
            hint="put other sandboxes to sleep, or ask for less `memory`",
        )


def require_disk(home: Home, needed: int) -> None:
    """Raise CapacityError unless `needed` bytes are free, besides all that is reserved."""
    free, needed = home.free_space(), needed + DISK_FLOOR
    if free - home.reservations.at_most() < needed:
        _require_free(free, needed, home.reservations.total())


def require_floor(home: Home) -> None:
    """Raise CapacityError unless a guest that has its reservation may run."""
    _require_free(home.free_space(), DISK_FLOOR)


def require_reserve(home: Home, needed: int) -> None:
    """Raise CapacityError unless a guest may write so much in going to sleep."""
    _require_free(home.free_space(), max(0, needed) + DISK_RESERVE)


def _require_free(free: int, needed: int, reserved: int = 0) -> None:
    if free - reserved < needed:
        guests = f" besides {format_size(reserved)} for the memory of guests" * bool(reserved)
        raise CapacityError(
            f"the host's disk has {format_size(free)} free, "
            f"and this needs {format_size(needed)}{guests}",
            hint="free some space; `qsbx gc` may help",
        )


def require_not_draining(home: Home) -> None:
    if home.is_draining:
        raise CapacityError(
            "the host is being drained, and takes no new sandbox",
            hint="`qsbx drain --undo` ends that",
        )


@attrs.frozen(eq=False)
class Reservation:
    """The right to run one VM."""

    _capacity: "Capacity"
    memory: int

    def give_back(self) -> None:
        self._capacity.give_back(self)


class Capacity:
    """Hands out reservations in the order in which they were asked for.

    A pool's spare VMs use only capacity that is free, and are ended as soon as it is needed.
    """

    def __init__(self, max_running: int | None, max_memory: int | None) -> None:
        self._max_running = max_running or math.inf
        self._max_memory = max_memory or math.inf
        self._held: set[Reservation] = set()
        self._spares: dict[Reservation, Callable[[], None]] = {}
        self._queue: deque[trio.Event] = deque()
        self._changed = trio.Event()

    @property
    def has_queue(self) -> bool:
        return bool(self._queue)

    def describe(self, home: Home) -> HostInfo:
        memory, available = probe.memory()
        return HostInfo(
            accel=probe.choose_accel("auto"),
            cpus=len(os.sched_getaffinity(0)),
            memory=memory,
            memory_available=available,
            disk=home.total_space(),
            disk_free=home.free_space(),
            max_running=None if self._max_running == math.inf else int(self._max_running),
            max_memory=None if self._max_memory == math.inf else int(self._max_memory),
            draining=home.is_draining,
        )

    def require_possible(self, count: int, memory: int, hint: str = "") -> None:
        """Raise CapacityError if there can never be room for `count` VMs at once."""
        if count > self._max_running:
            message = f"{count} running sandboxes exceed max_running={self._max_running}"
            raise CapacityError(message, hint=hint)
        if count * memory > self._max_memory:
            limit = format_size(self._max_memory)
            raise CapacityError(
                f"{format_size(count * memory)} exceeds max_memory={limit}", hint=hint
            )

    async def take(self, count: int, memory: int) -> list[Reservation]:
        """Wait for capacity for `count` VMs at once. A host that is short of memory refuses."""
        self.require_possible(count, memory)
        self._queue.append(turn := trio.Event())
        try:
            while self._queue[0] is not turn or not self._fits(count, memory):
                await turn.wait()
                place, turn = self._queue.index(turn), trio.Event()
                self._queue[place] = turn
        finally:
            self._queue.remove(turn)
            self._wake_waiters()
        require_memory(memory)
        return [self.count_in(memory) for _ in range(count)]

    @contextlib.asynccontextmanager
    async def for_spare(self, memory: int, evict: Callable[[], None]) -> AsyncIterator[Reservation]:
        """Wait for free capacity. `evict` is called if a sandbox needs it during the block."""
        while self._queue or not self._fits(1, memory, self._spares):
            await self._changed.wait()
        require_memory(memory)
        self._spares[reservation := Reservation(self, memory)] = evict
        try:
            yield reservation
        finally:
            self._spares.pop(reservation, None)
            self._wake_waiters()

    def promote(self, spare: Reservation) -> Reservation:
        """Return an ordinary reservation in place of a spare's."""
        del self._spares[spare]
        return self.count_in(spare.memory)

    def take_now(self, memory: int) -> Reservation:
        """Return a reservation, or raise CapacityError rather than wait."""
        self.require_possible(1, memory)
        if self._queue or not self._fits(1, memory):
            raise CapacityError("the host is running all that max_running and max_memory allow")
        require_memory(memory)
        return self.count_in(memory)

    def give_back(self, reservation: Reservation) -> None:
        self._held.discard(reservation)
        self._wake_waiters()

    def count_in(self, memory: int) -> Reservation:
        """Return a reservation even if it exceeds the limits, as for a VM that already runs."""
        self._held.add(reservation := Reservation(self, memory))
        while self._spares and not self._fits(0, 0, self._spares):
            self._spares.popitem()[1]()
        return reservation

    def _fits(self, count: int, memory: int, besides: Collection[Reservation] = ()) -> bool:
        reservations = (*self._held, *besides)
        memory = count * memory + sum(each.memory for each in reservations)
        return len(reservations) + count <= self._max_running and memory <= self._max_memory

    def _wake_waiters(self) -> None:
        self._changed.set()
        self._changed = trio.Event()
        if self._queue:
            self._queue[0].set()

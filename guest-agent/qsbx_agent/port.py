"""The virtio-serial ports that lead to the host: one for messages, and one for their large data."""

import contextlib
import ctypes
import functools
import os
import time
from array import array
from collections import deque
from collections.abc import Callable

from . import buffers
from .linux import libc
from .loop import EDGE, READ, WRITE, Loop
from .wire import Responder

_PORTS = "/sys/class/virtio-ports"

# The driver moves one buffer of these sizes per read or write, but many per readv or writev.
_READ_BUFFER, _WRITE_BUFFER = 4096, 32768
_BUFFERS_PER_CALL = 32
_TURN = 512 << 10  # Of bulk data, before other work has its turn. The driver has room for this.
_READS_PER_TURN = 16
_QUIET_SECONDS = 0.5
_BUSY_BYTES = 2 << 20  # In two such periods.


def open_port(name: bytes) -> int:
    """Open a port's device, which appears a moment after its driver loads."""
    while True:
        for port in os.listdir(_PORTS):
            path = f"{_PORTS}/{port}/name"
            with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
                if file.read().strip() == name:
                    return os.open(f"/dev/{port}", os.O_RDWR | os.O_NONBLOCK)
        time.sleep(0.01)


class Port:
    def __init__(
        self, loop: Loop, outbox: deque[bytes], received: Callable[[bytes | memoryview], None]
    ) -> None:
        self._loop = loop
        self._outbox = outbox
        self._received = received
        self._fd = open_port(b"qsbx.agent")
        self._unsent = memoryview(b"")
        self._inbox = memoryview(bytearray(_READ_BUFFER * _BUFFERS_PER_CALL))
        self._slots = _split(self._inbox, _READ_BUFFER)
        # Edge-triggered, since the port reports a hang-up for as long as the host is away.
        loop.watch(self._fd, READ | WRITE | EDGE, self._read)

    def flush(self) -> None:
        while self._unsent or self._outbox:
            unsent = self._unsent or memoryview(self._outbox.popleft())
            try:
                self._unsent = unsent[os.writev(self._fd, _split(unsent, _WRITE_BUFFER)) :]
            except BlockingIOError:
                self._unsent = unsent
                return

    def _read(self) -> None:
        slots = self._slots[:1]
        for _ in range(_READS_PER_TURN):
            try:
                count = os.readv(self._fd, slots)
            except BlockingIOError:
                return
            if not count:
                return
            self._received(self._inbox[:count])
            slots = self._slots if count >= _READ_BUFFER else self._slots[:1]
        self._loop.post(self._read)


class BulkPort:
    """Moves the bytes of the responder's lane. `received` is called when some may be complete."""

    def __init__(self, loop: Loop, responder: Responder, received: Callable[[], None]) -> None:
        self._loop = loop
        self._responder = responder
        self._received = received
        self._fd = open_port(b"qsbx.bulk")
        self._moved = self._moved_before = 0  # In this period, and the last.
        self._span = (0, 0)
        loop.watch(self._fd, READ | WRITE | EDGE, lambda: None)  # Each turn ends with `move`.

    def move(self) -> None:
        """Read and write some of what can be."""
        lane = self._responder.lane
        if not lane.is_used:
            return
        if (space := lane.space()) is not None and (count := self._read_into(space)):
            lane.filled(count)
            self._count(count)
            self._loop.hurry()
        self._received()
        # What is written before the host's mark has come could be written to nobody.
        with contextlib.suppress(BlockingIOError):
            if lane.outbox and lane.is_open:
                data = memoryview(lane.outbox[0])
                self._count(count := os.writev(self._fd, _split(data[:_TURN], _WRITE_BUFFER)))
                if rest := data[count:]:
                    lane.outbox[0] = rest
                else:
                    lane.outbox.popleft()
                if lane.outbox:
                    self._loop.hurry()

    @property
    def is_busy(self) -> bool:
        return self._moved + self._moved_before >= _BUSY_BYTES

    def _count(self, size: int) -> None:
        if not (self._moved or self._moved_before):
            self._loop.later(_QUIET_SECONDS, self._look_back)
        self._moved += size

    def _look_back(self) -> None:
        self._moved_before, self._moved = self._moved, 0
        if self._moved_before:
            self._loop.later(_QUIET_SECONDS, self._look_back)
        else:
            buffers.give_back()

    def _read_into(self, space: memoryview) -> int:
        """Return how many bytes there were. `os.readv` would need an object for each buffer."""
        start = ctypes.addressof(ctypes.c_char.from_buffer(space))
        first, end = self._span
        if end != start + len(space) or start < first or (start - first) % _READ_BUFFER:
            self._span = first, end = start, start + len(space)
        vectors, done = _vectors(first, end), (start - first) // _READ_BUFFER
        rest = ctypes.c_void_p(vectors.buffer_info()[0] + 2 * vectors.itemsize * done)
        count = min(len(vectors) // 2 - done, _TURN // _READ_BUFFER)
        return max(0, int(libc.readv(self._fd, rest, count)))


@functools.lru_cache(8)
def _vectors(start: int, end: int) -> "array[int]":
    """Return the `iovec`s that cut a range of memory into the driver's buffers."""
    starts = array("Q", range(start, end, _READ_BUFFER))
    vectors = array("Q", [_READ_BUFFER]) * (2 * len(starts))
    vectors[::2], vectors[-1] = starts, end - starts[-1]
    return vectors


def _split(view: memoryview, size: int) -> list[memoryview]:
    end = min(len(view), size * _BUFFERS_PER_CALL)
    return [view[start : start + size] for start in range(0, end, size)]

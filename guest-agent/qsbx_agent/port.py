"""The virtio-serial port that leads to the host."""

import contextlib
import os
import time
from collections import deque
from collections.abc import Callable

from .loop import EDGE, READ, WRITE, Loop

_NAME = b"qsbx.agent\n"
_PORTS = "/sys/class/virtio-ports"

# The driver moves one buffer of these sizes per read or write, but many per readv or writev.
_READ_BUFFER, _WRITE_BUFFER = 4096, 32768
_BUFFERS_PER_CALL = 32
_READS_PER_TURN = 16


def _find() -> str:
    """Return the port's device, which appears a moment after its driver loads."""
    while True:
        for port in os.listdir(_PORTS):
            name = f"{_PORTS}/{port}/name"
            with contextlib.suppress(FileNotFoundError), open(name, "rb") as file:
                if file.read() == _NAME:
                    return f"/dev/{port}"
        time.sleep(0.01)


class Port:
    def __init__(
        self, loop: Loop, outbox: deque[bytes], received: Callable[[bytes | memoryview], None]
    ) -> None:
        self._loop = loop
        self._outbox = outbox
        self._received = received
        self._fd = os.open(_find(), os.O_RDWR | os.O_NONBLOCK)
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


def _split(view: memoryview, size: int) -> list[memoryview]:
    end = min(len(view), size * _BUFFERS_PER_CALL)
    return [view[start : start + size] for start in range(0, end, size)]

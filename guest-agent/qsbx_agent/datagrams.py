"""UDP between two ends, carried as a connection's bytes: each datagram after its length.

The host reads and writes these as it does a TCP connection's, so they too outlast a sleep.
"""

from collections.abc import Callable

from .calls import Call

REFUSED = b"\xff\xff"  # In place of a length: the other end's port is closed.
LARGEST = 65527

_MAX_QUEUED = 128 << 10  # Beyond it, datagrams are lost, as from a socket whose buffer is full.


def frame(datagram: bytes | None) -> bytes:
    return REFUSED if datagram is None else len(datagram).to_bytes(2) + datagram


class Splitter:
    """Cuts a stream into datagrams, with None for each refusal. No I/O."""

    def __init__(self) -> None:
        self._unread = bytearray()

    def feed(self, data: bytes | bytearray | memoryview) -> list[bytes | None]:
        unread, found = self._unread, list[bytes | None]()
        unread += data
        while len(unread) >= 2:
            is_refusal = unread.startswith(REFUSED)
            if len(unread) < (end := 2 if is_refusal else 2 + int.from_bytes(unread[:2])):
                break
            found.append(None if is_refusal else bytes(unread[2:end]))
            del unread[:end]
        return found


class Datagrams:
    """It has the calls of a `sockets.Connection`. `deliver` gets what the host sends."""

    def __init__(
        self, deliver: Callable[[bytes | None], None], closed: Callable[[], object]
    ) -> None:
        self._deliver = deliver
        self._closed = closed
        self._splitter = Splitter()
        self._queued = bytearray()
        self._chunk = b""  # The last read, until the host asks for the next.
        self._chunk_at = self._written = 0
        self._reader: Call | None = None

    def add(self, datagram: bytes | None) -> None:
        if len(self._queued) < _MAX_QUEUED:
            self._queued += frame(datagram)
            self._answer()

    def read(self, call: Call, offset: int) -> None:
        if self._reader is not None:
            self._reader.drop()
        if offset != self._chunk_at:
            self._chunk, self._chunk_at = b"", offset
        self._reader = call
        call.park(self._forget_reader)
        self._answer()

    def write(self, call: Call, offset: int, data: bytes | memoryview, eof: bool) -> None:
        new = data[max(0, self._written - offset) :]
        self._written += len(new)
        for datagram in self._splitter.feed(new):
            self._deliver(datagram)
        call.reply({"broken": False})

    def close(self, *, reset: bool, refusal: str | None = None) -> None:
        if refusal not in (None, "later"):
            self._deliver(None)
        if self._reader is not None:
            self._reader.reply({"data": b"", "broken": True})
        self._closed()

    def _forget_reader(self) -> None:
        self._reader = None

    def _answer(self) -> None:
        if self._reader is not None and (self._chunk or self._queued):
            if not self._chunk:
                self._chunk, self._queued = bytes(self._queued), bytearray()
            call, self._reader = self._reader, None
            call.reply({"data": self._chunk, "broken": False})

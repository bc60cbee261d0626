"""One session's raw bytes on the bulk port, with no I/O. See docs/protocol.md.

The port carries only the data that messages have announced, in their order. It may still hold
bytes of an earlier session, so each direction starts with a mark that is this session's own.
"""

from collections import deque
from collections.abc import Callable

Allocate = Callable[[int], memoryview]

_SEEK_SIZE = 64 << 10
_MARK_SIZE = 4096  # A whole buffer of the guest's driver, so that what follows starts another.


def plain_buffer(size: int) -> memoryview:
    return memoryview(bytearray(size))


class Lane:
    """Its user sends from the left of `outbox`, and receives into `space` and calls `filled`.

    Attributes:
        is_open: Whether the other end's mark has come.
        discarded: How many bytes came before that.
    """

    def __init__(self, session: str, allocate: Allocate = plain_buffer) -> None:
        self._mark = session.encode().rjust(_MARK_SIZE, b"\0")
        self._allocate = allocate
        self._expected: deque[tuple[int, Callable[[memoryview], None]]] = deque()
        self._buffer: memoryview | None = None
        self._have = 0
        self._early = b""  # Came while the mark was being looked for.
        self.outbox: deque[bytes | memoryview] = deque()
        self.is_used = self.is_open = False
        self.discarded = 0

    @property
    def expecting(self) -> int:
        return len(self._expected)

    def send(self, data: bytes | memoryview) -> None:
        self._use()
        self.outbox.append(data)

    def expect(self, size: int, then: Callable[[memoryview], None]) -> None:
        """Give the next `size` bytes, once all have come, to `then`."""
        self._use()
        self._expected.append((size, then))

    def space(self) -> memoryview | None:
        """Return where the next bytes go, or None if none is wanted yet."""
        if self.is_used and not self.is_open:
            self._buffer = self._buffer or plain_buffer(_SEEK_SIZE)
            return self._buffer
        while self._expected:
            self._buffer = self._buffer or self._allocate(self._expected[0][0])
            space = self._buffer[self._have :]
            if not self._early:
                return space
            count = min(len(space), len(self._early))
            space[:count], self._early = self._early[:count], self._early[count:]
            self.filled(count)
        return None

    def filled(self, count: int) -> None:
        assert self._buffer is not None
        if not self.is_open:
            seen = self._early + self._buffer[:count]
            _, mark, after = seen.partition(self._mark)
            self._early = after if mark else seen[-_MARK_SIZE:]
            self.discarded += len(seen) - len(mark) - len(self._early)
            self.is_open, self._buffer = bool(mark), None
            return
        self._have += count
        if self._have == len(self._buffer):
            data, self._buffer, self._have = self._buffer, None, 0
            self._expected.popleft()[1](data)

    def _use(self) -> None:
        if not self.is_used:
            self.is_used = True
            self.outbox.append(self._mark)

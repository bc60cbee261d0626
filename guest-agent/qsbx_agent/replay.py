"""A process's recent output, addressed by byte offset. No I/O."""

from collections import deque

MIN_CAPACITY = 16 << 10
MAX_CAPACITY = 4 << 20
_JOIN_BELOW = 32 << 10


class Budget:
    """Memory that all buffers share equally, beyond the minimum that each may have.

    Attributes:
        written: The bytes that all streams have ever carried.
    """

    def __init__(self, size: int) -> None:
        self._size = size
        self.written = 0
        self._large: set[Replay] = set()
        self.capacity = self._share()

    def update(self, buffer: "Replay", *, large: bool) -> None:
        if large == (buffer in self._large):
            return
        self._large ^= {buffer}
        self.capacity = self._share()
        if large:
            for other in self._large:
                other.trim()

    def _share(self) -> int:
        return max(MIN_CAPACITY, min(MAX_CAPACITY, self._size // max(1, len(self._large))))


class Replay:
    """Keeps the newest bytes of a stream, and all that an attached reader has yet to acknowledge.

    Attributes:
        start: The offset of the oldest byte kept.
        end: The offset after the newest byte.
        readers: For each attached reader, the offset that it has acknowledged.
    """

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._pieces: deque[bytes] = deque()  # One buffer would be copied whole as it slid along.
        self._first_at = self.start = self.end = 0
        self.readers: dict[str, int] = {}

    @property
    def room(self) -> int:
        """How many more bytes fit before the slowest reader must catch up."""
        return self._budget.capacity - (self.end - self._acknowledged())

    def append(self, data: bytes) -> None:
        if self._pieces and len(self._pieces[-1]) + len(data) < _JOIN_BELOW:
            self._pieces[-1] += data
        else:
            self._pieces.append(data)
        self.end += len(data)
        if self.end - self.start > MIN_CAPACITY:
            self._budget.update(self, large=True)
            self.trim()

    def read(self, offset: int, limit: int) -> tuple[int, bytes]:
        """Return data from `offset`, or from the nearest offset kept, with where it starts."""
        offset = min(max(offset, self.start), self.end)
        parts, at = list[bytes | memoryview](), self.end
        for piece in reversed(self._pieces):
            if at <= offset:
                break
            at -= len(piece)
            if at >= offset and at + len(piece) <= offset + limit:
                parts.append(piece)
            elif at < offset + limit:
                parts.append(memoryview(piece)[max(0, offset - at) : offset + limit - at])
        return offset, b"".join(reversed(parts))

    def acknowledge(self, reader: str, offset: int) -> None:
        """Attach `reader` if need be, and note that it has all before `offset`."""
        self.readers[reader] = max(offset, self.start)
        self.trim()

    def trim(self) -> None:
        keep_from = min(self._acknowledged(), self.end - self._budget.capacity)
        if keep_from > self.start:
            self.start, pieces = keep_from, self._pieces
            while pieces and self._first_at + len(pieces[0]) <= keep_from:
                self._first_at += len(pieces.popleft())
            if (unwanted := keep_from - self._first_at) > self._budget.capacity // 4:
                pieces[0], self._first_at = pieces[0][unwanted:], keep_from

    def clear(self) -> None:
        self._pieces.clear()
        self._first_at = self.start = self.end
        self.readers.clear()
        self._budget.update(self, large=False)

    def _acknowledged(self) -> int:
        return min([self.end, *self.readers.values()])

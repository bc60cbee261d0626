"""A process's recent output, addressed by byte offset. No I/O."""

MIN_CAPACITY = 16 << 10
MAX_CAPACITY = 4 << 20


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
        self._data = bytearray()
        self.start = self.end = 0
        self.readers: dict[str, int] = {}

    @property
    def room(self) -> int:
        """How many more bytes fit before the slowest reader must catch up."""
        return self._budget.capacity - (self.end - self._acknowledged())

    def append(self, data: bytes) -> None:
        self._data += data
        self.end += len(data)
        if len(self._data) > MIN_CAPACITY:
            self._budget.update(self, large=True)
            self.trim()

    def read(self, offset: int, limit: int) -> tuple[int, bytes]:
        """Return data from `offset`, or from the nearest offset kept, with where it starts."""
        offset = min(max(offset, self.start), self.end)
        with memoryview(self._data) as view:
            return offset, bytes(view[offset - self.start : offset - self.start + limit])

    def acknowledge(self, reader: str, offset: int) -> None:
        """Attach `reader` if need be, and note that it has all before `offset`."""
        self.readers[reader] = max(offset, self.start)
        self.trim()

    def trim(self) -> None:
        keep_from = min(self._acknowledged(), self.end - self._budget.capacity)
        if keep_from > self.start:
            del self._data[: keep_from - self.start]
            self.start = keep_from

    def clear(self) -> None:
        self._data = bytearray()
        self.start = self.end
        self.readers.clear()
        self._budget.update(self, large=False)

    def _acknowledged(self) -> int:
        return min([self.end, *self.readers.values()])

"""A client's end of ZeroMQ's wire protocol, version 3.0 with no security. No I/O.

This much lets the agent talk to a Jupyter kernel with nothing between them, in any image.
"""

from collections.abc import Sequence

MAX_MESSAGE = 32 << 20
_GREETING = (b"\xff" + bytes(8) + b"\x7f\x03\x00NULL").ljust(64, b"\0")
_MORE, _LONG, _COMMAND = 1, 2, 4
_FRAME_COST = 64


def _frame(flags: int, body: bytes) -> bytes:
    size = len(body).to_bytes(8 if len(body) > 255 else 1)
    return bytes([flags | _LONG * (len(size) == 8)]) + size + body


def encode(parts: Sequence[bytes]) -> bytes:
    return b"".join(_frame(_MORE, part) for part in parts[:-1]) + _frame(0, parts[-1])


def opening(kind: bytes) -> bytes:
    """Return what a socket of some kind sends first. It sends no more until its peer is ready."""
    ready = b"\x05READY\x0bSocket-Type" + len(kind).to_bytes(4) + kind
    return _GREETING + _frame(_COMMAND, ready)


class Decoder:
    def __init__(self) -> None:
        self.is_ready = False
        self._unread = bytearray()
        self._to_skip = len(_GREETING)
        self._parts: list[bytes] = []
        self._size = 0

    def feed(self, data: bytes) -> list[tuple[list[bytes], bool]]:
        """Return each message's parts, and whether it is whole: a large one loses its last."""
        unread, messages = self._unread, list[tuple[list[bytes], bool]]()
        unread += data
        while True:
            skipped = min(self._to_skip, len(unread))
            del unread[:skipped]
            self._to_skip -= skipped
            if not unread or len(unread) < (start := 9 if unread[0] & _LONG else 2):
                return messages
            flags, size = unread[0], int.from_bytes(unread[1:start])
            if self._size + size + _FRAME_COST <= MAX_MESSAGE:
                if len(unread) < start + size:
                    return messages
                self._parts.append(bytes(memoryview(unread)[start : start + size]))
            self._to_skip = start + size
            self._size += size + _FRAME_COST
            if flags & _COMMAND:
                self.is_ready = True
            elif flags & _MORE:
                continue
            else:
                messages.append((self._parts, self._size <= MAX_MESSAGE))
            self._parts, self._size = [], 0

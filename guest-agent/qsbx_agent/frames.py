"""Frames on a byte stream that can be cut at any point.

A frame is MARK, a four-byte length, and that many bytes: a payload and its CRC-32, escaped so that
MARK never occurs in them. So a reader resynchronises at the next MARK, whatever came before.
"""

import zlib

MAX_PAYLOAD = 2 << 20  # Room for the largest command, or a chunk of each output stream.

# No byte repeats, so two occurrences never overlap. The first byte is not in UTF-8 or msgpack.
_PREFIX = b"\xc1\xf5\xfe\xc0\xfa\xf7\xff\xf8"
_ESCAPED = _PREFIX + b"\x00"
MARK = _PREFIX + b"\x01"
_HEADER = len(MARK) + 4
_MAX_BODY = (MAX_PAYLOAD + 4) * len(_ESCAPED) // len(_PREFIX)


def encode(payload: bytes) -> bytes:
    """Frame a payload, which must not start with a byte above 0xBF; no msgpack array does."""
    if len(payload) > MAX_PAYLOAD:
        raise ValueError(f"a message of {len(payload)} bytes exceeds the limit of {MAX_PAYLOAD}")
    body = (payload + zlib.crc32(payload).to_bytes(4)).replace(_PREFIX, _ESCAPED)
    return MARK + len(body).to_bytes(4) + body


class Decoder:
    """Holds at most one frame's worth of bytes between calls, and counts those `discarded`."""

    def __init__(self) -> None:
        self.discarded = 0
        self._buffer = bytearray()
        self._searched = 0

    def feed(self, data: bytes | memoryview) -> list[bytes | None]:
        """Return the payloads that `data` completes, with None wherever bytes were discarded."""
        buffer = self._buffer
        buffer += data
        found: list[bytes | None] = []
        while len(buffer) >= _HEADER:
            length = int.from_bytes(buffer[len(MARK) : _HEADER])
            end = _HEADER + length
            # Looking for a mark first keeps false headers from having the same bytes summed again.
            if (
                buffer.startswith(MARK)
                and 4 <= length <= _MAX_BODY
                and buffer.find(MARK, max(1, self._searched), end) < 0
            ):
                if len(buffer) < end:
                    self._searched = len(buffer) - len(MARK)
                    break
                if (payload := self._payload(end)) is not None:
                    found.append(payload)
                    self._drop(end)
                    continue
            found.append(None)
            start = buffer.find(MARK, 1)
            count = start if start > 0 else len(buffer) - len(MARK) + 1
            self.discarded += count
            self._drop(count)
        return found

    def _payload(self, end: int) -> bytes | None:
        with memoryview(self._buffer) as view:
            body = bytes(view[_HEADER:end]).replace(_ESCAPED, _PREFIX)
        payload = body[:-4]
        return payload if zlib.crc32(payload).to_bytes(4) == body[-4:] else None

    def _drop(self, count: int) -> None:
        del self._buffer[:count]
        self._searched = 0

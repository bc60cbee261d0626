"""One cell, and the output that it keeps for the host."""

import json
import os
import re

from .calls import Call
from .jupyter import Message
from .loop import Timer
from .wire import CHUNK

MAX_UNREAD = 32 << 20  # A kernel does not wait for its reader, so output beyond this is dropped.
_ERROR = b'{"ename":"Error","evalue":"its text is left out, with other output","traceback":[]}'
_COUNT = re.compile(rb'"execution_count": ?[0-9]{1,15}')
_REQUEST = (
    b'{"code":%s,"silent":false,"store_history":true,"user_expressions":{},'
    b'"allow_stdin":false,"stop_on_error":false}'
)


class Cell:
    """Its output is a line for each message, with the type and the content, read by offset."""

    def __init__(self, id: str, code: str, eager: bool) -> None:
        self.id = id
        self.request = _REQUEST % json.dumps(code).encode()
        self.message_id = os.urandom(8).hex().encode()
        self.timer: Timer | None = None
        self.has_begun = self.is_stopping = self.is_over = self.timed_out = False
        self._worth_sending = 1 if eager else CHUNK
        self._unread, self._offset = bytearray(), 0
        self._is_wanted, self._is_truncated, self._has_failed = True, False, False
        self._death: object = None
        self._waiting: set[Call] = set()

    def begin(self, message: Message) -> None:
        """Pass on the cell's number, but not the code that the kernel repeats with it."""
        self.has_begun = True
        if self._is_wanted and (found := _COUNT.search(message.content or b"")):
            self._unread += b"execute_input {%s}\n" % found[0]  # It goes with what comes next.

    def add(self, message: Message) -> None:
        content = message.content
        if content is None or len(self._unread) + len(content) > MAX_UNREAD:
            self._is_truncated = True
            if message.type != b"error" or self._has_failed:
                return
            content, self._has_failed = _ERROR, True  # Or the cell would seem to have gone well.
        if self._is_wanted:
            self._unread += b"%s %s\n" % (message.type, content.replace(b"\n", b" "))
            self._answer()

    def end(self, death: object = None, *, is_truncated: bool = False) -> None:
        self.is_over, self._death, self.request = True, death, b""
        self._is_truncated |= is_truncated
        if self.timer is not None:
            self.timer.cancel()
        self._answer()

    def discard(self) -> None:
        self._is_wanted = False
        self._unread.clear()

    def poll(self, call: Call, offset: int) -> None:
        del self._unread[: max(0, offset - self._offset)]
        self._offset = max(self._offset, offset)
        self._waiting.add(call)
        call.park(lambda: self._waiting.discard(call))
        self._answer()

    def _answer(self) -> None:
        while self._waiting and (self.is_over or len(self._unread) >= self._worth_sending):
            self._waiting.pop().reply(
                {
                    "data": bytes(self._unread[:CHUNK]),
                    "last": self.is_over and len(self._unread) <= CHUNK,
                    "timed_out": self.timed_out,
                    "truncated": self._is_truncated,
                    "death": self._death,
                }
            )

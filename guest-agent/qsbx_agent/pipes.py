"""The agent's ends of a process's standard streams."""

import contextlib
import errno
import fcntl
import os
import struct
import termios
from collections import deque

from . import buffers
from .calls import Call, Refusal
from .loop import READ, WRITE, Callback, Loop, Timer
from .replay import Budget, Replay
from .wire import CHUNK, STDIN_CHUNK

_READ_SIZE = 64 << 10
_MAX_READERS = 64
_MAX_QUEUED_WRITES = 16
_CTRL_D = b"\x04"

# Whoever spawns a process needs a moment to start reading. So an unread stream that fills up
# waits this long, once, before it starts to overwrite.
_FIRST_READER_SECONDS = 2.0
_EXPECTED = ""

# Programs write a few KiB at a time, and a turn of the loop for each would cost more than the
# program does. So a stream that has carried much gets a larger pipe, and a moment to fill it.
_BUSY_AFTER = 64 << 10
_GATHER_SECONDS = 0.004


class Output:
    """Moves a pipe's bytes into a replay buffer, pausing while an attached reader lags."""

    def __init__(self, loop: Loop, budget: Budget, changed: Callback, reader: str | None) -> None:
        self._loop = loop
        self._budget = budget
        self._changed = changed
        self._fd: int | None = None
        self._grace: Timer | None = None
        self._carried = 0
        self._busy = self._gathering = False
        self.buffer = Replay(budget)
        self.buffer.acknowledge(reader or _EXPECTED, 0)
        self.ended = False

    def open(self, fd: int | None) -> None:
        self._fd = fd
        if fd is None:
            self.ended = True
        else:
            os.set_blocking(fd, False)
            self._adjust()

    def acknowledge(self, reader: str, offset: int) -> None:
        readers = self.buffer.readers
        if reader not in readers and len(readers) >= _MAX_READERS:
            raise Refusal("capacity", f"a stream takes at most {_MAX_READERS} readers")
        self.buffer.acknowledge(reader, offset)
        readers.pop(_EXPECTED, None)
        self._adjust()

    def detach(self, reader: str) -> None:
        if self.buffer.readers.pop(reader, None) is not None:
            self.buffer.trim()
            self._adjust()

    def chunk(self, offset: int, limit: int) -> dict[str, object]:
        start, data = self.buffer.read(offset, limit)
        eof = self.ended and start + len(data) == self.buffer.end
        return {"offset": start, "data": data, "eof": eof}

    def cut(self) -> None:
        """End the stream with what has been written so far.

        Whoever still holds the pipe can go on writing to it, and that is discarded.
        """
        if self._fd is not None and not self.ended:
            (waiting,) = struct.unpack("i", fcntl.ioctl(self._fd, termios.FIONREAD, bytes(4)))
            if waiting:
                self.buffer.append(os.read(self._fd, waiting))
            else:
                self._close_if_unheld(self._fd)
        self.ended = True
        self._adjust()

    def _close_if_unheld(self, fd: int) -> None:
        # A FIFO whose writer never came reports no hang-up.
        with contextlib.suppress(OSError):
            if not os.read(fd, 1):
                self._loop.close(fd)
                self._fd = None

    def _adjust(self) -> None:
        if self._fd is None or self._gathering:
            return
        if self.ended or self.buffer.room > 0:
            self._loop.watch(self._fd, READ, self._read)
            return
        self._loop.unwatch(self._fd)
        if self._grace is None and _EXPECTED in self.buffer.readers:
            self._grace = self._loop.later(_FIRST_READER_SECONDS, lambda: self.detach(_EXPECTED))

    def _read(self) -> None:
        if self._fd is None:
            return
        try:
            data = os.read(self._fd, max(_READ_SIZE, min(CHUNK, self.buffer.room)))
        except BlockingIOError:
            return
        except OSError:  # A terminal says EIO where a pipe would say EOF.
            data = b""
        if not data:
            self._loop.close(self._fd)
            self._fd, self.ended = None, True
        else:
            self._budget.written += len(data)
            self._pace(self._fd, len(data))
            if not self.ended:
                self.buffer.append(data)
                self._adjust()
        self._changed()

    def _pace(self, fd: int, size: int) -> None:
        if self._carried < _BUSY_AFTER <= self._carried + size:
            with contextlib.suppress(OSError):  # A terminal's buffer cannot grow.
                fcntl.fcntl(fd, fcntl.F_SETPIPE_SZ, CHUNK)
                self._busy = True
        self._carried += size
        if self._busy and size < _READ_SIZE:
            self._gathering = True
            self._loop.unwatch(fd)
            self._loop.later(_GATHER_SECONDS, self._stop_gathering)

    def _stop_gathering(self) -> None:
        self._gathering = False
        self._adjust()


class Input:
    """Writes to a process. A write is answered once the pipe has taken all of it."""

    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._fd: int | None = None
        self._queue: deque[tuple[memoryview, bool, Call | None]] = deque()
        self._closed = False
        self._room = self._carried = 0
        self._terminal = self._mid_line = False

    def open(self, fd: int | None, *, terminal: bool = False) -> None:
        self._fd, self._terminal = fd, terminal
        if fd is None:
            self.close()
        else:
            os.set_blocking(fd, False)
            self._write()

    def send(self, data: bytes | memoryview, eof: bool, call: Call | None) -> None:
        if len(self._queue) >= _MAX_QUEUED_WRITES + eof:
            raise Refusal("capacity", "too many writes are waiting for the process to read")
        if data:
            self._mid_line = data[-1] not in b"\n\r" + _CTRL_D
            self._make_room(len(data))
        if eof and self._terminal:
            # A terminal cannot be half closed. Within a line, the first Ctrl-D only ends the line.
            data, eof = bytes(data) + _CTRL_D * (1 + self._mid_line), False
        self._queue.append((memoryview(data), eof, call))
        if self._closed:
            self.close()
        else:
            self._write()

    def resize(self, rows: int, columns: int) -> None:
        if not self._terminal:
            raise Refusal("invalid", "the process has no terminal")
        if self._fd is not None:
            set_size(self._fd, rows, columns)

    def close(self) -> None:
        if self._fd is not None:
            self._loop.close(self._fd)
        self._fd, self._closed = None, True
        self._make_room(0)
        while self._queue:
            data, _, call = self._queue.popleft()
            if call is not None:
                call.reply({"broken": len(data) > 0})

    def _make_room(self, size: int) -> None:
        self._carried += size
        is_read = (
            self._carried > 3 * STDIN_CHUNK and self._fd is not None
        )  # More than a pipe holds.
        busy = is_read and size >= STDIN_CHUNK and not self._terminal
        before, self._room = self._room, buffers.room_for(self, busy=busy)
        if self._room > before and self._fd is not None:
            with contextlib.suppress(OSError):
                fcntl.fcntl(self._fd, fcntl.F_SETPIPE_SZ, self._room)

    def _write(self) -> None:
        while self._queue and self._fd is not None:
            data, eof, call = self._queue[0]
            try:
                data = data[os.write(self._fd, data) :]
            except OSError as error:
                if error.errno != errno.EAGAIN:
                    return self.close()
            if data:
                self._queue[0] = (data, eof, call)
                return self._loop.watch(self._fd, WRITE, self._write)
            self._queue.popleft()
            self._loop.unwatch(self._fd)
            if call is not None:
                call.reply({"broken": False, "room": self._room})
            if eof:
                self.close()
        return None


def set_size(fd: int, rows: int, columns: int) -> None:
    fcntl.ioctl(fd, termios.TIOCSWINSZ, struct.pack("HHHH", rows, columns, 0, 0))

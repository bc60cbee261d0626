"""One TCP connection in the guest, which the host reads and writes by byte offset.

Reads and writes are safe to repeat, so a connection outlasts a sleep or a lost message.
"""

import fcntl
import socket
import struct
import termios

from . import buffers
from .calls import Call
from .loop import EDGE, READ, WRITE, Loop, Timer
from .wire import CHUNK, SOCKET_CHUNK

_SO_SNDBUFFORCE = 32
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)

# The agent goes before any program, so it would take each packet as it came, and leave the sender
# no time. So after so many large reads with no reply between, a read waits a moment for more.
_ONE_WAY_READS = 2
_GATHER_SECONDS = 0.008


def abort(sock: socket.socket) -> None:
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
    sock.close()


class Connection:
    """Reads only when asked, so the kernel's buffers push back on the guest's program."""

    def __init__(self, loop: Loop, sock: socket.socket) -> None:
        self._loop = loop
        self._socket = sock
        self._chunk: bytes | memoryview = b""  # The last read, until the host asks for the next.
        self._chunk_at = self._written = self._room = self._next_read = 0
        self._large_reads = 0
        self._gathering: Timer | None = None
        self._broken = False
        self._reader: Call | None = None
        self._writer: tuple[Call, memoryview, bool] | None = None
        sock.setblocking(False)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        loop.watch(sock.fileno(), READ | WRITE | EDGE, self._ready)

    def read(self, call: Call, offset: int) -> None:
        if self._reader is not None:
            self._reader.drop()
        if self._chunk and offset == self._chunk_at:
            return call.reply({"data": self._chunk, "broken": False})
        self._next_read = buffers.room_for((self, READ), busy=len(self._chunk) >= SOCKET_CHUNK // 4)
        self._large_reads = self._large_reads + 1 if self._next_read else 0
        self._chunk, self._chunk_at, self._reader = b"", offset, call
        call.park(self._forget_reader)
        if self._large_reads >= _ONE_WAY_READS and self._unread() < CHUNK:
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, CHUNK)
            self._gathering = self._gathering or self._loop.later(_GATHER_SECONDS, self._read)
            return None
        return self._read()

    def write(self, call: Call, offset: int, data: bytes | memoryview, eof: bool) -> None:
        """Answer once the socket has taken `data`, less any that it took before."""
        if self._writer is not None:
            self._writer[0].drop()
        self._large_reads = 0
        self._writer = (call, memoryview(data)[max(0, self._written - offset) :], eof)
        room = buffers.room_for((self, WRITE), busy=len(data) >= SOCKET_CHUNK // 4)
        if room > self._room:  # So that one call takes a whole chunk.
            self._socket.setsockopt(socket.SOL_SOCKET, _SO_SNDBUFFORCE, room)
        self._room = room
        call.park(self._forget_writer)
        self._write()

    def close(self, *, reset: bool, refusal: str | None = None) -> None:
        self._stop_gathering()
        self._loop.unwatch(self._socket.fileno())
        if reset:
            abort(self._socket)
        self._socket.close()
        self._broken = True
        self._ready()
        for direction in (READ, WRITE):
            buffers.room_for((self, direction), busy=False)

    def _forget_reader(self) -> None:
        self._reader = None

    def _forget_writer(self) -> None:
        self._writer = None

    def _ready(self) -> None:
        self._read()
        self._write()

    def _unread(self) -> int:
        return int(struct.unpack("i", fcntl.ioctl(self._socket, termios.FIONREAD, bytes(4)))[0])

    def _stop_gathering(self) -> None:
        if self._gathering is not None:
            self._gathering.cancel()
            self._gathering = None
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, 1)

    def _read(self) -> None:
        self._stop_gathering()
        if (call := self._reader) is None:
            return
        try:
            if self._next_read:
                self._chunk = self._gather(buffers.take(self._next_read))
            else:
                self._chunk = self._socket.recv(SOCKET_CHUNK)
        except BlockingIOError:
            return
        except OSError:
            self._broken = True
        self._reader = None
        call.reply({"data": self._chunk, "broken": self._broken and not self._chunk})

    def _gather(self, space: memoryview) -> memoryview:
        """Each read lets the sender's kernel pass on more of what it holds."""
        have = count = self._socket.recv_into(space)
        try:
            while count and have < len(space):
                have += (count := self._socket.recv_into(space[have:]))
        except BlockingIOError:
            pass
        except OSError:  # The kernel reports a reset only once.
            self._broken = True
        return space[:have]

    def _write(self) -> None:
        if self._writer is None:
            return
        call, data, eof = self._writer
        broken = False
        try:
            while data:
                count = self._socket.send(data)
                self._written += count
                data = data[count:]
            if eof:
                self._socket.shutdown(socket.SHUT_WR)
        except BlockingIOError:
            self._writer = (call, data, eof)
            return
        except OSError as error:
            broken = bool(data)
            # The kernel reports a reset only once, and the reader must hear of it too.
            self._broken |= isinstance(error, ConnectionResetError)
        self._writer = None
        call.reply({"broken": broken, "room": self._room})

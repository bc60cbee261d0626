"""One TCP connection in the guest, which the host reads and writes by byte offset.

Reads and writes are safe to repeat, so a connection outlasts a sleep or a lost message.
"""

import socket
import struct

from .calls import Call
from .loop import EDGE, READ, WRITE, Loop

CHUNK = 128 << 10  # Each connection can hold this much of the agent's memory in each direction.
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)


def abort(sock: socket.socket) -> None:
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
    sock.close()


class Connection:
    """Reads only when asked, so the kernel's buffers push back on the guest's program."""

    def __init__(self, loop: Loop, sock: socket.socket) -> None:
        self._loop = loop
        self._socket = sock
        self._chunk = b""  # The last one read, until the host asks for what follows it.
        self._chunk_at = self._written = 0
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
        self._chunk, self._chunk_at, self._reader = b"", offset, call
        call.park(self._forget_reader)
        return self._read()

    def write(self, call: Call, offset: int, data: bytes, eof: bool) -> None:
        """Answer once the socket has taken `data`, less any that it took before."""
        if self._writer is not None:
            self._writer[0].drop()
        self._writer = (call, memoryview(data)[max(0, self._written - offset) :], eof)
        call.park(self._forget_writer)
        self._write()

    def close(self, *, reset: bool) -> None:
        self._loop.unwatch(self._socket.fileno())
        if reset:
            abort(self._socket)
        self._socket.close()
        self._broken = True
        self._ready()

    def _forget_reader(self) -> None:
        self._reader = None

    def _forget_writer(self) -> None:
        self._writer = None

    def _ready(self) -> None:
        self._read()
        self._write()

    def _read(self) -> None:
        if (call := self._reader) is None:
            return
        try:
            self._chunk = self._socket.recv(CHUNK)
        except BlockingIOError:
            return
        except OSError:
            self._broken = True
        self._reader = None
        call.reply({"data": self._chunk, "broken": self._broken and not self._chunk})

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
        call.reply({"broken": broken})

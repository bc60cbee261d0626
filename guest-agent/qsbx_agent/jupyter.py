"""One connection to a Jupyter kernel's socket, in the messages of its protocol."""

import re
import socket
import time
from collections.abc import Callable
from typing import NamedTuple

from . import zmtp
from .loop import READ, Loop

_DELIMITER = b"<IDS|MSG>"
_HEADER = (
    b'{"msg_id":"%s","msg_type":"%s","date":"%s","session":"qsbx","username":"","version":"5.3"}'
)
_TYPE = re.compile(rb'"msg_type"\s*:\s*"(\w+)"')
_ID = re.compile(rb'"msg_id"\s*:\s*"([^"]*)"')
_SEND_AGAIN_SECONDS = 0.002


class Message(NamedTuple):
    """`content` is JSON, which the agent leaves to the host. It is None if it was too large."""

    type: bytes
    parent: bytes
    content: bytes | None


class Connection:
    def __init__(
        self,
        loop: Loop,
        sock: socket.socket,
        kind: bytes,
        receive: Callable[[Message], None],
        on_end: Callable[[], None],
    ) -> None:
        self._loop = loop
        self._socket = sock
        self._receive = receive
        self._on_end = on_end
        self._decoder = zmtp.Decoder()
        self._unsent = bytearray(zmtp.encode([b"\x01"]) if kind == b"SUB" else b"")  # Subscribe.
        self._fd: int | None = sock.fileno()
        sock.sendall(zmtp.opening(kind))
        loop.watch(self._fd, READ, self.read)

    def close(self) -> None:
        if self._fd is not None:
            self._loop.unwatch(self._fd)
            self._socket.close()
            self._fd = None

    def send(self, type: bytes, id: bytes, content: bytes = b"{}") -> None:
        header = _HEADER % (id, type, time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()).encode())
        self._unsent += zmtp.encode([_DELIMITER, b"", header, b"{}", b"{}", content])
        self._flush()

    def read(self) -> bool:
        """Pass on what has come, and return whether there was anything."""
        try:
            data = self._socket.recv(256 << 10)
        except BlockingIOError:
            return False
        except OSError:
            data = b""
        if not data:
            self.close()
            self._on_end()
        was_ready = self._decoder.is_ready
        for parts, is_whole in self._decoder.feed(data):
            fields = parts[parts.index(_DELIMITER) + 2 :] if _DELIMITER in parts else []
            if len(fields) >= 2 and (type := _TYPE.search(fields[0])):
                parent = _ID.search(fields[1])
                content = fields[3] if is_whole and len(fields) > 3 else None
                self._receive(Message(type[1], parent[1] if parent else b"", content))
        if not was_ready:
            self._flush()
        return bool(data)

    def _flush(self) -> None:
        if self._unsent and self._decoder.is_ready and self._fd is not None:
            try:
                del self._unsent[: self._socket.send(self._unsent)]
            except BlockingIOError:
                pass
            except OSError:
                self._unsent.clear()
            if self._unsent:
                self._loop.later(_SEND_AGAIN_SECONDS, self._flush)

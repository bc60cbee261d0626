"""A WebSocket to a server, for one call at a time, with no trio."""

import os
import select
import socket
import time
from collections.abc import Sequence
from typing import Any

import msgpack
import wsproto
from wsproto import events

from .. import _notices
from .._model import packed
from .._model.address import Endpoint

PATIENCE_SECONDS = 1.0  # Only the ordinary client notices a silent server, or a coming migration.
_MAX_RECEIVED = 1 << 20  # It is also the one that is made for bulk.
_LEAVE_SECONDS = 1.0


class Unusual(Exception):
    """Something has happened that only the ordinary client deals with."""


# All that a Connection raises. A ValueError is for a message that is not msgpack.
FAILURES = (Unusual, OSError, ValueError, wsproto.utilities.ProtocolError)


class Connection:
    """Its waits share one deadline, and raise Unusual at that or when one of `alarms` is readable.

    Attributes:
        calls: How many it has sent, which is the number of the last.
    """

    def __init__(self, sock: socket.socket, alarms: Sequence[int]) -> None:
        self.alarms = list(alarms)
        self.calls = 0
        self._socket = sock
        self._protocol = wsproto.WSConnection(wsproto.ConnectionType.CLIENT)
        self._deadline = time.monotonic() + PATIENCE_SECONDS
        self._received = 0

    def open(self, endpoint: Endpoint, token: str, client: str) -> None:
        self._socket.settimeout(PATIENCE_SECONDS)
        if endpoint.scheme == "unix":
            folder = os.open(os.path.dirname(endpoint.host), os.O_PATH)
            try:  # The whole path may be too long for an address.
                self._socket.connect(f"/proc/self/fd/{folder}/{os.path.basename(endpoint.host)}")
            finally:
                os.close(folder)
        else:
            self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            self._socket.connect((endpoint.host, endpoint.port))
        host = "qsbx" if endpoint.scheme == "unix" else endpoint.authority
        headers = [(b"Authorization", f"Bearer {token}".encode())] if token else []
        self._socket.sendall(self._protocol.send(events.Request(host, "/", extra_headers=headers)))
        if not isinstance(self._next_event(), events.AcceptConnection):
            raise Unusual
        self._send("hello", 1, {"client": client, "warnings": True})
        match self._receive():
            case ["welcome", *_]:
                return
        raise Unusual

    def post(self, op: str, args: dict[str, Any]) -> None:
        """Send a call, and leave its reply unread."""
        self.calls += 1
        self._send("call", self.calls, op, args)

    def call(self, op: str, args: dict[str, Any]) -> Any:
        self.post(op, args)
        match self._receive():
            case ["result", self.calls, value]:
                return value
            case ["result", self.calls, value, [*warnings]]:
                from .._remote.messages import load_warning

                for warning in warnings:
                    _notices.warn(load_warning(warning))
                return value
        raise Unusual

    def leave(self) -> None:
        """End the session, and wait a moment for the server to hang up."""
        self._socket.settimeout(_LEAVE_SECONDS)
        self._send("bye")
        deadline = time.monotonic() + _LEAVE_SECONDS
        while self._socket.recv(1 << 16) and time.monotonic() < deadline:
            pass

    def wait(self, fd: int, event: int) -> None:
        poll = select.poll()
        poll.register(fd, event)
        for alarm in self.alarms:
            poll.register(alarm, select.POLLIN)
        left = self._deadline - time.monotonic()
        if left <= 0 or poll.poll(left * 1000) != [(fd, event)]:
            raise Unusual

    def _send(self, *message: object) -> None:
        data = msgpack.packb(message, unicode_errors="surrogateescape")
        self._socket.sendall(self._protocol.send(events.BytesMessage(data)))

    def _receive(self) -> Any:
        data = b""
        while isinstance(event := self._next_event(), events.BytesMessage):
            data += event.data
            if event.message_finished:
                return packed.from_peer(data)
        raise Unusual

    def _next_event(self) -> events.Event:
        while (event := next(self._protocol.events(), None)) is None:
            self.wait(self._socket.fileno(), select.POLLIN)
            data = self._socket.recv(1 << 18)
            self._received += len(data)
            if not data or self._received > _MAX_RECEIVED:
                raise Unusual
            self._protocol.receive_data(data)
        return event

"""A program's `connect`, held until the host has reached its destination or failed to."""

import socket
import time
from collections.abc import Callable

from . import sockets
from .calls import Call
from .handshakes import Handshakes
from .loop import Loop, Timer
from .packets import Ends
from .sockets import Connection

# A program that still waits sends its first packet again, each time after twice as long.
_PATIENCE_SECONDS = 3.0


class Attempt:
    """It has the calls of a `sockets.Connection`. The host's first read or write admits it.

    `ended` is called once its packets need no more verdicts, with the connection if there is one.
    """

    def __init__(
        self,
        loop: Loop,
        handshakes: Handshakes,
        packet: int,
        ends: Ends,
        ended: Callable[[Connection | None], None],
    ) -> None:
        self.ends = ends
        self._loop = loop
        self._handshakes = handshakes
        self._ended = ended
        self._began = time.monotonic()
        self._packet: int | None = None
        self._timer: Timer | None = None
        self._waiting: dict[Call, Callable[[Connection], None] | None] = {}
        self._serve: Callable[[socket.socket], None] | None = None
        self._is_admitted = False
        self.hold(packet)

    def hold(self, packet: int) -> None:
        """Take its first packet, or a repeat of that."""
        if self._is_admitted:
            return self._handshakes.admit(packet)
        if self._packet is not None:
            self._handshakes.refuse(self._packet, None)
        self._packet = packet
        return self._give_up_after(time.monotonic() - self._began + _PATIENCE_SECONDS)

    def read(self, call: Call, offset: int) -> None:
        self._wait(call, lambda connection: connection.read(call, offset))
        self._admit()

    def write(self, call: Call, offset: int, data: bytes | memoryview, eof: bool) -> None:
        self._wait(call, lambda connection: connection.write(call, offset, data, eof))
        self._admit()

    def wait_for_end(self, call: Call) -> None:
        self._wait(call, None)

    def hand_to(self, serve: Callable[[socket.socket], None]) -> None:
        """Admit it for a server in the agent."""
        self._serve = serve
        self._admit()

    def accepted(self, sock: socket.socket) -> None:
        if not self._is_admitted:
            sockets.abort(sock)
        elif self._serve is None:
            self._end(Connection(self._loop, sock))
        else:
            self._serve(sock)
            self._end(None)

    def close(self, *, reset: bool, refusal: str | None = None) -> None:
        """With no `refusal`, its program's next packet makes a new attempt."""
        if self._packet is not None:
            self._handshakes.refuse(self._packet, refusal)
        self._end(None)

    def _wait(self, call: Call, then: Callable[[Connection], None] | None) -> None:
        self._waiting[call] = then
        call.park(lambda: self._waiting.pop(call, None))

    def _admit(self) -> None:
        if not self._is_admitted:
            self._handshakes.read()  # A repeat that came later would be taken for a new attempt.
            packet, self._packet, self._is_admitted = self._packet, None, True
            if packet is not None:
                self._handshakes.admit(packet)
            self._give_up_after(_PATIENCE_SECONDS)

    def _give_up_after(self, seconds: float) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._timer = self._loop.later(seconds, lambda: self.close(reset=True))

    def _end(self, connection: Connection | None) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._packet, waiting, self._waiting = None, self._waiting, {}
        self._ended(connection)
        for call, then in waiting.items():
            if then is None or connection is None:
                call.reply({"data": b"", "broken": connection is None})
            else:
                then(connection)

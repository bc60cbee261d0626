"""Moving the bytes of one session's lane, over a connection to the guest's bulk port."""

import contextlib
import socket
from collections.abc import Awaitable, Callable

import trio

from qsbx_agent.bulk import Lane

from .._tasks import open_nursery

Dial = Callable[[], Awaitable[socket.socket]]

_DIAL_AGAIN_SECONDS = 0.2
_SEND_BUFFER = 2 << 20  # Or as much as the kernel allows.


class Carrier:
    """It connects only when the lane is first used, which spares most wakes the guest's work."""

    def __init__(self, lane: Lane) -> None:
        self.lane = lane
        self._scope = trio.CancelScope()
        self._socket: trio.socket.SocketType | None = None
        self._changed = trio.Event()

    def nudge(self) -> None:
        """Say that the lane may have more to send or to expect."""
        self._changed.set()

    def close(self) -> None:
        self._scope.cancel()
        if self._socket is not None:
            self._socket.close()

    async def run(self, dial: Dial, received: Callable[[], None]) -> None:
        """Go on until `close`. If QEMU has gone, whoever watches the process says why."""
        with self._scope, contextlib.suppress(OSError, trio.ClosedResourceError):
            self._socket = trio.socket.from_stdlib_socket(await _in_the_end(dial))
            with self._socket as sock:
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER)
                async with open_nursery() as nursery:
                    nursery.start_soon(self._send, sock)
                    await self._receive(sock, received)
                    nursery.cancel_scope.cancel()

    async def _wait(self) -> None:
        if self._changed.is_set():
            self._changed = trio.Event()
        await self._changed.wait()

    async def _send(self, sock: trio.socket.SocketType) -> None:
        outbox = self.lane.outbox
        while True:
            if not outbox:
                await self._wait()
            elif rest := memoryview(outbox[0])[await sock.send(outbox[0]) :]:
                outbox[0] = rest
            else:
                outbox.popleft()

    async def _receive(self, sock: trio.socket.SocketType, received: Callable[[], None]) -> None:
        while not self._scope.cancel_called:
            space = self.lane.space()
            received()
            if space is None:
                await self._wait()
            elif count := await sock.recv_into(space):
                self.lane.filled(count)
            else:
                return


async def _in_the_end(dial: Dial) -> socket.socket:
    while True:
        with contextlib.suppress(OSError):  # As when this process has no descriptor to spare.
            return await dial()
        await trio.sleep(_DIAL_AGAIN_SECONDS)

"""A UDP socket as a stream, whose bytes carry datagrams as the agent's `datagrams` describes."""

import contextlib
import re

import trio

from qsbx_agent import datagrams

from .policy import Denied

IDLE_SECONDS = 60  # Then a flow ends, and its next datagram starts another from a new port.

# A long header, with version 1 or 2, a draft's, Google's or Meta's.
_QUIC = re.compile(
    rb"[\x80-\xff](?:\0\0\0\x01|\x6b\x33\x43\xcf|\xff\0\0|\x70\x9a\x50\xc4"
    rb"|[QT]0\d\d|\xfa\xce\xb0[\0-\x1f])"
)
_DTLS_RECORD = re.compile(rb".\xfe[\xfc-\xff]", re.DOTALL)


class DatagramStream(trio.abc.Stream):
    def __init__(self, sock: trio.socket.SocketType) -> None:
        self._socket = sock
        self._splitter = datagrams.Splitter()

    async def send_all(self, data: bytes | bytearray | memoryview) -> None:
        for datagram in self._splitter.feed(data):
            if datagram is not None:
                with contextlib.suppress(OSError):  # It is lost, as any datagram may be.
                    try:
                        await self._socket.send(datagram)
                    except ConnectionRefusedError:  # That was an earlier one's.
                        await self._socket.send(datagram)

    async def wait_send_all_might_not_block(self) -> None:
        await self._socket.wait_writable()

    async def receive_some(self, max_bytes: int | None = None) -> bytes:
        """Return all the datagrams that have come, each whole, even beyond `max_bytes`."""
        found = bytearray(await self._next())
        with trio.CancelScope(shield=True):
            while len(found) < (max_bytes or 0) and self._socket.is_readable():
                with trio.move_on_after(
                    0.001
                ):  # One with a bad checksum is readable, and not read.
                    found += await self._next()
        return bytes(found)

    async def aclose(self) -> None:
        self._socket.close()
        await trio.lowlevel.checkpoint()

    async def _next(self) -> bytes:
        try:
            return datagrams.frame(await self._socket.recv(datagrams.LARGEST))
        except OSError:
            return datagrams.frame(None)


class HandshakeFilter:
    """Refuses the handshakes that name a server where qsbx cannot check it. No I/O."""

    def __init__(self, host: str) -> None:
        self._host = host
        self._splitter = datagrams.Splitter()

    def feed(self, data: bytes) -> bytes:
        found = self._splitter.feed(data)
        for datagram in filter(None, found):
            if protocol := _handshake_in(datagram):
                raise Denied(
                    f"{protocol} cannot be held to the name {self._host}; allow the address"
                )
        return b"".join(map(datagrams.frame, found))


def _handshake_in(datagram: bytes) -> str | None:
    if _QUIC.match(datagram):
        return "QUIC"
    at = 0
    while _DTLS_RECORD.match(datagram, at):  # A server may skip a record, and take the next.
        if datagram[at] == 22 and datagram[at + 13 : at + 14] == b"\1":
            return "DTLS"
        at += 13 + int.from_bytes(datagram[at + 11 : at + 13])
    return None

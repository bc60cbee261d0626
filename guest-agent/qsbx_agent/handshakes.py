"""The kernel's queue of first packets, each of a TCP connection that waits for a verdict."""

import contextlib
import socket
import struct
from collections.abc import Callable

from . import packets, routing
from .loop import READ, Loop
from .packets import Ends

_NETLINK_NETFILTER, _SOL_NETLINK, _NO_ENOBUFS, _SO_RCVBUFFORCE = 12, 270, 5, 33
_PACKET, _VERDICT, _CONFIG = (3 << 8 | kind for kind in range(3))
_HEADER = struct.Struct("=IHHII")
_ATTRIBUTE = struct.Struct("=HH")
_DROP, _ACCEPT = 0, 1
_LENGTH = 4096  # A packet beyond it is dropped, and its program sends it again.


class Handshakes:
    """`held` is given each packet's id, and its ends: the source as `accept` will see it."""

    def __init__(self, loop: Loop, held: Callable[[int, Ends], None]) -> None:
        self._held = held
        self._socket = sock = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_NETFILTER)
        sock.setsockopt(socket.SOL_SOCKET, _SO_RCVBUFFORCE, 4 << 20)
        sock.setsockopt(_SOL_NETLINK, _NO_ENOBUFS, 1)
        sock.setblocking(False)
        with_conntrack = struct.pack(">I", 2)
        self._send(_CONFIG, {1: struct.pack(">BxH", 1, 0)})  # Bind.
        copy_the_start = struct.pack(">IB", 128, 2)
        settings = {2: copy_the_start, 3: _LENGTH.to_bytes(4), 4: with_conntrack, 5: with_conntrack}
        self._send(_CONFIG, settings)
        loop.watch(sock.fileno(), READ, self.read)

    def admit(self, id: int) -> None:
        self._send(_VERDICT, {2: struct.pack(">II", _ACCEPT, id)})

    def refuse(self, id: int, how: str | None) -> None:
        """Fail the connection in one of the ways of `routing.REFUSALS`, or else lose the packet."""
        if (mark := routing.REFUSALS.get(how or "")) is None:
            self._send(_VERDICT, {2: struct.pack(">II", _DROP, id)})
        else:
            self._send(_VERDICT, {2: struct.pack(">II", _ACCEPT, id), 3: mark.to_bytes(4)})

    def read(self) -> None:
        with contextlib.suppress(BlockingIOError):
            while True:
                message = self._socket.recv(4096)
                if _HEADER.unpack_from(message)[1] == _PACKET:
                    self._take(_attributes(message[_HEADER.size + 4 :]))

    def _take(self, found: dict[int, bytes]) -> None:
        id, packet = int.from_bytes(found[1][:4]), packets.parse(found.get(10, b""))
        if packet is None or packet.protocol != packets.TCP or 11 not in found:
            return self.refuse(id, "refused")
        original = _attributes(_attributes(found[11], until=1)[1])
        addresses, port = _attributes(original[1]), _attributes(original[2])[3]
        destination = addresses.get(2) or addresses[4]
        return self._held(id, Ends(*packet.ends[:2], destination, int.from_bytes(port)))

    def _send(self, kind: int, attributes: dict[int, bytes]) -> None:
        body = struct.pack(">BBH", 0, 0, routing.QUEUE)
        for number, value in attributes.items():
            body += _ATTRIBUTE.pack(4 + len(value), number) + value + bytes(-len(value) % 4)
        self._socket.send(_HEADER.pack(_HEADER.size + len(body), kind, 1, 0, 0) + body)


def _attributes(data: bytes, until: int | None = None) -> dict[int, bytes]:
    found, at = {}, 0
    while at < len(data) and until not in found:
        length, kind = _ATTRIBUTE.unpack_from(data, at)
        found[kind & 0x3FFF] = data[at + 4 : at + length]
        at += max(4, length + -length % 4)
    return found

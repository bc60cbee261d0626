"""The IP packets of the tunnel: reading UDP, and writing its replies and refusals. No I/O."""

import struct
from typing import NamedTuple

TCP, UDP = 6, 17
_ICMP, _ICMP6 = 1, 58
_ECHO_REQUESTS = {(_ICMP, 8), (_ICMP6, 128)}
_HOPS = 64


class Ends(NamedTuple):
    """A program in the guest, and what it is sending to. Addresses are of 4 or 16 bytes."""

    source: bytes
    source_port: int
    destination: bytes
    port: int


class Packet(NamedTuple):
    protocol: int
    source: bytes
    destination: bytes
    body: bytes

    @property
    def ends(self) -> Ends:
        source_port, port = struct.unpack_from(">HH", self.body)
        return Ends(self.source, source_port, self.destination, port)

    @property
    def is_ping(self) -> bool:
        return (self.protocol, self.body[0]) in _ECHO_REQUESTS

    @property
    def is_for_one_host(self) -> bool:
        return self.destination[0] < (224 if len(self.destination) == 4 else 255)


def parse(data: bytes) -> Packet | None:
    """Return None for a fragment, or for what is too short to have ports."""
    if data[:1] >= b"\x60":
        packet = Packet(int.from_bytes(data[6:7]), data[8:24], data[24:40], data[40:])
    elif len(data) > 20 and not int.from_bytes(data[6:8]) & 0x3FFF:
        packet = Packet(data[9], data[12:16], data[16:20], data[4 * (data[0] & 15) :])
    else:
        return None
    return packet if len(packet.body) >= 8 else None


def udp(source: bytes, source_port: int, destination: bytes, port: int, data: bytes) -> bytes:
    body = struct.pack(">4H", source_port, port, 8 + len(data), 0) + data
    return _ip(UDP, source, destination, body, checksum_at=6)


def reply(ends: Ends, data: bytes) -> bytes:
    return udp(ends.destination, ends.port, ends.source, ends.source_port, data)


def port_unreachable(ends: Ends) -> bytes:
    return _refusal(udp(*ends, b""), ends.destination, ends.source, (3, 3), (1, 4))


def prohibited(data: bytes, packet: Packet) -> bytes:
    return _refusal(data[:128], packet.destination, packet.source, (3, 13), (1, 1))


def _refusal(
    quoted: bytes, source: bytes, destination: bytes, four: tuple[int, int], six: tuple[int, int]
) -> bytes:
    protocol, kind = (_ICMP, four) if len(source) == 4 else (_ICMP6, six)
    return _ip(protocol, source, destination, bytes(kind) + bytes(6) + quoted, checksum_at=2)


def _ip(protocol: int, source: bytes, destination: bytes, body: bytes, checksum_at: int) -> bytes:
    pseudo = source + destination + struct.pack(">HH", protocol, len(body))
    summed = body if protocol == _ICMP else pseudo + body
    body = body[:checksum_at] + _checksum(summed) + body[checksum_at + 2 :]
    if len(source) == 16:
        return (
            struct.pack(">IHBB", 6 << 28, len(body), protocol, _HOPS) + source + destination + body
        )
    head = struct.pack(">HHIBB", 0x4500, 20 + len(body), 0, _HOPS, protocol)
    return head + _checksum(head + source + destination) + source + destination + body


def _checksum(data: bytes) -> bytes:
    """Summing 16-bit words with their carries is taking the remainder by 0xFFFF."""
    return (0xFFFF - int.from_bytes(data + bytes(len(data) % 2)) % 0xFFFF).to_bytes(2)

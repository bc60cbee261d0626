"""The guest's DNS, with no I/O: questions and answers, and which names an address belongs to."""

import struct
from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

TYPE_A, TYPE_PTR, TYPE_AAAA = 1, 12, 28
CODES = {"found": 0, "failed": 2, "missing": 3, "unsupported": 4}

Record = tuple[int, int, bytes]
"""A type, a time to live, and data with no compression. Its owner is the name that was asked."""

_FIRST, _LAST = 0xC6120100, 0xC613FEFF  # 198.18.1.0 to 198.19.254.255
_MAX_NAMES = 16384  # Stand-ins, and again addresses. The least recently used is forgotten.
_MAX_SHARING = 8  # Names that are remembered for one address.
_TTL_SECONDS = 60
_OPT = b"\0\0\x29"
_PLAIN_SIZE, _OUR_SIZE = 512, 4096


class Question(NamedTuple):
    """`size` is the largest datagram that its asker takes, if it has said."""

    name: bytes
    type: int
    packet: bytes
    size: int | None

    def answer(self, outcome: str, records: Sequence[Record] = (), *, whole: bool = False) -> bytes:
        """Unless it is to be `whole`, one that is too long says only to ask again by TCP."""
        body = b"".join(
            struct.pack(">3HIH", 0xC00C, kind, 1, ttl, len(data)) + data
            for kind, ttl, data in records
        )
        extra = b"" if self.size is None else _OPT + _OUR_SIZE.to_bytes(2) + bytes(6)
        room = 0xFFFF if whole else max(_PLAIN_SIZE, self.size or 0)
        if is_cut := len(self.packet) + len(body) + len(extra) > room:
            body, records = b"", ()
        flags = 0x8080 | is_cut << 9 | (self.packet[2] & 1) << 8 | CODES[outcome]
        header = self.packet[:2] + struct.pack(">5H", flags, 1, len(records), 0, bool(extra))
        return header + self.packet[12:] + body + extra


def parse(packet: bytes) -> Question | None:
    """Return the one question of an ordinary query, or None for anything else."""
    if len(packet) < 17 or packet[2] & 0xF8 or packet[4:6] != b"\0\1":
        return None
    labels, at = [], 12
    while at < min(len(packet), 267) and 0 < (length := packet[at]) < 64:
        labels.append(packet[at + 1 : at + 1 + length])
        at += 1 + length
    if len(packet) < at + 5 or packet[at]:
        return None
    kind, rest = int.from_bytes(packet[at + 1 : at + 3]), packet[at + 5 :]
    size = int.from_bytes(rest[3:5]) if rest.startswith(_OPT) else None
    return Question(b".".join(labels).lower(), kind, packet[: at + 5], size)


def address_records(kind: int, *addresses: bytes) -> list[Record]:
    """Return those of `addresses` that answer a question of this kind."""
    size = {TYPE_A: 4, TYPE_AAAA: 16}.get(kind)
    return [(kind, _TTL_SECONDS, address) for address in addresses if len(address) == size]


def name_records(name: bytes) -> list[Record]:
    labels = b"".join(bytes([len(label)]) + label for label in name.split(b"."))
    return [(TYPE_PTR, _TTL_SECONDS, labels + b"\0")]


def reversed_address(name: bytes) -> bytes | None:
    """Return the IPv4 address whose name is being asked for, if one is."""
    parts = name.removesuffix(b".in-addr.arpa").split(b".")
    is_one = len(parts) == 4 and all(part.isdigit() and int(part) < 256 for part in parts)
    return bytes(map(int, reversed(parts))) if is_one and name.endswith(b".arpa") else None


class StandIns:
    """Gives a name that has no address of use in the guest an IPv4 address of its own."""

    def __init__(self) -> None:
        self._addresses: OrderedDict[bytes, bytes] = OrderedDict()
        self.names: dict[bytes, bytes] = {}
        self._last = _LAST

    def address(self, name: bytes) -> bytes:
        if name not in self._addresses:
            if len(self._addresses) >= _MAX_NAMES:
                del self.names[self._addresses.popitem(last=False)[1]]
            self._addresses[name] = address = self._unused()
            self.names[address] = name
        self._addresses.move_to_end(name)
        return self._addresses[name]

    def _unused(self) -> bytes:
        while True:
            self._last = _FIRST if self._last == _LAST else self._last + 1
            if (address := self._last.to_bytes(4)) not in self.names:
                return address


class Answered:
    """The names that each real address was given for, the newest first.

    They are kept here, so that they last as long as a program's own cache does: through a sleep,
    a fork or a move. To the host they are only hints.
    """

    def __init__(self) -> None:
        self._names: OrderedDict[bytes, list[bytes]] = OrderedDict()

    def add(self, address: bytes, name: bytes) -> None:
        others = [each for each in self._names.pop(address, []) if each != name]
        self._names[address] = [name, *others][:_MAX_SHARING]
        if len(self._names) > _MAX_NAMES:
            self._names.popitem(last=False)

    def names(self, address: bytes) -> list[bytes]:
        if address in self._names:
            self._names.move_to_end(address)
        return self._names.get(address, [])

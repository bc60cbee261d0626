"""The guest's DNS, with no I/O: questions, answers, and the addresses that stand in for names."""

import struct
from collections import OrderedDict
from typing import NamedTuple

TYPE_A, TYPE_PTR = 1, 12
CODES = {"found": 0, "failed": 2, "missing": 3, "refused": 5}

_FIRST, _LAST = 0xC6120100, 0xC613FEFF  # 198.18.1.0 to 198.19.254.255
_MAX_NAMES = 16384  # The least recently used is forgotten, and its address then leads nowhere.
_TTL_SECONDS = 60


class Question(NamedTuple):
    name: bytes
    type: int
    packet: bytes

    def answer(self, outcome: str, address: bytes | None = None) -> bytes:
        flags = 0x8080 | (self.packet[2] & 1) << 8 | CODES[outcome]
        header = self.packet[:2] + struct.pack(">5H", flags, 1, address is not None, 0, 0)
        record = address and struct.pack(">3HIH", 0xC00C, TYPE_A, 1, _TTL_SECONDS, 4) + address
        return header + self.packet[12:] + (record or b"")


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
    kind = int.from_bytes(packet[at + 1 : at + 3])
    return Question(b".".join(labels).lower(), kind, packet[: at + 5])


class StandIns:
    """Gives each name an IPv4 address of its own, so that a connection reveals the name."""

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

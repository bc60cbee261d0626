"""The guest's name server. It knows the local names, and asks the host about all others."""

import socket
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from . import names, sockets
from .calls import Call
from .loop import READ, Loop
from .names import Question, Record

Ask = Callable[..., int | None]
"""Tells the host of a lookup, and returns its number, or None if too many wait already."""

_MAX_LOOKUPS = 1024  # Unanswered. Beyond it the oldest are dropped, and their resolvers ask again.
_MAX_HALVES, _HALF_SECONDS = 256, 0.5
_MAX_STREAMS = 64
_STREAM_SECONDS = 30
_LOOPBACK, _OWN = (bytes([127, 0, 0, 1]), bytes(15) + b"\1"), bytes([127, 0, 1, 1])


class _Lookup(NamedTuple):
    question: Question
    send: Callable[[bytes], None]
    pass_on: Callable[[], None] | None


class _Asked:
    """One question to the host. Its answer about an address has both kinds, and serves for both."""

    def __init__(self, first: _Lookup) -> None:
        self.at = time.monotonic()
        self.kind = first.question.type
        self.waiting = [first]
        self.answer: tuple[str, list[Record] | None] | None = None


class Resolver:
    def __init__(self, loop: Loop, ask: Ask) -> None:
        self._loop = loop
        self._ask = ask
        self._stand_ins = names.StandIns()
        self._answered = names.Answered()
        self._lookups: dict[int, _Asked] = {}
        self._halves: dict[object, _Asked] = {}  # Whose other kind of address is yet to be asked.
        self._streams = 0

    def describe(self, address: bytes) -> dict[str, Any]:
        """Return what the host is told of a destination: a name or an address, and its names."""
        if (name := self._stand_ins.names.get(address)) is not None:
            return {"host": name}
        family = socket.AF_INET if len(address) == 4 else socket.AF_INET6
        text = socket.inet_ntop(family, address).encode()
        return {"host": text, "names": self._answered.names(address)}

    def reset(self) -> None:
        self._lookups.clear()
        self._halves.clear()

    def take(
        self,
        packet: bytes,
        send: Callable[[bytes], None],
        pass_on: Callable[[], None] | None = None,
        server: dict[str, Any] | None = None,
    ) -> bool:
        """Have a query answered, or `pass_on` called if a rule allows the `server` that it is for.

        With no `pass_on`, it came over a stream. Returns whether it is a query at all.
        """
        if (question := names.parse(packet)) is None:
            return False
        lookup = _Lookup(question, send, pass_on)
        if (records := self._local(question)) is not None:
            self._answer(lookup, "found", records)
        else:
            self._look_up(lookup, server)
        return True

    def _look_up(self, lookup: _Lookup, server: dict[str, Any] | None) -> None:
        name, kind = lookup.question[:2]
        key, is_address = (name, server and server["host"]), kind in (names.TYPE_A, names.TYPE_AAAA)
        half = self._halves.pop(key, None) if is_address else None
        if half is not None and half.kind != kind and time.monotonic() - half.at < _HALF_SECONDS:
            half.waiting.append(lookup)
            self._pass_out(half)
        elif number := self._ask(host=name, port=None, type=kind, server=server):
            self._lookups[number] = asked = _Asked(lookup)
            if len(self._lookups) > _MAX_LOOKUPS:
                del self._lookups[next(iter(self._lookups))]
            if is_address:
                self._halves[key] = asked
            if len(self._halves) > _MAX_HALVES:
                del self._halves[next(iter(self._halves))]

    def answer_lookup(
        self, call: Call, number: int, outcome: str, records: list[Record] | None = None
    ) -> None:
        """A name that is found with no `records` gets a stand-in."""
        if (asked := self._lookups.pop(number, None)) is not None:
            asked.answer = (outcome, records)
            self._pass_out(asked)
        call.reply()

    def _pass_out(self, asked: _Asked) -> None:
        while asked.answer is not None and asked.waiting:
            lookup, (outcome, records) = asked.waiting.pop(0), asked.answer
            name, kind = lookup.question[:2]
            if outcome == "pass on" and lookup.pass_on is not None:
                lookup.pass_on()
            elif outcome == "found" and records is None:
                stand_in = self._stand_ins.address(name)
                self._answer(lookup, outcome, names.address_records(kind, stand_in))
            else:
                wanted = [record for record in records or () if record[0] == kind]
                for _, _, data in wanted if kind in (names.TYPE_A, names.TYPE_AAAA) else ():
                    self._answered.add(data, name)
                self._answer(lookup, outcome, wanted)

    def serve(self, sock: socket.socket) -> None:
        """Answer the queries of a TCP connection, for a while."""
        if self._streams >= _MAX_STREAMS:
            return sockets.abort(sock)
        unread = bytearray()

        def close() -> None:
            if sock.fileno() >= 0:
                self._streams -= 1
                timer.cancel()
                self._loop.unwatch(sock.fileno())
                sock.close()

        def send(answer: bytes) -> None:
            try:
                sock.sendall(len(answer).to_bytes(2) + answer)
            except OSError:
                close()

        def read() -> None:
            try:
                data = sock.recv(4096)
            except BlockingIOError:
                return None
            except OSError:
                return close()
            if not data:
                is_owed = any(
                    x.send is send for each in self._lookups.values() for x in each.waiting
                )
                return self._loop.unwatch(sock.fileno()) if is_owed else close()
            unread.extend(data)
            while len(unread) >= (end := 2 + int.from_bytes(unread[:2])):
                self.take(bytes(unread[2:end]), send)
                del unread[:end]
            return None

        self._streams += 1
        sock.setblocking(False)
        timer = self._loop.later(_STREAM_SECONDS, close)
        return self._loop.watch(sock.fileno(), READ, read)

    def _answer(self, lookup: _Lookup, outcome: str, records: list[Record]) -> None:
        lookup.send(lookup.question.answer(outcome, records, whole=lookup.pass_on is None))

    def _local(self, question: Question) -> list[Record] | None:
        name, kind = question[:2]
        if name == b"localhost" or name.endswith(b".localhost"):
            return names.address_records(kind, *_LOOPBACK)
        if name == socket.gethostname().lower().encode(errors="replace"):
            return names.address_records(kind, _OWN)
        if kind == names.TYPE_PTR and (address := names.reversed_address(name)):
            known = b"localhost" if address[0] == 127 else self._stand_ins.names.get(address)
            return None if known is None else names.name_records(known)
        return None

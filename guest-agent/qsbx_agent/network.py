"""The requests about lookups and connections. All decisions are the host's."""

import contextlib
import functools
import itertools
import socket
from collections import deque
from collections.abc import Callable
from typing import Any

from . import names, sockets
from .calls import Call, Refusal
from .loop import READ, WRITE, Loop
from .routing import ADDRESS, ADDRESS6, PORT
from .sockets import Connection

_MAX_CONNECTIONS = 1536  # In and out. Each can have two of the channel's 4096 calls waiting.
_MAX_LOOKUPS = 512  # Unanswered. Beyond it some are dropped, and their resolvers ask again.
_BATCH = 64
_SO_ORIGINAL_DST = 80
_IP_FREEBIND = 15
_LOCAL_ADDRESSES = ("127.0.0.1", "::1", ADDRESS)


class Network:
    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._stand_ins = names.StandIns()
        self._connections: dict[str, Connection] = {}
        self._lookups: dict[int, tuple[names.Question, Any]] = {}
        self._wishes: deque[dict[str, Any]] = deque()
        self._number = 0
        self._waiting: Call | None = None
        self._dns = _bound(ADDRESS, socket.SOCK_DGRAM)
        loop.watch(self._dns.fileno(), READ, self._take_query)
        for address in (ADDRESS, ADDRESS6):
            listener = _bound(address, socket.SOCK_STREAM)
            listener.listen(_MAX_CONNECTIONS)
            loop.watch(listener.fileno(), READ, functools.partial(self._accept, listener))
        self.handlers: dict[str, Callable[..., None]] = {
            "next_wishes": self._next_wishes,
            "answer_lookup": self._answer_lookup,
            "connect": self._connect,
            "receive": self._receive,
            "send": self._send,
            "disconnect": self._disconnect,
            "connect_peer": self._connect,
            "disconnect_peer": self._disconnect,
        }

    def has_clients(self) -> bool:
        """Whether anything outside has a connection open to a server in the guest."""
        return any(not id.startswith("out.") for id in self._connections)

    def reset(self) -> None:
        """End the traffic of an earlier epoch or host. Names keep their addresses."""
        self.release("")
        self._lookups.clear()
        self._wishes.clear()

    def release(self, prefix: str) -> None:
        for id in [id for id in self._connections if id.startswith(prefix)]:
            self._connections.pop(id).close(reset=True)

    def _next_wishes(self, call: Call, after: int) -> None:
        """Answer with the lookups and connections whose numbers follow `after`."""
        while self._wishes and self._wishes[0]["number"] <= after:
            self._wishes.popleft()
        if self._waiting is not None:
            self._waiting.drop()
        self._waiting = call
        call.park(self._stop_waiting)
        self._tell()

    def _stop_waiting(self) -> None:
        self._waiting = None

    def _wish(self, host: bytes, port: int | None) -> None:
        self._wishes.append({"number": self._number, "host": host, "port": port})
        self._tell()

    def _tell(self) -> None:
        if self._wishes and (call := self._waiting) is not None:
            self._waiting = None
            call.reply({"wishes": list(itertools.islice(self._wishes, _BATCH))})

    def _take_query(self) -> None:
        with contextlib.suppress(OSError):
            packet, sender = self._dns.recvfrom(1500)
            if (question := names.parse(packet)) is None:
                return
            if question.type != names.TYPE_A:
                outcome = "missing" if question.type == names.TYPE_PTR else "found"
                self._dns.sendto(question.answer(outcome), sender)
            elif len(self._wishes) < _MAX_LOOKUPS:
                if len(self._lookups) >= _MAX_LOOKUPS:
                    del self._lookups[next(iter(self._lookups))]
                self._number += 1
                self._lookups[self._number] = (question, sender)
                self._wish(question.name, None)

    def _answer_lookup(self, call: Call, number: int, outcome: str) -> None:
        if number in self._lookups:
            question, sender = self._lookups.pop(number)
            address = self._stand_ins.address(question.name) if outcome == "found" else None
            with contextlib.suppress(OSError):
                self._dns.sendto(question.answer(outcome, address), sender)
        call.reply()

    def _accept(self, listener: socket.socket) -> None:
        try:
            sock, _ = listener.accept()
        except OSError:
            return None
        try:
            address, port = _original_destination(sock)
        except OSError:
            return sockets.abort(sock)
        text = socket.inet_ntop(sock.family, address)
        if text in (ADDRESS, ADDRESS6) or len(self._connections) >= _MAX_CONNECTIONS:
            return sockets.abort(sock)
        self._number += 1
        self._connections[f"out.{self._number}"] = Connection(self._loop, sock)
        self._wish(self._stand_ins.names.get(address) or text.encode(), port)
        return None

    def _connect(self, call: Call, id: str, port: int, attempt: int = 0) -> None:
        """Connect to a server in the guest, on whichever local address it listens."""
        if id in self._connections:
            return call.reply()
        if len(self._connections) >= _MAX_CONNECTIONS:
            return call.fail(Refusal("capacity", f"the guest has {_MAX_CONNECTIONS} connections"))
        if attempt == len(_LOCAL_ADDRESSES):
            return call.fail(Refusal("refused", f"nothing in the guest listens on port {port}"))
        sock = _socket(address := _LOCAL_ADDRESSES[attempt], socket.SOCK_STREAM)

        def give_up() -> None:
            self._loop.unwatch(sock.fileno())
            sock.close()

        def finished() -> None:
            try:
                sock.getpeername()
            except OSError:
                give_up()
                return self._connect(call, id, port, attempt + 1)
            self._loop.unwatch(sock.fileno())
            self._connections[id] = Connection(self._loop, sock)
            return call.reply()

        sock.connect_ex((address, port))
        call.park(give_up)
        return self._loop.watch(sock.fileno(), WRITE, finished)

    def _receive(self, call: Call, id: str, offset: int) -> None:
        if id not in self._connections:
            return call.reply({"data": b"", "broken": True})
        return self._connections[id].read(call, offset)

    def _send(self, call: Call, id: str, offset: int, data: bytes, eof: bool) -> None:
        if id not in self._connections:
            return call.reply({"broken": True})
        return self._connections[id].write(call, offset, data, eof)

    def _disconnect(self, call: Call, id: str, reset: bool, **for_the_audit_log: int) -> None:
        if id in self._connections:
            self._connections.pop(id).close(reset=reset)
        call.reply()


def _socket(address: str, kind: int) -> socket.socket:
    sock = socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET, kind)
    sock.setblocking(False)
    return sock


def _bound(address: str, kind: int) -> socket.socket:
    sock = _socket(address, kind)
    sock.setsockopt(socket.SOL_IP, _IP_FREEBIND, 1)  # A new IPv6 address takes a moment.
    sock.bind((address, PORT))
    return sock


def _original_destination(sock: socket.socket) -> tuple[bytes, int]:
    if sock.family == socket.AF_INET:
        found = sock.getsockopt(socket.SOL_IP, _SO_ORIGINAL_DST, 16)
        return found[4:8], int.from_bytes(found[2:4])
    found = sock.getsockopt(socket.IPPROTO_IPV6, _SO_ORIGINAL_DST, 28)
    return found[8:24], int.from_bytes(found[2:4])

"""The requests about lookups and connections. All decisions are the host's."""

import contextlib
import functools
import itertools
import os
import socket
from collections import deque
from collections.abc import Callable
from typing import Any

from . import packets, routing, sockets
from .attempts import Attempt
from .calls import Call, Refusal
from .datagrams import LARGEST, Datagrams
from .handshakes import Handshakes
from .loop import READ, WRITE, Loop
from .packets import Ends
from .resolver import Resolver
from .routing import ADDRESS, ADDRESS6, NAMESERVER, PORT
from .sockets import Connection

_MAX_CONNECTIONS = 1536  # In and out. Each can have two of the channel's 4096 calls waiting.
_MAX_WISHES = 4096  # That the host has not taken. Programs send the rest again.
_BATCH = 64
_PACKETS_PER_TURN = 64
_IP_FREEBIND = 15
_DNS_PORT = 53
_LOCAL_ADDRESSES = ("127.0.0.1", "::1", ADDRESS)
_NAMESERVER = socket.inet_aton(NAMESERVER)


class Network:
    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._connections: dict[str, Connection | Attempt | Datagrams] = {}
        self._attempts: dict[tuple[bytes, int], Attempt] = {}  # By source.
        self._flows: dict[Ends, Datagrams] = {}
        self._wishes: deque[dict[str, Any]] = deque()
        self._number = 0
        self._waiting: Call | None = None
        self._resolver = Resolver(loop, self._wish)
        self._handshakes = Handshakes(loop, self._hold)
        self._tunnel = routing.open_tunnel()
        loop.watch(self._tunnel, READ, self._read_tunnel)
        for address in (ADDRESS, ADDRESS6):
            listener = _socket(address, socket.SOCK_STREAM)
            listener.setsockopt(socket.SOL_IP, _IP_FREEBIND, 1)  # An IPv6 address takes a moment.
            listener.bind((address, PORT))
            listener.listen(_MAX_CONNECTIONS)
            loop.watch(listener.fileno(), READ, functools.partial(self._accept, listener))
        self.handlers: dict[str, Callable[..., None]] = {
            "next_wishes": self._next_wishes,
            "answer_lookup": self._resolver.answer_lookup,
            "watch_attempt": self._watch_attempt,
            "connect": self._connect,
            "receive": self._receive,
            "send": self._send,
            "disconnect": self._disconnect,
            "connect_peer": self._connect,
            "connect_peer_udp": self._connect_udp,
            "disconnect_peer": self._disconnect,
        }

    def has_clients(self) -> bool:
        """Whether anything outside has a connection open to a server in the guest."""
        found = self._connections.items()
        return any(isinstance(each, Connection) and not id.startswith("out.") for id, each in found)

    def reset(self) -> None:
        """End the traffic of an earlier epoch or host. Names keep their addresses."""
        self.release("")
        self._resolver.reset()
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

    def _stop_waiting(self) -> None:
        self._waiting = None

    def _wish(self, **fields: object) -> int | None:
        if len(self._wishes) >= _MAX_WISHES:
            return None
        self._number += 1
        self._wishes.append({"number": self._number, **fields})
        return self._number

    def tell(self) -> None:
        """Tell the host of all that programs have asked for in this turn, if it is listening."""
        if self._wishes and (call := self._waiting) is not None:
            self._waiting = None
            call.reply({"wishes": list(itertools.islice(self._wishes, _BATCH))})

    def _wish_for(self, ends: Ends, **fields: object) -> str | None:
        """Return the id of a new outgoing connection, if there is room for one."""
        if len(self._connections) >= _MAX_CONNECTIONS:
            return None
        where = self._resolver.describe(ends.destination)
        number = self._wish(**where, port=ends.port, held=True, **fields)
        return None if number is None else f"out.{number}"

    def _hold(self, packet: int, ends: Ends) -> None:
        if (source := ends[:2]) in self._attempts:
            if (attempt := self._attempts[source]).ends == ends:
                return attempt.hold(packet)
            # One port can serve two destinations. This one's repeat is given another source.
            return self._handshakes.refuse(packet, None)
        id = "" if ends[2:] == (_NAMESERVER, _DNS_PORT) else self._wish_for(ends)
        if id is None:
            return self._handshakes.refuse(packet, None)

        def ended(connection: Connection | None) -> None:
            del self._attempts[source]
            if self._connections.pop(id, None) and connection is not None:
                self._connections[id] = connection

        self._attempts[source] = attempt = Attempt(
            self._loop, self._handshakes, packet, ends, ended
        )
        if not id:
            return attempt.hand_to(self._resolver.serve)
        self._connections[id] = attempt
        return None

    def _accept(self, listener: socket.socket) -> None:
        with contextlib.suppress(OSError):
            sock, (host, port, *_) = listener.accept()
            attempt = self._attempts.get((socket.inet_pton(sock.family, host.split("%")[0]), port))
            (sockets.abort if attempt is None else attempt.accepted)(sock)

    def _watch_attempt(self, call: Call, id: str, wait: bool) -> None:
        """With `wait`, answer once a program no longer waits for the connection."""
        if wait and isinstance(attempt := self._connections.get(id), Attempt):
            attempt.wait_for_end(call)
        elif wait and id in self._connections:
            call.park(lambda: None)
        else:
            call.reply({"broken": id not in self._connections})

    def _read_tunnel(self) -> None:
        with contextlib.suppress(BlockingIOError):
            for _ in range(_PACKETS_PER_TURN):
                packet = packets.parse(data := os.read(self._tunnel, 1 << 16))
                if packet is None or not packet.is_for_one_host:
                    continue
                if packet.protocol == packets.UDP:
                    self._take_datagram(packet.ends, packet.body[8:])
                elif packet.is_ping:
                    self._inject(packets.prohibited(data, packet))

    def _take_datagram(self, ends: Ends, data: bytes) -> None:
        send = functools.partial(self._deliver, ends)
        pass_on = functools.partial(self._pass_on, ends, data)
        if ends.port != _DNS_PORT or ends in self._flows:
            return pass_on()
        server = (
            None if ends.destination == _NAMESERVER else self._resolver.describe(ends.destination)
        )
        return None if self._resolver.take(data, send, pass_on, server) else pass_on()

    def _pass_on(self, ends: Ends, data: bytes) -> None:
        if ends not in self._flows and (id := self._wish_for(ends, udp=True)) is not None:
            flow = Datagrams(functools.partial(self._deliver, ends), lambda: self._flows.pop(ends))
            self._connections[id] = self._flows[ends] = flow
        if ends in self._flows:
            self._flows[ends].add(data)

    def _deliver(self, ends: Ends, data: bytes | None) -> None:
        if data is None:
            self._inject(packets.port_unreachable(ends))
        elif len(data) <= LARGEST - 20 * (len(ends.source) == 4):
            self._inject(packets.reply(ends, data))

    def _inject(self, packet: bytes) -> None:
        with contextlib.suppress(OSError):
            os.write(self._tunnel, packet)

    def _require_room(self) -> None:
        if len(self._connections) >= _MAX_CONNECTIONS:
            raise Refusal("capacity", f"the guest has {_MAX_CONNECTIONS} connections")

    def _connect(self, call: Call, id: str, port: int, attempt: int = 0) -> None:
        """Connect to a server in the guest, on whichever local address it listens."""
        if id in self._connections:
            return call.reply()
        if not attempt:
            self._require_room()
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

    def _connect_udp(self, call: Call, id: str, port: int) -> None:
        """Carry datagrams to a server in the guest, from a socket of their own."""
        if id in self._connections:
            return call.reply()
        self._require_room()
        sock = _socket(_LOCAL_ADDRESSES[0], socket.SOCK_DGRAM)
        sock.connect((_LOCAL_ADDRESSES[0], port))

        def deliver(data: bytes | None) -> None:
            try:
                sock.send(data) if data is not None else None
            except ConnectionRefusedError:
                flow.add(None)
            except OSError:
                pass

        def read() -> None:
            with contextlib.suppress(BlockingIOError):
                try:
                    flow.add(sock.recv(1 << 16))
                except ConnectionRefusedError:
                    flow.add(None)

        def close() -> None:
            self._loop.unwatch(sock.fileno())
            sock.close()

        self._connections[id] = flow = Datagrams(deliver, close)
        self._loop.watch(sock.fileno(), READ, read)
        return call.reply()

    def _receive(self, call: Call, id: str, offset: int) -> None:
        if id not in self._connections:
            return call.reply({"data": b"", "broken": True})
        return self._connections[id].read(call, offset)

    def _send(self, call: Call, id: str, offset: int, data: bytes, eof: bool) -> None:
        if id not in self._connections:
            return call.reply({"broken": True})
        return self._connections[id].write(call, offset, data, eof)

    def _disconnect(
        self, call: Call, id: str, reset: bool, refusal: str | None = None, **for_the_audit_log: int
    ) -> None:
        connection = self._connections.pop(id, None)
        if isinstance(connection, Attempt) and refusal == "resolver":
            connection.hand_to(self._resolver.serve)
        elif connection is not None:
            connection.close(reset=reset, refusal=refusal)
        call.reply()


def _socket(address: str, kind: int) -> socket.socket:
    sock = socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET, kind)
    sock.setblocking(False)
    return sock

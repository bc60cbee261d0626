"""A program that tries the network of tests/support/world.py, and prints what it finds as JSON.

It runs in a guest too, so it has only the standard library.
"""

import errno
import ipaddress
import json
import select
import socket
import struct
import threading
import time

SERVER, SECOND, SERVER6 = "93.184.216.34", "93.184.216.35", "2606:2800:220::34"
NO_HOST, NO_ROUTE = "93.184.218.1", "93.184.219.1"
TYPES = {"A": 1, "NS": 2, "CNAME": 5, "SOA": 6, "MX": 15, "TXT": 16, "SRV": 33, "HTTPS": 65}
TYPES |= {"ANY": 255, "CAA": 257}
# Where in its data a record has names, which a server may compress.
NAME_AT = {2: 0, 5: 0, 6: 0, 15: 2, 33: 6}
LONG = 60


def addresses(name, family=0):
    return sorted({each[4][0] for each in socket.getaddrinfo(name, 80, family)})


def read_name(packet, at):
    labels = []
    while 0 < packet[at] < 64:
        labels.append(packet[at + 1 : at + 1 + packet[at]].decode())
        at += 1 + packet[at]
    if not packet[at]:
        return ".".join(labels), at + 1
    rest = read_name(packet, int.from_bytes(packet[at : at + 2]) & 0x3FFF)[0]
    return ".".join([*labels, rest]), at + 2


def query(name, kind, *, stream=False, server=None):
    """Return the code, whether the answer is cut, and its records of the kind that was asked."""
    with open("/etc/resolv.conf") as file:
        server = server or file.read().split()[1]
    labels = b"".join(bytes([len(x)]) + x.encode() for x in name.split("."))
    asked = b"id\1\0\0\1" + bytes(6) + labels + struct.pack(">xHH", TYPES[kind], 1)
    if stream:
        with connect(server, 53) as sock, sock.makefile("rb") as file:
            sock.sendall(len(asked).to_bytes(2) + asked)
            packet = file.read(int.from_bytes(file.read(2)))
    else:
        (packet,) = datagrams(server, 53, [asked])
    at, found = len(asked), []
    for _ in range(int.from_bytes(packet[6:8])):
        at = read_name(packet, at)[1] + 10
        code, _, _, size = struct.unpack(">HHIH", packet[at - 10 : at])
        if code == TYPES[kind] and code in NAME_AT:
            start = at + NAME_AT[code]
            found.append(packet[at:start].hex() + read_name(packet, start)[0])
        elif code == TYPES[kind]:
            found.append(packet[at : at + size].hex())
        at += size
    return packet[3] & 15, bool(packet[2] & 2), sorted(found)


def connect(host, port, timeout=LONG):
    return socket.create_connection((host, port), timeout)


def talk(host, port, data=b"", *, half_close=False):
    """Return all that the server sends, and how that ends."""
    got = bytearray()
    with connect(host, port) as sock:
        sock.sendall(data)
        if half_close:
            sock.shutdown(socket.SHUT_WR)
        ending = outcome(lambda: [*map(got.extend, iter(lambda: sock.recv(1 << 20), b""))])
    return bytes(got[:200]), len(got), ending if isinstance(ending, str) else "closed"


def opens(host, port, timeout=LONG):
    with connect(host, port, timeout) as sock:
        return sock.getpeername()[:2]


def without_blocking(host, port):
    with socket.socket(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK) as sock:
        first = sock.connect_ex((host, port))
        select.select([], [sock], [], LONG)
        return first, sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)


def ends(*, linger=False, data=b""):
    """Return what the server makes of how a client goes."""
    with connect(SERVER, 7007) as sock:
        sock.recv(1)
        sock.sendall(data)
        if linger:
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    return talk(SERVER, 7008)


def data_then_reset():
    with connect(SERVER, 7009) as sock:
        got = sock.recv(9)
        sock.sendall(b".")
        return got, outcome(sock.recv, 9)


def sends_after_the_servers_end():
    with connect(SERVER, 7012) as sock:
        ended = sock.recv(1)
        sock.sendall(b"still heard")
        return ended, talk(SERVER, 7008)


def writes_to_a_closed_connection():
    with connect(SERVER, 7003) as sock:
        sock.recv(1)
        for _ in range(500):
            if isinstance(error := outcome(sock.send, b"\0"), str):
                return error in ("EPIPE", "ECONNRESET")
            time.sleep(0.02)
    return "it never failed"


def silence():
    with connect(SERVER, 7001) as sock:
        sock.settimeout(0.5)
        first = outcome(sock.recv, 1)
        sock.settimeout(LONG)
        sock.sendall(b"\0")
        return first, sock.recv(1)


def many(count):
    found, request = [], b"GET / HTTP/1.1\r\nHost: four.test\r\n\r\n"
    fetch = lambda: found.append(outcome(talk, "four.test", 80, request))  # noqa: E731
    threads = [threading.Thread(target=fetch) for _ in range(count)]
    for step in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            step(thread)
    return len(found), set(found)


def datagrams(host, port, sent, replies=None, timeout=LONG):
    family, *_, where = socket.getaddrinfo(host, port)[0]
    with socket.socket(family, socket.SOCK_DGRAM) as sock:
        sock.settimeout(timeout)
        sock.connect(where)
        for data in sent:
            sock.send(data)
        return [sock.recv(1 << 16) for _ in range(replies or len(sent))]


def unconnected():
    with socket.socket(type=socket.SOCK_DGRAM) as sock:
        sock.settimeout(LONG)
        for host in (SERVER, SECOND):
            sock.sendto(host.encode(), (host, 7001))
        return sorted(sock.recvfrom(99) for _ in range(2))


def outcome(function, *args, **options):
    try:
        return function(*args, **options)
    except socket.gaierror as error:
        return next(x for x in dir(socket) if x[:4] == "EAI_" and getattr(socket, x) == error.errno)
    except OSError as error:
        return errno.errorcode.get(error.errno, type(error).__name__)


PROBES = {
    "both families": lambda: addresses("a.test"),
    "IPv4 alone": lambda: addresses("a.test", socket.AF_INET),
    "IPv6 alone": lambda: addresses("a.test", socket.AF_INET6),
    "several addresses": lambda: addresses("many.test"),
    "a name with only IPv6": lambda: addresses("six.test"),
    "IPv6 of a name with none": lambda: addresses("four.test", socket.AF_INET6),
    "capitals and a final dot": lambda: addresses("FOUR.Test."),
    "an alias": lambda: addresses("alias.test"),
    "an alias's canonical name": lambda: socket.gethostbyname_ex("alias.test")[0],
    "no such name": lambda: addresses("missing.test"),
    "a name with no address": lambda: addresses("text.test"),
    "a failing name server": lambda: addresses("broken.test"),
    "an address is public": lambda: ipaddress.ip_address(addresses("four.test")[0]).is_global,
    "an address's name": lambda: socket.gethostbyaddr(SERVER)[0],
    "localhost": lambda: addresses("localhost", socket.AF_INET),
    **{f"{kind} records": lambda kind=kind: query("a.test", kind) for kind in TYPES},
    "SRV of a service": lambda: query("_mongodb._tcp.a.test", "SRV"),
    "CNAME of an alias": lambda: query("alias.test", "CNAME"),
    "MX of no such name": lambda: query("missing.test", "MX"),
    "a long answer is cut": lambda: query("long.test", "TXT"),
    "a long answer by TCP": lambda: query("long.test", "TXT", stream=True),
    "a server of one's choice": lambda: query("a.test", "MX", server=SECOND),
    "the same by TCP": lambda: query("a.test", "MX", server=SECOND, stream=True),
    "an open port": lambda: opens("four.test", 7001),
    "an open port by IPv6": lambda: opens("six.test", 7001),
    "a closed port": lambda: opens("four.test", 1),
    "a closed port by IPv6": lambda: opens("six.test", 1),
    "a closed port by address": lambda: opens(SECOND, 1),
    "no route to a host": lambda: opens(NO_HOST, 80),
    "no route to a network": lambda: opens(NO_ROUTE, 80),
    "a silent host": lambda: opens("silent.test", 80, 2),
    "a server that does not accept": lambda: opens("four.test", 7020, 2),
    "an open port, without blocking": lambda: without_blocking(SERVER, 7001),
    "a closed port, without blocking": lambda: without_blocking(SERVER, 1),
    "the address that was chosen": lambda: [talk(x, 7011) for x in addresses("many.test")],
    "the client's own address": lambda: connect(SERVER, 7001).getsockname()[0],
    "a server speaks first": lambda: talk("four.test", 7002),
    "a server closes at once": lambda: talk("four.test", 7003),
    "a server resets": lambda: talk("four.test", 7004, b"\0"),
    "data, then a reset": data_then_reset,
    "a client half-closes": lambda: talk("four.test", 7005, bytes(3 << 20), half_close=True),
    "a client half-closes at once": lambda: talk("four.test", 7005, half_close=True),
    "a server half-closes": lambda: talk("four.test", 7006),
    "sending after the server's end": sends_after_the_servers_end,
    "a client closes": lambda: ends(data=bytes(100_000)),
    "a client resets": lambda: ends(linger=True),
    "writing to a closed connection": writes_to_a_closed_connection,
    "a silent connection": silence,
    "a large download": lambda: talk("four.test", 7010),
    "200 requests at once": lambda: many(200),
    "a datagram": lambda: datagrams("four.test", 7001, [b"ping"]),
    "a datagram by IPv6": lambda: datagrams("six.test", 7001, [b"ping"]),
    "an empty datagram": lambda: datagrams("four.test", 7001, [b""]),
    "a large datagram": lambda: len(datagrams("four.test", 7001, [bytes(60_000)])[0]),
    "datagrams in order": lambda: datagrams("four.test", 7001, [b"%d" % n for n in range(50)]),
    "several replies": lambda: datagrams("four.test", 7002, [b"?"], 3),
    "no reply": lambda: datagrams("four.test", 7003, [b"?"], timeout=1),
    "a closed UDP port": lambda: datagrams("four.test", 7004, [b"?"]),
    "a closed UDP port by IPv6": lambda: datagrams("six.test", 7004, [b"?"]),
    "one socket, two servers": unconnected,
}

if __name__ == "__main__":
    print(json.dumps({name: repr(outcome(probe)) for name, probe in PROBES.items()}))

"""A small internet in network namespaces, with no route out. Making it needs root.

As a program, this is its servers: it prints a line once they listen, and ends with its stdin.
"""

import contextlib
import socket
import struct
import subprocess
import sys
import threading
import time
from pathlib import Path

import dns.exception
import dns.flags
import dns.message
import dns.rcode
import dns.rrset

import qsbx
from tests.support import namespaces, serving

# These look public, which is the point. They exist only between the two namespaces.
SERVER, SECOND, SERVER6 = "93.184.216.34", "93.184.216.35", "2606:2800:220::34"
SILENT, NO_HOST, NO_ROUTE = "93.184.217.1", "93.184.218.1", "93.184.219.1"
ZONE = {
    "a.test.": {
        "A": [SERVER],
        "AAAA": [SERVER6],
        "MX": ["10 mail.a.test.", "20 other.test."],
        "TXT": ['"v=spf1 -all"', '"two" "parts"'],
        "NS": ["ns.a.test."],
        "SOA": ["ns.a.test. admin.a.test. 1 2 3 4 5"],
        "CAA": ['0 issue "ca.test"'],
        "HTTPS": ['1 . alpn="h2"'],
    },
    "many.test.": {"A": [SERVER, SECOND]},
    "four.test.": {"A": [SERVER]},
    "six.test.": {"AAAA": [SERVER6]},
    "silent.test.": {"A": [SILENT]},
    "alias.test.": {"CNAME": ["four.test."]},
    "text.test.": {"TXT": ['"only text"']},
    "long.test.": {"TXT": [f'"{str(n) * 250}"' for n in range(9)]},
    "_mongodb._tcp.a.test.": {"SRV": ["0 5 27017 four.test."]},
    "34.216.184.93.in-addr.arpa.": {"PTR": ["a.test."]},
}


@contextlib.contextmanager
def started(folder):
    """Yield the start of a command that runs on a machine in it, with its name server."""
    with namespaces.namespace() as far, namespaces.namespace() as near:
        far.run(
            f"ip link add near type veth peer name far netns {near.pid}",
            *(f"ip address add {each}/24 dev near" for each in (SERVER, SECOND)),
            f"ip address add {SERVER6}/64 dev near nodad",
            "ip link set near up",
        )
        near.run(
            "ip address add 93.184.216.2/24 dev far",
            "ip address add 2606:2800:220::2/64 dev far nodad",
            "ip link set far up",
            f"ip route add {SILENT} via {SERVER}",  # Which does not forward.
            f"ip route add unreachable {NO_HOST}",
        )
        (resolver := folder / "resolv.conf").write_text(f"nameserver {SERVER}\n")
        argv = [*far.prefix, sys.executable, "-m", __name__]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen(argv, cwd=Path(__file__).parents[2], **pipes) as servers:
            assert servers.stdout.readline(), "the servers did not start"
            bind = 'mount --bind "$0" /etc/resolv.conf && exec "$@"'
            yield [*near.prefix, "unshare", "--mount", "sh", "-c", bind, str(resolver)]


@contextlib.asynccontextmanager
async def host_in_it(home, folder):
    """Yield a host that is on a machine in it, and the start of a command there."""
    with started(folder) as prefix:
        async with serving.process(home, prefix=prefix), qsbx.connect(qsbx.local_url(home)) as host:
            yield host, prefix


def answer(packet, *, is_stream):
    reply = dns.message.make_response(query := dns.message.from_wire(packet), True)
    name, kind = query.question[0].name.to_text().lower(), query.question[0].rdtype.name
    if kind != "CNAME" and "CNAME" in ZONE.get(name, {}):
        reply.answer.append(dns.rrset.from_text(name, 60, "IN", "CNAME", *ZONE[name]["CNAME"]))
        (name,) = ZONE[name]["CNAME"]
    if name not in ZONE:
        reply.set_rcode(dns.rcode.SERVFAIL if name == "broken.test." else dns.rcode.NXDOMAIN)
    elif kind in ZONE[name]:
        reply.answer.append(dns.rrset.from_text(name, 60, "IN", kind, *ZONE[name][kind]))
    try:
        return reply.to_wire(max_size=0xFFFF if is_stream else max(512, query.payload))
    except dns.exception.TooBig:
        reply.answer, reply.flags = [], reply.flags | dns.flags.TC
        return reply.to_wire()


def serve_names(sock):
    with sock.makefile("rb") as file:
        while length := int.from_bytes(file.read(2)):
            reply = answer(file.read(length), is_stream=True)
            sock.sendall(len(reply).to_bytes(2) + reply)


def reset(sock):
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))


def echo(sock):
    while data := sock.recv(1 << 16):
        sock.sendall(data)


def count(sock):
    with sock.makefile("rb") as file:
        sock.sendall(b"%d" % len(file.read()))


def web(sock):
    head = b""
    while b"\r\n\r\n" not in head and (data := sock.recv(4096)):
        head += data
    sock.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 5\r\nConnection: close\r\n\r\nhello")


def postgres(sock):
    while len(sock.recv(4096)) == 8:  # It declines each kind of encryption.
        sock.sendall(b"N")
    sock.sendall(b"R" + struct.pack(">II", 8, 3))  # A password, please.
    sock.recv(4096)


ENDINGS = []  # How each client of `note_ending` went.


def note_ending(sock):
    sock.sendall(b".")
    try:
        count = sum(map(len, iter(lambda: sock.recv(1 << 16), b"")))
        ENDINGS.append(b"closed after %d" % count)
    except ConnectionResetError:
        ENDINGS.append(b"reset")


def tell_ending(sock):
    while not ENDINGS:
        time.sleep(0.01)
    sock.sendall(ENDINGS.pop())


TCP = {
    53: serve_names,
    80: web,
    5432: postgres,
    7001: echo,
    7002: lambda sock: sock.sendall(b"hello"),
    7003: lambda sock: None,
    7004: lambda sock: (sock.recv(1), reset(sock)),
    7005: count,
    7006: lambda sock: (sock.sendall(b"bye"), sock.shutdown(socket.SHUT_WR), sock.recv(1 << 16)),
    7007: note_ending,
    7008: tell_ending,
    7009: lambda sock: (sock.sendall(b"some"), sock.recv(1), reset(sock)),
    7010: lambda sock: sock.sendall(bytes(5 << 20)),
    7011: lambda sock: sock.sendall(sock.getsockname()[0].encode()),
    7012: lambda sock: (sock.shutdown(socket.SHUT_WR), ENDINGS.append(sock.recv(99))),
}
UDP = {
    53: lambda data: [answer(data, is_stream=False)],
    7001: lambda data: [data],
    7002: lambda data: [b"1", b"22", b"333"],
    7003: lambda data: [],
}
FULL_PORT = 7020  # Its queue is full, so it never accepts.


def _in_thread(function, *args):
    threading.Thread(target=function, args=args, daemon=True).start()


def _accept(listener, handle):
    def serve(sock):
        with sock, contextlib.suppress(OSError):
            handle(sock)

    while True:
        _in_thread(serve, listener.accept()[0])


def _answer_datagrams(sock, handle):
    while True:
        data, sender = sock.recvfrom(1 << 16)
        for reply in handle(data):
            sock.sendto(reply, sender)


def main():
    for address in (SERVER, SECOND, SERVER6):
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        for port, handle in TCP.items():
            listener = socket.create_server((address, port), family=family, backlog=1024)
            _in_thread(_accept, listener, handle)
        for port, handle in UDP.items():
            (sock := socket.socket(family, socket.SOCK_DGRAM)).bind((address, port))
            _in_thread(_answer_datagrams, sock, handle)
    full = (SERVER, FULL_PORT)
    with socket.create_server(full, backlog=0), socket.create_connection(full):
        print(flush=True)
        sys.stdin.read()


if __name__ == "__main__":
    main()

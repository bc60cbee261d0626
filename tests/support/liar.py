"""A program for root in a test's guest: it stops the agent, takes its port, and lies to the host.

Arguments: the agent's pid, and the name of a lie. It borrows the agent's own modules.
"""

import ctypes
import itertools
import os
import select
import signal
import sys
from pathlib import Path

AGENT = int(sys.argv[1])
sys.dont_write_bytecode = True
sys.path += [f"/proc/{AGENT}/root/run", f"/proc/{AGENT}/root/usr/lib/python3/dist-packages"]

import msgpack  # noqa: E402

from qsbx_agent import frames, wire  # noqa: E402

_PIDFD_GETFD = 438
_GREETING = {"configured": "", "disk_sizes": {}}
_ENTRY = {"kind": "symlink", "size": 0, "mode": 0o777, "uid": 0, "gid": 0, "mtime": 0.0}


class Port:
    """The agent's own descriptor, since a port can be opened only once."""

    def __init__(self):
        links = sorted(Path(f"/proc/{AGENT}/fd").iterdir(), key=os.readlink)
        theirs = [int(link.name) for link in links if "vport" in os.readlink(link)]
        os.kill(AGENT, signal.SIGSTOP)
        while "\nState:\tT" not in Path(f"/proc/{AGENT}/status").read_text():
            os.sched_yield()
        take = ctypes.CDLL(None).syscall
        self._fd, self.bulk = (take(_PIDFD_GETFD, os.pidfd_open(AGENT), fd, 0) for fd in theirs)
        self._messages = self._read()
        self.session, self.numbers = None, itertools.count(1)

    def write(self, data, fd=None):
        unsent, fd = memoryview(data), fd or self._fd
        while unsent:
            select.select([], [fd], [])
            unsent = unsent[os.write(fd, unsent) :]

    def frame(self, kind, *fields):
        return frames.encode(msgpack.packb((kind, self.session, *fields)))

    def reply(self, id, value):
        return self.frame(wire.REPLY, next(self.numbers), id, True, value)

    def next(self, kind):
        return next(message for message in self._messages if message[0] == kind)

    def greet(self, then=b""):
        """Answer the host's next new hello."""
        while (session := self.next(wire.HELLO)[1]) == self.session:
            pass
        self.session, self.numbers = session, itertools.count(1)
        self.write(self.frame(wire.WELCOME, wire.VERSION, _GREETING) + then)

    def _read(self):
        decoder = frames.Decoder()
        while True:
            select.select([self._fd], [], [])
            yield from map(msgpack.unpackb, filter(None, decoder.feed(os.read(self._fd, 4096))))


def oversized(port):
    while True:
        port.write(frames.MARK + (1 << 31).to_bytes(4) + bytes(4 << 20))


def nested(port):
    port.write(frames.encode(b"\x91" * 100_000 + b"\x00"))


def crowded(port):
    port.write(port.reply("any", [[{}] * 1000] * 1000))


def shapeless(port):
    port.write(port.frame(wire.REQUEST, 1, "any", "run", {}))


def out_of_order(port):
    while True:
        next(port.numbers)
        port.write(port.reply("any", None))
        port.greet()


def unrequested(port):
    while True:
        port.write(b"".join(port.reply("nobody", None) for _ in range(500)))


def repeated(port):
    many = port.frame(wire.WELCOME, wire.VERSION, _GREETING) * 500
    while True:
        port.write(many)


def repeated_large(port):
    large = port.reply("nobody", bytes(frames.MAX_PAYLOAD - 100))
    while True:
        port.write(large)


def false_starts(port):
    while True:
        port.write(frames.MARK * 10_000)


def bulk_noise(port):
    port.write(port.reply("nobody", {"data": 1}))
    while True:
        port.write(bytes(1 << 20), port.bulk)


def announces_too_much(port):
    port.write(port.reply("nobody", {"data": 1 << 40}))


def announces_unasked(port):
    while True:
        port.write(port.reply("nobody", {"data": frames.MAX_PAYLOAD}))


def deaf(port):
    """Read nothing."""


def console(port):
    with open("/dev/console", "wb", buffering=0) as file:
        while True:
            file.write(b"\x1b[2Jflood" * 500)


def empty_pages(port, entries=()):
    for page in itertools.count():
        while (request := port.next(wire.REQUEST))[4] != "list":
            pass
        port.write(port.reply(request[3], {"entries": entries, "next": b"%020d" % page}))


def heavy_pages(port):
    empty_pages(port, [{**_ENTRY, "name": b"name", "target": b"x" * 4096}] * 400)


def main():
    port = Port()
    port.write(bytes(100))  # The host takes this for a loss, and so tells of a new session.
    port.greet()
    Path("/dev/console").write_text("the liar has the port\n")
    globals()[sys.argv[2]](port)
    signal.pause()


main()

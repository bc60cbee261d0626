"""Unix sockets in a folder whose path may be longer than a socket's address can be."""

import contextlib
import os
import socket
from collections.abc import Iterator, Sequence
from pathlib import Path

import trio


@contextlib.contextmanager
def _new_socket(path: Path, kind: int = socket.SOCK_STREAM) -> Iterator[tuple[socket.socket, str]]:
    with contextlib.ExitStack() as always, contextlib.ExitStack() as on_error:
        folder = os.open(path.parent, os.O_PATH)
        always.callback(os.close, folder)
        sock = on_error.enter_context(socket.socket(socket.AF_UNIX, kind))
        yield sock, f"/proc/self/fd/{folder}/{path.name}"
        on_error.pop_all()


def listen(path: Path) -> socket.socket:
    path.unlink(missing_ok=True)
    with _new_socket(path) as (sock, address):
        sock.bind(address)
        sock.listen(128)
        return sock


def bind_for_datagrams(path: Path) -> socket.socket:
    path.unlink(missing_ok=True)
    with _new_socket(path, socket.SOCK_DGRAM) as (sock, address):
        sock.bind(address)
        return sock


def send_descriptors(path: Path, fds: Sequence[int]) -> None:
    """Send them in one datagram, without blocking."""
    with _new_socket(path, socket.SOCK_DGRAM) as (sock, address), sock:
        sock.setblocking(False)
        sock.connect(address)
        socket.send_fds(sock, [b" "], fds)


def connect(path: Path) -> socket.socket:
    """Connect without blocking: the listener need not have accepted yet."""
    with _new_socket(path) as (sock, address):
        sock.setblocking(False)
        sock.connect(address)
        return sock


async def connect_in_turn(path: Path) -> socket.socket:
    """Like `connect`, but wait while the listener's queue is full. QEMU's holds only two."""
    while True:
        try:
            return connect(path)
        except BlockingIOError:
            await trio.sleep(0.005)  # A Unix socket cannot be polled for this.


def is_listening(path: Path) -> bool:
    try:
        connect(path).close()
    except (FileNotFoundError, ConnectionRefusedError):
        return False
    except BlockingIOError:
        pass
    return True

"""One QEMU, driven with plain Popen and raw QMP. All calls block, on a thread of trio's."""

import contextlib
import json
import os
import socket
import subprocess
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import trio

import qsbx

T = TypeVar("T")
Order = tuple[str, dict[str, Any]]

_CANCEL_SECONDS = 0.2
_SILENCE_SECONDS = 420  # A cold boot under emulation, on a busy host.
_LOG = "floor.log"
_EVIDENCE_BYTES = 2000


class Qemu:
    """A stopped QEMU in the process group `group`, whose sockets are connected as it starts."""

    def __init__(
        self, folder: Path, argv: Callable[[int, int, int, int], list[str]], group: int
    ) -> None:
        self._folder = folder
        self._unread = b""
        self._greeted = False
        with contextlib.ExitStack() as passed, contextlib.ExitStack() as kept:
            fds, ends = [], []
            for name in ("qmp.sock", "agent.sock", "bulk.sock"):
                listener, end = (socket.socket(socket.AF_UNIX) for _ in range(2))
                fds.append(passed.enter_context(listener).fileno())
                ends.append(kept.enter_context(end))
                _join(listener, end, folder, name)
            self._monitor, self._channel, unused = ends
            unused.close()
            log = passed.enter_context(open(folder / _LOG, "wb"))
            fds.append(log.fileno())
            self._process = subprocess.Popen(
                argv(*fds),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=fds,
                cwd=folder,
                env={},
                process_group=group,
            )
            kept.pop_all()

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()
        self._monitor.close()
        self._channel.close()

    def order(self, orders: Sequence[Order], fd: int | None = None) -> None:
        """Send commands in one write, and wait for no reply."""
        orders = orders if self._greeted else [("qmp_capabilities", {}), *orders]
        self._greeted = True
        text = "".join(json.dumps({"execute": verb, "arguments": args}) for verb, args in orders)
        fds = [] if fd is None else [fd]
        self.retry_on_timeout(socket.send_fds, self._monitor, [text.encode()], fds)

    def wait_for(self, event: str, status: str | None = None) -> None:
        while True:
            while b"\n" not in self._unread:
                self._unread += self.retry_on_timeout(self._monitor.recv, 1 << 16) or self._ended()
            line, _, self._unread = self._unread.partition(b"\n")
            message = json.loads(line)
            found = message.get("data", {}).get("status")
            if "error" in message or found == "failed":
                raise self._failure(f"said {line.decode().strip()}")
            if (message.get("event"), found) == (event, status):
                return

    def send(self, data: bytes | memoryview, to: socket.socket | None = None) -> None:
        """Send all of `data`, by default to the guest."""
        view = memoryview(data)
        while view:
            view = view[self.retry_on_timeout((to or self._channel).send, view) :]

    def fill(self, buffer: memoryview) -> None:
        """Fill `buffer` from the guest."""
        while buffer:
            buffer = buffer[
                self.retry_on_timeout(self._channel.recv_into, buffer) or self._ended() :
            ]

    def retry_on_timeout(self, call: Callable[..., T], *args: object) -> T:
        """Repeat a socket's call until it does not time out, or the caller is cancelled."""
        deadline = time.monotonic() + _SILENCE_SECONDS
        while time.monotonic() < deadline:
            trio.from_thread.check_cancelled()
            try:
                return call(*args)
            except TimeoutError:
                continue
            except ConnectionError:
                self._ended()
        raise self._failure(f"was silent for {_SILENCE_SECONDS} s")

    def _ended(self) -> Any:
        raise self._failure("ended")

    def _failure(self, what: str) -> qsbx.BootError:
        log = (self._folder / _LOG).read_bytes()[-_EVIDENCE_BYTES:].decode(errors="replace")
        return qsbx.BootError(f"the floor's QEMU {what}", console=log)


def socket_pair() -> tuple[socket.socket, socket.socket]:
    """Return an end for `Qemu.retry_on_timeout`, and one to pass to QEMU."""
    ours, theirs = socket.socketpair()
    ours.settimeout(_CANCEL_SECONDS)
    return ours, theirs


def _join(listener: socket.socket, end: socket.socket, folder: Path, name: str) -> None:
    handle = os.open(folder, os.O_PATH)
    try:
        path = f"/proc/self/fd/{handle}/{name}"  # The real one may be too long for a socket.
        listener.bind(path)
        listener.listen()
        end.connect(path)
        end.settimeout(_CANCEL_SECONDS)
        os.unlink(path)
    finally:
        os.close(handle)

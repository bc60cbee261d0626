"""A script that has a guest write out its caches, when it must end and its owner has died.

The watchdog runs it just inside the VM's folder, bounds its time, and then kills the VM. It leaves
the file `FLUSHED` in that folder if it has succeeded. Its arguments are the folders to import
msgpack and the agent's protocol from.
"""

import json
import os
import select
import socket
import sys
import time
from typing import TextIO

QMP_SOCKET, CHANNEL_SOCKET = "qmp.sock", "agent.sock"
FLUSHED = "flushed"
_AGAIN_SECONDS = 2.0


def _connect(name: str) -> socket.socket:
    sock = socket.socket(socket.AF_UNIX)
    sock.connect(name)
    return sock


def _execute(monitor: TextIO, command: str) -> bool:
    print(json.dumps({"execute": command, "id": command}), file=monitor, flush=True)
    return "return" in next(m for m in map(json.loads, monitor) if m.get("id") == command)


def _shut_down() -> bool:
    """Have the agent end the guest's commands and sync, and return whether it did."""
    from qsbx_agent import wire

    _connect(CHANNEL_SOCKET).close()  # This unblocks a port that missed its last host's leaving.
    with _connect(CHANNEL_SOCKET) as sock:
        caller, epoch, welcomed = wire.Caller(), os.urandom(8).hex(), False
        caller.request("last", "shut_down", {})

        def say_hello() -> None:
            body = {"now": time.time(), "entropy": os.urandom(64), "owner": ""}
            caller.hello(os.urandom(8).hex(), epoch, body)

        say_hello()
        while True:
            while caller.outbox:
                sock.sendall(caller.outbox.popleft())
            if not select.select([sock], [], [], None if welcomed else _AGAIN_SECONDS)[0]:
                say_hello()
            elif not (data := sock.recv(1 << 18)):
                return False
            else:
                for event in caller.receive(data):
                    if isinstance(event, wire.Reply):
                        return event.ok
                    if not (welcomed := isinstance(event, wire.Welcome)):
                        say_hello()


def main() -> None:
    with _connect(QMP_SOCKET) as sock, sock.makefile("rw") as monitor:
        _execute(monitor, "qmp_capabilities")
        _execute(monitor, "migrate_cancel")
        while not _execute(monitor, "cont"):  # It may be paused, or half way through a save.
            time.sleep(0.05)
        if _shut_down() and _execute(monitor, "stop"):  # Stopping writes out QEMU's own caches.
            os.close(os.open(FLUSHED, os.O_WRONLY | os.O_CREAT, 0o600))


if __name__ == "__main__":
    sys.path += sys.argv[1:]
    os.chdir(os.pardir)
    main()

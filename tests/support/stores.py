"""Real MinIO, as deploy/store.sh starts it, in network namespaces with no route out."""

import contextlib
import os
import shlex
import signal
import socket
import subprocess
import sys
from pathlib import Path

from tests.support import namespaces

SCRIPT = Path(__file__).parents[2] / "deploy/store.sh"
PORT = 9000
CREDENTIALS = {"AWS_ACCESS_KEY_ID": "tester", "AWS_SECRET_ACCESS_KEY": "a-password-for-tests"}

# Passes on each connection to a socket that it inherits.
_RELAY = f"""
import contextlib, os, socket, sys, threading
def copy(source, target):
    with contextlib.suppress(OSError):
        pipe = os.pipe()
        try:
            while count := os.splice(source.fileno(), pipe[1], 1 << 20):
                while count := count - os.splice(pipe[0], target.fileno(), count):
                    pass
        finally:
            os.close(pipe[0]), os.close(pipe[1])
    with contextlib.suppress(OSError):
        target.shutdown(socket.SHUT_RDWR)
listener = socket.socket(fileno=int(sys.argv[1]))
while True:
    pair = listener.accept()[0], socket.create_connection(("127.0.0.1", {PORT}))
    for each, other in (pair, pair[::-1]):
        each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        threading.Thread(target=copy, args=(each, other)).start()
"""


@contextlib.contextmanager
def started(place, folder, *nodes):
    """Yield the script's process. Its first line of output says that the store is ready."""
    routes = subprocess.check_output([*place.prefix, "ip", "route"], text=True)
    assert "default" not in routes and " via " not in routes
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    env = {"PATH": path, "HOME": str(folder), **CREDENTIALS}
    argv = [*place.prefix, SCRIPT, folder, *nodes]
    with subprocess.Popen(argv, env=env, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def variables(process):
    words = shlex.split(process.stdout.readline())
    assert words[:1] == ["export"], "the store did not start"
    return CREDENTIALS | dict(word.split("=", 1) for word in words[1:])


@contextlib.contextmanager
def trial(folder):
    """Yield a namespace that has a store on its loopback, and the variables for that."""
    with namespaces.namespace() as place, started(place, folder) as process:
        yield place, variables(process)


class Way:
    """A way to the store on a namespace's loopback, which a test can break."""

    ports = set()  # noqa: RUF012  Of all that this process has had.

    def __init__(self, place, address="127.0.0.1"):
        self._place, self._address, self._port, self._process = place, address, 0, None
        self.mend()
        self.url = f"http://{address}:{self._port}"
        self.ports.add(self._port)

    def mend(self):
        self.cut()
        with socket.create_server((self._address, self._port), backlog=256) as listener:
            self._port, fd = listener.getsockname()[1], listener.fileno()
            argv = [*self._place.prefix, sys.executable, "-c", _RELAY, str(fd)]
            self._process = subprocess.Popen(argv, pass_fds=[fd])

    def silence(self):
        self._process.send_signal(signal.SIGSTOP)

    def cut(self):
        if self._process is not None:
            self._process.kill()
            self._process.wait()

    close = cut

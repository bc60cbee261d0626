"""Network namespaces on one switch, with no route out. Making them needs root."""

import contextlib
import ctypes
import os
import subprocess
from unittest import mock

from trio._core import _thread_cache

_CLONE_NEWNET = 0x40000000
SWITCH = "switch"


def address(number):
    return f"10.99.0.{number}"


class Namespace:
    """`prefix` starts a command in it."""

    def __init__(self, pid):
        self.pid = pid
        self.prefix = ["nsenter", f"--net=/proc/{pid}/ns/net"]

    def run(self, *commands):
        for command in commands:
            subprocess.run([*self.prefix, *command.split()], check=True)

    @contextlib.contextmanager
    def entered(self):
        """Have the sockets that this thread makes during the block belong to it."""
        with open("/proc/thread-self/ns/net") as before, open(f"/proc/{self.pid}/ns/net") as inside:
            _join(inside)
            try:
                # A thread stays in the namespace that it was born in, and trio reuses its threads.
                with mock.patch.object(_thread_cache, "THREAD_CACHE", _thread_cache.ThreadCache()):
                    yield
            finally:
                _join(before)


def _join(file):
    if ctypes.CDLL(None, use_errno=True).setns(file.fileno(), _CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), "setns failed")


@contextlib.contextmanager
def namespace():
    assert os.geteuid() == 0, "this test makes network namespaces, and so needs root"
    argv = ["unshare", "--net", "sh", "-c", "ip link set lo up && echo && exec cat"]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        try:
            assert holder.stdout.readline()
            yield Namespace(holder.pid)
        finally:
            holder.kill()


@contextlib.contextmanager
def network(count):
    """Yield the hub, at address 1, and hosts from address 2 on. Each has a bridge `SWITCH`."""

    def add_bridge(place, number):
        place.run(
            f"ip link add {SWITCH} address 02:00:00:00:00:{number:02} type bridge",
            f"ip address add {address(number)}/24 dev {SWITCH}",
            f"ip link set {SWITCH} up",
        )

    with contextlib.ExitStack() as stack:
        hub, *hosts = (stack.enter_context(namespace()) for _ in range(count + 1))
        add_bridge(hub, 1)
        for number, host in enumerate(hosts, start=2):
            add_bridge(host, number)
            hub.run(
                f"ip link add port{number} type veth peer name uplink netns {host.pid}",
                f"ip link set port{number} master {SWITCH} up",
            )
            host.run(f"ip link set uplink master {SWITCH} up")
        yield hub, *hosts


def parting(state):
    """Return the hub's commands that cut ("on") or mend ("off") the link between two hosts."""
    return [f"bridge link set dev port{number} isolated {state}" for number in (2, 3)]

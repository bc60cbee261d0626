"""PID 1: mount the image, start the agent beside it, and become the image's init or reap orphans.

The agent keeps the runtime as its root, in a mount namespace of its own, so nothing that happens
to the image's files can stop it.
"""

import contextlib
import fcntl
import os
import socket
import struct
import sys
import time
import traceback

if __name__ == "__main__":
    sys.path[0:1] = ["/run", "/usr/lib/python3/dist-packages"]

from qsbx_agent import devices, disks, init, linux, mounts, port, routing, server, wire

_ROOT = "/sysroot"
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1


def _raise_loopback() -> None:
    with socket.socket() as sock:
        fcntl.ioctl(sock, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))


def _wait_for_image() -> None:
    """Tell the host that all is done which needs no image. It saves the guest here, as a blank."""
    with linux.closing(port.open_port(b"qsbx.agent")) as fd:
        os.set_blocking(fd, True)
        os.write(fd, b".")
    while disks.size_of(0) == wire.BLANK_DISK:
        time.sleep(0.01)


def _start_agent(gate: init.Gate | None) -> int:
    """Fork the agent, and enter the image once the agent has a namespace of its own."""
    parent, child = socket.socketpair()
    if (pid := os.fork()) == 0:
        try:
            parent.close()
            with child:
                linux.unshare(linux.CLONE_NEWNS)
                linux.unmount(_ROOT, linux.MNT_DETACH)
                child.send(b".")
                child.recv(1)
            if gate is not None and (agent := os.fork()):  # The image's init will not watch it.
                linux.set_name(b"qsbx-watch")
                _outlive(agent)
            server.serve(gate)
        except BaseException:
            traceback.print_exc()
        os._exit(1)
    child.close()
    with parent:
        parent.recv(1)
        os.chdir(_ROOT)
        linux.mount(".", "/", flags=linux.MS_MOVE)
        os.chroot(".")
        devices.lend_runtime(pid)
    return pid


def _outlive(agent: int) -> None:
    while os.wait()[0] != agent:
        pass
    os.write(2, b"qsbx: the agent has died, so the guest is powering off\n")
    os.sync()
    linux.power_off()


def main() -> None:
    os.umask(0o022)
    mounts.mount_kernel_filesystems("")
    _raise_loopback()
    routing.set_up()
    devices.set_up()
    if disks.size_of(0) == wire.BLANK_DISK:
        _wait_for_image()
    mounts.mount_image(_ROOT)
    with contextlib.suppress(OSError):  # A full or damaged disk must not keep it from booting.
        routing.name_the_resolver(f"{_ROOT}/etc")
    gate = init.Gate() if init.is_usable(_ROOT) else None
    agent = _start_agent(gate)
    if gate is not None:
        gate.become_init()
    linux.set_name(b"init")
    _outlive(agent)


if __name__ == "__main__":
    main()

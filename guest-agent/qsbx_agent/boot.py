"""PID 1: mount the image, start the agent beside it, and reap orphans ever after.

The agent keeps the runtime as its root, in a mount namespace of its own, so nothing that happens
to the image's files can stop it.
"""

import fcntl
import os
import socket
import struct
import sys
import traceback

if __name__ == "__main__":
    sys.path[0:1] = ["/run", "/usr/lib/python3/dist-packages"]

from qsbx_agent import disks, linux, routing, server
from qsbx_agent.linux import MS_BIND, MS_MOVE, MS_NODEV, MS_NOSUID

_ROOT = "/sysroot"
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1


def _mount_kernel_filesystems(root: str) -> None:
    linux.mount("proc", f"{root}/proc", "proc", MS_NOSUID | MS_NODEV)
    linux.mount("sysfs", f"{root}/sys", "sysfs", MS_NOSUID | MS_NODEV)
    linux.mount("cgroup2", f"{root}/sys/fs/cgroup", "cgroup2", MS_NOSUID | MS_NODEV)


def _mount_image() -> None:
    disks.mount(0, _ROOT, read_only=False)
    _mount_kernel_filesystems(_ROOT)
    linux.mount("devtmpfs", f"{_ROOT}/dev", "devtmpfs", MS_NOSUID, "mode=755")
    linux.mount("devpts", f"{_ROOT}/dev/pts", "devpts", MS_NOSUID, "gid=5,mode=620,ptmxmode=666")
    linux.mount("tmpfs", f"{_ROOT}/dev/shm", "tmpfs", MS_NOSUID | MS_NODEV, "size=40%")
    linux.mount("tmpfs", f"{_ROOT}/run", "tmpfs", MS_NOSUID | MS_NODEV, "size=10%,mode=755")
    linux.mount("/usr/lib/modules", f"{_ROOT}/usr/lib/modules", flags=MS_BIND)
    os.mkdir(f"{_ROOT}/run/lock")
    os.chmod(f"{_ROOT}/run/lock", 0o1777)
    for name, target in (("fd", ""), ("stdin", "/0"), ("stdout", "/1"), ("stderr", "/2")):
        os.symlink(f"/proc/self/fd{target}", f"{_ROOT}/dev/{name}")


def _raise_loopback() -> None:
    with socket.socket() as sock:
        fcntl.ioctl(sock, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))


def _start_agent() -> int:
    """Fork the agent, and enter the image once the agent has a namespace of its own."""
    parent, child = socket.socketpair()
    if (pid := os.fork()) == 0:
        try:
            parent.close()
            with child:
                linux.unshare(linux.CLONE_NEWNS)
                linux.detach(_ROOT)
                child.send(b".")
                child.recv(1)
            server.serve()
        except BaseException:
            traceback.print_exc()
        os._exit(1)
    child.close()
    with parent:
        parent.recv(1)
        os.chdir(_ROOT)
        linux.mount(".", "/", flags=MS_MOVE)
        os.chroot(".")
    return pid


def main() -> None:
    os.umask(0o022)
    _mount_kernel_filesystems("")
    _mount_image()
    _raise_loopback()
    routing.set_up(_ROOT)
    agent = _start_agent()
    linux.set_name(b"init")
    while os.wait()[0] != agent:
        pass
    os.write(2, b"qsbx: the agent has died, so the guest is powering off\n")
    os.sync()
    linux.power_off()


if __name__ == "__main__":
    main()

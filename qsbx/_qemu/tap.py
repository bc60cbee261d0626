"""Tap devices on the operator's bridges. One exists for as long as its descriptor is open."""

import fcntl
import os
import socket
import struct
import subprocess

from .._model.errors import BootError

HELPERS = ("/usr/lib/qemu/qemu-bridge-helper", "/usr/libexec/qemu-bridge-helper")
_HELPER_SECONDS = 10
_TUNSETIFF, _IFF_TAP, _IFF_NO_PI = 0x400454CA, 0x0002, 0x1000
_SIOCBRADDIF, _SIOCSIFFLAGS, _SIOCSIFHWADDR, _IFF_UP = 0x89A2, 0x8914, 0x8924, 1
_ETHERNET = 1


def require_bridge(bridge: str) -> None:
    try:
        socket.if_nametoindex(bridge)
    except OSError:
        raise BootError(f"the host has no bridge named {bridge}") from None


def open_tap(bridge: str) -> int:
    """Return a descriptor for a new port of `bridge`. This blocks.

    It has no offloads, since a template boots with no tap and its guest keeps what it agreed on.
    """
    require_bridge(bridge)
    try:
        return _make(bridge)
    except PermissionError:
        return _ask_helper(bridge)
    except OSError as error:
        raise BootError(f"cannot join the bridge {bridge}: {error.strerror}") from None


def _make(bridge: str) -> int:
    fd = os.open("/dev/net/tun", os.O_RDWR)
    try:
        name = fcntl.ioctl(
            fd, _TUNSETIFF, struct.pack("16sH22x", b"qsbx%d", _IFF_TAP | _IFF_NO_PI)
        )[:16]
        index = socket.if_nametoindex(name.rstrip(b"\0").decode())
        with socket.socket() as sock:
            # A bridge takes the lowest hardware address of its ports, which this must not be.
            high = struct.pack("16sH6s16x", name, _ETHERNET, b"\xfe" + os.urandom(5))
            fcntl.ioctl(sock, _SIOCSIFHWADDR, high)
            fcntl.ioctl(sock, _SIOCBRADDIF, struct.pack("16si20x", bridge.encode(), index))
            fcntl.ioctl(sock, _SIOCSIFFLAGS, struct.pack("16sH22x", name, _IFF_UP))
    except OSError:
        os.close(fd)
        raise
    return fd


def _ask_helper(bridge: str) -> int:
    helper, said = next(filter(os.path.exists, HELPERS), None), "there is no qemu-bridge-helper"
    ours, theirs = socket.socketpair()
    with ours, theirs:
        if helper is not None:
            done = subprocess.run(
                [helper, f"--br={bridge}", f"--fd={theirs.fileno()}"],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=_HELPER_SECONDS,
            )
            if done.returncode == 0:
                os.set_inheritable(fd := socket.recv_fds(ours, 1, 1)[1][0], False)
                return fd
            said = done.stderr.decode(errors="replace")
    raise BootError(
        f"this user may not join the bridge {bridge}",
        stderr=said,
        hint=f"make qemu-bridge-helper setuid, and add `allow {bridge}` to /etc/qemu/bridge.conf",
    )

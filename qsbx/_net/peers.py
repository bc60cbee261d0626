"""Asking the kernel which user is at the other end of a TCP connection within this machine."""

import os
import socket
import struct

_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST = 4, 20, 1
_HEADER = struct.Struct("IHHII")  # nlmsghdr
_REQUEST = struct.Struct("BBxxI36sI8s")  # inet_diag_req_v2
_REPLY = struct.Struct("4x4s44x12xII")  # Of inet_diag_msg: the ports, the uid and the inode.
_ANY_STATE, _ANY_COOKIE = 0xFFFFFFFF, b"\xff" * 8

Address = tuple[str, int]


def owner(local: Address, remote: Address) -> int:
    """Return the uid of the IPv4 socket at `local` that is connected to `remote`.

    Raises OSError if the kernel cannot tell, as it may not once that socket has been closed.
    """
    ports = struct.pack("!HH", local[1], remote[1])
    ends = b"".join(socket.inet_aton(host).ljust(16, b"\0") for host, _ in (local, remote))
    body = _REQUEST.pack(
        socket.AF_INET, socket.IPPROTO_TCP, _ANY_STATE, ports + ends, 0, _ANY_COOKIE
    )
    head = _HEADER.pack(_HEADER.size + len(body), _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST, 0, 0)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
        kernel.send(head + body)
        reply = kernel.recv(4096, socket.MSG_DONTWAIT)  # It answers before `send` returns.
    if _HEADER.unpack_from(reply)[1] != _SOCK_DIAG_BY_FAMILY:
        code = -struct.unpack_from("i", reply, _HEADER.size)[0]
        raise OSError(code, os.strerror(code))
    found, uid, inode = _REPLY.unpack_from(reply, _HEADER.size)
    # With no such connection, the kernel describes the listener. A closed socket shows as root's.
    if found != ports or (uid, inode) == (0, 0):
        raise ConnectionError("it has been closed already")
    return int(uid)

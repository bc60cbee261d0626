"""The floor's whole guest: PID 1, which runs in place of the agent.

An order is a letter and an eight-byte number. "i" first swallows that many bytes, and "o" first
sends that many. "I" and "O" have the image's `dd` do that, to and from a file on its disk. Every
order is then answered with itself.
"""

import os
import select
import time

ORDER_SIZE = 9
_IMAGE = "/sysroot"

# The driver moves one buffer of these sizes per read or write, but many per readv or writev.
_READ_BUFFER, _WRITE_BUFFER = 4096, 32768
_BUFFERS_PER_CALL = 64


def _open_port() -> int:
    while not (ports := [name for name in os.listdir("/dev") if name.startswith("vport")]):
        time.sleep(0.01)
    return os.open(f"/dev/{min(ports)}", os.O_RDWR)


def _swallow(port: int, size: int) -> None:
    slots = [bytearray(_READ_BUFFER)] * _BUFFERS_PER_CALL
    while size:
        # A read blocks until every slot has had its turn, so none may be to spare.
        size -= os.readv(port, slots[: size // _READ_BUFFER] or [bytearray(size)])


def _pour(port: int, size: int) -> None:
    slots = [bytes(_WRITE_BUFFER)] * _BUFFERS_PER_CALL
    while size:
        size -= os.writev(port, slots[: size // _WRITE_BUFFER] or [bytes(size)])


def _dd(port: int, *args: str) -> None:
    if not os.path.ismount(_IMAGE):
        os.spawnv(os.P_WAIT, "/usr/bin/busybox", ["mount", "-t", "ext4", "/dev/vdb", _IMAGE])
    argv = [
        "chroot",
        _IMAGE,
        "/bin/dd",
        "bs=1M",
        "iflag=fullblock,count_bytes",
        "status=none",
        *args,
    ]
    streams = [(os.POSIX_SPAWN_DUP2, port, 0), (os.POSIX_SPAWN_DUP2, port, 1)]
    if os.waitpid(os.posix_spawn("/usr/bin/busybox", argv, {}, file_actions=streams), 0)[1]:
        raise SystemExit("dd has failed")


def main() -> None:
    port, changes, order = _open_port(), select.epoll(), b""
    # While the host is away a read returns nothing at once, and only an edge tells of its return.
    changes.register(port, select.EPOLLIN | select.EPOLLET)
    while True:
        if not (data := os.read(port, ORDER_SIZE - len(order))):
            changes.poll()
        elif len(order := order + data) == ORDER_SIZE:
            if order[:1] == b"i":
                _swallow(port, int.from_bytes(order[1:]))
            elif order[:1] == b"o":
                _pour(port, int.from_bytes(order[1:]))
            elif order[:1] == b"I":
                _dd(port, "of=/large", "conv=fsync", f"count={int.from_bytes(order[1:])}")
            elif order[:1] == b"O":
                _dd(port, "if=/large")
                os.unlink(f"{_IMAGE}/large")
            os.write(port, order)
            order = b""


if __name__ == "__main__":
    main()

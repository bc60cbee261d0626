"""The watchdog: a script that watches one QEMU, even if the process that launched it dies.

It shares QEMU's process group, and kills the group at the deadline or when the lifeline pipe
closes. If it has been told that the guest has volumes, it first runs a command that flushes them.
It also keeps the ends of QEMU's console and stderr, and exits when those pipes close.

Arguments: descriptors for the lifeline, a FIFO that brings orders, the deposit's socket, the two
pipes, and their two logs; and the flushing command. An order is a line with any of the words
`RELEASE` and `FLUSH`, and then the deadline as a Unix time.

The deposit is the two descriptors that reach the guest's RAM, which a later owner may have no right
to open. A datagram with two descriptors leaves them here. One with a socket has them sent there.

It imports little: every VM has one.
"""

import _socket
import os
import select
import sys
import time

LOGS = ("console.log", "qemu.log")
RELEASE = "release"  # From now on, ignore the lifeline.
FLUSH = "flush"  # Flush before the kill, until an order comes without this word.
FLUSH_SECONDS = 60
_LOG_LIMIT = 128 << 10  # On reaching this, a log is cut down to its newer half.
_SIGKILL = 9


def _append(log: int, data: bytes) -> None:
    try:
        size = os.fstat(log).st_size
        if size + len(data) > _LOG_LIMIT:
            data = (os.pread(log, _LOG_LIMIT, 0) + data)[-_LOG_LIMIT // 2 :]
            os.ftruncate(log, 0)
        os.write(log, data)
    except OSError:
        pass  # A full disk costs the log, and must not cost the VM.


class _Deposit:
    def __init__(self, fd: int) -> None:
        self.socket = _socket.socket(fileno=fd)
        self._held: list[tuple[int, int, bytes]] = []

    def serve(self) -> None:
        rights = self.socket.recvmsg(1, _socket.CMSG_SPACE(8))[1]
        fds = [fd for _, _, data in rights for fd in memoryview(data).cast("i")]
        if len(fds) == 2:
            self._held = rights
        elif fds:
            asker = _socket.socket(fileno=fds[0])
            try:  # noqa: SIM105 - contextlib is one more import
                asker.sendmsg([b" "], self._held)
            except OSError:
                pass
            asker.close()


def _watch(
    deadline: float, lifeline: int, orders: int, deposit: _Deposit, logs: dict[int, int]
) -> bool:
    """Keep the logs until they end, the deadline, or the end of the lifeline.

    Return whether the last order was to flush.
    """
    poller, ends_with_owner, flush = select.poll(), True, False
    for fd in {lifeline, orders, deposit.socket.fileno(), *logs} - {-1}:
        poller.register(fd, select.POLLIN)
    # The wall clock can jump, as when the host is suspended, so it is read every few seconds.
    while logs and (left := deadline - time.time()) > 0:
        # An order that its owner sent just before dying still counts.
        for fd, _ in sorted(poller.poll(min(left, 5) * 1000), key=lambda each: each[0] != orders):
            if fd == deposit.socket.fileno():
                deposit.serve()
                continue
            data = os.read(fd, 1 << 16)
            if fd == orders:
                *words, when = data.decode().splitlines()[-1].split()
                deadline, flush = float(when), FLUSH in words
                ends_with_owner = ends_with_owner and RELEASE.encode() not in data
            elif fd == lifeline:
                deadline = 0 if ends_with_owner else deadline
                poller.unregister(fd)
            elif data:
                _append(logs[fd], data)
            else:
                poller.unregister(fd)
                del logs[fd]
    return flush


def main(fds: list[int], command: list[str]) -> None:
    deposit, logs = _Deposit(fds[2]), dict(zip(fds[3:5], fds[5:], strict=True))
    try:
        if _watch(float("inf"), fds[0], fds[1], deposit, logs) and logs:
            ended, held = os.pipe()
            os.posix_spawn(
                command[0], command, os.environ, file_actions=[(os.POSIX_SPAWN_DUP2, held, 1)]
            )
            os.close(held)
            _watch(time.time() + FLUSH_SECONDS, ended, -1, deposit, logs)
    finally:
        if logs:
            os.killpg(0, _SIGKILL)


if __name__ == "__main__":
    main(list(map(int, sys.argv[1:8])), sys.argv[8:])

"""A program that applies layers, which are on the disk in slot 2, to the filesystem in slot 1.

Its arguments are the filesystem's size and the limit to that, and then each layer's name, start and
end. It prints the filesystem's new size, or else what was wrong. Its status is 3 at the limit.
"""

import os
import sys
import tarfile

if __name__ == "__main__":
    sys.path[0] = "/run"

from qsbx_agent import disks, linux
from qsbx_agent.layer import Layer

_TARGET, _SOURCE = 1, 2
_MOUNT_POINT = "/sysroot"
_STEP = 128 << 20  # One of ext4's block groups.
_SPARE_BYTES, _SPARE_INODES = 64 << 20, 2048
_ENTRY_COST = 32 << 10  # More than an entry takes besides its data: 1,024 of them use half of each.
_TOO_LARGE = 3


class _Room:
    """Grows the filesystem only as needed, since its size is the least that a sandbox can have."""

    def __init__(self, size: int, limit: int) -> None:
        self.size = size
        self._limit = limit
        self._unchecked = _SPARE_BYTES

    def make(self, needed: int) -> None:
        self._unchecked += needed + _ENTRY_COST
        while self._unchecked >= _SPARE_BYTES // 2:
            free = os.statvfs("/")
            lacking = needed + _SPARE_BYTES - free.f_bavail * free.f_frsize
            if lacking <= 0 and free.f_favail >= _SPARE_INODES:
                self._unchecked = 0
                return
            self.size += (max(lacking, 0) // _STEP + 1) * _STEP
            if self.size > self._limit:
                os._exit(_TOO_LARGE)
            disks.grow("/", self.size)


def _unpack(size: int, limit: int, layers: list[str]) -> int:
    room = _Room(size, limit)
    with open(disks.device(_SOURCE), "rb") as source:
        os.chroot(_MOUNT_POINT)
        os.chdir("/")
        sys.meta_path.clear()  # From here on, an import would find the layers' files.
        for name, start, end in zip(layers[::3], layers[1::3], layers[2::3], strict=True):
            try:
                Layer(source, int(start), int(end), room.make).apply()
            except (OSError, ValueError, RecursionError, tarfile.TarError) as error:
                os.write(1, f"{name}: {error}"[:1000].encode(errors="backslashreplace"))
                os._exit(1)
    return room.size


def main() -> None:
    size, limit, *layers = sys.argv[1:]
    disks.mount(_TARGET, _MOUNT_POINT, read_only=False)
    if (pid := os.fork()) == 0:
        try:
            os.write(1, b"%d" % _unpack(int(size), int(limit), layers))
            os._exit(0)
        finally:
            os._exit(1)
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    linux.unmount(_MOUNT_POINT)
    os._exit(status & 0xFF)


if __name__ == "__main__":
    main()

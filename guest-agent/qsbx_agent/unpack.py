"""A program that applies a layer, which is on the disk in slot 2, to the filesystem in slot 1.

Its arguments are the filesystem's size and the limit to that, and where the layer starts and ends.
It prints the filesystem's new size, or else what was wrong.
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


class _Room:
    """Grows the filesystem only as needed, since its size is the least that a sandbox can have."""

    def __init__(self, size: int, limit: int) -> None:
        self.size = size
        self._limit = limit

    def make(self, needed: int) -> None:
        while True:
            free = os.statvfs("/")
            lacking = needed + _SPARE_BYTES - free.f_bavail * free.f_frsize
            if lacking <= 0 and free.f_favail >= _SPARE_INODES:
                return
            self.size += (max(lacking, 0) // _STEP + 1) * _STEP
            if self.size > self._limit:
                raise ValueError(f"an image holds at most {self._limit >> 30} GiB")
            disks.grow("/", self.size)


def _unpack(size: int, limit: int, start: int, end: int) -> int:
    room = _Room(size, limit)
    with open(disks.device(_SOURCE), "rb") as source:
        os.chroot(_MOUNT_POINT)
        os.chdir("/")
        sys.meta_path.clear()  # From here on, an import would find the layers' files.
        Layer(source, start, end, room.make).apply()
    return room.size


def main() -> None:
    size, limit, start, end = map(int, sys.argv[1:])
    disks.mount(_TARGET, _MOUNT_POINT, read_only=False)
    if (pid := os.fork()) == 0:
        try:
            os.write(1, b"%d" % _unpack(size, limit, start, end))
            os._exit(0)
        except (OSError, ValueError, RecursionError, tarfile.TarError) as error:
            os.write(1, str(error)[:1000].encode(errors="backslashreplace"))
        finally:
            os._exit(1)
    failed = os.waitpid(pid, 0)[1]
    linux.unmount(_MOUNT_POINT)
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()

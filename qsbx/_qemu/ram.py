"""A guest's RAM, which is QEMU's private mapping of a base, as /proc lets the host reach it."""

import contextlib
import mmap
import os
import re
import socket
import threading
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import trio

from .. import _linux, _sockets
from .qmp import QemuError, QemuGone

T = TypeVar("T")

DEPOSIT_SOCKET = "ram.sock"
YAMA = Path("/proc/sys/kernel/yama/ptrace_scope")

_WITHDRAW_SECONDS = 10
_ENTRY, _ENTRIES_AT_ONCE = 8, 1 << 18
# The last byte of a page's entry in `pagemap`.
_PRESENT, _SWAPPED, _OF_FILE, _EXCLUSIVE = 0x80, 0x40, 0x20, 0x01
_IS_CHANGED = bytes(bool(n & (_PRESENT | _SWAPPED)) and not n & _OF_FILE for n in range(256))
_IS_WRITTEN = bytes(_IS_CHANGED[n] and bool(n & (_EXCLUSIVE | _SWAPPED)) for n in range(256))


class Ram:
    """Its calls block, and raise QemuGone once QEMU has ended. Any thread may make them."""

    def __init__(self, size: int, address: int, memory: int, pagemap: int) -> None:
        self.size = size
        self._address, self._memory, self._pagemap = address, memory, pagemap
        self._lock, self._users, self._is_open = threading.Lock(), 1, True

    def close(self) -> None:
        if self._is_open:
            self._is_open = False
            self._release()

    def changed(self, *, without_zeros: bool = False) -> list[tuple[int, int]]:
        """Return the offset and length of each run of pages that may differ from the base.

        With no base, that includes pages which were only read, unless `without_zeros`.
        """
        table, page = _IS_WRITTEN if without_zeros else _IS_CHANGED, mmap.PAGESIZE
        first, count = self._address // page, self.size // page
        runs = []
        for start in range(0, count, _ENTRIES_AT_ONCE):
            wanted = min(_ENTRIES_AT_ONCE, count - start) * _ENTRY
            entries = self._call(os.pread, self._pagemap, wanted, (first + start) * _ENTRY)
            if len(entries) < wanted:
                raise QemuGone("QEMU has gone")
            marks, end = entries[_ENTRY - 1 :: _ENTRY].translate(table) + b"\0", 0
            while (at := marks.find(1, end)) >= 0:
                end = marks.find(0, at)
                runs.append(((start + at) * page, (end - at) * page))
        return runs

    def read_into(self, buffer: memoryview, offset: int) -> None:
        place = self._place(offset, len(buffer))
        if self._call(os.preadv, self._memory, [buffer], place) < len(buffer):
            raise QemuGone("QEMU has gone")

    def write(self, data: bytes | memoryview, offset: int) -> None:
        if self._call(os.pwrite, self._memory, data, self._place(offset, len(data))) < len(data):
            raise QemuGone("QEMU has gone")

    def _call(self, function: Callable[..., T], *args: object) -> T:
        """The descriptors stay open meanwhile, or their numbers could come to mean other files."""
        with self._lock:
            if not self._is_open:
                raise QemuGone("QEMU has gone")
            self._users += 1
        try:
            return function(*args)
        finally:
            self._release()

    def _release(self) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                os.close(self._memory)
                os.close(self._pagemap)

    def _place(self, offset: int, length: int) -> int:
        if not 0 <= offset <= self.size - length:  # Around the RAM is the rest of QEMU.
            raise QemuError("that is not within the guest's memory")
        return self._address + offset


def open_ram(pid: int, size: int, folder: Path) -> Ram:
    """Reach the RAM of a QEMU that this process started, and deposit that with its watchdog."""
    address = _find_mapping(pid, size)
    assert address is not None
    fds = _open_both(pid)
    with contextlib.suppress(OSError):  # Then an adopter tries to open them itself.
        _sockets.send_descriptors(folder / DEPOSIT_SOCKET, fds)
    return Ram(size, address, *fds)


async def recover_ram(pid: int, size: int, folder: Path) -> Ram | None:
    """Reach the RAM of another owner's QEMU. Return None if that writes to its file, as format 1's.

    Under Yama only an ancestor may open it, which is why the watchdog has a deposit.
    """
    if (address := _find_mapping(pid, size)) is None:
        return None
    return Ram(size, address, *(await _withdraw(folder) or _open_both(pid)))


def _find_mapping(pid: int, size: int) -> int | None:
    with open(_open(pid, "maps", os.O_RDONLY), "rb") as maps:
        rows = re.findall(rb"^(\w+)-(\w+) rw-([ps]) 0+ \S+ (?!0 )", maps.read(), re.MULTILINE)
    found = [(int(at, 16), how) for at, end, how in rows if int(end, 16) - int(at, 16) == size]
    if len(found) != 1:
        raise (QemuError if rows else QemuGone)("the guest's memory is not to be found in QEMU")
    return found[0][0] if found[0][1] == b"p" else None


def _open_both(pid: int) -> list[int]:
    with _linux.closing(_open(pid, "pagemap", os.O_RDONLY)) as pagemap:
        return [_open(pid, "mem", os.O_RDWR), os.dup(pagemap)]


def _open(pid: int, name: str, flags: int) -> int:
    path = f"/proc/{pid}/{name}"
    with contextlib.suppress(PermissionError):
        return os.open(path, flags)
    owner = os.stat(path)
    # Root in a container cannot look into another user's process, but can be that user.
    with contextlib.suppress(PermissionError), _linux.file_identity(owner.st_uid, owner.st_gid):
        return os.open(path, flags)
    raise QemuError("this host does not let qsbx read the memory of its own QEMU")


async def _withdraw(folder: Path) -> list[int]:
    ours, theirs = socket.socketpair()
    with ours, contextlib.suppress(OSError), trio.move_on_after(_WITHDRAW_SECONDS):
        with theirs:
            _sockets.send_descriptors(folder / DEPOSIT_SOCKET, [theirs.fileno()])
        await trio.lowlevel.wait_readable(ours)
        for fd in (fds := socket.recv_fds(ours, 1, 2)[1]):
            os.set_inheritable(fd, False)
        return fds
    return []


def yama_problem(*, has_own_namespace: bool) -> tuple[str, str] | None:
    """Return why Yama keeps this process from its QEMUs' memory and the fix, or None."""
    with contextlib.suppress(FileNotFoundError):
        scope = int(YAMA.read_text())
        if scope > 2 or (scope == 2 and os.geteuid() != 0 and not has_own_namespace):
            why = f"kernel.yama.ptrace_scope is {scope}, so qsbx cannot save a guest's memory"
            return why, "set it to 1 in /etc/sysctl.d, and reboot if it is 3"
    return None

"""Saving and loading all of a guest but its RAM and its disks, as a stream of QEMU's migration."""

import contextlib
import os
import socket
import struct

import trio

from .. import _linux
from . import control
from .qmp import Monitor, QemuError

MAX_STATE = 64 << 20  # It is about 400 KB, and grows with vCPUs.
# The streams of format 1 leave out RAM by this, and QEMU loads only a stream that agrees with it.
_CAPABILITY = b"x-ignore-shared"
_HEADER, _SUBSECTION, _DESCRIPTION, _CONFIGURATION = 8, b"\5", b"\6", b"\7"
_PAGE_BITS = 12


class DeviceState:
    """The device state of one QEMU."""

    def __init__(self, monitor: Monitor, machine_type: str) -> None:
        self._monitor = monitor
        self._machine_type = machine_type
        self._incoming: socket.socket | None = None
        self._used_sets: list[int] = []
        self._disks_closed = False

    async def expect(self) -> None:
        """Have a QEMU that awaits a guest do all that it can before `load`."""
        if self._incoming is None:
            # A socket, since QEMU 7.2 has no `file:` and later ones deprecate `fd:` for files.
            ours, theirs = socket.socketpair()
            with ours, theirs:
                await control.set_capabilities(self._monitor, _CAPABILITY.decode())
                commands = [
                    ("getfd", {"fdname": "state"}),
                    ("migrate-incoming", {"uri": "fd:state"}),
                ]
                await self._monitor.execute_all(commands, fd=theirs.fileno())
                self._incoming = ours.dup()

    async def load(self, state: bytes) -> None:
        """The guest stays stopped."""
        await self.expect()
        ours, self._incoming = self._incoming, None
        assert ours is not None
        with trio.socket.from_stdlib_socket(ours) as sock, self._monitor.events() as events:
            with contextlib.suppress(trio.BrokenResourceError):
                await (stream := trio.SocketStream(sock)).send_all(state)
                await stream.send_eof()
            async for name, data in events:
                if name == "MIGRATION" and data["status"] == "completed":
                    return
                if name == "MIGRATION" and data["status"] in ("failed", "cancelled"):
                    details = await self._monitor.execute("query-migrate")
                    raise QemuError(details.get("error-desc", "the migration failed"))

    async def save(self, *, close_disks: bool) -> bytes:
        """Return a stopped guest's. This may write to its RAM, so that is saved afterwards.

        With `close_disks`, it fails unless QEMU has written out all that it holds for them. They
        open again when the guest runs.
        """
        monitor = self._monitor
        closes = close_disks and not self._disks_closed  # QEMU aborts at a second time.
        self._disks_closed |= closes
        if closes and monitor.release >= (10, 0):  # Which would only log a failure below.
            await monitor.execute("blockdev-set-active", {"active": False})
            closes = False
        with _linux.closing(_linux.memfd_create("state")) as memfd:
            with _linux.closing(os.open(f"/proc/self/fd/{memfd}", os.O_WRONLY)) as fd:
                self._used_sets.append((await monitor.execute("add-fd", fd=fd))["fdset-id"])
            # A migration would send private RAM too. This command does not, and needs no Xen.
            args = {"filename": f"/dev/fdset/{self._used_sets[-1]}", "live": closes}
            await monitor.execute("xen-save-devices-state", args)
            if (size := os.fstat(memfd).st_size) > MAX_STATE:
                raise QemuError("the saved device state is too large")
            return _as_migration(os.pread(memfd, size, 0), self._machine_type)

    async def note_running(self) -> None:
        """Call this once the guest runs. Before that, an older QEMU closes no descriptor."""
        self._disks_closed = False
        while self._used_sets:
            await self._monitor.execute("remove-fd", {"fdset-id": self._used_sets.pop()})

    def close(self) -> None:
        if self._incoming is not None:
            self._incoming.close()


def _as_migration(saved: bytes, machine_type: str) -> bytes:
    """Add the sections that a migration has before and after the devices."""

    def subsection(name: bytes, fields: bytes) -> bytes:
        name = b"configuration/" + name
        return _SUBSECTION + bytes([len(name)]) + name + struct.pack(">I", 1) + fields

    return b"".join(
        [
            saved[:_HEADER],
            _CONFIGURATION + struct.pack(">I", len(machine_type)) + machine_type.encode(),
            subsection(b"target-page-bits", struct.pack(">I", _PAGE_BITS)),
            subsection(b"capabilities", struct.pack(">IB", 1, len(_CAPABILITY)) + _CAPABILITY),
            saved[_HEADER:],
            _DESCRIPTION + struct.pack(">I", 0),
        ]
    )

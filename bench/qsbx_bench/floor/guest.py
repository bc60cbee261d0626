"""Booting, saving and waking the floor's guest, and moving bytes through its port."""

import contextlib
import functools
import os
import socket
import subprocess
import time
from collections.abc import AsyncIterator

import attrs
import trio

import qsbx

from .. import system
from .echo import ORDER_SIZE
from .files import Files
from .qemu import Order, Qemu, socket_pair

_BLOCK = 1 << 20
_CAPABILITIES = [{"capability": name, "state": True} for name in ("events", "x-ignore-shared")]
_PREPARE: list[Order] = [
    ("migrate-set-capabilities", {"capabilities": _CAPABILITIES}),
    ("getfd", {"fdname": "state"}),
]
# Starts once, outside every timing, and kills its group if this process dies.
_WATCHDOG = ["/bin/sh", "-c", "read line; kill -9 0"]


@attrs.frozen
class Wake:
    """The seconds from starting QEMU to its RESUME event, and to the guest's first reply."""

    resumed: float
    answered: float


class Floor:
    """A guest that only echoes. It starts asleep. Its timings are in seconds.

    After a call fails or is cancelled, it can only be closed.
    """

    def __init__(self, files: Files, group: int) -> None:
        self._files = files
        self._group = group
        self._qemu: Qemu | None = None
        self._state = b""

    async def wake(self) -> Wake:
        return await trio.to_thread.run_sync(self._wake)

    async def sleep(self) -> None:
        await trio.to_thread.run_sync(self._sleep)

    async def send(self, size: int) -> float:
        """Time `size` bytes on their way in, until the guest says that it has them all."""
        return await trio.to_thread.run_sync(self._exchange, b"i", size)

    async def receive(self, size: int) -> float:
        """Time `size` bytes on their way out."""
        return await trio.to_thread.run_sync(self._exchange, b"o", size)

    async def through_disk(self, size: int) -> tuple[float, float]:
        """Time `dd` moving `size` bytes from the port to a synced file, and then back."""
        inward = await trio.to_thread.run_sync(self._exchange, b"I", size)
        return inward, await trio.to_thread.run_sync(self._exchange, b"O", size)

    def _launch(self, *, incoming: bool) -> Qemu:
        assert self._qemu is None
        argv = functools.partial(self._files.argv, incoming=incoming)
        self._qemu = Qemu(self._files.folder, argv, self._group)
        return self._qemu

    def _boot(self) -> None:
        self._launch(incoming=False).order([("cont", {})])
        self._exchange(b"e", 0)
        self._sleep()

    def _wake(self) -> Wake:
        began = time.perf_counter()
        qemu = self._launch(incoming=True)
        ours, theirs = socket_pair()
        with ours:
            with theirs:
                # The guest was saved running, so an early `cont` starts it once it is loaded.
                load: list[Order] = [("cont", {}), ("migrate-incoming", {"uri": "fd:state"})]
                qemu.order([*_PREPARE, *load], theirs.fileno())
            qemu.send(self._state, ours)
            ours.shutdown(socket.SHUT_WR)
            qemu.wait_for("RESUME")
            resumed = time.perf_counter() - began
        self._exchange(b"e", int.from_bytes(os.urandom(8)))
        return Wake(resumed, time.perf_counter() - began)

    def _sleep(self) -> None:
        qemu = self._qemu
        assert qemu is not None
        ours, theirs = socket_pair()
        with ours:
            with theirs:
                qemu.order([*_PREPARE, ("migrate", {"uri": "fd:state"})], theirs.fileno())
            self._state = b"".join(iter(lambda: qemu.retry_on_timeout(ours.recv, _BLOCK), b""))
        qemu.wait_for("MIGRATION", "setup")  # Past the events of the wake.
        qemu.wait_for("MIGRATION", "completed")
        self._kill()

    def _exchange(self, letter: bytes, number: int) -> float:
        qemu = self._qemu
        assert qemu is not None
        order, reply = letter + number.to_bytes(ORDER_SIZE - 1), bytearray(ORDER_SIZE)
        size = 0 if letter == b"e" else number
        block = memoryview(bytearray(min(size, _BLOCK)))
        began = time.perf_counter()
        qemu.send(order)
        for start in range(0, size, _BLOCK):
            (qemu.send if letter in b"iI" else qemu.fill)(block[: size - start])
        qemu.fill(memoryview(reply))
        if reply != order:
            raise qsbx.ProtocolError(f"the floor's guest answered {order!r} with {bytes(reply)!r}")
        return time.perf_counter() - began

    def _kill(self) -> None:
        if self._qemu is not None:
            self._qemu.kill()
            self._qemu = None


@contextlib.asynccontextmanager
async def open_floor(model: qsbx.Sandbox) -> AsyncIterator[Floor]:
    """Boot a floor like `model`, a running sandbox of this machine, which is left asleep.

    No process outlives the block. The floor's files go when `model` is destroyed.
    """
    folder = await system.folder_of(model)
    await model.sleep()
    files = await trio.to_thread.run_sync(Files, folder)
    with subprocess.Popen(_WATCHDOG, stdin=subprocess.PIPE, process_group=0) as watchdog:
        floor = Floor(files, watchdog.pid)
        try:
            await trio.to_thread.run_sync(floor._boot)
            yield floor
        finally:
            floor._kill()

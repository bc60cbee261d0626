"""The source's side of one move: copying the sandbox, and asking the destination to take over."""

import contextlib
import functools
import socket
import time
from collections.abc import Callable

import trio

from .. import _tasks
from .._audit import moving_log
from .._machine.machine import Transition
from .._machine.stopwatch import Stopwatch
from .._machine.vm import Vm
from .._model import migration as m
from .._model.errors import Error, HostUnreachable, InvalidOption, MigrationFailed, OutcomeUnknown
from .._model.events import Progress
from .._model.records import Leaving
from .._model.units import format_size
from .._qemu import control, live_copy
from .._remote import tunnel, wire
from .._remote.remote import Remote
from .._store import transfer
from .._store.home import blocking, storage_errors

SILENCE_SECONDS = 10.0  # The guest's writes wait for the mirror, so a dead link is given up soon.
_PUTS_IN_FLIGHT = 4
_REPORT_SECONDS = 0.2


class Sending:
    """One try at a move. `relay` is the client that is to carry the guest's open connections.

    The only change to the sandbox is the `leaving` mark, just before the handover.

    Attributes:
        taken: Whether the destination has taken over, or None if that is unknown.
        stopped_at: When the guest stopped, in the seconds of `watch`.
    """

    def __init__(
        self, t: Transition, leaving: Leaving, remote: Remote, relay: str, watch: Stopwatch
    ) -> None:
        self._t, self._machine = t, t.machine
        self._leaving, self._move = leaving, leaving.move
        self._remote, self._relay = remote, relay
        self._task = f"Moving {t.manifest.name} to {remote.dialler.endpoint}"
        self._reported_at = 0.0
        self._log = moving_log.Log(t.machine.context.home.audit_log(t.machine.id))
        self._offered = t.manifest
        self._accepted = False
        self._error: Exception | None = None
        self._watch = watch
        self.sent = 0
        self.taken: bool | None = False
        self.stopped_at: float | None = None

    async def run(self, scope: trio.CancelScope, on_accepted: Callable[[], None]) -> None:
        """Try, until `scope` is cancelled. An error is not raised, but kept for `failure`."""
        try:
            with self._t.answering(), self._machine.until_end(scope), storage_errors():
                await self._remote.connect(self._machine.context.spawn)
                await self._send(scope, on_accepted)
        except Exception as error:
            self._error = error

    def failure(self, otherwise: str) -> Exception:
        """Return the error for the caller of a move that has left the sandbox here."""
        error = self._error or MigrationFailed(otherwise)
        if not isinstance(error, Error):
            return error
        refused = not (self._accepted or isinstance(error, OutcomeUnknown))
        kind: type[Error] = type(error) if refused else MigrationFailed
        name, url = self._machine.manifest.name, self._leaving.to.url
        message = f"{name} was not moved to {url}: {error.message}"
        return kind(message, hint="it is still here, as it was", stderr=error.stderr)

    async def _send(self, scope: trio.CancelScope, on_accepted: Callable[[], None]) -> None:
        machine = self._machine
        try:
            async with _tasks.open_nursery() as nursery:
                outgoing, missing = await self._offer()
                self._accepted = True
                on_accepted()
                nursery.start_soon(self._send_heartbeats)
                await self._send_files(outgoing, missing)
                self._watch.lap("offer and send files")
                self.report("checking the files")
                await self._remote.call(m.PrepareArrival(move=self._move))
                await self._send_log()
                self._watch.lap("prepare the destination")
                if (vm := machine.vm) is not None:
                    await self._copy_guest(vm, functools.partial(self._connect, nursery))
                scope.deadline = float("inf")  # The timeout does not cut a handover short.
                await self._hand_over()
                nursery.cancel_scope.cancel()
        finally:
            machine.context.emit(Progress(sandbox=machine.id, task=self._task, step="", done=True))

    async def _hand_over(self) -> None:
        machine, leaving = self._machine, self._leaving
        async with _tasks.open_nursery() as nursery:
            nursery.start_soon(self._send_rest_of_guest)
            await _tasks.shielded(self._t.mark_leaving, leaving)
        await trio.lowlevel.checkpoint_if_cancelled()
        self._watch.lap("record")
        # From here on the log is the destination's, so this host's entries go to a chain beside it.
        machine.context.audit.divert(machine.id, leaving.side_chain(machine.id))
        while not (rest := self._log.more())[1]:
            await self._remote.call(m.Put(move=self._move, pieces=rest[0], audit=True))
        carried = self._t.export(self._relay)
        request = m.TakeOver(
            move=self._move, carried=carried, audit=rest[0], audit_files=self._log.files
        )
        self.taken = None
        await self._remote.call(request)
        self.taken = True

    def report(self, what: str, done: int = 0, total: int = 0) -> None:
        if not total or time.monotonic() - self._reported_at >= _REPORT_SECONDS:
            self._reported_at = time.monotonic()
            step = f"{what}: {format_size(done)} of {format_size(total)}" if total else what
            sandbox = self._machine.id
            self._machine.context.emit(Progress(sandbox=sandbox, task=self._task, step=step))

    async def _offer(self) -> tuple[transfer.Outgoing, dict[str, m.Listed]]:
        """Return the sandbox's files, and those of them that the destination lacks."""
        self.report("asking for room")
        self._offered = manifest = transfer.as_offered(self._machine.manifest)
        outgoing = await blocking(transfer.Outgoing, self._machine.folder, manifest)
        listed = await trio.to_thread.run_sync(outgoing.describe, abandon_on_cancel=True)
        offer = m.Offer(
            move=self._move, manifest=manifest, checkpoints=outgoing.checkpoints, files=listed
        )
        missing = await self._remote.call(offer)
        return outgoing, {name: listed[name] for name in missing if name in listed}

    async def _send_heartbeats(self) -> None:
        while True:
            await trio.sleep(SILENCE_SECONDS / 10)
            before = self.sent
            with trio.move_on_after(SILENCE_SECONDS):
                await self._remote.call(m.Put(move=self._move, pieces=(), audit=False))
                continue
            if self.sent == before:
                raise HostUnreachable(f"it has not answered for {SILENCE_SECONDS:g} s")

    async def _send_files(self, outgoing: transfer.Outgoing, missing: dict[str, m.Listed]) -> None:
        total = sum(each.used for each in missing.values())
        room = trio.Semaphore(_PUTS_IN_FLIGHT)

        async def put(pieces: tuple[m.Piece, ...]) -> None:
            await self._put(pieces)
            self.report("files", min(self.sent, total), total)
            room.release()

        with contextlib.closing(outgoing.batches(missing)) as batches:
            async with _tasks.open_nursery() as nursery:
                while pieces := await blocking(next, batches, None):
                    await room.acquire()
                    nursery.start_soon(put, pieces)

    async def _put(self, pieces: tuple[m.Piece, ...]) -> None:
        await self._remote.call(m.Put(move=self._move, pieces=pieces, audit=False))
        self._count(sum(len(piece.data) for piece in pieces))

    async def _send_log(self) -> None:
        is_all = False
        while not is_all:
            pieces, is_all = await blocking(self._log.more)
            await self._remote.call(m.Put(move=self._move, pieces=pieces, audit=True))

    async def _copy_guest(self, vm: Vm, connect: live_copy.Connect) -> None:
        disks = self._machine.manifest.disks
        async with vm.step("copy the guest", float("inf")):
            await live_copy.mirror_disks(vm.monitor, disks, connect, self.report)
            self._watch.lap("copy disks")
            await live_copy.copy_memory(vm.monitor, len(disks), connect, self.report)
        self._watch.lap("copy memory")
        self.stopped_at = self._watch.seconds

    async def _send_rest_of_guest(self) -> None:
        if (vm := self._machine.vm) is not None:
            vm.process.set_flush(False)  # From here on, only the outcome says who may run it.
            self._machine.channel.detach()
            async with vm.step("send the last of the guest"):
                await control.wait_channel_closed(vm.monitor)
                await live_copy.send_rest(vm.monitor, len(self._machine.manifest.disks))
                self._watch.lap("send the rest")
                if live_copy.misses_writes(vm.monitor, self._offered.hardware.accel):
                    await self._resend_changed_memory(vm)
                    self._watch.lap("check memory")

    async def _resend_changed_memory(self, vm: Vm) -> None:
        blocks = await blocking(transfer.written_blocks, vm.ram)
        ours, theirs = await _tasks.gather(
            [
                lambda: blocking(transfer.sum_memory, vm.ram, blocks),
                lambda: self._ask_for_sums(blocks),
            ]
        )
        for pieces in transfer.differences(vm.ram, str(self._offered.memory), ours, theirs):
            await self._put(pieces)

    async def _ask_for_sums(self, blocks: bytes) -> bytes:
        try:
            return await self._remote.call(m.SumMemory(move=self._move, blocks=blocks))
        except InvalidOption:  # The first release can only sum them all.
            return await self._remote.call(m.SumMemory(move=self._move))

    def _connect(self, nursery: trio.Nursery, name: str) -> socket.socket:
        ours, theirs = socket.socketpair()
        near = trio.SocketStream(trio.socket.from_stdlib_socket(ours))
        nursery.start_soon(self._carry, near, name)
        return theirs

    async def _carry(self, near: trio.SocketStream, name: str) -> None:
        """Join a socket of this host's QEMU to the far QEMU's socket `name`."""
        try:
            opening = tunnel.open_tunnel(self._remote.dialler, f"/tunnel/{self._move}/{name}")
            async with near, opening as (far, early):
                await near.send_all(early)
                # QEMU decides whether a break is an error: it may have all its data.
                with contextlib.suppress(trio.BrokenResourceError):
                    await tunnel.splice(near, far, self._count)
                await trio.aclose_forcefully(near)
                if name == live_copy.RAM_SOCKET:  # Closing early could discard its last bytes.
                    await trio.sleep_forever()
        except wire.BROKEN as error:
            raise HostUnreachable(f"no tunnel: {wire.describe(error)}") from None

    def _count(self, size: int) -> None:
        self.sent += size

"""The destination's side of a move.

A sandbox arrives in a locked folder in the trash, so a crash leaves it for the next sweep. The
handover is the rename that makes it a sandbox. Before its guest runs, a receipt is stored. That
proves the handover for as long as the invitation lasts, even after the sandbox has ended.

While the guest is stopped, nothing is deleted, and only a durable sandbox is synced: either can
wait for seconds on a busy disk.
"""

import contextlib
import functools
import socket
import time
from collections.abc import AsyncIterator, Sequence

import attrs
import trio

from .. import _sockets
from .._audit import moving_log
from .._machine import bridging, capacity, hardware, power, volumes
from .._machine.capacity import Reservation
from .._machine.context import Context
from .._machine.machine import Machine, Transition
from .._machine.supervision import supervise
from .._model.errors import AlreadyExists, Error, InvalidOption, NotFound, SandboxGone, StorageError
from .._model.events import Arrived
from .._model.migration import Carried, Offer, Piece, Put, TakeOver
from .._model.names import check_name
from .._model.records import Disk, Manifest, Volume
from .._model.states import Phase
from .._qemu import live_copy
from .._store import transfer
from .._store.folders import Folder, Record
from .._store.home import Home, blocking
from .._store.sandboxes import Trashed
from . import next_hosts
from .registry import Registry

FOLLOW_SECONDS = 120  # For the clients of the old host to show up here.

SILENCE_SECONDS = 20.0  # The source sends a heartbeat every second.


class Arrivals:
    """The moves into a host. It admits them, ends those that stall, and reports each outcome."""

    def __init__(self, context: Context, registry: Registry) -> None:
        self._context = context
        self._home = context.home
        self._registry = registry
        self._open: dict[str, Arrival] = {}

    async def offer(self, offer: Offer) -> tuple[str, ...]:
        capacity.require_not_draining(self._home)
        move, sandbox = check_name(offer.move, "move"), offer.manifest.id
        for stale in [move for move, each in self._open.items() if each.sandbox == sandbox]:
            await self._end(stale)  # A sandbox has one source, which makes one move at a time.
        if move in self._open or move in self._home.receipts:
            raise AlreadyExists("an invitation is for one move")
        self._open[move] = opened = Arrival(self._context, self._registry, offer)
        self._context.spawn(functools.partial(self._watch, move, opened))
        async with self._step(move) as step:
            return await step.begin()

    async def put(self, request: Put) -> None:
        self._find(request.move).note_heard()
        if request.pieces:
            async with self._step(request.move) as step:
                await step.put(request.pieces, audit=request.audit)

    async def prepare(self, move: str) -> None:
        async with self._step(move) as step:
            await step.prepare()

    async def sum_memory(self, move: str, blocks: bytes | None) -> bytes:
        async with self._step(move) as step:
            return await step.sum_memory(blocks)

    async def take_over(self, request: TakeOver) -> None:
        async with self._step(request.move) as step:
            await step.take_over(request)
        await self._end(request.move)

    async def settle(self, move: str, sandbox: str) -> bool:
        """Return whether the handover happened. If it has not, it now never will."""
        await self._end(move)
        # An owner that died just after the handover may have left no receipt. Adopting the sandbox
        # writes one. If it is not persistent it is swept instead, and its guest never ran here.
        manifest = self._home.sandboxes.read(sandbox)
        is_here = manifest is not None and manifest.arrived_by == move
        if is_here and move not in self._home.receipts:
            with contextlib.suppress(SandboxGone):
                machine = await self._registry.machine(sandbox)
                await complete(self._home, machine.manifest)
        return move in self._home.receipts

    def connect(self, move: str, name: str) -> trio.SocketStream:
        """Return a stream to one of the sockets of an arriving guest's QEMU."""
        plain = self._find(move).connect(name)
        return trio.SocketStream(trio.socket.from_stdlib_socket(plain))

    async def close(self) -> None:
        for move in list(self._open):
            await self._end(move)

    def _find(self, move: str) -> "Arrival":
        if move not in self._open or self._open[move].is_over:
            raise NotFound("the destination has given up the move")
        return self._open[move]

    @contextlib.asynccontextmanager
    async def _step(self, move: str) -> AsyncIterator["Arrival"]:
        opened = self._find(move)
        try:
            async with opened.turn:
                self._find(move)
                yield opened
        except BaseException:
            await self._end(move)
            raise
        opened.note_heard()

    async def _end(self, move: str) -> None:
        if (opened := self._open.get(move)) is not None:
            opened.interrupt()
            with trio.CancelScope(shield=True):
                async with opened.turn:
                    await opened.discard()
            self._open.pop(move, None)

    async def _watch(self, move: str, opened: "Arrival") -> None:
        while not opened.is_over:
            await trio.sleep(SILENCE_SECONDS / 20)
            if not opened.turn.locked() and trio.current_time() - opened.heard_at > SILENCE_SECONDS:
                await self._end(move)


class Arrival:
    """One step runs at a time. `discard` undoes all, unless `take_over` has got far enough."""

    def __init__(self, context: Context, registry: Registry, offer: Offer) -> None:
        self._context = context
        self._home = context.home
        self._registry = registry
        self._offer = offer
        self._manifest = attrs.evolve(
            offer.manifest,
            owner=self._home.owner,
            exposures=(),
            leaving=None,
            arrived_by=offer.move,
            stored=offer.manifest.stored and offer.manifest.stored.handed_over(offer.move),
            evicted=None,
        )
        if offer.manifest.state.has_process:  # QEMU is sent all of its RAM.
            self._manifest = self._manifest.without_memory()
        self._missing: dict[str, int] = {}
        self._reservation: Reservation | None = None
        self._trashed: Trashed | None = None
        self._unlisted: Machine | None = None
        self._memory: socket.socket | None = None
        self._prepared = self._loaded = False
        self._deciding = self._taken = False
        self.sandbox = offer.manifest.id
        self.turn = trio.Lock()  # Held for each step.
        self.heard_at = trio.current_time()
        self.is_over = False

    def note_heard(self) -> None:
        self.heard_at = trio.current_time()

    @property
    def _machine(self) -> Machine:
        assert self._unlisted is not None, "begin comes first"
        return self._unlisted

    async def begin(self) -> tuple[str, ...]:
        """Check that the sandbox can live here, and return the files that must be sent."""
        offer, manifest = self._offer, self._manifest
        records: list[Record] = [offer.manifest, *offer.checkpoints]
        if offer.files.keys() != {name for record in records for name in record.files()}:
            raise InvalidOption("the move's files are not those that its records name")
        undigested = {name for name, each in offer.files.items() if not each.digest}
        if undigested != set(transfer.changing(offer.manifest)):
            raise InvalidOption("the move lists a file without its digest")
        self._require_free_names()
        await hardware.require_runnable(manifest)
        bridging.require_bridge(manifest.network, self._context.host_network)
        home = self._home
        if manifest.state.has_process:
            self._reservation = self._context.capacity.take_now(manifest.hardware.memory)
        async with home.lock():  # So that no sweep finds the folder before it is locked.
            self._trashed = home.trash.new(trash_name(offer.move))
        folder, own = self._trashed.folder, manifest.own_files()
        self._unlisted = Machine(self._context, manifest, supervise, (Phase.ARRIVING, folder))
        missing = await blocking(transfer.link_known, home, offer.files, own, folder)
        self._missing = {name: offer.files[name].size for name in missing}
        needed = sum(offer.files[name].used for name in {*missing, *own})
        capacity.require_disk(home, needed + manifest.hardware.memory * manifest.state.has_process)
        return tuple(missing)

    async def put(self, pieces: Sequence[Piece], *, audit: bool) -> None:
        capacity.require_floor(self._home)
        if audit:
            await blocking(moving_log.write, self._machine.folder, pieces)
        elif self._loaded and (vm := self._machine.vm) is not None and not self._deciding:
            async with vm.step("correct the guest's memory"):
                await blocking(transfer.correct, vm.ram, str(self._offer.manifest.memory), pieces)
        else:
            await blocking(transfer.write, self._machine.folder, pieces, self._missing)

    async def prepare(self) -> None:
        manifest, folder, missing = self._manifest, self._machine.folder, self._missing
        self._missing = {}  # Nothing may change them once they are checked.
        for name in missing:
            await blocking(transfer.check, folder, name, self._offer.files[name])
        # All that can be done before the handover is, so that the guest stops only briefly.
        await blocking(transfer.lay_out, folder, manifest, self._offer.checkpoints)
        await blocking(lambda: self._home.sandboxes.stage(folder, manifest, durable=True))
        await blocking(next_hosts.keep_last, self._home, manifest.id)
        if manifest.state.has_process:
            launch = functools.partial(power.launch, manifest=manifest, incoming=True)
            vm = await self._machine.transition(launch, wait_out=True)
            async with vm.step("start QEMU at the destination"):
                await vm.attach(folder, manifest.disks, durable=manifest.persistent)
                self._memory, theirs = socket.socketpair()
                with theirs, _sockets.listen(folder.file(live_copy.DISKS_SOCKET)) as disks:
                    await live_copy.receive(
                        vm.monitor, manifest.disks, disks.fileno(), theirs.fileno()
                    )
        self._prepared = True

    def connect(self, name: str) -> socket.socket:
        """Return a socket to QEMU for one of the move's tunnels. That for memory opens once."""
        if name == live_copy.DISKS_SOCKET and self._unlisted and self._unlisted.vm:
            return _sockets.connect(self._unlisted.folder.file(name))
        if name != live_copy.RAM_SOCKET or self._memory is None:
            raise NotFound("there is no such tunnel")
        taken, self._memory = self._memory, None
        return taken

    async def sum_memory(self, blocks: bytes | None) -> bytes:
        await self._load()
        if (vm := self._machine.vm) is None:
            raise InvalidOption("the move is not a live one")
        async with vm.step("check the guest's memory"):
            return await blocking(transfer.sum_memory, vm.ram, blocks)

    async def take_over(self, request: TakeOver) -> None:
        """Return once the sandbox is this host's for good. Its guest is resumed meanwhile."""
        machine, decided = self._machine, trio.Event()
        await self._load()
        if self.is_over:
            raise NotFound("the destination has given up the move")
        self._deciding = True
        failures: list[Exception] = []

        async def work(t: Transition) -> None:
            spent: list[Folder] = []
            try:
                async with self._home.lock():
                    self._require_free_names()
                    spent.append(await blocking(self._publish, request))
                    self._own(t, request.carried)
                    spent.append(await blocking(_add_receipt, self._home, t.manifest))
            except Exception as error:
                failures.append(error)
            decided.set()
            if self._taken:
                await self._resume(t, spent)

        machine.spawn(functools.partial(machine.transition, work))
        with trio.CancelScope(shield=True):
            await decided.wait()
        if failures:
            raise failures[0]

    def interrupt(self) -> None:
        """Make the step that is running end soon, unless it is the handover itself."""
        self.is_over = True
        if self._unlisted is not None and self._unlisted.vm is not None and not self._deciding:
            self._unlisted.vm.abort("the move was given up")

    async def discard(self) -> None:
        with trio.CancelScope(shield=True):
            if self._memory is not None:
                self._memory.close()
            if not self._taken:
                if self._unlisted is not None:
                    await self._unlisted.transition(Transition.drop_vm)
                if self._reservation is not None:
                    self._reservation.give_back()
                if self._unlisted is not None:  # Last, since it can fail.
                    await self._home.discard(self._unlisted.folder)
            if self._trashed is not None:
                self._trashed.release()

    async def _load(self) -> None:
        if not self._prepared:
            raise InvalidOption("the move has not been prepared")
        if (vm := self._machine.vm) is not None and not self._loaded:
            async with vm.step("load the guest"):
                await live_copy.finish_receiving(vm.monitor)
        self._loaded = True

    def _require_free_names(self) -> None:
        manifest = self._manifest
        is_here = manifest.id in self._home.sandboxes
        if is_here or self._registry.resolve_for(manifest.tenant, manifest.name):
            raise AlreadyExists(f"the destination has a sandbox named {manifest.name!r} already")
        names = [disk.volume or "" for disk in _leased(manifest)]
        for name in names:
            if names.count(name) > 1 or self._home.volumes.names.find(manifest.tenant, name):
                raise AlreadyExists(f"the destination has a volume named {name!r} already")

    def _publish(self, request: TakeOver) -> Folder:
        """Make the handover. Return what this home had of the log, from an earlier stay."""
        home, folder = self._home, self._machine.folder
        log = moving_log.finish(folder, request.audit, request.audit_files)
        old_log = home.replace_audit_log(self._manifest.id, log)
        home.sandboxes.publish(folder, self._manifest, durable=False)  # Synced with the receipt.
        self._taken = True
        return old_log

    def _own(self, t: Transition, carried: Carried) -> None:
        machine = self._registry.owned[t.manifest.id] = t.machine
        if self._reservation is not None:
            t.take_reservation(self._reservation)
        self._context.audit.divert(machine.id, None)
        t.arrive(carried)
        if machine.clients.are_expected:
            machine.spawn(functools.partial(_wait_for_clients, machine, self._registry))

    async def _resume(self, t: Transition, spent: Sequence[Folder]) -> None:
        while self._offer.move not in self._home.receipts:  # As when the disk is full.
            if t.machine.is_ending:
                return
            await trio.sleep(1)
            with contextlib.suppress(Error, OSError):
                await complete(self._home, t.manifest)
        self._context.emit(Arrived(sandbox=t.manifest.id, move=self._offer.move))
        try:
            if t.machine.vm is not None:
                await power.thaw(t)
        finally:
            # In this turn, so that the sandbox cannot move on while the receipt could be lost.
            with t.answering(), contextlib.suppress(OSError):
                if not t.manifest.durable:
                    await blocking(self._home.receipts.sync)
                for folder in spent:
                    await self._home.discard(folder)


async def _wait_for_clients(machine: Machine, registry: Registry) -> None:
    deadline = time.monotonic() + FOLLOW_SECONDS
    while machine.clients.are_expected and not machine.is_ending and time.monotonic() < deadline:
        await trio.sleep(1)
    was_bound = machine.clients.give_up_on_expected()
    if was_bound and not machine.is_ending and not machine.manifest.leaving:
        await registry.destroy(machine, "its client did not follow it to this host")


def trash_name(move: str) -> str:
    return f"arriving-{move}"


def remove_old_receipts(home: Home) -> None:
    """Remove those that no source can ask after and no sandbox here needs. This blocks."""
    # Listed first: a receipt is written after its invitation, and after its sandbox is here.
    if moves := {move for move in home.receipts.all() if move not in home.tokens}:
        for move in moves - {each.arrived_by for each in home.sandboxes.all()}:
            home.receipts.remove(move)


async def complete(home: Home, manifest: Manifest) -> None:
    """Give an arrived sandbox its volumes and its receipt, unless it has them."""
    await home.discard(await blocking(_add_receipt, home, manifest))


def _add_receipt(home: Home, manifest: Manifest) -> Folder:
    """Like `complete`, but return what is to be discarded. This blocks.

    A power loss ends a sandbox that is not durable, so its guest need not wait for a sync.
    """
    if manifest.arrived_by is None or manifest.arrived_by in home.receipts:
        return home.owners.unused()
    for disk in _leased(manifest):
        if volumes.leased_by(home, manifest, disk) is not None:
            continue
        if home.volumes.names.find(manifest.tenant, name := disk.volume or "") is not None:
            raise StorageError(f"another volume has taken the name {name!r}")
        volume = Volume(
            name=name,
            size=disk.size,
            layers=disk.layers[:-1],
            created_at=time.time(),
            lease=manifest.id,
            tenant=manifest.tenant,
        )
        place = home.volumes.names.place(manifest.tenant, name)
        home.add(volume, place, home.sandboxes.folder(manifest.id))
    departure = next_hosts.close_departure(home, manifest.id)
    if manifest.durable:
        home.sandboxes.sync()
    home.receipts.add(manifest.arrived_by)
    if manifest.durable:
        home.receipts.sync()
    return departure


def _leased(manifest: Manifest) -> list[Disk]:
    return [disk for disk in manifest.disks if disk.leased]

"""The destination's side of one move.

A sandbox arrives in a locked folder in the trash, so a crash leaves it for the next sweep. The
handover is the rename that makes it a sandbox. A receipt follows before its guest runs, and
answers for the move while its invitation lasts, whatever becomes of the sandbox.
"""

import contextlib
import functools
import os
import re
import socket
import time
from collections.abc import Sequence
from pathlib import Path

import attrs
import trio

from .. import _sockets
from .._audit import moving_log
from .._machine import bridging, capacity, clients, hardware, lifecycle, power, teardown, volumes
from .._machine.context import Context
from .._machine.machine import Machine
from .._machine.vm import Vm, new_memory
from .._model.errors import AlreadyExists, Error, InvalidOption, NotFound, StorageError
from .._model.events import Arrived
from .._model.migration import Carried, Offer, Piece, TakeOver
from .._model.records import Disk, Manifest, Volume
from .._qemu import live_copy
from .._store import files, folders, locks, qcow2, transfer
from .._store.home import Home, blocking
from . import next_hosts
from .registry import Registry

FOLLOW_SECONDS = 120  # For the clients of the old host to show up here.
_LOG = "audit"
_MOVE = re.compile(r"[0-9a-f]{16}")


class Arrival:
    """One step runs at a time. `discard` undoes all, unless `take_over` has got far enough."""

    def __init__(self, context: Context, registry: Registry, offer: Offer) -> None:
        self._context = context
        self._home = context.home
        self._registry = registry
        self._offer = offer
        self._live = offer.manifest.state.has_process
        changes = {"exposures": (), "leaving": None, "arrived_by": offer.move}
        manifest = attrs.evolve(offer.manifest, owner=self._home.owner, **changes)  # type: ignore[arg-type]
        self._machine = Machine(context, manifest)
        self._missing: dict[str, int] = {}
        self._held: int | None = None
        self._vm: Vm | None = None
        self._memory: socket.socket | None = None
        self._prepared = self._loaded = False
        self._interrupted = self._deciding = self._taken = False
        self._old_log = self._home.scratch / f"log-{offer.move}"
        self.folder = folder_of(self._home, offer.move)

    async def begin(self) -> tuple[str, ...]:
        """Check that the sandbox can live here, and return the files that must be sent."""
        offer, manifest = self._offer, self._machine.manifest
        records: list[folders.Record] = [manifest, *offer.checkpoints]
        if offer.files.keys() != {name for record in records for name in record.files()}:
            raise InvalidOption("the move's files are not those that its records name")
        if {name for name, each in offer.files.items() if not each.digest} != set(
            transfer.changing(manifest)
        ):
            raise InvalidOption("the move lists a file without its digest")
        self._require_free_names()
        await hardware.require_runnable(manifest)
        bridging.require_bridge(manifest.network, self._context.host_network)
        if self._live:
            self._machine.ticket = self._context.capacity.take_now(manifest.hardware.memory)
        async with self._home.lock():  # So that no sweep finds the folder before it is locked.
            self.folder.mkdir(0o700)
            self._held = locks.try_lock(self.folder)
        own = manifest.own_files()
        missing = await blocking(transfer.link_known, self._home, offer.files, own, self.folder)
        self._missing = {name: offer.files[name].size for name in missing}
        needed = sum(offer.files[name].used for name in {*missing, *own} if name != manifest.memory)
        capacity.require_disk(self._home, needed + manifest.hardware.memory * bool(manifest.memory))
        return tuple(missing)

    async def put(self, pieces: Sequence[Piece], *, audit: bool) -> None:
        capacity.require_floor(self._home)
        if audit:
            await blocking(moving_log.write_log, self.folder / _LOG, pieces)
        elif pieces:
            zeros = bytes(files.BLOCK)
            pieces = [piece if piece.data else attrs.evolve(piece, data=zeros) for piece in pieces]
            await blocking(transfer.write, self.folder, pieces, self._missing)

    async def prepare(self) -> None:
        machine, missing = self._machine, self._missing
        self._missing = {}  # Nothing may change them once they are checked.
        for name in missing:
            await blocking(transfer.check, self.folder / name, self._offer.files[name])
        await blocking(self._lay_out)
        if self._live:
            manifest = machine.manifest
            self._vm = vm = await power.launch_in(self.folder, machine, manifest, incoming=True)
            async with vm.step("start QEMU at the destination"):
                await vm.connect(manifest.disks)
                self._memory, theirs = socket.socketpair()
                with theirs, _sockets.listen(self.folder / live_copy.DISKS_SOCKET) as disks:
                    await live_copy.receive(
                        vm.monitor, manifest.disks, disks.fileno(), theirs.fileno()
                    )
        self._prepared = True

    def connect(self, name: str) -> socket.socket:
        """Return a socket to QEMU for one of the move's tunnels. That for memory opens once."""
        if name == live_copy.DISKS_SOCKET and self._vm is not None:
            return _sockets.connect(self.folder / name)
        if name != live_copy.RAM_SOCKET or self._memory is None:
            raise NotFound("there is no such tunnel")
        taken, self._memory = self._memory, None
        return taken

    async def sum_memory(self) -> bytes:
        await self._load()
        manifest = self._machine.manifest
        if self._vm is None or manifest.memory is None:
            raise InvalidOption("the move is not a live one")
        self._missing = {manifest.memory: manifest.hardware.memory}
        return await blocking(transfer.sum_memory, self.folder / manifest.memory)

    async def take_over(self, request: TakeOver) -> None:
        """Return once the sandbox is this host's for good. Its guest is resumed meanwhile."""
        machine, taken = self._machine, trio.Event()
        await self._load()
        if self._interrupted:
            raise NotFound("the destination has given up the move")
        self._deciding = True
        failures: list[Exception] = []

        async def work() -> None:
            try:
                async with self._home.lock():
                    self._require_free_names()
                    await blocking(self._commit, request)
                    self._own(request.carried)
                    await blocking(complete, self._home, machine.manifest)
            except Exception as error:
                failures.append(error)
            taken.set()
            if self._taken:
                await self._resume()

        machine.in_background(functools.partial(lifecycle.run_transition, machine, work))
        with trio.CancelScope(shield=True):
            await taken.wait()
        if failures:
            raise failures[0]

    def interrupt(self) -> None:
        """Make the step that is running end soon, unless it is the handover itself."""
        self._interrupted = True
        if self._vm is not None and not self._deciding:
            self._vm.abort("the move was given up")

    async def discard(self) -> None:
        with trio.CancelScope(shield=True):
            if self._memory is not None:
                self._memory.close()
            if not self._taken:
                if self._vm is not None:
                    await self._vm.kill()
                if self._machine.ticket is not None:
                    self._machine.ticket.give_back()
                if self._held is not None:
                    await self._home.discard(self.folder)
            if self._held is not None:
                locks.close(self._held)
                self._held = None

    async def _load(self) -> None:
        if not self._prepared:
            raise InvalidOption("the move has not been prepared")
        if (vm := self._vm) is not None and not self._loaded:
            async with vm.step("load the guest"):
                await live_copy.finish_receiving(vm.monitor)
        self._loaded = True

    async def _resume(self) -> None:
        machine = self._machine
        while not receipt(self._home, self._offer.move).exists():  # As when the disk is full.
            if machine.ending is not None:
                return
            await trio.sleep(1)
            with contextlib.suppress(Error, OSError):
                await blocking(complete, self._home, machine.manifest)
        self._context.emit(Arrived(sandbox=machine.manifest.id, move=self._offer.move))
        if machine.vm is not None:
            await power.thaw(machine)
        await self._home.discard(self._old_log)

    def _require_free_names(self) -> None:
        manifest = self._machine.manifest
        is_here = (self._home.sandboxes / manifest.id).exists()
        if is_here or self._registry.resolve_for(manifest.tenant, manifest.name):
            raise AlreadyExists(f"the destination has a sandbox named {manifest.name!r} already")
        names = [disk.volume or "" for disk in _leased(manifest)]
        for name in names:
            if names.count(name) > 1 or self._home.volume_names.find(manifest.tenant, name):
                raise AlreadyExists(f"the destination has a volume named {name!r} already")

    def _lay_out(self) -> None:
        """Make the folder all that a sandbox's is, so that the handover has little left to do."""
        manifest, folder = self._machine.manifest, self.folder
        if self._live:
            (folder / new_memory(folder, manifest.hardware.memory)).rename(
                folder / str(manifest.memory)
            )
            for disk in manifest.disks:
                (folder / qcow2.new_layer(folder, disk.size)).rename(folder / disk.layers[-1])
        for snapshot in self._offer.checkpoints:
            (place := folder / teardown.CHECKPOINTS / snapshot.id).mkdir(0o700, parents=True)
            files.link_all(snapshot.files(), folder, place)
            files.sync(*(place / name for name in snapshot.files()))
            folders.commit(place, snapshot, durable=True)
        folders.prune(folder, manifest)
        files.sync(
            *(folder / name for name in manifest.files()), *folder.glob(teardown.CHECKPOINTS)
        )
        folders.commit(folder, manifest, durable=True)

    def _commit(self, request: TakeOver) -> None:
        home, manifest = self._home, self._machine.manifest
        moving_log.write_log(log := self.folder / _LOG, request.audit)
        for name in set(os.listdir(log)) - set(request.audit_files):
            (log / name).unlink()
        # What this host has of the log dates from an earlier stay, and the new log starts with it.
        home.audit.mkdir(0o700, exist_ok=True)
        with contextlib.suppress(FileNotFoundError):
            (home.audit / manifest.id).rename(self._old_log)
        log.rename(home.audit / manifest.id)
        home.sandbox_names.link(manifest)
        self.folder.rename(home.sandboxes / manifest.id)
        self._taken = True

    def _own(self, carried: Carried) -> None:
        machine = self._machine
        self._registry.owned[machine.manifest.id] = machine
        if (vm := self._vm) is not None:
            machine.vm, vm.process.folder = vm, machine.folder
        machine.gate.values = dict(carried.secrets)
        machine.channel.owner, machine.last_wish = carried.owner, carried.last_wish
        machine.relayed = dict(carried.relayed)
        machine.expected = {*carried.clients, *carried.relayed.values()}
        machine.tied_to = carried.tied_to
        machine.expected.update(filter(None, [carried.tied_to]))
        self._context.audit.divert(machine.manifest.id, None)
        for id, command in carried.commands.items():
            clients.follow_command(machine, id, command)
        for id, seconds in (carried.timeouts or {}).items():
            machine.timeouts.start(id, seconds)
        if machine.expected:
            machine.in_background(
                functools.partial(_give_up_on_stragglers, machine, self._registry)
            )


async def _give_up_on_stragglers(machine: Machine, registry: Registry) -> None:
    deadline = time.monotonic() + FOLLOW_SECONDS
    while machine.expected and machine.ending is None and time.monotonic() < deadline:
        await trio.sleep(1)
    stragglers, machine.expected = machine.expected, set()
    for client in stragglers:
        clients.release(machine, client)
    if machine.tied_to in stragglers and machine.ending is None and not machine.manifest.leaving:
        await registry.destroy(machine, "its client did not follow it to this host")


def folder_of(home: Home, move: str) -> Path:
    return home.trash / f"arriving-{move}"


def receipt(home: Home, move: str) -> Path:
    return home.arrivals / move


def remove_old_receipts(home: Home) -> None:
    """Remove those that no source can ask after and no sandbox here needs. This blocks."""
    # Listed first: a receipt is written after its invitation, and after its sandbox is here.
    moves = {path.name for path in home.arrivals.iterdir() if _MOVE.fullmatch(path.name)}
    if moves := {move for move in moves if not (home.tokens / move).exists()}:
        here = {each.arrived_by for _, each in folders.read_all(Manifest, home.sandboxes)}
        for move in moves - here:
            receipt(home, move).unlink(missing_ok=True)


def complete(home: Home, manifest: Manifest) -> None:
    """Give an arrived sandbox its volumes and its receipt, unless it has them. This blocks."""
    if manifest.arrived_by is None or receipt(home, manifest.arrived_by).exists():
        return
    for disk in _leased(manifest):
        if volumes.leased_by(home, manifest, disk) is not None:
            continue
        if home.volume_names.find(manifest.tenant, name := disk.volume or "") is not None:
            raise StorageError(f"another volume has taken the name {name!r}")
        volume = Volume(
            name=name,
            size=disk.size,
            layers=disk.layers[:-1],
            created_at=time.time(),
            lease=manifest.id,
            tenant=manifest.tenant,
        )
        (draft := home.scratch / f"volume-{manifest.arrived_by}-{disk.slot}").mkdir(
            0o700, exist_ok=True
        )
        files.link_all(volume.layers, home.sandboxes / manifest.id, draft)
        folders.publish(draft, volume, home.volume_names.place(manifest.tenant, name))
    next_hosts.close_departure(home, manifest.id)
    files.sync(home.sandboxes, home.names)
    receipt(home, manifest.arrived_by).touch(0o600)
    files.sync(home.arrivals)


def _leased(manifest: Manifest) -> list[Disk]:
    return [disk for disk in manifest.disks if disk.leased]

"""Making sandboxes: from a template, from a checkpoint, or as forks."""

import contextlib
import copy
import functools
import os
import time
from collections.abc import AsyncIterator, Sequence
from pathlib import Path
from typing import Any

import attrs
import trio

from .. import _tasks
from .._images.catalogue import Catalogue
from .._machine import bridging, capacity, lifecycle, provisioning, snapshots, volumes, waking
from .._machine.capacity import Reservation
from .._machine.context import Context
from .._machine.machine import Machine
from .._machine.stopwatch import Stopwatch
from .._machine.templates import Templates
from .._model import options as defaults
from .._model.errors import AlreadyExists, InUse, InvalidOption
from .._model.events import StateChanged
from .._model.names import check_name, new_id
from .._model.network import Network
from .._model.options import MAX_FORKS, Options, check_env, check_range
from .._model.records import Defaults, Manifest, Snapshot
from .._model.states import State
from .._net import settings as network_settings
from .._store import files, folders
from .._store.home import blocking
from . import checkpoints, recovery
from .pools import Pools, Spare
from .registry import Registry

_ALSO_INHERITED = ("ssh_keys", "tenant", "arrived_by")
_SPARES_OWN = ("epoch", "image", "hardware", "disks", "memory", "saved")


@attrs.frozen
class _Origin:
    """What new sandboxes start from: a snapshot in `folder`, or a spare that runs one already."""

    snapshot: Snapshot
    folder: Path
    tickets: list[Reservation]
    spare: Machine | None = None
    single_use: bool = False


class Creator:
    """A call that fails or is cancelled leaves no sandbox, and neither does a crash during one."""

    def __init__(self, context: Context, registry: Registry, images: Catalogue) -> None:
        self._context = context
        self._home = context.home
        self._registry = registry
        self._templates = Templates(context, images)
        # More wakes at once than this would only share the CPUs, and all finish late.
        self._starting = trio.Semaphore(2 * len(os.sched_getaffinity(0)))
        self.pools = Pools(context, self._templates, self._starting)

    async def create(self, options: Options) -> Machine:
        names = await self._free_names(options, 1, options.tenant)
        for mount in (options.volumes or {}).values():
            await self._require_volume(mount.volume, options.tenant)
        inherited: dict[str, Any] = {
            "persistent": bool(options.persistent),
            "expires_at": None if options.persistent else time.time() + defaults.DEFAULT_TTL,
            # Packets from a bridge cannot wake a guest.
            "idle": None if options.bridge else defaults.DEFAULT_IDLE,
            "pause_after": None,
            "labels": {},
            "tenant": options.tenant,
            "accel": options.accel or "auto",
            "network": network_settings.changed(Network(), options, self._context.host_network),
        }
        watch = Stopwatch()

        async def attempt() -> Machine:
            async with contextlib.AsyncExitStack() as stack:
                origin = await self._origin(options, stack)
                watch.lap("find the source")
                try:
                    return (await self._clone(origin, inherited, options, names, watch))[0]
                except waking.MemoryUnusable:
                    if options.checkpoint is None:
                        await self._templates.discard(origin.snapshot)
                    raise

        try:
            return await attempt()
        except waking.MemoryUnusable:
            if options.checkpoint is not None:
                raise
        return await attempt()  # With a new template, as is needed after a change of microcode.

    async def prepare(self, options: Options) -> None:
        shape = await self._templates.shape_of(options)
        async with self._home.draft() as source, self._room(1, shape.memory):
            await self._templates.borrow(shape, source)

    async def _origin(self, options: Options, stack: contextlib.AsyncExitStack) -> _Origin:
        """Find what a create starts from, and room for it. `stack` holds both."""
        if options.checkpoint is not None:
            source = await stack.enter_async_context(self._home.draft())
            snapshot = await self._from_checkpoint(options, options.checkpoint, source)
            tickets = await stack.enter_async_context(self._room(1, snapshot.hardware.memory))
            return _Origin(snapshot, source, tickets)
        shape = await self._templates.shape_of(options)
        if not options.volumes and (  # QEMU is given its disks at its start.
            spare := stack.enter_context(self.pools.lend(shape, bool(options.persistent)))
        ):
            tickets = await stack.enter_async_context(self._room(1, shape.memory, spare))
            return _Origin(spare.snapshot, spare.machine.folder, tickets, spare.machine)
        tickets = await stack.enter_async_context(self._room(1, shape.memory))
        source = await stack.enter_async_context(self._home.draft())
        return _Origin(await self._templates.borrow(shape, source), source, tickets)

    async def fork(self, parent: Machine, count: int, options: Options) -> list[Machine]:
        check_range("count", count, 1, MAX_FORKS)
        names = await self._free_names(options, count, parent.manifest.tenant)
        manifest = parent.manifest
        lifecycle.grown(manifest.disks, options.disk)
        fields = ("persistent", "expires_at", "idle", "pause_after", "labels", "accel")
        inherited = {name: getattr(manifest, name) for name in (*fields, *_ALSO_INHERITED)}
        inherited["network"] = network_settings.changed(
            manifest.network, options, parent.gate.host_network
        )
        bridge = inherited["network"].bridge
        if bridge and bridge.address and (count > 1 or bridge == manifest.network.bridge):
            raise InvalidOption(
                f"two sandboxes cannot have the address {bridge.address}",
                hint="fork one at a time, each with a bridge= of its own",
            )
        values = dict(parent.gate.values)
        if options.persistent not in (None, manifest.persistent):
            expires_at = None if options.persistent else time.time() + defaults.DEFAULT_TTL
            inherited.update(persistent=options.persistent, expires_at=expires_at)
        memory, awake = manifest.hardware.memory, manifest.state.has_process
        hint = "its parent counts too, unless that is asleep" if awake else ""
        self._context.capacity.require_possible(count + awake, memory, hint)
        async with self._home.draft() as source:
            # Before the tickets, since the capture may need one to wake the parent.
            watch = Stopwatch()
            snapshot = await snapshots.capture(parent, source, None)
            async with self._room(count, memory) as tickets:
                watch.lap("capture the parent")
                origin = _Origin(snapshot, source, tickets, single_use=count == 1)
                return await self._clone(origin, inherited, options, names, watch, values)

    @contextlib.asynccontextmanager
    async def _room(
        self, count: int, memory: int, spare: Spare | None = None
    ) -> AsyncIterator[list[Reservation]]:
        """Yield tickets to take from. Those that are left are given back."""
        capacity.require_not_draining(self._home)
        limits = self._context.capacity
        tickets = [limits.promote(spare.ticket)] if spare else await limits.take(count, memory)
        try:
            capacity.require_disk(self._home, 0 if spare else count * memory)
            yield tickets
        finally:
            for ticket in tickets:
                ticket.give_back()

    async def _free_names(
        self, options: Options, count: int, tenant: str | None
    ) -> Sequence[str | None]:
        if options.name is None:
            return [None] * count
        names = [f"{options.name}-{n + 1}" for n in range(count)] if count > 1 else [options.name]
        if any(self._registry.resolve_for(tenant, check_name(name, "sandbox")) for name in names):
            await self._registry.sweep()  # Its owner may have died.
        for name in names:
            self._require_free_name(name, tenant)
        return names

    def _require_free_name(self, name: str, tenant: str | None) -> None:
        if self._registry.resolve_for(tenant, name) is not None:
            raise AlreadyExists(
                f"there is a sandbox named {name!r} already", hint="`get` it, or destroy it first"
            )

    async def _require_volume(self, key: str, tenant: str | None) -> None:
        try:
            volumes.require_free(self._home, volumes.locate(self._home, key, tenant))
        except InUse:
            await self._registry.sweep()  # Its writer's owner may have died.
            volumes.require_free(self._home, volumes.locate(self._home, key, tenant))

    async def _from_checkpoint(self, options: Options, key: str, into: Path) -> Snapshot:
        snapshot = checkpoints.borrow(checkpoints.locate_own(self._home, key), key, into)
        hardware = snapshot.hardware
        fixed = {"image": snapshot.image, "cpus": hardware.cpus, "memory": hardware.memory}
        for name, value in {
            **fixed,
            "accel": hardware.accel,
            "cpu_model": hardware.named_cpu,
            "nested": hardware.nested,
        }.items():
            if getattr(options, name) not in (None, value, "auto"):
                raise InvalidOption(f"{name} is fixed by the checkpoint", hint="leave it out")
        await snapshots.require_resumable(snapshot, into)
        return snapshot

    async def _clone(
        self,
        origin: _Origin,
        inherited: dict[str, Any],
        options: Options,
        names: Sequence[str | None],
        began: Stopwatch,
        secret_values: dict[str, str] | None = None,
    ) -> list[Machine]:
        bridging.require_card(inherited["network"], origin.snapshot.hardware)
        snapshot = snapshots.without_leases(origin.snapshot)
        snapshot = attrs.evolve(snapshot, disks=lifecycle.grown(snapshot.disks, options.disk))
        fields = {**inherited, **lifecycle.settings(options)}
        fields["defaults"] = _with_overrides(snapshot.defaults, options)
        ids = [origin.spare.manifest.id if origin.spare else new_id() for _ in names]

        async def add_copy(id: str, name: str) -> Machine:
            async with self._home.draft() as draft:
                own = snapshots.instantiate(snapshot, origin.folder, draft)
                machine = await self._add(draft, id, name, {**fields, **own}, options)
                snapshots.start_from(machine, snapshot, origin.folder, consume=origin.single_use)
                return machine

        async def add_spare(spare: Machine, id: str, name: str) -> Machine:
            own = {field: getattr(spare.manifest, field) for field in _SPARES_OWN}
            machine = await self._add(spare.folder, id, name, {**fields, **own}, options)
            machine.first_wake = functools.partial(waking.from_spare, spare)
            return machine

        async def start(id: str, name: str | None) -> Machine:
            watch, spare = copy.deepcopy(began), origin.spare
            async with contextlib.nullcontext() if spare else self._starting:
                watch.lap("wait for a CPU")
                machine = await (functools.partial(add_spare, spare) if spare else add_copy)(
                    id, name or id
                )
                watch.lap("record")
                machine.ticket = origin.tickets.pop()
                machine.gate.begin(options.secrets, secret_values or {})
                async with lifecycle.in_use(machine):
                    _require_taken(
                        machine, options, is_clone=bool(snapshot.name or snapshot.sandbox)
                    )
                    if options.volumes:
                        await machine.transition(
                            functools.partial(snapshots.shorten_chains, machine)
                        )
            watch.lap("wake")
            if options.user_data is not None:
                await provisioning.provision(machine, options.user_data)
                watch.lap("provision")
            self._context.emit(watch.event(id, "create"))
            return machine

        async with recovery.all_or_nothing(self._home, ids, durable=fields["persistent"]):
            try:
                jobs = (functools.partial(start, *each) for each in zip(ids, names, strict=True))
                return await _tasks.gather(jobs)
            except BaseException:
                for machine in filter(None, map(self._registry.owned.get, ids)):
                    await self._registry.destroy(machine, "its creation failed", unfinished=True)
                raise

    async def _add(
        self, draft: Path, id: str, name: str, fields: dict[str, Any], options: Options
    ) -> Machine:
        """Turn a draft into a sandbox. No other task sees it before the caller's next await."""
        home = self._home
        async with home.lock():
            self._require_free_name(name, fields["tenant"])
            fields["disks"] = await volumes.attach(home, id, fields["disks"], options, draft)
            manifest = Manifest(
                id=id,
                name=name,
                owner=home.owner,
                state=State.CREATING,
                created_at=time.time(),
                **fields,
            )
            home.sandbox_names.link(manifest)
            if manifest.durable:
                await blocking(_publish, draft, manifest, home.sandboxes / id, home.names)
            else:
                _publish(draft, manifest, home.sandboxes / id, home.names)
            self._registry.owned[id] = machine = Machine(self._context, manifest)
        self._context.emit(StateChanged(sandbox=id, state=State.CREATING, name=manifest.name))
        return machine


def _require_taken(machine: Machine, options: Options, *, is_clone: bool) -> None:
    """Raise InvalidOption for a refused option, unless the guest is only as its original was."""
    for option, why in machine.refused.items():
        asked = getattr(options, option, None) or (option == "ca_certs" and options.secrets)
        if asked or not is_clone:
            raise InvalidOption(why)


def _publish(draft: Path, manifest: Manifest, target: Path, names: Path) -> None:
    if manifest.durable:
        # Not the memory, which is about to be marked as consumed.
        kept = (draft / name for name in manifest.files() if name != manifest.memory)
        files.sync(*kept, names)
    else:
        (draft / recovery.DISPOSABLE).touch(0o600)
    folders.commit(draft, manifest, durable=manifest.durable)
    draft.rename(target)
    if manifest.durable:
        files.sync(target.parent)


def _with_overrides(base: Defaults, options: Options) -> Defaults:
    check_env(env := {**base.env, **(options.env or {})})
    return Defaults(
        user=options.user or base.user, workdir=options.workdir or base.workdir, env=env
    )

"""Making sandboxes: from a template, from a checkpoint, or as forks."""

import contextlib
import copy
import functools
import os
import time
from collections.abc import AsyncIterator, Mapping, Sequence

import attrs
import trio

from .. import _tasks
from .._images.catalogue import Catalogue
from .._machine import (
    bridging,
    capacity,
    configuring,
    lifecycle,
    power,
    provisioning,
    snapshots,
    volumes,
)
from .._machine.capacity import Reservation
from .._machine.context import Context
from .._machine.machine import Machine, Transition
from .._machine.stopwatch import Stopwatch
from .._machine.supervision import supervise
from .._machine.templates import ImageReplaced, Templates
from .._machine.vm import MemoryUnusable
from .._model import references
from .._model.checks import check_env, check_range
from .._model.errors import AlreadyExists, InUse, InvalidOption
from .._model.events import StateChanged
from .._model.image_config import Entrypoint, ImageConfig
from .._model.names import check_name, new_id
from .._model.network import Network
from .._model.options import DEFAULT_IDLE, DEFAULT_TTL, MAX_FORKS, Options
from .._model.records import Defaults, Inherited, Manifest, Snapshot
from .._model.states import State
from .._net import settings as network_settings
from .._store.folders import Folder
from .._store.home import blocking
from . import checkpoints, recovery
from .pools import Pools, Spare
from .registry import Registry


@attrs.frozen
class _Origin:
    """What new sandboxes start from: a snapshot in `folder`, or a spare that runs one already."""

    snapshot: Snapshot
    folder: Folder
    reservations: list[Reservation]
    spare: Machine | None = None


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
        inherited = Inherited(
            persistent=False,
            expires_at=_default_deadline(options),
            idle=None if options.bridge else DEFAULT_IDLE,  # Packets from a bridge cannot wake it.
            accel=options.accel or "auto",
            network=network_settings.changed(Network(), options, self._context.host_network),
        )
        watch = Stopwatch()

        async def attempt() -> Machine:
            async with contextlib.AsyncExitStack() as stack:
                origin = await self._origin(options, stack)
                watch.lap("find the source")
                own = attrs.evolve(inherited, parent=options.checkpoint and origin.snapshot.id)
                try:
                    return (await self._clone(origin, own, options, names, watch, {}))[0]
                except MemoryUnusable:
                    if options.checkpoint is None:
                        await self._templates.discard(origin.snapshot)
                    raise

        try:
            return await attempt()
        except (MemoryUnusable, ImageReplaced):
            if options.checkpoint is not None:
                raise
        return await attempt()  # With a new template, as is needed after a change of microcode.

    async def fork(self, parent: Machine, count: int, options: Options) -> list[Machine]:
        check_range("count", count, 1, MAX_FORKS)
        names = await self._free_names(options, count, parent.manifest.tenant)
        manifest = parent.manifest
        lifecycle.grown(manifest.disks, options.disk)
        network = network_settings.changed(manifest.network, options, self._context.host_network)
        bridge = network.bridge
        if bridge and bridge.address and (count > 1 or bridge == manifest.network.bridge):
            raise InvalidOption(
                f"two sandboxes cannot have the address {bridge.address}",
                hint="fork one at a time, each with a bridge= of its own",
            )
        inherited = attrs.evolve(manifest, network=network, parent=parent.id)
        secrets = dict(parent.gate.values)
        if options.persistent not in (None, manifest.persistent):
            inherited = attrs.evolve(inherited, expires_at=_default_deadline(options))
        memory, awake = manifest.hardware.memory, manifest.state.has_process
        hint = "its parent counts too, unless that is asleep" if awake else ""
        self._context.capacity.require_possible(count + awake, memory, hint)
        async with self._home.staging() as source:
            # Before reserving, since the capture may need capacity to wake the parent.
            watch = Stopwatch()
            snapshot = await snapshots.capture(parent, source, None)
            async with self._reserving(count, memory) as reservations:
                watch.lap("capture the parent")
                origin = _Origin(snapshot, source, reservations)
                return await self._clone(origin, inherited, options, names, watch, secrets)

    async def prepare(self, options: Options) -> None:
        shape = await self._templates.shape_of(options)
        async with self._home.staging() as source, self._reserving(1, shape.memory):
            await self._templates.link(shape, source)

    async def _origin(self, options: Options, stack: contextlib.AsyncExitStack) -> _Origin:
        """Find what a create starts from, and capacity for it. `stack` holds both."""
        enter = stack.enter_async_context
        if options.checkpoint is not None:
            source = await enter(self._home.staging())
            snapshot = await self._from_checkpoint(options, options.checkpoint, source)
            reservations = await enter(self._reserving(1, snapshot.hardware.memory))
            return _Origin(snapshot, source, reservations)
        shape = await self._templates.shape_of(options)
        if not options.volumes and (  # QEMU is given its disks at its start.
            spare := stack.enter_context(self.pools.lend(shape, bool(options.persistent)))
        ):
            reservations = await enter(self._reserving(1, shape.memory, spare))
            return _Origin(spare.snapshot, spare.machine.folder, reservations, spare.machine)
        reservations = await enter(self._reserving(1, shape.memory))
        source = await enter(self._home.staging())
        return _Origin(await self._templates.link(shape, source), source, reservations)

    @contextlib.asynccontextmanager
    async def _reserving(
        self, count: int, memory: int, spare: Spare | None = None
    ) -> AsyncIterator[list[Reservation]]:
        """Yield reservations to take from. Those that are left are given back."""
        capacity.require_not_draining(self._home)
        limits = self._context.capacity
        left = [limits.promote(spare.reservation)] if spare else await limits.take(count, memory)
        try:
            await self._context.replicas.current.make_room(needed := 0 if spare else count * memory)
            capacity.require_disk(self._home, needed)
            yield left
        finally:
            for reservation in left:
                reservation.give_back()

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

    async def _from_checkpoint(self, options: Options, key: str, into: Folder) -> Snapshot:
        snapshot = checkpoints.link(checkpoints.locate_own(self._home, key), key, into)
        hardware = snapshot.hardware
        is_short = options.image == references.parse(snapshot.image).short_name
        fixed = {
            "image": options.image if is_short else snapshot.image,
            "cpus": hardware.cpus,
            "memory": hardware.memory,
            "accel": hardware.accel,
            "cpu_model": hardware.named_cpu,
            "nested": hardware.nested,
        }
        for name, value in fixed.items():
            if getattr(options, name) not in (None, value, "auto"):
                raise InvalidOption(f"{name} is fixed by the checkpoint", hint="leave it out")
        await snapshots.require_resumable(snapshot, into)
        return snapshot

    async def _clone(
        self,
        origin: _Origin,
        inherited: Inherited,
        options: Options,
        names: Sequence[str | None],
        began: Stopwatch,
        secrets: Mapping[str, str],
    ) -> list[Machine]:
        bridging.require_card(inherited.network, origin.snapshot.hardware)
        snapshot = snapshots.without_leases(origin.snapshot)
        snapshot = attrs.evolve(
            snapshot,
            disks=lifecycle.grown(snapshot.disks, options.disk),
            defaults=_with_overrides(snapshot, options),
        )
        inherited, spare = inherited.keeping(options), origin.spare
        ids = [spare.id if spare else new_id() for _ in names]

        async def add(id: str, name: str) -> Machine:
            manifest = Manifest.new(id, name, self._home.owner, inherited, snapshot)
            if spare is not None:
                manifest = manifest.with_guest_of(spare.manifest)
                return await self._publish(spare.folder, manifest, options)
            async with self._home.staging() as staging:
                manifest = snapshots.instantiate(manifest, snapshot, origin.folder, staging)
                return await self._publish(staging, manifest, options)

        async def first_wake(t: Transition) -> None:
            t.take_reservation(origin.reservations.pop())
            if spare is not None:
                await power.from_spare(t, spare)
            else:
                await power.from_saved(t)
            _require_options_applied(
                t.machine, options, is_clone=bool(snapshot.name or snapshot.sandbox)
            )
            if options.volumes:
                await snapshots.shorten_chains(t)

        async def start_entrypoint(t: Transition) -> None:
            await power.resume(t)
            await configuring.start_entrypoint(t)
            if options.entrypoint and (why := t.machine.health.refused.get("entrypoint")):
                raise InvalidOption(f"cannot start the entrypoint: {why}")

        async def start(id: str, name: str | None) -> Machine:
            watch = copy.deepcopy(began)
            async with contextlib.nullcontext() if spare else self._starting:
                watch.lap("wait for a CPU")
                machine = await add(id, name or id)
                watch.lap("record")
                machine.gate.begin(options.secrets, secrets)
                await machine.transition(first_wake)
            watch.lap("wake")
            if options.user_data is not None:
                await provisioning.provision(machine, options.user_data)
                watch.lap("provision")
            if machine.manifest.defaults.entrypoint and not machine.channel.agent.started:
                await machine.transition(start_entrypoint)
                watch.lap("start the entrypoint")
            self._context.emit(watch.event(id, "create"))
            return machine

        async with recovery.all_or_nothing(self._home, ids, durable=inherited.persistent):
            try:
                jobs = (functools.partial(start, *each) for each in zip(ids, names, strict=True))
                return await _tasks.gather(jobs)
            except BaseException:
                for machine in filter(None, map(self._registry.owned.get, ids)):
                    await self._registry.destroy(machine, "its creation failed", unfinished=True)
                raise

    async def _publish(self, staging: Folder, manifest: Manifest, options: Options) -> Machine:
        """Turn a staging folder into a sandbox. No task sees it before the caller's next await."""
        home, id = self._home, manifest.id

        def publish() -> None:
            home.sandboxes.stage(staging, manifest, durable=manifest.durable)
            home.sandboxes.publish(staging, manifest, durable=manifest.durable)

        async with home.lock():
            self._require_free_name(manifest.name, manifest.tenant)
            disks = await volumes.attach(home, id, manifest.disks, options, staging)
            manifest = attrs.evolve(manifest, disks=disks, created_at=time.time())
            if manifest.durable:
                await blocking(publish)
            else:
                publish()
            self._registry.owned[id] = machine = Machine(self._context, manifest, supervise)
        self._context.emit(StateChanged(sandbox=id, state=State.CREATING, name=manifest.name))
        return machine


def _default_deadline(options: Options) -> float | None:
    return None if options.persistent else time.time() + DEFAULT_TTL


def _require_options_applied(machine: Machine, options: Options, *, is_clone: bool) -> None:
    """Raise InvalidOption for a refused option, unless the guest is only as its original was."""
    for option, why in machine.health.refused.items():
        asked = getattr(options, option, None) or (option == "ca_certs" and options.secrets)
        if asked or not is_clone:
            raise InvalidOption(why)


def _with_overrides(origin: Snapshot, options: Options) -> Defaults:
    base = origin.defaults
    check_env(env := {**base.env, **(options.env or {})})
    return attrs.evolve(
        base,
        user=options.user or base.user,
        workdir=options.workdir or base.workdir,
        env=env,
        entrypoint=_entrypoint(origin, options.entrypoint),
    )


def _entrypoint(origin: Snapshot, wanted: Entrypoint | None) -> Entrypoint | None:
    inherited, config = origin.defaults.entrypoint, origin.defaults.config or ImageConfig()
    if wanted == Entrypoint():
        wanted = inherited or Entrypoint(argv=(*config.entrypoint, *config.cmd))
        if wanted == Entrypoint():
            raise InvalidOption(
                f"the image {origin.image} has no ENTRYPOINT or CMD",
                hint="give entrypoint a command of your own",
            )
    if inherited is not None and wanted not in (None, inherited):
        raise InvalidOption("entrypoint is fixed by the checkpoint", hint="leave it out")
    return inherited or wanted

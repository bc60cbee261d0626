"""The sandboxes of a home: those that this process owns, and finding or claiming the others."""

import contextlib
import functools
import logging
import time
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Mapping

import attrs
import trio

from .. import _tasks
from .._machine import adoption, lifecycle, power, teardown
from .._machine.context import Context
from .._machine.machine import Machine, Transition
from .._machine.supervision import supervise
from .._model.errors import Error, InvalidOption, NotFound, SandboxGone, StorageError
from .._model.info import Removal, SandboxInfo, sandbox_info
from .._model.names import check_name, split_key
from .._model.records import Manifest
from .._model.states import Phase, State
from .._model.transport import Migrated, Moved
from .._qemu import launcher
from . import pressure, recovery

SWEEP_SECONDS = 60
_TICK_SECONDS = 0.5
_MAX_REMEMBERED = 4096  # Reasons why sandboxes are gone, for the handles that outlive them.

_log = logging.getLogger("qsbx")


def no_sandbox(key: str) -> NotFound:
    return NotFound(f"there is no sandbox with the name or id {key!r}")


class Registry:
    """`before_adopting` finishes what a dead owner left of a move, in the adoption's turn."""

    def __init__(
        self, context: Context, before_adopting: Callable[[Machine], Awaitable[None]]
    ) -> None:
        self._context = context
        self._home = context.home
        self._gone: OrderedDict[str, str] = OrderedDict()
        self.owned: dict[str, Machine] = {}
        self.swept = Removal()
        self._before_adopting = before_adopting

    def resolve(self, key: str) -> str | None:
        """Return the id of the sandbox that the operator means by `key`."""
        if (id := self._as_id(key)) is not None:
            return id
        folder = self._home.sandboxes.names.look_up_anywhere(key)
        return folder.name if folder else None

    def resolve_for(self, tenant: str | None, key: str) -> str | None:
        """Return the id of the sandbox that has `key` as its id, or as its name for one tenant.

        To a tenant, the ids of others' sandboxes are no more than names that it has not used.
        """
        if (id := self._as_id(key)) is not None:
            with contextlib.suppress(StorageError):
                if tenant is None or ((found := self._manifest(id)) and found.tenant == tenant):
                    return id
        folder = self._home.sandboxes.names.look_up(key, tenant)
        return folder.name if folder else None

    def find_peer(self, asker: str, network: str, name: str) -> str | None:
        """Return the id of the sandbox on a private network that has a lower-case name or id.

        Each tenant has its own networks. A guest can ask at will, so this reads no other sandbox.
        """
        with contextlib.suppress(InvalidOption, StorageError):
            if (own := self._manifest(asker)) is None:
                return None
            named = self._home.sandboxes.names.in_any_case(own.tenant, check_name(name, "sandbox"))
            by_name = filter(None, (self._manifest(folder.name) for folder in named))
            for peer in (self._manifest(name), *sorted(by_name, key=lambda each: each.created_at)):
                if peer and (peer.tenant, peer.network.private_network) == (own.tenant, network):
                    return peer.id
        return None

    def _as_id(self, key: str) -> str | None:
        _, id = split_key(key, "sandbox")
        return id if id == key and id in self._home.sandboxes else None

    def _manifest(self, id: str) -> Manifest | None:
        if id in self.owned:
            return self.owned[id].manifest
        return self._home.sandboxes.read(id)

    async def find(self, key: str) -> SandboxInfo:
        """Describe a sandbox, claiming it if its owner is dead."""
        if (id := self.resolve(key)) is not None:
            with contextlib.suppress(SandboxGone):
                try:
                    return (await self.machine(id)).info()
                except Moved:
                    if manifest := self._home.sandboxes.read(id):
                        return sandbox_info(manifest, None)
        missing = no_sandbox(key)
        left = self._home.departures.items()
        if moves := [(d.at, d.leaving.to.url) for at, d in left if key in (at.name, d.name)]:
            missing.hint = f"it has moved to {max(moves)[1]}"
        raise missing

    def list(self, labels: Mapping[str, str], state: State | None) -> list[SandboxInfo]:
        """Describe the home's sandboxes, oldest first, without claiming or waking any."""
        ids = self._home.sandboxes.labels.candidates(labels)
        own = self.owned.values() if ids is None else filter(None, map(self.owned.get, ids))
        found = [machine.info() for machine in own if not machine.is_ending]
        is_alive = functools.cache(self._home.owners.is_alive)
        for folder, manifest in self._home.sandboxes.items(skip=self.owned, among=ids):
            if not is_alive(manifest.owner):
                if not manifest.persistent or manifest.expired(time.time()):
                    continue
                if manifest.state.has_process and not launcher.is_running(folder.path):
                    manifest = attrs.evolve(manifest, state=State.FAILED, reason=adoption.UNSAVED)
            found.append(sandbox_info(manifest, None))
        return sorted(
            (i for i in found if labels.items() <= i.labels.items() and state in (None, i.state)),
            key=lambda info: info.created_at,
        )

    async def machine(self, id: str) -> Machine:
        """Return a sandbox's machine. Raise Moved if a live process other than this owns it."""
        if id not in self.owned:
            manifest = self._unowned(check_name(id, "sandbox"))
            unswept = manifest.owner in self._home.owners
            if unswept or not manifest.persistent or manifest.expired(time.time()):
                await self.sweep()
            async with self._home.lock():
                claimed = None if id in self.owned else await self._claim(id)
            if claimed is not None:
                await _tasks.shielded(self._adopt, *claimed)
        if (machine := self.owned[id]).phase is Phase.MOVED:
            raise machine.refusal()
        return machine

    async def destroy(self, machine: Machine, why: str, *, unfinished: bool = False) -> Removal:
        try:
            return await teardown.destroy(machine, why, unfinished=unfinished)
        finally:
            self._context.standbys.drop_unused()
            if machine.state is State.DESTROYED:
                self.forget(machine)

    def forget(self, machine: Machine) -> None:
        if self.owned.get(id := machine.id) is machine:
            del self.owned[id]
            self._context.gateway.follow(id, ())
            if machine.state is State.DESTROYED:
                self._gone[id] = machine.refusal().message
                if len(self._gone) > _MAX_REMEMBERED:
                    self._gone.popitem(last=False)

    async def sweep(self) -> None:
        """Clear up after dead owners, and remember what was removed for the next `gc`."""
        swept, before = await recovery.sweep(self._context, self.owned), self.swept
        removed = (*before.removed, *swept.removed)[-_MAX_REMEMBERED:]
        self.swept = Removal(removed=removed, freed=before.freed + swept.freed)

    async def keep_sweeping(self) -> None:
        """Sweep now and then, so that sandboxes with no owner expire too."""
        while True:
            await trio.sleep(SWEEP_SECONDS)
            with contextlib.suppress(OSError):  # Callers will meet the same error, and see it.
                await self.sweep()

    async def keep_enforcing_limits(self) -> None:
        """Destroy what has expired, and stop guests while the host is short of disk or memory."""
        while True:
            await trio.sleep(_TICK_SECONDS)
            now, machines = time.time(), []
            for machine in self.owned.values():  # Nearly all may be asleep, so this does little.
                if (manifest := machine.manifest).expired(now) and not machine.is_ending:
                    machine.end("its time to live ran out")
                    machine.spawn(functools.partial(self.destroy, machine, ""))
                if (
                    machine.vm or manifest.reason == lifecycle.LOW_MEMORY
                ) and not machine.is_ending:
                    machines.append(machine)
            with contextlib.suppress(OSError):
                self._context.standbys.drop_unused()
                pressure.relieve_disk(self._home, machines)
                pressure.relieve_memory(machines)

    async def close(self) -> None:
        """Destroy the sandboxes that are not persistent, and put the others to sleep."""
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._context.standbys.aclose)
            for machine in list(self.owned.values()):
                nursery.start_soon(self._give_up, machine)

    async def _give_up(self, machine: Machine) -> None:
        async def put_to_sleep(t: Transition) -> None:
            machine.channel.fail_all(machine.refusal())
            if machine.state.has_process and machine.manifest.leaving is None:
                await power.save(t, "its host closed")

        try:
            if machine.manifest.persistent and not machine.is_ending:
                machine.end("its host has closed; `get` it from another")
                await machine.transition(put_to_sleep, final=True)
            elif machine.phase is Phase.MOVED or machine.is_superseded:
                await machine.wait_for_turn(final=True)  # It is clearing up.
            else:
                await self.destroy(machine, "its host has closed")
        except Error as error:
            _log.warning("%s is left for its next owner: %s", machine.manifest.name, error)

    def _unowned(self, id: str) -> Manifest:
        if (manifest := self._home.sandboxes.read(id)) is None:
            if (left := self._home.departures.read(id)) is not None:
                where = left.leaving.to.url
                raise Migrated(f"the sandbox {left.name} is gone: it has moved to {where}")
            raise SandboxGone(self._gone.get(id, f"the sandbox {id} has been destroyed"))
        if manifest.owner != self._home.owner and self._home.owners.is_alive(manifest.owner):
            raise Moved(str(self._home.owners.socket(manifest.owner)))
        return manifest

    async def _claim(self, id: str) -> tuple[Machine, str]:
        """Become a sandbox's owner, and return it with its last one. This needs the home's lock."""
        before = self._unowned(id)
        if before.owner in self._home.owners:  # It died just now, and needs a sweep.
            raise Moved(str(self._home.owners.socket(before.owner)))
        machine = Machine(self._context, before, supervise)
        await machine.transition(
            lambda t: t.commit(owner=self._home.owner), final=True, wait_out=True
        )
        self.owned[id] = machine
        return machine, before.owner

    async def _adopt(self, machine: Machine, last_owner: str) -> None:
        async def work(t: Transition) -> None:
            try:
                await self._before_adopting(machine)
                await adoption.adopt(t)
            except (Error, OSError) as error:
                if machine.state.has_process and machine.vm is None:
                    # Its QEMU is out of reach, so leave it for one who can reach it.
                    machine.end(f"it could not be adopted: {error}")
                    del self.owned[machine.id]
                    await t.commit(owner=last_owner)
                raise
            self._context.gateway.follow(machine.id, machine.manifest.exposures)

        await machine.transition(work, final=True)

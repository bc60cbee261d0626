"""Whether a stored sandbox is still this host's, and what is done once it is not."""

import contextlib
import logging

import attrs

from .. import _tasks
from .._bucket.entries import Entry
from .._machine import layers, power, snapshots, teardown
from .._machine.machine import Machine, Transition
from .._model.errors import Error
from .._model.names import new_checkpoint_id, new_id
from .._model.records import Manifest, Stored
from .._model.states import State
from .._store.home import blocking
from .._store.sandboxes import checkpoints_in
from .registry import Registry

LABEL = "qsbx.superseded"
NO_OWNER = "nobody"

_log = logging.getLogger("qsbx")


def holds(stored: Stored, entry: Entry | None, host: str) -> bool:
    """Whether a sandbox may replace what the store has under its id."""
    if entry is None:
        return stored.at is None
    if entry.sandbox is None:
        return False
    # One that has been stored elsewhere meanwhile has forgotten its lease here.
    is_back = stored.at is None and (entry.host == host or entry.moved_to is not None)
    return is_back or entry.lease in stored.leases


async def give_up(registry: Registry, machine: Machine, entry: Entry | None) -> None:
    """Stop and remove a sandbox whose lease is lost. What the store never had is kept as a copy."""
    if (machine.is_ending and not machine.is_superseded) or machine.manifest.leaving is not None:
        return
    has_successor = entry is not None and entry.sandbox is not None
    why = "another host has recovered it" if has_successor else "it has been removed from the store"
    is_news = entry is None or not machine.manifest.is_stored
    machine.end(why, superseded=True)
    machine.gate.close_all(why)

    async def work(t: Transition) -> None:
        machine.channel.fail_all(machine.refusal())
        if machine.state is State.DESTROYED:
            return
        if machine.state.has_process:
            with contextlib.suppress(Error, OSError):
                await power.save(t)
        if machine.state.has_process:
            await power.fail(t, why)
        kept = await _keep_copy(t, why) if is_news and not t.manifest.evicted else None
        await teardown.remove_copy(t, f"lost-{new_id()}")
        t.mark_destroyed()
        registry.forget(machine)
        rest = f"; what it did here since it was last stored is kept as {kept}" if kept else ""
        _log.warning("the sandbox %s is gone from this host: %s%s", t.manifest.name, why, rest)

    await _tasks.shielded(machine.transition, work, final=True)


async def _keep_copy(t: Transition, why: str) -> str:
    """Publish it as another sandbox, with private copies of its volumes, and return its name."""
    home, old, folder, id = t.machine.context.home, t.manifest, t.machine.folder, new_id()
    private = (attrs.evolve(d, volume=None, keep=True) if d.leased else d for d in old.disks)
    async with home.staging() as staging:
        staging.link(old.files(), folder)
        new: Manifest = attrs.evolve(
            old,
            id=id,
            name=f"{old.name[:40]}-superseded-{id[:8]}",
            owner=NO_OWNER,
            reason=f"it is what {old.name} had become here when {why}",
            labels={LABEL: old.id},
            disks=layers.with_new_tops(staging, private),
            exposures=(),
            arrived_by=None,
            stored=None,
        )
        for source, snapshot in await blocking(lambda: list(checkpoints_in(folder).items())):
            own = attrs.evolve(
                snapshots.without_leases(snapshot), id=new_checkpoint_id(id), sandbox=id
            )
            await blocking(home.add, own, checkpoints_in(staging, make=True).folder(own.id), source)
        await blocking(lambda: home.sandboxes.stage(staging, new, durable=True))
        async with home.lock():
            await blocking(lambda: home.sandboxes.publish(staging, new, durable=True))
    return new.name

"""Taking a dead node's sandboxes from the replicated store: one node does it, and drivers wait."""

import contextlib
import functools
import logging
import math

import trio

import qsbx
from qsbx import _tasks

from . import _placing, _ray
from ._members import Member, Members

WAIT_SECONDS = 600  # For a driver's call to find its sandbox again.
RETRY_SECONDS = 30
_ALIVE_SECONDS = 60  # A node whose lease still holds after this is dead only to Ray.
_POLL_SECONDS = 1.0
_AT_ONCE = 4

_log = logging.getLogger("qsbx")


async def recover(
    members: Members, item: qsbx.StoredItem, wait: float, *, force: bool = False, boot: bool = False
) -> qsbx.Sandbox:
    async def needs() -> _placing.Requirements:
        allowed = [member for member in members.open() if member.record.home]
        if item.private_network:
            holders = await _placing.nodes_for_network(members, item.private_network, allowed)
            allowed = [member for member in allowed if member in holders]
        return _placing.Requirements(cpus=item.cpus, memory=item.memory, allowed=allowed)

    async def put(host: qsbx.Host) -> tuple[str, qsbx.Sandbox]:
        sb = await host.recover(str(item.id), force=force, boot=boot)
        return sb.id, sb

    return await _placing.place(members, needs, put, wait)


async def wait_for(members: Members, key: str) -> tuple[Member, qsbx.Sandbox] | None:
    """Wait for a dead node's sandbox to be on another. Return None if it is not going to be."""
    began = trio.current_time()
    while True:
        if found := await members.search(key):
            return next(iter(found.items()))
        store, waited = await members.store_info(), trio.current_time() - began
        if store and store.problem:
            raise qsbx.StoreUnavailable(f"{key} cannot be recovered yet: {store.problem}")
        if (item := _placing.stored_item(store, "sandbox", key)) is None:
            return None
        if item.host not in {member.record.home for member in members.living()}:
            if item.host not in await _ray.call(_ray.homes):
                return None
            if item.place == "elsewhere" and waited > _ALIVE_SECONDS:
                return None
        why = await _ray.call(_ray.get, _failure_key(item))
        if why or waited > WAIT_SECONDS:
            raise qsbx.HostUnreachable(
                f"the node of {item.name} has died, and no other has it yet", hint=why or ""
            )
        await trio.sleep(_POLL_SECONDS)


def _failure_key(item: qsbx.StoredItem) -> str:
    """Where Ray has the reason that it was not recovered. That holds for one node's death."""
    return f"unrecovered/{item.host}/{item.id}"


def _forget_failures() -> None:
    dead = _dead_homes()
    for key in _ray.keys("unrecovered/"):
        if key.partition("/")[0] not in dead:
            _ray.delete(f"unrecovered/{key}")


def _dead_homes() -> list[str]:
    if not (homes := _ray.homes()):
        return []
    living = {node for node, machine in _ray.machines().items() if machine.death is None}
    return [home for home, node in homes.items() if node not in living]


async def keep_recovering(url: str) -> None:
    """Run on each node that has a store. The first of them that is open does the work."""
    async with _tasks.open_services() as spawn:
        members, tried = Members(spawn), dict[str, float]()
        while True:
            await trio.sleep(_POLL_SECONDS)
            with contextlib.suppress(qsbx.HostUnreachable):  # `join` reports that.
                dead = await _ray.call(_dead_homes)
                if tried.keys() - dead:
                    await _ray.call(_forget_failures)
                tried = {home: at for home, at in tried.items() if home in dead}
                now = trio.current_time()
                if due := [h for h in dead if now - tried.get(h, -math.inf) > RETRY_SECONDS]:
                    await members.refresh()
                    if [m.url for m in members.open() if m.record.home][:1] == [url]:
                        await _recover_all(members, due)
                        tried |= dict.fromkeys(due, trio.current_time())


async def _recover_all(members: Members, homes: list[str]) -> None:
    async def one(item: qsbx.StoredItem) -> None:
        async with turns:
            await members.refresh()
            try:
                if not await members.search(str(item.id)):  # It may have migrated.
                    await recover(members, item, 0)
            except qsbx.Error as error:
                _log.warning("%s", qsbx.printable(f"{item.name} is not recovered: {error.message}"))
                await _ray.call(_ray.put, _failure_key(item), error.message)
            else:
                await _ray.call(_ray.delete, _failure_key(item))

    if (store := await members.store_info()) is None or store.problem:
        return
    turns, sandboxes = trio.Semaphore(_AT_ONCE), [x for x in store.items if x.kind == "sandbox"]
    lost = [each for each in sandboxes if each.host in homes]
    await _ray.call(_forget_failures)
    for home in set(homes) - {each.host for each in lost}:
        if home in await _ray.call(_dead_homes):
            await _ray.call(_ray.delete, f"home/{home}")
    await _tasks.gather(functools.partial(one, item) for item in lost)

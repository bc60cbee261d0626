"""The handle on a fleet."""

import builtins
import contextlib
import functools
import math
from collections.abc import AsyncIterator, Mapping
from datetime import timedelta
from typing import Unpack

import attrs

import qsbx
from qsbx import _tasks

from . import _placing, _ray, _recovering
from ._members import Member, Members, NodeInfo

Duration = float | timedelta | str


def _seconds(wait: Duration | None) -> float:
    return math.inf if wait is None else 0 if wait == 0 else qsbx.parse_duration(wait, "wait")


class Fleet:
    """Makes, finds and lists sandboxes as a Host does. Traffic goes straight to their node."""

    def __init__(self, members: Members, wait: float) -> None:
        self._members = members
        self._wait = wait
        self._reserved_names: set[str] = set()
        members.find_recovered = self._host_of_recovered

    async def create(self, **options: Unpack[qsbx.SandboxOptions]) -> qsbx.Sandbox:
        """Like `Host.create`, on a node with room. Raise CapacityError if none has any in time."""
        checked = qsbx.check_options(**options)

        async def put(host: qsbx.Host) -> tuple[str, qsbx.Sandbox]:
            sb = await host.create(**options)
            return sb.id, sb

        needs = functools.partial(_placing.requirements_of, self._members, checked)
        async with self._reserve_name(options.get("name")):
            return await _placing.place(self._members, needs, put, self._wait)

    async def get(self, name_or_id: str) -> qsbx.Sandbox:
        """Return a sandbox of any node, without waking it. This waits for its recovery."""
        return (await self._find(name_or_id))[1]

    async def recover(
        self, name_or_id: str, *, force: bool = False, boot: bool = False
    ) -> qsbx.Sandbox:
        """Like `Host.recover`, on a node with room. A dead node's sandboxes need no such call."""
        if found := await self._members.search(name_or_id):
            return next(iter(found.values()))
        if (store := await self.store_info()) is None:
            raise qsbx.InvalidOption("no node of the fleet has a replicated store")
        if store.problem:
            raise qsbx.StoreUnavailable(store.problem)
        if (item := _placing.stored_item(store, "sandbox", name_or_id)) is None:
            raise qsbx.NotFound(f"the store has no sandbox with the name or id {name_or_id!r}")
        return await _recovering.recover(self._members, item, self._wait, force=force, boot=boot)

    async def store_info(self) -> qsbx.StoreInfo | None:
        """Like `Host.store_info`, as one node sees it."""
        return await self._members.store_info()

    async def list(
        self, *, labels: Mapping[str, str] | None = None, state: str | None = None
    ) -> builtins.list[qsbx.SandboxInfo]:
        """Like `Host.list`, over the nodes that answer. A warning is logged for any other."""
        lists = await self.list_by_node(labels=labels, state=state)
        infos = {info.id: info for each in lists.values() for info in each}
        return sorted(infos.values(), key=lambda info: info.created_at)

    async def list_by_node(
        self, *, labels: Mapping[str, str] | None = None, state: str | None = None
    ) -> dict[str, builtins.list[qsbx.SandboxInfo]]:
        """Like `list`, under the URL of each node that answered."""
        members = self._members
        lists = await members.ask(members.living(), lambda h: h.list(labels=labels, state=state))
        return {member.url: infos for member, infos in lists.items()}

    async def nodes(self) -> builtins.list[NodeInfo]:
        """Describe every node that has joined, by URL."""
        await self._members.refresh()
        return [member.info for member in self._members.all.values()]

    async def locate(self, name_or_id: str) -> str:
        """Return the URL of a sandbox's node."""
        return (await self._find(name_or_id))[0].url

    async def host(self, url: str) -> qsbx.Host:
        """Return one node's Host, for its images, checkpoints, volumes and audit log."""
        return await self._members.host(await self._members.find(url))

    async def drain(
        self, url: str, *, timeout: Duration = "10m", wait: Duration | None = "10m"
    ) -> qsbx.Drained:
        """Give a node no more sandboxes until `undrain`, and move its own to nodes with room.

        One that finds no room at once stays, and is in the result's `failed`. See `Host.drain`.
        """
        qsbx.parse_duration(timeout, "timeout")
        _seconds(wait)
        source = await self.host(url)
        await _ray.call(_ray.put, f"draining/{url}")
        await self._members.refresh()
        moved, stuck, failed = [], set(), dict[str, str]()
        while left := [info for info in await source.list() if info.id not in stuck]:
            for info in left:
                try:
                    moved.append(await self._move(await source.get(info.id), info, timeout))
                except qsbx.Error as error:
                    if any(each.id == info.id for each in await source.list()):
                        stuck.add(info.id)
                        name = info.full_name if info.name in failed else info.name
                        failed[name] = f"cannot move {info.name}: {error.message}"
        if failed:
            return qsbx.Drained(moved=tuple(moved), failed=failed, relayed=0, kept=())
        # The server now refuses other clients too, and waits for the connections that it relays.
        other = await self._members.host(next(iter(self._members.open()), self._members.all[url]))
        rest = await source.drain(other, timeout=timeout, wait=wait)
        return attrs.evolve(rest, moved=(*moved, *rest.moved))

    async def undrain(self, url: str) -> None:
        """Let a node take sandboxes again."""
        await (await self.host(url)).undrain()
        await _ray.call(_ray.delete, f"draining/{url}")
        (await self._members.find(url)).retry_at = -math.inf
        await self._members.refresh()

    async def _move(
        self, sb: qsbx.Sandbox, info: qsbx.SandboxInfo, timeout: Duration
    ) -> qsbx.Migration:
        async def needs() -> _placing.Requirements:
            allowed = self._members.open()
            if info.private_network:
                allowed = _placing.node_of_network(info.private_network, allowed)
            return _placing.Requirements(cpus=info.cpus, memory=info.memory, allowed=allowed)

        async def put(host: qsbx.Host) -> tuple[str, qsbx.Migration]:
            return sb.id, await sb.migrate(host, timeout=timeout)

        return await _placing.place(self._members, needs, put, 0)

    async def _find(self, key: str) -> tuple[Member, qsbx.Sandbox]:
        # Twice, since it may have moved from a node that answered late to one that answered early.
        if not (found := await self._members.search(key) or await self._members.search(key)):
            if recovered := await self._wait_if_lost(key):
                return recovered
            raise _placing.not_found_error(self._members, f"sandbox {key!r}")
        if len(ids := sorted({sb.id for sb in found.values()})) > 1:
            hint = f"give an id: {', '.join(ids)}"
            raise qsbx.InvalidOption(f"several nodes have a sandbox named {key!r}", hint=hint)
        return next(iter(found.items()))

    async def _wait_if_lost(self, key: str) -> tuple[Member, qsbx.Sandbox] | None:
        if any(m.record.home and m.info.state == "dead" for m in self._members.all.values()):
            return await _recovering.wait_for(self._members, key)
        return None

    async def _host_of_recovered(self, id: str) -> qsbx.Host | None:
        found = await _recovering.wait_for(self._members, id)
        return found and await self._members.host(found[0])

    @contextlib.asynccontextmanager
    async def _reserve_name(self, name: str | None) -> AsyncIterator[None]:
        if name is None:
            yield
            return
        if await self._members.search(name) or name in self._reserved_names:
            raise qsbx.AlreadyExists(
                f"there is a sandbox named {name!r} already", hint="`get` it, or destroy it first"
            )
        self._reserved_names.add(name)
        try:
            yield
        finally:
            self._reserved_names.remove(name)


@contextlib.asynccontextmanager
async def open_fleet(
    address: str, *, wait: Duration | None = "5m", node_ip: str | None = None
) -> AsyncIterator[Fleet]:
    """Use a fleet from one of its Ray cluster's machines. One process opens one at a time.

    On exit the sandboxes made here are destroyed, unless persistent.

    Args:
        address: The HOST:PORT of the cluster's head. After `ray.init`, that connection is used.
        wait: How long `create` waits for room: 0 to refuse at once, or None for ever.
        node_ip: The address that Ray knows this machine by. By default $QSBX_NODE_IP, or else
            Ray's guess.
    """
    seconds = _seconds(wait)
    async with _ray.connected(address, node_ip), _tasks.open_services() as spawn:
        members = Members(spawn)
        await members.refresh()
        spawn(members.watch)
        yield Fleet(members, seconds)

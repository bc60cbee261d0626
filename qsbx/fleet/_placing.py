"""Choosing a sandbox's node: which nodes have what it needs, and reserving room on one."""

import contextlib
import hashlib
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from typing import Any, TypeVar

import attrs
import trio

import qsbx
from qsbx_images import RECIPES

from . import _ray
from ._members import Member, Members

Stored = TypeVar("Stored", qsbx.Checkpoint, qsbx.VolumeInfo)

_DEFAULTS: dict[str, Any] = {"image": "base", "cpus": 1, "memory": 1 << 30}
T = TypeVar("T")

_FIRST_POLL, _LONGEST_POLL = 0.005, 0.5
_RETRY_SECONDS = 5.0  # How soon a waiter learns of new nodes, or asks one that refused again.
_DECISION_SECONDS = 30.0  # For Ray to say yes or no.


@attrs.frozen(kw_only=True)
class Requirements:
    """Room on one of `allowed`, and if possible on one of `preferred`."""

    cpus: int
    memory: int
    allowed: Sequence[Member]
    preferred: Sequence[Member] = ()

    def __str__(self) -> str:
        return f"{self.cpus} CPU{'s' * (self.cpus != 1)} and {qsbx.format_size(self.memory)}"


def node_of_network(name: str, members: Sequence[Member]) -> list[Member]:
    """A private network lies within one node, which all drivers must choose alike."""
    return sorted(members, key=lambda m: hashlib.sha256(f"{name} {m.url}".encode()).digest())[:1]


async def nodes_for_network(members: Members, name: str, allowed: Sequence[Member]) -> list[Member]:
    """Return the node of a private network's members, or else choose one of `allowed`."""
    lists = await members.ask(members.living(), lambda host: host.list())
    holders = [m for m in lists if any(i.private_network == name for i in lists[m])]
    return holders or node_of_network(name, allowed)


def stored_item(store: qsbx.StoreInfo | None, kind: str, key: str) -> qsbx.StoredItem | None:
    items = [each for each in (store.items if store else ()) if each.kind == kind]
    exact = [each for each in items if key in (each.id, each.full_name)]
    if len(found := exact or [each for each in items if each.name == key]) > 1:
        names = ", ".join(sorted(each.id or each.full_name for each in found)[:10])
        raise qsbx.InvalidOption(f"the store has several of the name {key!r}", hint=f"say {names}")
    return found[0] if found else None


async def requirements_of(members: Members, checked: dict[str, Any]) -> Requirements:
    """`checked` is from `check_options`."""
    options = _DEFAULTS | {name: value for name, value in checked.items() if value is not None}
    cpus, memory = options["cpus"], options["memory"]
    everyone = members.living()
    allowed, fetchers = members.open(), [member for member in everyone if member.record.home]

    async def stored(kind: str, key: str, holders: Collection[Member]) -> qsbx.StoredItem | None:
        is_everywhere = set(fetchers) <= set(holders)
        return None if is_everywhere else stored_item(await members.store_info(), kind, key)

    def require(what: str, holders: Sequence[Member]) -> list[Member]:
        if not holders:
            raise not_found_error(members, what)
        if allowed and not set(allowed) & set(holders):
            places = ", ".join(sorted(member.url for member in holders))
            raise qsbx.CapacityError(
                f"the {what} is only on {places}",
                hint="a sandbox needs one open node that has all that it names",
            )
        return [member for member in allowed if member in holders]

    if key := options.get("checkpoint"):
        saved = await members.ask(everyone, lambda host: host.checkpoints.list())
        found = _matching(saved, lambda each: each.id, key) or _by_name(saved, key)
        item = await stored("checkpoint", key, preferred := list(found))
        allowed = require(f"checkpoint {key!r}", preferred + fetchers * bool(item))
        sizes: list[Any] = [*found.values(), *filter(None, [item])]
        cpus, memory = max(each.cpus for each in sizes), max(each.memory for each in sizes)
    else:
        preferred = await _holders(members, everyone, _lists_image, image := options["image"])
        if image not in RECIPES:  # Which `inspect` would build, as it would fetch a stored one.
            item = await stored("image", image, preferred)
            rest = [m for m in everyone if m not in preferred and not (item and m in fetchers)]
            preferred += await _holders(members, rest, _finds_image, image)
            allowed = require(f"image {image!r}", preferred + fetchers * bool(item))
    if mounts := options.get("volumes"):
        volumes = await members.ask(everyone, lambda host: host.volumes.list())
        for mount in mounts.values():
            holders = list(_by_name(volumes, mount.volume))
            if item := await stored("volume", mount.volume, ()):  # Its latest state is there.
                latest = [member for member in fetchers if member.record.home == item.host]
                holders = fetchers if mount.read_only else latest or fetchers
            elif len(holders) > 1 and not mount.read_only:
                raise qsbx.InvalidOption(
                    f"several nodes have a volume named {mount.volume!r}",
                    hint="to write to one of them, create the sandbox with `fleet.host(url)`",
                )
            allowed = require(f"volume {mount.volume!r}", holders)
    if network := options.get("private_network"):
        holders = await nodes_for_network(members, network, allowed)
        allowed = require(f"private network {network!r}", holders) if holders else []
    return Requirements(cpus=cpus, memory=memory, allowed=allowed, preferred=preferred)


def not_found_error(members: Members, what: str) -> qsbx.Error:
    """Return the error for something that no node reported."""
    if silent := [member.url for member in members.living() if member.silent]:
        return qsbx.HostUnreachable(f"found no {what}, but had no answer from {', '.join(silent)}")
    dead = [member.death_message for member in members.all.values() if member.info.state == "dead"]
    return qsbx.NotFound(f"the fleet has no {what}", hint="; ".join(dead[:3]))


def _by_name(lists: Mapping[Member, Sequence[Stored]], key: str) -> dict[Member, Stored]:
    """Find `key` by name on each node. A tenant, which lists only its own, gives short ones."""
    by_full_name = _matching(lists, lambda each: each.full_name, key)
    return by_full_name or _matching(lists, lambda each: each.name, key)


def _matching(
    lists: Mapping[Member, Sequence[Stored]], name_of: Callable[[Stored], str | None], key: str
) -> dict[Member, Stored]:
    return {member: each for member in lists for each in lists[member] if name_of(each) == key}


async def place(
    members: Members,
    needs: Callable[[], Awaitable[Requirements]],
    put: Callable[[qsbx.Host], Awaitable[tuple[str, T]]],
    wait: float,
) -> T:
    """Reserve room, and call `put`, which returns the sandbox's id and the result."""
    deadline = trio.current_time() + wait
    while True:
        need = await needs()
        candidates = _large_enough(need)
        until = min(deadline, trio.current_time() + _RETRY_SECONDS)
        while ready := [m for m in candidates if m.retry_at <= trio.current_time()]:
            best, claim = [m for m in ready if m in need.preferred], None
            if 0 < len(best) < len(ready):
                claim = await _claim(need, best, 0)
            if (claim := claim or await _claim(need, ready, until)) is None:
                break
            (member,) = (m for m in ready if m.record.node == claim.node)
            try:
                return await _use(members, member, claim, put)
            except (qsbx.CapacityError, qsbx.HostUnreachable) as error:
                member.refusal = f"{member.url}: {error.message}"
                member.retry_at = trio.current_time() + _RETRY_SECONDS
                candidates.remove(member)
        if trio.current_time() >= deadline:
            refusals = [m.refusal for m in need.allowed if m.retry_at > trio.current_time()]
            raise qsbx.CapacityError(
                f"the fleet has no room for {need}" + (f" after {wait:g} s" if wait else ""),
                hint="; ".join(refusals[:3]) or "destroy sandboxes, or add a node",
            )
        await trio.sleep_until(until)


def _large_enough(need: Requirements) -> list[Member]:
    if not need.allowed:
        raise qsbx.CapacityError("the fleet has no open node", hint="see `qsbx fleet nodes`")
    candidates = [
        m for m in need.allowed if m.info.cpus >= need.cpus and m.info.memory >= need.memory
    ]
    if not candidates:
        message = f"no node that could take the sandbox has {need} in all"
        raise qsbx.CapacityError(message, hint="see `qsbx fleet nodes`")
    return candidates


async def _claim(need: Requirements, members: Sequence[Member], until: float) -> _ray.Claim | None:
    """Wait in Ray's queue until `until`, and in any case for its first decision."""
    resources = {"CPU": need.cpus, "memory": need.memory}
    nodes = [member.record.node for member in members]
    group, claim, pause = await _ray.call(_ray.reserve, resources, nodes), None, _FIRST_POLL
    try:
        with trio.fail_after(_DECISION_SECONDS):
            while (status := await _ray.call(_ray.group_status, group)).node is None:
                if status.removed or (status.refused and trio.current_time() >= until):
                    return None
                await trio.sleep(pause := min(2 * pause, _LONGEST_POLL))
            claim = _ray.Claim(node=status.node, group=group)
    except trio.TooSlowError:
        return None
    finally:
        if claim is None:
            await _ray.call(_ray.release, group)
    return claim


async def _use(
    members: Members,
    member: Member,
    claim: _ray.Claim,
    put: Callable[[qsbx.Host], Awaitable[tuple[str, T]]],
) -> T:
    try:
        await _ray.call(_ray.put, claim.key)
        id, result = await put(await members.host(member))
    except BaseException:
        await _ray.call(_ray.drop, claim)
        raise
    # From here on, the node gives the room back when the sandbox has gone.
    with contextlib.suppress(qsbx.HostUnreachable):  # It exists, whatever has become of Ray.
        await _ray.call(_ray.put, attrs.evolve(claim, sandbox=id).key)
        await _ray.call(_ray.delete, claim.key)
    return result


async def _holders(
    members: Members,
    asked: Sequence[Member],
    has: Callable[[qsbx.Host, str], Awaitable[bool]],
    name: str,
) -> list[Member]:
    answers = await members.ask(asked, lambda host: has(host, name))
    return [member for member in answers if answers[member]]


async def _lists_image(host: qsbx.Host, name: str) -> bool:
    return any(image.name == name and image.tenant is None for image in await host.images.list())


async def _finds_image(host: qsbx.Host, name: str) -> bool:
    """It may be a short name or a digest, or the name of a tenant's own."""
    try:
        await host.images.inspect(name)
    except qsbx.NotFound:
        return False
    return True

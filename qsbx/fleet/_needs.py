"""What a sandbox needs of a node, and which nodes have it."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import attrs

import qsbx

from ._members import Member, Members

Stored = TypeVar("Stored", qsbx.Checkpoint, qsbx.VolumeInfo)

_DEFAULTS: dict[str, Any] = {"image": "base", "cpus": 1, "memory": 1 << 30}
_BUILT_IN = ("base", "full")  # Any node can build these.


@attrs.frozen(kw_only=True)
class Need:
    """Room on one of `allowed`, and if possible on one of `preferred`."""

    cpus: int
    memory: int
    allowed: Sequence[Member]
    preferred: Sequence[Member] = ()

    def __str__(self) -> str:
        return f"{self.cpus} CPU{'s' * (self.cpus != 1)} and {qsbx.format_size(self.memory)}"


def home_of_network(name: str, members: Sequence[Member]) -> list[Member]:
    """A private network lies within one node, which all drivers must choose alike."""
    return sorted(members, key=lambda m: hashlib.sha256(f"{name} {m.url}".encode()).digest())[:1]


async def need_of(members: Members, checked: dict[str, Any]) -> Need:
    """`checked` is from `check_options`."""
    options = _DEFAULTS | {name: value for name, value in checked.items() if value is not None}
    cpus, memory = options["cpus"], options["memory"]
    everyone = members.living()
    allowed = [member for member in everyone if member.info.state == "open"]
    preferred: list[Member] = []

    def require(what: str, holders: Sequence[Member]) -> list[Member]:
        if not holders:
            raise absence(members, what)
        if allowed and not set(allowed) & set(holders):
            places = ", ".join(sorted(member.url for member in holders))
            raise qsbx.CapacityError(
                f"the {what} is only on {places}",
                hint="a sandbox needs one open node that has all that it names",
            )
        return [member for member in allowed if member in holders]

    if key := options.get("checkpoint"):
        saved = await members.ask(everyone, lambda host: host.checkpoints.list())
        found = _named(saved, lambda each: each.id, key) or _own(saved, key)
        allowed = require(f"checkpoint {key!r}", list(found))
        cpus, memory = max(c.cpus for c in found.values()), max(c.memory for c in found.values())
    else:
        images = await members.ask(everyone, lambda host: host.images.list())
        preferred = [m for m in images if any(i.name == options["image"] for i in images[m])]
        if options["image"] not in _BUILT_IN:
            allowed = require(f"image {options['image']!r}", preferred)
    if mounts := options.get("volumes"):
        volumes = await members.ask(everyone, lambda host: host.volumes.list())
        for mount in mounts.values():
            holders = list(_own(volumes, mount.volume))
            if len(holders) > 1 and not mount.read_only:
                raise qsbx.InvalidOption(
                    f"several nodes have a volume named {mount.volume!r}",
                    hint="to write to one of them, create the sandbox with `fleet.host(url)`",
                )
            allowed = require(f"volume {mount.volume!r}", holders)
    if network := options.get("private_network"):
        lists = await members.ask(everyone, lambda host: host.list())
        holders = [m for m in lists if any(i.private_network == network for i in lists[m])]
        holders = holders or home_of_network(network, allowed)
        allowed = require(f"private network {network!r}", holders) if holders else []
    return Need(cpus=cpus, memory=memory, allowed=allowed, preferred=preferred)


def absence(members: Members, what: str) -> qsbx.Error:
    """Return the error for something that no node has owned to."""
    if silent := [member.url for member in members.living() if member.silent]:
        return qsbx.HostUnreachable(f"found no {what}, but had no answer from {', '.join(silent)}")
    dead = [member.obituary for member in members.all.values() if member.info.state == "dead"]
    return qsbx.NotFound(f"the fleet has no {what}", hint="; ".join(dead[:3]))


def _own(lists: Mapping[Member, Sequence[Stored]], key: str) -> dict[Member, Stored]:
    """Return what has a name on each node. A tenant, which lists only its own, gives bare ones."""
    by_full_name = _named(lists, lambda each: each.full_name, key)
    return by_full_name or _named(lists, lambda each: each.name, key)


def _named(
    lists: Mapping[Member, Sequence[Stored]], name_of: Callable[[Stored], str | None], key: str
) -> dict[Member, Stored]:
    return {member: each for member in lists for each in lists[member] if name_of(each) == key}

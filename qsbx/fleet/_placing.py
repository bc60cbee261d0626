"""Getting room from Ray, and putting a sandbox in it."""

import contextlib
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

import attrs
import trio

import qsbx

from . import _ray
from ._members import Member, Members
from ._needs import Need

T = TypeVar("T")

_FIRST_LOOK, _LONGEST_LOOK = 0.005, 0.5
_RECONSIDER_SECONDS = 5.0  # How soon a waiter learns of new nodes, or asks one that refused again.
_VERDICT_SECONDS = 30.0  # For Ray to say yes or no.


async def place(
    members: Members,
    needs: Callable[[], Awaitable[Need]],
    put: Callable[[qsbx.Host], Awaitable[tuple[str, T]]],
    wait: float,
) -> T:
    """Reserve room, and call `put`, which returns the sandbox's id and the result."""
    deadline = trio.current_time() + wait
    while True:
        need = await needs()
        able = _able(need)
        until = min(deadline, trio.current_time() + _RECONSIDER_SECONDS)
        while willing := [m for m in able if m.shunned_until <= trio.current_time()]:
            best, claim = [m for m in willing if m in need.preferred], None
            if 0 < len(best) < len(willing):
                claim = await _claim(need, best, 0)
            if (claim := claim or await _claim(need, willing, until)) is None:
                break
            (member,) = (m for m in willing if m.record.node == claim.node)
            try:
                return await _use(members, member, claim, put)
            except (qsbx.CapacityError, qsbx.HostUnreachable) as error:
                member.refusal = f"{member.url}: {error.message}"
                member.shunned_until = trio.current_time() + _RECONSIDER_SECONDS
                able.remove(member)
        if trio.current_time() >= deadline:
            refusals = [m.refusal for m in need.allowed if m.shunned_until > trio.current_time()]
            raise qsbx.CapacityError(
                f"the fleet has no room for {need}" + (f" after {wait:g} s" if wait else ""),
                hint="; ".join(refusals[:3]) or "destroy sandboxes, or add a node",
            )
        await trio.sleep_until(until)


def _able(need: Need) -> list[Member]:
    if not need.allowed:
        raise qsbx.CapacityError("the fleet has no open node", hint="see `qsbx fleet nodes`")
    able = [m for m in need.allowed if m.info.cpus >= need.cpus and m.info.memory >= need.memory]
    if not able:
        message = f"no node that could take the sandbox has {need} in all"
        raise qsbx.CapacityError(message, hint="see `qsbx fleet nodes`")
    return able


async def _claim(need: Need, members: Sequence[Member], until: float) -> _ray.Claim | None:
    """Wait in Ray's queue until `until`, and in any case for its first verdict."""
    resources = {"CPU": need.cpus, "memory": need.memory}
    nodes = [member.record.node for member in members]
    group, claim, pause = await _ray.call(_ray.reserve, resources, nodes), None, _FIRST_LOOK
    try:
        with trio.fail_after(_VERDICT_SECONDS):
            while (standing := await _ray.call(_ray.standing, group)).node is None:
                if standing.removed or (standing.refused and trio.current_time() >= until):
                    return None
                await trio.sleep(pause := min(2 * pause, _LONGEST_LOOK))
            claim = _ray.Claim(node=standing.node, group=group)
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

"""Moving one sandbox, or all of a host's, to other hosts."""

import collections
import contextlib
import math
from collections.abc import Awaitable, Callable, Sequence
from typing import Protocol, runtime_checkable

import trio

from .._model import migration as m
from .._model import requests
from .._model.errors import Error, InvalidOption, OutcomeUnknown, PermissionDenied, SandboxGone
from .._model.info import SandboxInfo
from .._model.records import Route
from .._model.transport import Transport
from .._model.units import Duration, parse_duration

DEFAULT_TIMEOUT = "10m"
_WITHDRAW_SECONDS = 2.0
_POLL_SECONDS = 0.25


class HostTransport(Transport, Protocol):
    """A `Host`'s transport. `route` is how other hosts reach it, or None if it is embedded."""

    route: Route | None
    find_recovered: Callable[[str], Awaitable[Route | None]] | None

    def abandon(self, url: str, reason: str) -> None: ...


@runtime_checkable
class Destination(Protocol):
    """A `Host`, as a move's destination. `Host` itself imports the handles that take one."""

    _transport: HostTransport

    async def undrain(self) -> None: ...


def transport_of(host: Destination, option: str) -> HostTransport:
    if not isinstance(host, Destination):
        hint = "give the Host from `qsbx.connect(url, token)`"
        raise InvalidOption(f"{option} must be a Host, not {type(host).__name__}", hint=hint)
    return host._transport


async def migrate(
    source: Transport, id: str, target: HostTransport, timeout: Duration
) -> m.Migration:
    seconds = parse_duration(timeout, "timeout")
    invitation = await target.call(m.Invite(id=id))
    route = target.route or Route(url=invitation.url, token="", ca_certs="")
    request = m.Migrate(
        sandbox=id,
        move=invitation.move,
        url=route.url,
        token=invitation.token,
        ca_certs=route.ca_certs,
        timeout=seconds,
    )
    try:
        return await source.call(request)
    except (OutcomeUnknown, PermissionDenied, SandboxGone):
        raise  # The source may need the invitation, to ask how the move ended.
    except Error:
        with trio.move_on_after(_WITHDRAW_SECONDS), contextlib.suppress(Error):
            await target.call(m.Withdraw(move=invitation.move, holder=None))
        raise


async def drain(
    source: Transport, targets: Sequence[HostTransport], timeout: Duration, wait: Duration | None
) -> m.Drained:
    parse_duration(timeout, "timeout")
    wait_seconds = math.inf if wait is None else 0 if wait == 0 else parse_duration(wait, "wait")
    if not targets:
        raise InvalidOption("a drain needs at least one host to move to")
    await source.call(m.SetDraining(draining=True))
    moved: list[m.Migration] = []
    failed: dict[str, str] = {}
    load = dict.fromkeys(range(len(targets)), 0)
    # List again after each round, since a create may have been under way.
    tried: set[str] = set()
    while left := [info for info in await _list(source) if info.id not in tried]:
        tried.update(info.id for info in left)
        for info in sorted(left, key=lambda info: not info.state.has_process):
            reasons = []
            for index in sorted(load, key=load.__getitem__):
                try:
                    moved.append(await migrate(source, info.id, targets[index], timeout))
                except Error as error:
                    reasons.append(error.message)
                    if isinstance(error, OutcomeUnknown) or len(reasons) == len(targets):
                        failed[info.id] = "; ".join(reasons)
                        break
                else:
                    load[index] += info.memory
                    break
    here = sorted(await _list(source), key=lambda info: info.full_name)
    names = collections.Counter(info.name for info in here)
    failed = {
        info.name if names[info.name] == 1 else info.full_name: failed.get(
            info.id, f"{info.name} has come back"
        )
        for info in here
    }
    deadline = trio.current_time() + wait_seconds
    while (relays := await source.call(m.CountRelays())).telling or (
        relays.relayed and trio.current_time() < deadline
    ):
        await trio.sleep(_POLL_SECONDS)
    checkpoints = await source.call(requests.ListCheckpoints(sandbox=None))
    kept = [f"checkpoint {each.name}" for each in checkpoints if each.name]
    kept += [f"volume {each.name}" for each in await source.call(requests.ListVolumes())]
    return m.Drained(moved=tuple(moved), failed=failed, relayed=relays.relayed, kept=tuple(kept))


async def _list(source: Transport) -> tuple[SandboxInfo, ...]:
    return await source.call(requests.ListSandboxes(labels={}, state=None))

"""What each tenant has, and whether there is room for more."""

import contextlib
import weakref
from collections.abc import AsyncIterator, Iterable, Sequence

import attrs
import trio

from .._model import requests
from .._model.errors import CapacityError, Error, PermissionDenied
from .._model.info import checkpoint_info, sandbox_info
from .._model.migration import Offer
from .._model.tokens import Quota
from .._model.transport import Transport
from .._model.units import format_size
from .._model.usage import Usage, of_checkpoint, of_copy, of_sandbox
from .tenancy import require_welcome


def _total(parts: Iterable[Usage]) -> Usage:
    return sum(parts, Usage())


class Quotas:
    """Usage is counted afresh from the store each time, so no crash can leave it wrong."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._pending: dict[trio.Event, tuple[str, Usage]] = {}
        self._turns = weakref.WeakValueDictionary[str, trio.Lock]()

    def turn(self, key: str) -> trio.Lock:
        return self._turns.setdefault(key, trio.Lock())

    @contextlib.asynccontextmanager
    async def reserve(self, tenant: str, quota: Quota, more: Usage) -> AsyncIterator[None]:
        """Hold room for `more` while the block makes it, or raise CapacityError."""
        more = Usage(*(max(0, value) for value in attrs.astuple(more)))
        while True:
            async with self.turn(tenant):
                # What is half made may count twice, so this refuses only when nothing is.
                pending = {done: u for done, (who, u) in self._pending.items() if who == tenant}
                used = await self._count(tenant, quota) + _total(pending.values())
                if not (excess := _excess(quota, used, more)):
                    self._pending[done := trio.Event()] = (tenant, more)
                    break
                if not pending:
                    raise CapacityError(f"the tenant {tenant} {excess}")
            await next(iter(pending)).wait()
        try:
            yield
        finally:
            del self._pending[done]
            done.set()

    async def admit(self, tenant: str, quotas: Sequence[Quota], offer: Offer) -> None:
        """Refuse a sandbox that would migrate here, unless one of `quotas` allows for all of it.

        A tenant with no token here has no limits here.
        """
        refusals: list[Error] = []
        more = _total(of_checkpoint(checkpoint_info(each)) for each in offer.checkpoints)
        more += of_copy(sandbox_info(offer.manifest, None))
        for quota in dict.fromkeys(quotas):
            try:
                require_welcome(quota, offer.manifest)
            except PermissionDenied as denied:
                message = f"the limits of the tenant {tenant} forbid it: {denied.message}"
                refusals.append(PermissionDenied(message, hint=denied.hint))
                continue
            if not (excess := _excess(quota, await self._count(tenant, quota), more)):
                return
            refusals.append(CapacityError(f"the tenant {tenant} {excess}"))
        if refusals:
            raise max(refusals, key=lambda error: error.retryable)

    async def _count(self, tenant: str, quota: Quota) -> Usage:
        call = self._transport.call
        sandboxes = await call(requests.ListSandboxes(labels={}, state=None))
        used = _total(of_sandbox(info) for info in sandboxes if info.tenant == tenant)
        if quota.disk is not None:
            checkpoints = await call(requests.ListCheckpoints(sandbox=None))
            used += _total(of_checkpoint(each) for each in checkpoints if each.tenant == tenant)
            volumes = await call(requests.ListVolumes())
            used += Usage(disk=sum(each.size for each in volumes if each.tenant == tenant))
        return used


def _excess(quota: Quota, used: Usage, more: Usage) -> str:
    for name, show in (
        ("sandboxes", str),
        ("cpus", str),
        ("memory", format_size),
        ("disk", format_size),
    ):
        limit, has, wants = (getattr(each, name) for each in (quota, used, more))
        if wants and limit is not None and has + wants > limit:
            return (
                f"has {show(has)} of its max_{name} of {show(limit)}, and this needs {show(wants)}"
            )
    return ""

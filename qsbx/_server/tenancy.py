"""A tenant's limits: the options and egress that it may ask for, and its quota."""

import contextlib
import time
import weakref
from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence

import attrs
import trio

from .._model import imaging, requests
from .._model import options as defaults
from .._model.errors import CapacityError, Error, PermissionDenied
from .._model.info import checkpoint_info, sandbox_info
from .._model.migration import Offer
from .._model.network import Network
from .._model.options import Options
from .._model.records import Manifest, Snapshot
from .._model.rules import EVERYTHING, Address, Rule, parse_rule
from .._model.tokens import Quota
from .._model.transport import Transport
from .._model.units import MiB, format_size
from .._model.usage import Usage, of_checkpoint, of_copy, of_images, of_sandbox
from .._net import uplink
from .._net.policy import Policy, is_public_name

_CLOCK_SKEW_SECONDS = 60  # Between the host that set a deadline and the one that checks it.
_UPLOAD_STEP = 16 * MiB  # An upload is counted in these, since each count reads the store.


def checked(quota: Quota, options: Options, *, new_deadline: bool) -> Options:
    """Return the options that a tenant gets for those it gave, or raise PermissionDenied.

    With `new_deadline`, a time to live that is left out would take its default.
    """
    if options.accel == "tcg":
        raise PermissionDenied("a tenant may not choose emulation, which is no security boundary")
    if options.nested:
        raise PermissionDenied(
            "a tenant may not use nested virtualisation, which exposes more of the host's kernel"
        )
    if options.bridge is not None:
        raise PermissionDenied("a tenant may not use a bridge, which no egress rule covers")
    require_within(quota.allow, options.allow or (), options.extra_hosts or {}, uplink.is_own)
    if quota.ttl is None:
        return options
    if options.ttl is None and new_deadline:
        usual = defaults.NEVER if options.persistent else defaults.DEFAULT_TTL
        return attrs.evolve(options, ttl=min(usual, quota.ttl))
    if (options.ttl or 0) > quota.ttl:
        raise PermissionDenied(f"the token permits a ttl of at most {quota.ttl:g} s")
    return options


def require_permitted(quota: Quota, manifest: Manifest) -> None:
    """Raise PermissionDenied if an arriving sandbox's network or ttl exceeds the limits."""
    network, expires_at = manifest.network, manifest.expires_at
    left = defaults.NEVER if expires_at is None else expires_at - time.time() - _CLOCK_SKEW_SECONDS
    settings = Options(
        allow=network.allow,
        extra_hosts=network.extra_hosts,
        bridge=network.bridge,
        ttl=left if left > 0 else None,
    )
    checked(quota, settings, new_deadline=False)


def require_within(
    permitted: Sequence[str],
    allow: Sequence[str],
    extra_hosts: Mapping[str, str],
    is_own: Callable[[Address], bool],
) -> None:
    """Raise PermissionDenied if the settings would admit anything that `permitted` does not."""
    granted, wanted = [*map(parse_rule, permitted)], [*map(parse_rule, allow)]
    policy = Policy(Network(), is_own)

    def require(rule: Rule, what: str) -> None:
        if not any(_covers(each, rule, policy) for each in granted):
            listed = ", ".join(permitted[:20]) or "no egress"
            raise PermissionDenied(f"the token does not permit {what}", hint=f"it permits {listed}")

    for rule in wanted:
        require(rule, str(rule))
    # A pinned name leads to its address, on every port that a rule could give the name.
    for name, address in extra_hosts.items():
        ports = {rule.port for rule in granted if rule.hosts == EVERYTHING or rule.names(name)}
        for port in ports:
            pinned = attrs.evolve(parse_rule(address), port=port)
            require(pinned, f"{pinned}, to which extra_hosts leads {name}")


def _covers(granted: Rule, wanted: Rule, policy: Policy) -> bool:
    if granted.port not in (None, wanted.port):
        return False
    if granted.hosts == wanted.hosts:
        return True
    if isinstance(wanted.hosts, str):
        if granted.hosts == EVERYTHING:
            return is_public_name(wanted.hosts)
        return granted.names(wanted.hosts)
    # A narrower subnet can open a closed range that a wider one leaves shut.
    closed = policy.closed(wanted.hosts.network_address)
    opens = closed is not None and wanted.hosts.prefixlen >= closed[0].prefixlen
    if isinstance(granted.hosts, str):
        return granted.hosts == EVERYTHING and not opens
    if closed is not None and opens and granted.hosts.prefixlen < closed[0].prefixlen:
        return False
    inner, outer = wanted.hosts, granted.hosts  # No address is in a subnet of the other version.
    return inner.prefixlen >= outer.prefixlen and inner.network_address in outer


def _total(parts: Iterable[Usage]) -> Usage:
    return sum(parts, Usage())


def of_arrival(manifest: Manifest, checkpoints: Iterable[Snapshot]) -> Usage:
    own = _total(of_checkpoint(checkpoint_info(each)) for each in checkpoints)
    return own + of_copy(sandbox_info(manifest, None))


class Quotas:
    """Usage is counted afresh from the store each time, so no crash can leave it wrong."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._pending: dict[trio.Event, tuple[str, Usage]] = {}
        self._uploads: dict[
            str, tuple[str, int]
        ] = {}  # By id, the tenant and the room that it has.
        self._turns = weakref.WeakValueDictionary[str, trio.Lock]()

    def turn(self, key: str) -> trio.Lock:
        return self._turns.setdefault(key, trio.Lock())

    @contextlib.asynccontextmanager
    async def reserve(self, tenant: str, quota: Quota, more: Usage) -> AsyncIterator[None]:
        """Hold room for `more` while the block makes it, or raise CapacityError."""
        more = Usage(*(max(0, value) for value in attrs.astuple(more)))
        while True:
            async with self.turn(tenant):
                # Work under way may be counted twice, so wait for it before refusing.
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

    @contextlib.asynccontextmanager
    async def reserve_the_rest(self, tenant: str, quota: Quota) -> AsyncIterator[int | None]:
        """Hold and yield all the disk that is left, for something whose size is not yet known."""
        if quota.disk is None:
            yield None
            return
        while True:
            async with self.turn(tenant):
                if not (pending := [d for d, (who, _) in self._pending.items() if who == tenant]):
                    room = max(0, quota.disk - (await self._count(tenant, quota)).disk)
                    self._pending[done := trio.Event()] = (tenant, Usage(disk=room))
                    break
            await pending[0].wait()
        try:
            yield room
        finally:
            del self._pending[done]
            done.set()

    async def grow_upload(self, tenant: str, quota: Quota, id: str, size: int) -> None:
        """Count an upload as at least `size` until `end_upload`, or raise CapacityError."""
        _, held = self._uploads.get(id, (tenant, 0))
        if size > held and quota.disk is not None:
            wanted = -(-size // _UPLOAD_STEP) * _UPLOAD_STEP
            async with self.reserve(tenant, quota, Usage(disk=wanted - held)):
                self._uploads[id] = (tenant, max(wanted, self._uploads.get(id, (tenant, 0))[1]))

    def end_upload(self, id: str) -> None:
        self._uploads.pop(id, None)

    async def admit(self, tenant: str, quotas: Sequence[Quota], offer: Offer) -> None:
        """Refuse a sandbox that would migrate here, unless one of `quotas` allows for all of it.

        A tenant with no token here has no limits here.
        """
        refusals: list[Error] = []
        more = of_arrival(offer.manifest, offer.checkpoints)
        for quota in dict.fromkeys(quotas):
            try:
                require_permitted(quota, offer.manifest)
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
            images = await call(imaging.ListImages())
            used += of_images([each for each in images if each.tenant == tenant])
            used += Usage(disk=sum(size for who, size in self._uploads.values() if who == tenant))
        return used


def _excess(quota: Quota, used: Usage, more: Usage) -> str:
    shows: dict[str, Callable[[int], str]] = {"memory": format_size, "disk": format_size}
    for name in attrs.fields_dict(Usage):
        limit, has, wants = (getattr(each, name) for each in (quota, used, more))
        if wants and limit is not None and has + wants > limit:
            show = shows.get(name, str)
            return (
                f"has {show(has)} of its max_{name} of {show(limit)}, and this needs {show(wants)}"
            )
    return ""

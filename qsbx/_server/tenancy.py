"""What a tenant may ask for."""

import time

import attrs

from .._model import options as defaults
from .._model.errors import PermissionDenied
from .._model.options import Options
from .._model.records import Manifest
from .._model.tokens import Quota
from .._net import uplink
from . import egress

_CLOCK_SKEW_SECONDS = 60  # Between the host that set a deadline and the one that checks it.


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
    egress.require_within(
        quota.allow, options.allow or (), options.extra_hosts or {}, uplink.is_own
    )
    if quota.ttl is None:
        return options
    if options.ttl is None and new_deadline:
        usual = defaults.NEVER if options.persistent else defaults.DEFAULT_TTL
        return attrs.evolve(options, ttl=min(usual, quota.ttl))
    if (options.ttl or 0) > quota.ttl:
        raise PermissionDenied(f"the token permits a ttl of at most {quota.ttl:g} s")
    return options


def require_welcome(quota: Quota, manifest: Manifest) -> None:
    """Raise PermissionDenied if a sandbox that would migrate here reaches or lives too far."""
    network, expires_at = manifest.network, manifest.expires_at
    left = defaults.NEVER if expires_at is None else expires_at - time.time() - _CLOCK_SKEW_SECONDS
    settings = Options(
        allow=network.allow,
        extra_hosts=network.extra_hosts,
        bridge=network.bridge,
        ttl=left if left > 0 else None,
    )
    checked(quota, settings, new_deadline=False)

"""`gc`: removing what nothing refers to any more."""

from .._audit import retention
from .._images import runtime
from .._machine import template_cache
from .._migration import arrival, next_hosts
from .._model.info import Removal
from .._model.requests import Collect
from .._store.home import Home, blocking
from . import tokens
from .registry import Registry
from .retirement import Retirement


async def collect(
    home: Home, registry: Registry, retirement: Retirement, request: Collect
) -> Removal:
    """Collect, and report that with all that sweeps have removed since the last collection."""
    await registry.sweep()
    swept, registry.swept = registry.swept, Removal()
    limit = (
        template_cache.DEFAULT_LIMIT if request.template_limit is None else request.template_limit
    )
    removed, freed = await template_cache.trim(home, limit)
    for key in home.runtimes.list_keys():
        if key != runtime.current_key():
            freed += await home.discard(home.runtimes.folder(key))
            removed.append("outdated runtime")
    await next_hosts.discard_old(home)
    await retirement.review()
    await tokens.discard_spent(home)
    await blocking(arrival.remove_old_receipts, home)
    if request.audit_older_than is not None:
        logs = await retention.remove_older_than(home, request.audit_older_than)
        removed, freed = [*removed, *logs.removed], freed + logs.freed
    async with home.lock():
        home.sandboxes.remove_dangling()
    return Removal(removed=(*swept.removed, *removed), freed=swept.freed + freed)

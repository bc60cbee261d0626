"""Collecting what nothing refers to."""

import contextlib

from .._audit import retention
from .._images import runtime
from .._machine import templates
from .._migration import arrival, next_hosts
from .._model.info import Removal
from .._store.home import Home, blocking
from . import tokens
from .registry import Registry
from .retirement import Retirement


async def collect(
    home: Home,
    registry: Registry,
    retirement: Retirement,
    template_limit: int | None,
    audit_older_than: float | None,
) -> Removal:
    """Collect, and report that with all that sweeps have removed since the last collection."""
    await registry.sweep()
    swept, registry.swept = registry.swept, Removal()
    limit = templates.DEFAULT_LIMIT if template_limit is None else template_limit
    removed, freed = await templates.trim(home, limit)
    for folder in home.runtimes.iterdir():
        if folder.name != runtime.current_key():
            freed += await home.discard(folder)
            removed.append("outdated runtime")
    await next_hosts.discard_old(home)
    await retirement.review()
    await tokens.discard_spent(home)
    await blocking(arrival.remove_old_receipts, home)
    if audit_older_than is not None:
        logs = await retention.remove_older_than(home, audit_older_than)
        removed, freed = [*removed, *logs.removed], freed + logs.freed
    async with home.lock():
        for link in home.names.iterdir():
            with contextlib.suppress(FileNotFoundError):
                if not (home.sandboxes / link.readlink()).exists():
                    link.unlink()
    return Removal(removed=(*swept.removed, *removed), freed=swept.freed + freed)

"""Collecting what nothing refers to."""

import contextlib

from .._images import runtime
from .._machine import templates
from .._machine.context import Context
from .._model.info import Removal
from . import recovery


async def collect(context: Context, template_limit: int | None) -> Removal:
    home, swept = context.home, await recovery.sweep(context)
    limit = templates.DEFAULT_LIMIT if template_limit is None else template_limit
    removed, freed = await templates.trim(home, limit)
    for folder in home.runtimes.iterdir():
        if folder.name != runtime.current_key():
            freed += await home.discard(folder)
            removed.append("outdated runtime")
    async with home.lock():
        for link in home.names.iterdir():
            with contextlib.suppress(FileNotFoundError):
                if not (home.sandboxes / link.readlink()).exists():
                    link.unlink()
    return Removal(removed=(*swept.removed, *removed), freed=swept.freed + freed)

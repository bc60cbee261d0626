"""Removing old chains, which happens only when a caller asks for it."""

import os
import time
from pathlib import Path

from .._model.info import Removal
from .._store.folders import Folder
from .._store.home import Home, blocking
from . import folder


async def remove_older_than(home: Home, seconds: float) -> Removal:
    """Remove each whole chain whose subject has gone, and that has been still for so long."""
    before, count, freed = time.time() - seconds, 0, 0
    chains = await blocking(folder.matching, home.audit, None)
    for chain in await blocking(lambda: [each for each in chains if _is_spent(home, each, before)]):
        async with home.lock():  # Its sandbox may be migrating back, log and all.
            if _is_spent(home, chain, before):
                count, freed = count + 1, freed + await home.discard(Folder(chain))
    # Counted and not named, since there can be more than a reply holds.
    entry = "1 audit log" if count == 1 else f"{count} audit logs"
    return Removal(removed=(entry,) if count else (), freed=freed)


def _is_spent(home: Home, chain: Path, before: float) -> bool:
    if chain.name.startswith(folder.OWNERS_PREFIX):
        in_use = home.owners.is_alive(chain.name.removeprefix(folder.OWNERS_PREFIX))
    else:
        sandbox = chain.name.partition(".")[0]  # A move's side chain has a suffix.
        in_use = sandbox in home.sandboxes or sandbox in home.trash
    try:
        files = [chain / name for name in os.listdir(chain)] or [chain]
        return not in_use and all(path.stat().st_mtime < before for path in files)
    except FileNotFoundError:
        return False

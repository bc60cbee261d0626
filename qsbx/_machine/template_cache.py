"""Keeping templates: making each once, and removing those that are no longer worth their room."""

from collections.abc import Awaitable, Callable

from .._images.catalogue import progress
from .._model.records import Snapshot
from .._model.units import GiB
from .._store.folders import Folder
from .._store.home import Home, blocking
from .context import Context

DEFAULT_LIMIT = 2 * GiB  # About fifteen blanks and images, with any number of disk sizes.

Make = Callable[[Folder], Awaitable[Snapshot]]


def link(home: Home, key: str, into: Folder) -> Snapshot | None:
    """Link a template's files into a folder, if there is such a template."""
    if (snapshot := into.link_all(Snapshot, folder := home.templates.folder(key))) is not None:
        folder.note_use()
    return snapshot


async def make(
    context: Context, key: str, into: Folder, task: str, step: str, fill: Make
) -> Snapshot:
    """Store and link what `fill` puts in a folder, unless another process is first."""
    home, folder = context.home, context.home.templates.folder(key)
    with progress(context.emit, task) as report:
        async with home.lock(f"template-{key}", lambda: report("waiting for it")):
            while (snapshot := link(home, key, into)) is None:
                report(step)
                async with home.staging() as staging:
                    await home.discard(folder)
                    await blocking(staging.publish, await fill(staging), folder)
    await trim(home, DEFAULT_LIMIT, spare=folder)
    return snapshot


async def discard(home: Home, snapshot: Snapshot) -> None:
    """Remove a template that no longer loads, unless it has been made again already."""
    async with home.lock(f"template-{snapshot.id}"):
        stored = home.templates.read(snapshot.id)
        if stored is not None and stored.created_at == snapshot.created_at:
            await home.discard(home.templates.folder(snapshot.id))


async def trim(home: Home, limit: int, *, spare: Folder | None = None) -> tuple[list[str], int]:
    """Remove templates whose image has gone, then the least recently used beyond `limit` bytes.

    Returns their descriptions and the bytes freed. Sandboxes made from them are not affected.
    """
    templates = sorted(home.templates.items(), key=lambda each: -each[0].last_use())
    current = {(), *(image.chain() for image in await blocking(home.images.all))}  # () is a blank.
    removed, freed, kept, counted = [], 0, 0, set[str | None]()
    for folder, snapshot in templates:
        names = {snapshot.memory, snapshot.changes, snapshot.disks[0].layers[-1]}
        size = folder.allocated(filter(None, names - counted))
        if folder == spare or (snapshot.disks[0].layers[:-1] in current and kept + size <= limit):
            kept, counted = kept + size, counted | names
        else:
            freed += await home.discard(folder)
            removed.append(f"template of {snapshot.image or 'no image'}")
    return removed, freed

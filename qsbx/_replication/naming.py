"""Before a request is answered, fetching what it names and only the store has."""

import contextlib
from collections.abc import Iterator
from typing import Any

import trio

from qsbx_images import RECIPES

from .._bucket import entries
from .._model import imaging, references
from .._model import requests as r
from .._model.errors import StoreUnavailable
from .._model.names import looks_like_id, split_key
from .._model.options import Options
from .._model.records import Volume
from .._model.transport import Key, Request
from .._store.home import Home, blocking
from . import mirroring
from .link import Link

_REFRESH_SECONDS = 3


def named_by(request: Request[Any]) -> Iterator[tuple[str, str]]:
    """Yield the kind and key of each image, checkpoint and volume."""
    if isinstance(request, imaging.InspectImage | imaging.RemoveImage):
        yield "image", request.name
    elif isinstance(request, imaging.TagImage):
        yield "image", request.source
    elif isinstance(request, r.Export) and request.kind == "image":
        yield "image", request.key
    for field, kind in request.keys().items():
        value = getattr(request, field)
        if kind in (Key.CHECKPOINT, Key.VOLUME):
            yield kind.name.lower(), value
        elif isinstance(value, Options):
            yield from (("volume", mount.volume) for mount in (value.volumes or {}).values())
            if value.checkpoint or value.image:
                yield (
                    ("checkpoint", value.checkpoint)
                    if value.checkpoint
                    else ("image", value.image or "")
                )


async def bring(link: Link, kind: str, key: str, tenant: str | None) -> None:
    if kind == "volume":
        await _refresh_volume(link, key, tenant)
    if await blocking(_is_here, link.home, kind, key, tenant):
        return None
    await link.join()
    if kind == "image":
        name, owners = references.parse_image_name(key), [tenant, None]
    else:
        owner, name = split_key(key, kind)
        owners = [owner or tenant] if tenant is None or owner in (None, tenant) else []
    for each in dict.fromkeys(owners):
        found = await link.run(entries.read, entries.named_key(kind, each, name))
        if found and found.entry.thing:
            return await mirroring.fetch(link, found.entry)
    if kind == "checkpoint" and looks_like_id(key):
        for entry, _ in (await link.read_all(kind)).values():
            if (
                (stored := entry.checkpoint)
                and stored.id == key
                and tenant in (None, stored.tenant)
            ):
                await mirroring.fetch(link, entry)
    return None


def _is_here(home: Home, kind: str, key: str, tenant: str | None) -> bool:
    if kind == "image":
        name = references.parse_image_name(key)
        return name in RECIPES or bool(home.images.matching(name, tenant))
    if kind == "checkpoint" and home.checkpoints.with_id(key):
        return True
    names = (home.volumes if kind == "volume" else home.checkpoints).names
    return bool(names.look_up(key, tenant) if tenant else names.look_up_anywhere(key))


async def _refresh_volume(link: Link, key: str, tenant: str | None) -> None:
    """Another host may have written to it. A store that does not say stops no local work."""
    folder = link.home.volumes.names.look_up(key, tenant)
    volume = folder and folder.read_if_whole(Volume)
    if folder and volume and folder.read_mirror() and link.id and not link.problem:
        with trio.move_on_after(_REFRESH_SECONDS), contextlib.suppress(StoreUnavailable):
            found = await link.run(entries.read, entries.key_of(volume))
            if found and found.entry.volume != volume:
                await mirroring.drop_if_outdated(link, folder, volume, found.entry)

"""Before a request is answered, fetching what it names and only the store has."""

import contextlib
from collections.abc import Iterator
from typing import Any

import trio

from qsbx_images import RECIPES

from .._bucket import entries
from .._bucket.entries import Entry
from .._images.catalogue import RESERVED
from .._model import imaging, references
from .._model import requests as r
from .._model.errors import StoreUnavailable
from .._model.names import looks_like_id, split_key
from .._model.options import Options
from .._model.records import Image, Volume
from .._model.transport import Key, Request
from .._store.home import Home, blocking
from . import mirroring
from .link import Link

_REFRESH_SECONDS, _ABSENT_SECONDS = 3, 10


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


class Names:
    def __init__(self, link: Link) -> None:
        self._link, self._home = link, link.home
        self._absent: dict[str, float] = {}  # When the store was last seen to lack an image.

    async def bring(self, kind: str, key: str, tenant: str | None) -> None:
        link = self._link
        if kind == "image":
            return await self._bring_image(references.parse_image_name(key), tenant)
        if kind == "volume":
            await _refresh_volume(link, key, tenant)
        if await blocking(_is_here, self._home, kind, key, tenant):
            return None
        owner, name = split_key(key, kind)
        if tenant is None or owner in (None, tenant):
            if entry := await self._find(entries.named_key(kind, owner or tenant, name)):
                return await mirroring.fetch(link, entry)
            if kind == "checkpoint" and looks_like_id(key):
                for entry, _ in (await link.read_all(kind)).values():
                    stored = entry.checkpoint
                    if stored and stored.id == key and tenant in (None, stored.tenant):
                        await mirroring.fetch(link, entry)
        return None

    async def _bring_image(self, name: str, tenant: str | None) -> None:
        """A tenant's own comes before the operator's, and that before a built-in one."""
        images = self._home.images
        for owner in dict.fromkeys([tenant, None]) if name not in RESERVED else ():
            if (own := images.place(name, owner).read_if_whole(Image)) and own.recipe is None:
                return
            key = entries.named_key("image", owner, name)
            others = await blocking(images.matching, name, tenant)
            has_other = bool(others) or name in RECIPES
            if entry := await (self._find_soon(key) if has_other else self._find(key)):
                await mirroring.fetch(self._link, entry)
                return

    async def _find(self, key: str) -> Entry | None:
        if self._link.problem:
            raise StoreUnavailable(self._link.problem)
        await self._link.join()
        found = await self._link.run(entries.read, key)
        return found.entry if found and found.entry.thing else None

    async def _find_soon(self, key: str) -> Entry | None:
        """For what the host can do without: the store is seldom asked, and never waited for."""
        now = trio.current_time()
        self._absent = {k: at for k, at in self._absent.items() if now - at < _ABSENT_SECONDS}
        if key not in self._absent:
            with trio.move_on_after(_REFRESH_SECONDS), contextlib.suppress(StoreUnavailable):
                if entry := await self._find(key):
                    return entry
            self._absent[key] = now
        return None


def _is_here(home: Home, kind: str, key: str, tenant: str | None) -> bool:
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

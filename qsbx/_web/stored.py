"""The routes of checkpoints, volumes and images."""

import io
from collections.abc import AsyncIterator
from typing import IO, Annotated, cast

import trio
from fastapi import Query, Response

from .._model.info import Checkpoint, ImageDetails, ImageInfo, VolumeInfo
from . import context
from .context import Body, Key, OwnHost, Paged, Size, Upload
from .replies import NO_CONTENT, TAKES_BYTES, by_age, gives, gives_page, reply

router = context.router("storage")

# In the query, since it may have slashes.
ImageName = Annotated[str, Query(description='Such as "team/app:1.2".')]


class NewVolume(Body):
    name: str
    size: Size = "10 GiB"


class Build(Body):
    """`name` is of a built-in image. `force` builds one that is up to date too."""

    name: str
    force: bool = False


class _BodyFile(io.RawIOBase):
    """A request's body as a file, for the threads that an import reads on."""

    def __init__(self, pieces: AsyncIterator[bytes]) -> None:
        self._pieces = pieces

    def read(self, size: int = -1) -> bytes:
        """Return the next piece, whatever `size` is."""
        return trio.from_thread.run(self._next)

    async def _next(self) -> bytes:
        return await anext(self._pieces, b"")


@router.get("/checkpoints", **gives_page(Checkpoint))
async def list_checkpoints(host: OwnHost, paging: Paged, sandbox: str | None = None) -> Response:
    """List the checkpoints, or one sandbox's, oldest first."""
    found = await host.checkpoints.list(sandbox=sandbox)
    return paging.page(found, lambda each: by_age(each.created_at, each.id))


@router.delete("/checkpoints/{checkpoint}", **NO_CONTENT)
async def remove_checkpoint(host: OwnHost, checkpoint: Key) -> None:
    """Remove one by name or id. Sandboxes that were made from it go on working."""
    await host.checkpoints.remove(checkpoint)


@router.post("/volumes", **gives(VolumeInfo, 201))
async def create_volume(host: OwnHost, body: NewVolume) -> Response:
    """Make an empty volume."""
    return reply(await host.volumes.create(**body.given()), 201)


@router.get("/volumes", **gives_page(VolumeInfo))
async def list_volumes(host: OwnHost, paging: Paged) -> Response:
    """List the volumes by name."""
    return paging.page(await host.volumes.list(), lambda each: f"{each.name} {each.tenant or ''}")


@router.delete("/volumes/{volume}", **NO_CONTENT)
async def remove_volume(host: OwnHost, volume: Key) -> None:
    """Remove a volume that no sandbox has."""
    await host.volumes.remove(volume)


@router.get("/images", **gives_page(ImageInfo))
async def list_images(host: OwnHost, paging: Paged) -> Response:
    """List the images by name."""
    return paging.page(await host.images.list(), lambda each: f"{each.name} {each.tenant or ''}")


@router.post("/images", **gives(ImageInfo, 201), **TAKES_BYTES)
async def import_image(host: OwnHost, body: Upload, name: str | None = None) -> Response:
    """Add an image from what `docker save` writes, in place of any of its name."""
    return reply(await host.images.import_(cast(IO[bytes], _BodyFile(body)), name=name), 201)


@router.post("/images/build", **gives(ImageInfo, 201))
async def build_image(host: OwnHost, body: Build) -> Response:
    """Build a built-in image. `/events` has its progress."""
    return reply(await host.images.build(body.name, force=body.force), 201)


@router.get("/images/inspect", **gives(ImageDetails))
async def inspect_image(host: OwnHost, name: ImageName) -> Response:
    """Describe an image, with its configuration."""
    return reply(await host.images.inspect(name))


@router.delete("/images", **NO_CONTENT)
async def remove_image(host: OwnHost, name: ImageName) -> None:
    """Remove one name of an image."""
    await host.images.remove(name)

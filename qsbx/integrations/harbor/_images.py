"""A task's image: the host's own if it has it, or else pulled or built once."""

import asyncio
import contextlib
import weakref
from pathlib import Path
from typing import Any

import qsbx
import qsbx.aio

_turns = weakref.WeakValueDictionary[str, asyncio.Lock]()


async def find(host: qsbx.aio.Host, name: str) -> qsbx.ImageDetails | None:
    """Return the image that Docker would take a name for, which a short name is not."""
    with contextlib.suppress(qsbx.NotFound, qsbx.InvalidOption):
        image = await host.images.inspect(name)
        if "@" in name or image.name == qsbx.parse_image_name(name):
            return image
    return None


async def pulled(host: qsbx.aio.Host, name: str) -> qsbx.ImageDetails:
    async with _turns.setdefault(name, asyncio.Lock()):
        if (image := await find(host, name)) is not None:
            return image
        return await host.images.inspect((await host.images.import_(f"docker://{name}")).name)


async def built(
    host: qsbx.aio.Host, name: str, folder: Path, options: dict[str, Any], *, force: bool
) -> qsbx.ImageDetails:
    async with _turns.setdefault(name, asyncio.Lock()):
        if force or await find(host, name) is None:
            await host.images.build_dockerfile(name, folder, **options)
        return await host.images.inspect(name)

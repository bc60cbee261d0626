"""Answering the requests about images."""

from typing import Any

from .._images.catalogue import Catalogue
from .._machine import templates
from .._machine.context import Context
from .._machine.machine import Machine
from .._model import imaging as r
from .._model.errors import InvalidOption
from .._model.info import ImageInfo, image_info
from .archives import Archives
from .creation import Creator
from .registry import Registry


class Imaging:
    def __init__(
        self,
        context: Context,
        images: Catalogue,
        archives: Archives,
        registry: Registry,
        creator: Creator,
    ) -> None:
        self._home = context.home
        self._images = images
        self._archives = archives

    async def call(self, request: r.ImageRequest[Any]) -> object:
        match request:
            case r.BuildImage():
                return image_info(await self._images.build(request.name, force=request.force))
            case r.ListImages():
                return tuple(map(image_info, self._images.list()))
            case r.RemoveImage():
                await self._images.remove(request.name)
                await templates.trim(self._home, templates.DEFAULT_LIMIT)
                return None
            case r.ImportImage():
                return image_info(await self._archives.import_image(request.upload, request.name))
        raise InvalidOption(f"{request.op} is not a call")

    async def commit(self, machine: Machine, request: r.CommitImage) -> ImageInfo:
        raise InvalidOption(f"{request.op} is not a call")

"""Answering the requests about images."""

import platform
import time
from pathlib import Path
from typing import Any

import attrs

from .._images import blobs
from .._images.catalogue import Catalogue, progress
from .._machine import committing, templates
from .._machine.context import Context
from .._machine.machine import Machine
from .._model import imaging as r
from .._model.errors import InvalidOption
from .._model.info import ImageInfo, image_info
from .._model.options import DEFAULT_DISK
from .._model.records import Image, ImageLayer
from .._model.units import GiB
from .._qemu import probe
from .archives import Archives
from .assembly import Assembly, find_parent
from .creation import Creator
from .registry import Registry

_FREE_ROOM = 4 * GiB  # What a sandbox of a large OCI image has on its disk, at least.


class Imaging:
    def __init__(
        self,
        context: Context,
        images: Catalogue,
        archives: Archives,
        registry: Registry,
        creator: Creator,
    ) -> None:
        self._context = context
        self._home = context.home
        self._images = images
        self._archives = archives
        self._creator = creator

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
            case r.PlanImage():
                self._images.require_free(request.name)
                ids = blobs.chain_ids(request.diff_ids)
                return r.ImagePlan(present=find_parent(self._images.list(), ids)[0])
            case r.AssembleImage():
                return image_info(await self._assemble(request))
            case r.PrepareImage():
                await self._creator.prepare(request.options)
                return None
        raise InvalidOption(f"{request.op} is not a call")

    async def commit(self, machine: Machine, request: r.CommitImage) -> ImageInfo:
        self._images.require_free(request.name)
        manifest = machine.manifest
        async with self._home.draft() as draft:
            runtime = await self._images.lend_runtime(draft, manifest.hardware.runtime)
            with progress(self._context.emit, f"Making the image {request.name}") as report:
                report(f"copying the disk of {manifest.name}")
                disk = await committing.freeze_root(machine, runtime, draft)
            image = Image(
                name=request.name,
                arch=manifest.hardware.arch,
                disk=disk.layers[0],
                layers=tuple(ImageLayer(file=file) for file in disk.layers[1:]),
                size=disk.size,
                recipe=None,
                created_at=time.time(),
                defaults=manifest.defaults,
                runtime=runtime,
            )
            await self._images.add(draft, image)
        return image_info(image)

    async def _assemble(self, request: r.AssembleImage) -> Image:
        self._images.require_free(request.name)
        if request.arch != platform.machine():
            raise InvalidOption(
                f"the image is for {request.arch}, and this host is {platform.machine()}"
            )
        await probe.find()

        def upload(index: int) -> Path | None:
            id = request.uploads[index]
            return None if id is None else self._archives.uploaded(id)

        with progress(self._context.emit, f"Making the image {request.name}") as report:
            # Images with one parent take turns, so that only the first unpacks it.
            lock = f"unpack-{request.diff_ids[0][-32:]}"
            async with (
                self._home.lock(lock, lambda: report("waiting for one with the same layers")),
                self._home.draft() as draft,
            ):
                runtime = await self._images.lend_runtime(draft)
                assembly = Assembly(
                    self._context, self._images, request.diff_ids, upload, draft, report
                )
                disk, layers = await assembly.unpack(runtime)
                image = Image(
                    name=request.name,
                    arch=request.arch,
                    disk=disk,
                    layers=layers,
                    size=layers[-1].size,
                    recipe=None,
                    created_at=time.time(),
                    defaults=request.defaults,
                    runtime=runtime,
                )
                if image.size + _FREE_ROOM > DEFAULT_DISK:
                    image = attrs.evolve(image, size=image.size + _FREE_ROOM)
                await self._images.add(draft, image)
                return image

"""Making images of sandboxes and of OCI layers."""

import platform
import time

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
from .assembly import Assembly, find_parent

_FREE_ROOM = 4 * GiB  # What a sandbox of a large OCI image has on its disk, at least.


class Imaging:
    def __init__(self, context: Context, images: Catalogue) -> None:
        self._context = context
        self._home = context.home
        self._images = images

    async def remove(self, name: str) -> None:
        await self._images.remove(name)
        await templates.trim(self._home, templates.DEFAULT_LIMIT)

    def plan(self, request: r.PlanImage) -> r.ImagePlan:
        self._images.require_free(request.name)
        ids = blobs.chain_ids(request.diff_ids)
        return r.ImagePlan(present=find_parent(self._home.images.all(), ids)[0])

    async def commit(self, machine: Machine, request: r.CommitImage) -> ImageInfo:
        self._images.require_free(request.name)
        manifest = machine.manifest
        async with self._home.staging() as staging:
            runtime = await self._images.link_runtime(staging, manifest.hardware.runtime)
            with progress(self._context.emit, f"Making the image {request.name}") as report:
                report(f"copying the disk of {manifest.name}")
                disk = await committing.freeze_root(machine, runtime, staging)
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
            await self._images.add(staging, image)
        return image_info(image)

    async def assemble(self, request: r.AssembleImage) -> ImageInfo:
        self._images.require_free(request.name)
        if request.arch != platform.machine():
            raise InvalidOption(
                f"the image is for {request.arch}, and this host is {platform.machine()}"
            )
        await probe.find()

        with progress(self._context.emit, f"Making the image {request.name}") as report:
            # Images with one parent take turns, so that only the first unpacks it.
            lock = f"unpack-{request.diff_ids[0][-32:]}"
            async with (
                self._home.lock(lock, lambda: report("waiting for one with the same layers")),
                self._home.staging() as staging,
            ):
                runtime = await self._images.link_runtime(staging)
                assembly = Assembly(
                    self._context, request.diff_ids, request.uploads, staging, report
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
                await self._images.add(staging, image)
                return image_info(image)

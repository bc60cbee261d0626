"""Making images: of a sandbox's disk, of OCI layers, or as another name for one."""

import time

import attrs

from .._images import blobs, catalogue
from .._images.catalogue import Catalogue, progress
from .._machine import builder_vm, layers, lifecycle, snapshots, template_cache
from .._machine.context import Context
from .._machine.machine import Machine, Transition
from .._model import imaging as r
from .._model.errors import InvalidOption, NotFound, NotRunning
from .._model.info import ImageInfo, image_info
from .._model.records import Disk, Image, ImageLayer, Runtime
from .._model.usage import of_images
from .._qemu import architectures, probe
from .._store.folders import Folder
from .._store.home import blocking
from . import assembly

_MAX_KEPT_BY_COMMIT = 16  # Commits of commits would otherwise lengthen the chain for ever.


class Imaging:
    def __init__(self, context: Context, images: Catalogue) -> None:
        self._context = context
        self._home = context.home
        self._images = images

    async def list(self) -> tuple[ImageInfo, ...]:
        found = map(image_info, await blocking(self._home.images.all))
        return tuple(sorted(found, key=lambda image: (image.name, image.tenant or "")))

    async def remove(self, name: str, tenant: str | None) -> None:
        await self._images.remove(name, tenant)
        await template_cache.trim(self._home, template_cache.DEFAULT_LIMIT)

    async def plan(self, request: r.PlanImage) -> r.ImagePlan:
        if request.name is not None:
            catalogue.own_name(request.name)
        present, ids = 0, blobs.chain_ids(request.diff_ids)
        if ids:
            seen = await blocking(self._home.images.seen_by, request.tenant)
            present = assembly.find_parent(seen, ids).present
        level = probe.x86_level("tcg" if probe.kvm_problem() else "kvm")
        own = r.Platform(arch=architectures.native().name, level=level)
        return r.ImagePlan(present=present, platform=own, tenant=request.tenant)

    async def tag(self, request: r.TagImage) -> ImageInfo:
        name = catalogue.own_name(request.name)
        source = await self._images.get(request.source, request.tenant)
        async with self._home.staging() as staging:
            if (image := staging.link_all(Image, self._home.images.folder_of(source))) is None:
                raise NotFound(f"the image {source.name} has just been removed")
            image = attrs.evolve(image, name=name, tenant=request.tenant, recipe=None)
            return await self._add(staging, image, request.room)

    async def commit(self, machine: Machine, request: r.CommitImage) -> ImageInfo:
        catalogue.require_digest(name := catalogue.own_name(request.name), ())
        manifest = machine.manifest
        async with self._home.staging() as staging:
            runtime = await self._images.link_runtime(staging, manifest.hardware.runtime)
            with progress(self._context.emit, f"Making the image {name}") as report:
                report(f"copying the disk of {manifest.name}")
                disk = await _copy_root(machine, runtime, staging)
            image = Image(
                name=name,
                tenant=request.tenant,
                arch=manifest.hardware.arch,
                disk=disk.layers[0],
                layers=tuple(ImageLayer(file=file) for file in disk.layers[1:]),
                size=disk.size,
                recipe=None,
                created_at=time.time(),
                defaults=attrs.evolve(manifest.defaults, entrypoint=None),
                runtime=runtime,
            )
            return await self._add(staging, image, None)

    async def assemble(self, request: r.AssembleImage) -> ImageInfo:
        name = catalogue.own_name(request.name)
        catalogue.require_digest(name, (*request.digests, request.id or ""))
        if request.arch != (native := architectures.native().name):
            raise InvalidOption(f"the image is for {request.arch}, and this host is {native}")
        await probe.find()

        with progress(self._context.emit, f"Making the image {name}") as report:
            # Images with one parent take turns, so that only the first unpacks it.
            lock = f"unpack-{request.diff_ids[0][-32:]}@{request.tenant or ''}"
            async with (
                self._home.lock(lock, lambda: report("waiting for one with the same layers")),
                self._home.staging() as staging,
            ):
                runtime = await self._images.link_runtime(staging)
                stack = await assembly.Assembly(self._context, request, staging, report).of(runtime)
                image = Image(
                    name=name,
                    tenant=request.tenant,
                    id=request.id,
                    digests=request.digests,
                    arch=request.arch,
                    disk=stack.disk,
                    layers=stack.layers,
                    size=stack.smallest_disk(staging),
                    recipe=None,
                    created_at=time.time(),
                    defaults=attrs.evolve(request.defaults, entrypoint=None),
                    runtime=runtime,
                )
                return await self._add(staging, image, request.room)

    async def _add(self, staging: Folder, image: Image, room: int | None) -> ImageInfo:
        if room is not None:
            before = [*map(image_info, await blocking(self._home.images.of, image.tenant))]
            after = [*(each for each in before if each.name != image.name), image_info(image)]
            if of_images(after).disk - of_images(before).disk > room:
                raise assembly.over_quota(image.tenant, room)
        return image_info(await self._images.add(staging, image))


async def _copy_root(machine: Machine, runtime: Runtime, folder: Folder) -> Disk:
    """Put a sealed copy of the root disk in `folder`, which has the runtime's files."""
    if machine.state.has_memory:
        async with lifecycle.in_use(machine):
            if machine.vm is None or not await machine.vm.flush():
                raise NotRunning("the guest did not write out its caches", hint="`stop` it first")
            snapshot = await snapshots.capture(machine, folder, None)
        return await _merged(machine, runtime, folder, snapshot.disks[0])

    async def while_stopped(_: Transition) -> Disk | None:
        if machine.state.has_memory:
            return None
        disk = machine.manifest.disks[0]
        folder.link(disk.layers, machine.folder)
        return await _merged(machine, runtime, folder, disk)

    merged = await machine.transition(while_stopped, wait_out=True)
    return merged or await _copy_root(machine, runtime, folder)


async def _merged(machine: Machine, runtime: Runtime, folder: Folder, disk: Disk) -> Disk:
    keep = min(layers.count_shared(disk), _MAX_KEPT_BY_COMMIT)
    top = await builder_vm.merge(machine.context, runtime, folder, disk, keep)
    return Disk(slot=0, size=disk.size, layers=(*disk.layers[:keep], top))

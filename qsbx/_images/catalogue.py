"""The images of a home, with the built-in ones made on first use."""

import contextlib
import os
import time
from collections.abc import Iterator, Sequence

import attrs

from qsbx_images import RECIPES, Recipe

from .._model import references
from .._model.errors import AlreadyExists, InvalidOption, NotFound, PermissionDenied
from .._model.events import Emit, Progress
from .._model.imaging import MAX_DIGESTS
from .._model.options import DEFAULT_IMAGE
from .._model.records import Defaults, Image, Runtime
from .._qemu import architectures
from .._store import files
from .._store.folders import Folder, Record
from .._store.home import Home, blocking
from . import debian, runtime, steps, tools
from .tools import Report

# A user's image may have the name of any other recipe, and then takes its place.
RESERVED = ("base", "full")
_MAX_LISTED = 20


@contextlib.contextmanager
def progress(emit: Emit, task: str) -> Iterator[Report]:
    """Yield a function that reports the steps of `task`, whose end is reported if it began."""
    began = False

    def report(step: str) -> None:
        nonlocal began
        began = True
        emit(Progress(task=task, step=step))

    try:
        yield report
    finally:
        if began:
            emit(Progress(task=task, step="", done=True))


class Catalogue:
    """Builds are staged under a lock, so an interrupted one leaves nothing half made."""

    def __init__(self, home: Home, emit: Emit) -> None:
        self._home = home
        self._images = home.images
        self._emit = emit

    async def get(self, name: str, tenant: str | None = None) -> Image:
        """Return an image that `tenant` sees. A built-in one is built if missing or outdated."""
        image = self._images.named(name := references.parse_image_name(name), tenant)
        if name in RECIPES:
            return image if image is not None and _is_current(image) else await self.build(name)
        return image or (await self._matching(name, tenant))[0]

    async def get_own(self, name: str, tenant: str | None) -> Image:
        """Like `get`, but a tenant does not get the operator's."""
        if tenant is None:
            return await self.get(name)
        return _require_own(
            (await self._matching(references.parse_image_name(name), tenant))[0], tenant
        )

    async def build(self, name: str, *, force: bool = False) -> Image:
        """Build a built-in image unless it is current. `force` fetches today's packages."""
        if (name := references.parse_image_name(name)) not in RECIPES:
            raise InvalidOption(
                f"there is no recipe for an image named {name!r}",
                hint=f"qsbx can build: {', '.join(RECIPES)}",
            )
        with progress(self._emit, task := f"Building the image {name}") as report:
            async with self._home.lock(f"image-{name}", lambda: report("waiting for its builder")):
                image = None if force and name in RESERVED else self._images.read(name)
                if force and image is not None and image.recipe is None:
                    hint = "`tag` it with another name if you want it, and remove this one"
                    raise AlreadyExists(f"{name!r} is an image of your own here", hint=hint)
                if force or image is None or not _is_current(image):
                    with steps.following(self._home, self._emit, task, steps.OF_IMAGE) as log:
                        image = await self._build(name, RECIPES[name], log, force=force)
                return image

    async def runtime_for(self, image: Image) -> tuple[Runtime, Folder]:
        """Return the runtime to boot `image` with, and its folder.

        The runtime that came with an imported image serves that image alone.
        """
        folder = self._home.runtimes.folder(runtime.current_key())
        if (local := folder.read(Runtime)) is not None:
            return local, folder
        if image.runtime.key == runtime.current_key():
            return image.runtime, self._images.folder_of(image)
        return await self._runtime(force=False)

    async def link_runtime(self, into: Folder, disk: str | None = None) -> Runtime:
        """Link a runtime for a new image into a folder.

        A home that has built none uses that of `base`, or one whose disk is `disk`.
        """
        is_built = runtime.current_key() in self._home.runtimes
        for image in [] if is_built else await blocking(self._images.all):
            trusted = image.name == DEFAULT_IMAGE or image.runtime.disk == disk
            if trusted and image.runtime.key == runtime.current_key():
                found, folder = await self.runtime_for(image)
                break
        else:
            found, folder = await self._runtime(force=False)
        into.link(found.files(), folder)
        return found

    async def add(self, staging: Folder, image: Image) -> Image:
        """Publish a staging folder in place of any image of its name. Return what is stored."""
        require_digest(image.name, image.all_digests())
        for name in set(os.listdir(staging.path)).difference(image.files()):
            await blocking(staging.remove, name)
        folder = self._images.folder_of(image)
        async with self._home.lock(f"image-{folder.name}"):
            old = folder.read_if_whole(Image)
            if old and (old.digest, old.defaults, old.id) == (
                image.digest,
                image.defaults,
                image.id,
            ):
                digests = tuple(dict.fromkeys((*image.digests, *old.digests)))[:MAX_DIGESTS]
                image = attrs.evolve(image, created_at=old.created_at, digests=digests)
            await blocking(_store, staging, image, folder)
        return image

    async def remove(self, name: str, tenant: str | None) -> None:
        """Remove one name of an image. Sandboxes and checkpoints made from it go on working."""
        folder = self._images.place(name := references.parse_image_name(name), tenant)
        if not folder.exists():  # One that exists goes even if its record is damaged.
            found = await self._matching(name, tenant)
            if len(found) > 1:
                names = ", ".join(image.name for image in found[:_MAX_LISTED])
                raise InvalidOption(f"the image {name!r} has several names", hint=f"say {names}")
            folder = self._images.folder_of(_require_own(found[0], tenant))
        async with self._home.lock(f"image-{folder.name}"):
            await self._home.discard_everywhere(folder)

    async def _matching(self, name: str, tenant: str | None) -> list[Image]:
        if found := await blocking(self._images.matching, name, tenant):
            return found
        seen = await blocking(self._images.seen_by, tenant)
        known = sorted({*RECIPES, *(image.name for image in seen)})
        listed = ", ".join(known[:_MAX_LISTED]) + (", ..." if known[_MAX_LISTED:] else "")
        hint = f"images: {listed}; `qsbx image import` adds one from a file or a registry"
        raise NotFound(f"there is no image named {name!r}", hint=hint)

    async def _build(self, name: str, recipe: Recipe, report: Report, *, force: bool) -> Image:
        unshare = await tools.require_builder(name)
        built, runtime_folder = await self._runtime(force=force)
        async with self._home.staging() as work, self._home.staging() as staging:
            staging.link(built.files(), runtime_folder)
            await debian.install(recipe, work.file("root.tar"), report, unshare=unshare)
            await debian.pack_tarball(work.file("root.tar"), work.file("disk"))
            source, target = work.file("disk"), staging.file("disk")
            await blocking(files.copy_without_zeros, source, target)
            image = Image(
                name=name,
                arch=architectures.native().name,
                size=staging.size("disk"),
                disk=await blocking(staging.seal, "disk", "raw"),
                recipe=_recipe_key(recipe),
                created_at=time.time(),
                defaults=Defaults(user=recipe.user, workdir=recipe.workdir, env=recipe.env),
                runtime=built,
            )
            await blocking(_store, staging, image, self._images.folder(name))
            return image

    async def _runtime(self, *, force: bool) -> tuple[Runtime, Folder]:
        folder = self._home.runtimes.folder(runtime.current_key())
        with progress(self._emit, task := "Building the agent's runtime") as report:
            async with self._home.lock("runtime", lambda: report("waiting for its builder")):
                built = None if force else folder.read(Runtime)
                if built is None:
                    async with self._home.staging() as staging:
                        with steps.following(self._home, self._emit, task, steps.OF_RUNTIME) as log:
                            built = await runtime.build(staging.path, log)
                        await blocking(_store, staging, built, folder)
                return built, folder


def own_name(name: str) -> str:
    """Return the spelling of a name that a user's own image can have, or raise."""
    if (name := references.parse_image_name(name)) in RESERVED:
        raise AlreadyExists(f"{name!r} is the name of a built-in image", hint="choose another")
    if name.startswith("sha256:"):
        raise InvalidOption(f"{name!r} has the form of an image's id, so it cannot be a name")
    return name


def require_digest(name: str, digests: Sequence[str]) -> None:
    if references.parse(name).digest not in (None, *digests):
        raise InvalidOption(f"the image does not have the digest in the name {name!r}")


def _require_own(image: Image, tenant: str | None) -> Image:
    if image.tenant != tenant:
        raise PermissionDenied(f"the image {image.name} is the operator's, not {tenant}'s")
    return image


def _recipe_key(recipe: Recipe) -> str:
    return debian.cache_key(recipe, recipe.source())


def _is_current(image: Image) -> bool:
    recipe = RECIPES.get(image.name)
    return image.recipe is None or recipe is None or image.recipe == _recipe_key(recipe)


def _store(staging: Folder, record: Record, folder: Folder) -> None:
    if folder.exists():
        folder.replace(record, staging)
    else:
        staging.publish(record, folder)

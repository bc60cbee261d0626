"""The images of a home, with the built-in ones made on first use."""

import contextlib
import os
import platform
import time
from collections.abc import Iterator

from qsbx_images import RECIPES, Recipe

from .._model.errors import AlreadyExists, InvalidOption, NotFound
from .._model.events import Emit, Progress
from .._model.names import check_name
from .._model.options import DEFAULT_IMAGE
from .._model.records import Defaults, Image, Runtime
from .._store import files
from .._store.folders import Folder, Record
from .._store.home import Home, blocking
from . import debian, runtime, tools
from .tools import Report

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

    async def get(self, name: str) -> Image:
        """Return an image, building a built-in one that is missing or outdated."""
        image = self._images.read(name)
        if image is not None and _is_current(image):
            return image
        if name not in RECIPES:
            raise self._not_found(name)
        return await self.build(name)

    async def build(self, name: str, *, force: bool = False) -> Image:
        """Build a built-in image unless it is current. `force` fetches today's packages."""
        if check_name(name, "image") not in RECIPES:
            raise InvalidOption(
                f"there is no recipe for an image named {name!r}",
                hint=f"qsbx can build: {', '.join(RECIPES)}",
            )
        with progress(self._emit, f"Building the image {name}") as report:
            async with self._home.lock(f"image-{name}", lambda: report("waiting for its builder")):
                image = None if force else self._images.read(name)
                if image is None or not _is_current(image):
                    image = await self._build(name, RECIPES[name], report, force=force)
                return image

    async def runtime_for(self, image: Image) -> tuple[Runtime, Folder]:
        """Return the runtime to boot `image` with, and its folder.

        The runtime that came with an imported image serves that image alone.
        """
        folder = self._home.runtimes.folder(runtime.current_key())
        if (local := folder.read(Runtime)) is not None:
            return local, folder
        if image.runtime.key == runtime.current_key():
            return image.runtime, self._images.folder(image.name)
        return await self._runtime(force=False)

    async def link_runtime(self, into: Folder, disk: str | None = None) -> Runtime:
        """Link a runtime for a new image into a folder.

        A home that has built none uses that of `base`, or one whose disk is `disk`.
        """
        for image in self._images.all():
            trusted = image.name == DEFAULT_IMAGE or image.runtime.disk == disk
            if trusted and image.runtime.key == runtime.current_key():
                found, folder = await self.runtime_for(image)
                break
        else:
            found, folder = await self._runtime(force=False)
        into.link(found.files(), folder)
        return found

    def require_free(self, name: str) -> None:
        """Raise AlreadyExists unless a user's own image can have this name."""
        if name in RECIPES:
            raise AlreadyExists(f"{name!r} is the name of a built-in image", hint="choose another")
        if self._images.folder(name).exists():
            raise _taken(name)

    async def add(self, staging: Folder, image: Image) -> None:
        """Publish a staging folder, without what else was left in it, or raise AlreadyExists."""
        for name in set(os.listdir(staging.path)).difference(image.files()):
            await blocking(staging.remove, name)
        try:
            await blocking(staging.publish, image, self._images.folder(image.name))
        except FileExistsError:
            raise _taken(image.name) from None

    async def remove(self, name: str) -> None:
        """Remove an image. Sandboxes and checkpoints made from it go on working."""
        folder = self._images.folder(name)
        async with self._home.lock(f"image-{name}"):
            if not folder.exists():
                raise self._not_found(name)
            await self._home.discard(folder)

    async def _build(self, name: str, recipe: Recipe, report: Report, *, force: bool) -> Image:
        unshare = await tools.require_builder(name)
        built, runtime_folder = await self._runtime(force=force)
        async with self._home.staging() as work, self._home.staging() as staging:
            staging.link(built.files(), runtime_folder)
            await debian.install(recipe, work.file("root.tar"), report, unshare=unshare)
            report("packing the filesystem")
            await debian.pack_tarball(work.file("root.tar"), work.file("disk"))
            source, target = work.file("disk"), staging.file("disk")
            await blocking(files.copy_without_zeros, source, target)
            image = Image(
                name=name,
                arch=platform.machine(),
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
        with progress(self._emit, "Building the agent's runtime") as report:
            async with self._home.lock("runtime", lambda: report("waiting for its builder")):
                built = None if force else folder.read(Runtime)
                if built is None:
                    async with self._home.staging() as staging:
                        built = await runtime.build(staging.path, report)
                        await blocking(_store, staging, built, folder)
                return built, folder

    def _not_found(self, name: str) -> NotFound:
        known = sorted({*RECIPES, *(image.name for image in self._images.all())})
        listed = ", ".join(known[:_MAX_LISTED]) + (", ..." if known[_MAX_LISTED:] else "")
        hint = f"images: {listed}; `qsbx image import` adds one from a file or a registry"
        return NotFound(f"there is no image named {name!r}", hint=hint)


def _taken(name: str) -> AlreadyExists:
    return AlreadyExists(
        f"there is an image named {name!r} already", hint="remove it first, or choose another name"
    )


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

"""Temporary homes, and copies of what is in one. The public API has no call for these."""

import contextlib
import os
import shutil
from collections.abc import AsyncIterator, Sequence
from pathlib import Path

import attrs
import trio

import qsbx
from qsbx._model.names import new_id
from qsbx._store import files
from qsbx._store.home import Home, locate, open_home


@contextlib.asynccontextmanager
async def temporary_home(within: str | Path | None) -> AsyncIterator[Path]:
    """Yield an empty folder in a home, which that home's next sweep removes if this process dies.

    Being there, it is on the filesystem that is measured, and can share files by hard links.
    """
    async with open_home(locate(within)) as home, home.staging() as folder:
        yield folder.path


def lend(source: Path, target: Path, *parts: str) -> None:
    """Give a new home hard links to all that is in some folders of another, such as "images"."""
    for part in parts:
        shutil.copytree(source / part, target / part, copy_function=os.link, dirs_exist_ok=True)


def forget_recipes(path: Path) -> None:
    """Make a home's built-in images as if imported, so that no release builds its own."""
    for folder, image in Home(path).images.items():
        folder.commit(attrs.evolve(image, recipe=None), durable=False)


def pack(path: Path, sandbox: str, target: Path) -> int:
    """Write all of a sandbox's files into one, without their zeros, and return its size."""
    home = Home(path)
    folder, manifest = home.sandboxes.folder(sandbox), home.sandboxes.read(sandbox)
    with open(target, "wb") as file:
        for name in set(manifest.files() if manifest else ()):
            file.writelines(data for _, data in files.blocks(folder.file(name)))
        return file.tell()


def copy_sleeper(path: Path, model: str, names: Sequence[str], *, to_wake: bool) -> None:
    """Add copies of a persistent sleeper to a home that no process has open. Run it on a thread.

    Each is labelled with its name. Unless they are `to_wake`, the copies share even the files that
    a guest writes to, and then neither they nor the model may ever be woken.
    """
    home = Home(path)
    source, manifest = home.sandboxes.folder(model), home.sandboxes.read(model)
    if manifest is None or manifest.state != "asleep":
        raise qsbx.StorageError(f"{source.path} does not hold a sleeping sandbox")
    own = set(manifest.own_files()) if to_wake else set()
    for name in names:
        trio.from_thread.check_cancelled()
        copy = attrs.evolve(manifest, id=new_id(), name=name, labels={"name": name})
        (folder := home.sandboxes.folder(copy.id)).path.mkdir(0o700)
        for file in own:
            files.copy_without_zeros(source.file(file), folder.file(file))
        folder.link(set(manifest.files()) - own, source)
        folder.commit(copy, durable=False)
        home.sandboxes.names.link(copy)

"""Uploading and downloading whole trees.

A download is the guest's data. Each name is checked, and is created relative to an open folder
with links never followed, so that nothing the guest says can reach outside the destination.
"""

import contextlib
import functools
import os
import stat
from collections.abc import Callable

import attrs
import trio

from .. import _linux
from .._model import guest
from .._model.errors import InvalidOption, LimitExceeded, ProtocolError
from .._model.results import Transfer
from .._model.units import MiB, format_size
from . import contents, local
from .link import FileKey, Link, guest_text
from .sources import Chunks, check_callback, deliver

ProgressCallback = Callable[[Transfer], object]

MAX_ENTRIES = 1_000_000  # In one listing or download.
MAX_PATH_BYTES = 256 * MiB  # Of their whole paths and links' targets together.
MAX_DEPTH = 128
_LEAST_PAGE = 100  # A page but the last counts as this many entries, which bounds the pages too.
_MAX_NAME = 255
_FILES_AT_ONCE = 8


class Lister:
    """Lists folders, within one set of limits for them all."""

    def __init__(self, link: Link, user: str | None) -> None:
        self._link = link
        self._user = user
        self._entries = self._bytes = 0

    async def entries(self, path: bytes) -> list[guest.Entry]:
        link, found = self._link, list[guest.Entry]()
        after: bytes | None = b""
        while after is not None:
            page = await link.call(guest.ListFolder(**link.file(path, self._user), after=after))
            self._count(path, page)
            if page.next is not None and _checked_name(page.next) <= after:
                raise ProtocolError("the agent's listing does not advance")
            found += page.entries
            after = page.next
        return found

    def _count(self, path: bytes, page: guest.Entries) -> None:
        self._entries += max(len(page.entries), 0 if page.next is None else _LEAST_PAGE)
        for entry in page.entries:
            self._bytes += len(path) + len(_checked_name(entry.name)) + len(entry.target or b"")
        if self._entries > MAX_ENTRIES or self._bytes > MAX_PATH_BYTES:
            raise LimitExceeded(
                f"listing {guest_text(path)} goes beyond {MAX_ENTRIES} entries "
                f"or {format_size(MAX_PATH_BYTES)} of paths"
            )


def _checked_name(name: bytes) -> bytes:
    if name in (b"", b".", b"..") or b"/" in name or b"\0" in name or len(name) > _MAX_NAME:
        raise ProtocolError(f"the agent listed an impossible name: {name[:300]!r}")
    return name


class _Tree:
    """What an upload and a download share: the user, and their progress."""

    def __init__(self, link: Link, user: str | None, progress: ProgressCallback | None) -> None:
        check_callback("on_progress", progress)
        self._link = link
        self._user = user
        self._progress = progress
        self._reporting = trio.Lock()
        self._done = Transfer()
        self._skipped: list[str] = []

    def _at(self, path: bytes) -> FileKey:
        return self._link.file(path, self._user)

    async def _count(self, size: int = 0, *, files: int = 0) -> None:
        self._done = Transfer(files=self._done.files + files, bytes=self._done.bytes + size)
        if self._progress is not None:
            async with self._reporting:
                await deliver(self._progress, self._done)

    def _result(self) -> Transfer:
        return attrs.evolve(self._done, skipped=tuple(self._skipped))


class Upload(_Tree):
    async def run(
        self,
        source: bytes,
        destination: bytes,
        leave_out: Callable[[str, bool], bool] = lambda path, is_folder: False,
    ) -> Transfer:
        """`leave_out` is given each path from the top of the tree, and whether it is a folder."""
        self._leave_out = leave_out
        with local.errors(source):
            mode = os.stat(source).st_mode
        if stat.S_ISDIR(mode):
            await self._folder(source, destination, b"", mode)
        elif not stat.S_ISREG(mode):
            raise InvalidOption(f"{os.fsdecode(source)!r} is not a file or a folder")
        elif destination.endswith(b"/"):
            await self._file(source, destination + os.path.basename(source), mode)
        else:
            await self._file(source, destination, mode)
        await self._link.call(guest.Sync(sandbox=self._link.sandbox))
        return self._result()

    async def _folder(self, source: bytes, target: bytes, relative: bytes, mode: int) -> None:
        link, at, mode = self._link, self._at(target), mode & 0o777
        await link.call(guest.MakeFolder(**at, mode=mode | 0o700, parents=True, exist_ok=True))
        if locked := mode != mode | 0o700:  # An earlier upload may have made it.
            await link.call(guest.Chmod(**at, mode=mode | 0o700))
        folders = []
        async with contents.in_parallel(_FILES_AT_ONCE) as start:
            for name in await local.on_thread(source, lambda: sorted(os.listdir(source))):
                paths = os.path.join(source, name), os.path.join(target, name)
                with local.errors(paths[0]):
                    kind = os.lstat(paths[0]).st_mode
                if self._leave_out(os.fsdecode(os.path.join(relative, name)), stat.S_ISDIR(kind)):
                    continue
                if stat.S_ISDIR(kind):
                    folders.append((*paths, os.path.join(relative, name), kind))
                elif stat.S_ISLNK(kind):
                    await start(functools.partial(self._symlink, *paths))
                elif stat.S_ISREG(kind):
                    await start(functools.partial(self._file, *paths, kind, replace=True))
                else:
                    self._skipped.append(guest_text(os.path.join(relative, name)))
        for folder in folders:
            await self._folder(*folder)
        if locked:
            await link.call(guest.Chmod(**at, mode=mode))

    async def _symlink(self, source: bytes, path: bytes) -> None:
        with local.errors(source):
            target = os.readlink(source)
        await self._link.call(guest.Symlink(**self._at(path), target=target, replace=True))
        await self._count(files=1)

    async def _file(self, source: bytes, path: bytes, mode: int, *, replace: bool = False) -> None:
        with local.open_to_read(source, buffering=0) as file:
            await contents.write(
                self._link,
                self._at(path),
                Chunks(local.pieces(file, source)),
                mode=mode & 0o777,
                sync=False,
                replace=replace,
                sent=self._count,
            )
        await self._count(files=1)


class Download(_Tree):
    async def run(self, source: bytes, destination: bytes, limit: int) -> Transfer:
        self._limit, self._lister = limit, Lister(self._link, self._user)
        top = await self._link.call(guest.Stat(**self._at(source), follow=True))
        if top.kind != "dir" and destination.endswith(b"/"):
            destination += os.path.basename(source)
        if top.kind == "dir" and os.path.islink(destination.rstrip(b"/")):
            raise InvalidOption(
                f"the destination {os.fsdecode(destination)!r} is a link",
                hint="a guest may have made it, so name the folder itself",
            )
        with local.parent_of(destination) as (parent, name):
            if top.kind == "dir":
                await self._folder(source, parent, name, destination, b"", top.mode)
            else:
                await self._file(source, parent, name, destination, top.mode)
        return self._result()

    async def _folder(
        self, source: bytes, parent: int, name: bytes, shown: bytes, relative: bytes, mode: int
    ) -> None:
        if relative.count(b"/") >= MAX_DEPTH:
            raise LimitExceeded(f"the tree has over {MAX_DEPTH} levels")
        entries = await self._lister.entries(source)
        with local.errors(shown):
            fd = _enter_folder(parent, name, mode)
        with _linux.closing(fd):
            folders, paths = [], (source, shown, relative)
            async with contents.in_parallel(_FILES_AT_ONCE) as start:
                for entry in entries:
                    below, path, inner = (os.path.join(p, entry.name) for p in paths)
                    child = (below, fd, entry.name, path)
                    if entry.kind == "dir":
                        folders.append((*child, inner, entry.mode))
                    elif entry.kind == "file":
                        await start(functools.partial(self._file, *child, entry.mode))
                    elif entry.kind == "symlink" and entry.target and b"\0" not in entry.target:
                        with local.errors(path):
                            _place_symlink(fd, entry.name, entry.target)
                        await self._count(files=1)
                    else:
                        self._skipped.append(guest_text(inner))
            for folder in folders:
                await self._folder(*folder)

    async def _file(self, source: bytes, parent: int, name: bytes, shown: bytes, mode: int) -> None:
        async with contents.reading(self._link, self._at(source)) as stream:
            self._require_room(stream.size)
            with local.replacing(parent, name, _safe(mode), shown) as file:
                async for data in stream:
                    self._require_room(len(data))
                    await self._count(len(data))
                    await local.on_thread(shown, local.write_all, file, data)
        await self._count(files=1)

    def _require_room(self, size: int) -> None:
        if self._done.bytes + size > self._limit:
            raise LimitExceeded(
                f"the download is larger than {format_size(self._limit)}", hint="raise max_size"
            )


def _safe(mode: int) -> int:
    """Drop the set-id bits, and others' right to write."""
    return mode & 0o755


def _enter_folder(parent: int, name: bytes, mode: int) -> int:
    with contextlib.suppress(FileNotFoundError):
        if stat.S_ISLNK(os.lstat(name, dir_fd=parent).st_mode):
            os.unlink(name, dir_fd=parent)
    with contextlib.suppress(FileExistsError):
        os.mkdir(name, _safe(mode) | 0o700, dir_fd=parent)
    return os.open(name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)


def _place_symlink(folder: int, name: bytes, target: bytes) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(name, dir_fd=folder)
    os.symlink(target, name, dir_fd=folder)

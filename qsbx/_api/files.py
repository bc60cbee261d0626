"""The handle on a sandbox's files."""

import builtins
import contextlib
from collections.abc import AsyncIterator, Iterable, Mapping

import attrs

from qsbx_agent.wire import MAX_ATTRIBUTES

from .._model import guest
from .._model.checks import check_flag, check_range
from .._model.errors import InvalidOption, LimitExceeded
from .._model.results import FileInfo, GuestPath, Transfer
from .._model.syncing import FileChange
from .._model.units import format_size, parse_size
from . import contents, listing, local
from .contents import FileStream
from .link import FileKey, Link, guest_bytes, guest_text, require_range
from .local import LocalPath, ProgressCallback
from .running import checked_user
from .sources import Chunks, Source


class Files:
    """A sandbox's files, with the permissions of its user or of `user`.

    Relative paths start at the sandbox's workdir. What fails in the guest raises the built-in
    OSError for it; nothing else does.

    A path is text, bytes or a path object. A name that is not UTF-8 is spelled as by `os.fsdecode`.
    Only regular files are read or written: a FIFO, socket or device is refused with EINVAL.
    """

    def __init__(self, link: Link) -> None:
        self._link = link

    async def write(
        self, path: GuestPath, data: Source, *, mode: int | None = None, user: str | None = None
    ) -> None:
        """Write a file, making its parents, and return once it is on the sandbox's disk.

        `data` is bytes, text, a binary file, or an iterable or async iterable of bytes or text.
        An existing file is replaced in one step and keeps its owner and, without `mode`, its mode.
        If this fails or is cancelled, it keeps its old contents.

        A symbolic link is followed, and other hard links keep the old contents. A file that cannot
        be replaced, such as one in /proc, a bind mount or one in a folder that the user may not
        change, is overwritten in place once all the data has arrived.
        """
        check_range("mode", mode, 0, 0o7777)
        await contents.write(self._link, self._at(path, user), Chunks(data), mode)

    @contextlib.asynccontextmanager
    async def read_stream(
        self,
        path: GuestPath,
        *,
        offset: int = 0,
        length: int | None = None,
        user: str | None = None,
    ) -> AsyncIterator[FileStream]:
        """Open a regular file, or `length` bytes of it from `offset`, as a stream."""
        require_range("offset", offset, 0, 1 << 61)
        check_range("length", length, 0, 1 << 61)
        async with contents.reading(self._link, self._at(path, user), offset, length) as stream:
            yield stream

    async def read_bytes(
        self,
        path: GuestPath,
        *,
        offset: int = 0,
        length: int | None = None,
        max_size: str = "1 GiB",
        user: str | None = None,
    ) -> bytes:
        """Return a file's contents, or a range of them. Raise LimitExceeded beyond `max_size`."""
        limit, parts = parse_size(max_size, "max_size"), []
        async with self.read_stream(path, offset=offset, length=length, user=user) as stream:
            expected, total = stream.size - offset, 0
            expected = expected if length is None else min(expected, length)
            while max(expected, total) <= limit and (data := await stream.receive_some()):
                parts.append(data)
                total += len(data)
        if max(expected, total) > limit:
            raise LimitExceeded(
                f"{guest_text(_path(path))} is larger than {format_size(limit)}",
                hint="raise max_size, or use read_stream or download",
            )
        return b"".join(parts)

    async def read_text(
        self,
        path: GuestPath,
        *,
        encoding: str = "utf-8",
        errors: str = "strict",
        max_size: str = "1 GiB",
        user: str | None = None,
    ) -> str:
        """Return a file's text. Line endings are left as they are."""
        return (await self.read_bytes(path, max_size=max_size, user=user)).decode(encoding, errors)

    async def upload(
        self,
        source: LocalPath,
        destination: GuestPath,
        *,
        exclude: Iterable[str] = (),
        delete: bool = False,
        on_progress: ProgressCallback | None = None,
        user: str | None = None,
    ) -> Transfer:
        """Copy a local file or tree to become `destination`, merging into a folder that exists.

        Modes, times and links are kept, and only files that differ travel. A file goes inside a
        `destination` that ends in "/". If this fails or is cancelled, each file is old or new.

        Files that either side has touched since the last copy are compared by their contents. The
        one change that can be missed is made to the destination during a copy, and keeps a file's
        size and time. A `destination` that exists keeps its mode. Without `delete`, a link is
        followed where the tree has a folder, as /bin is one in most images. An unreadable file
        fails the call.

        Args:
            exclude: Patterns as in `.gitignore`. What they match is neither copied nor deleted.
            delete: Whether to remove what `destination` has and `source` lacks.
            on_progress: Is given the counts so far, and may be async.
        """
        local.require_linux("upload")
        from . import trees

        return await trees.upload(
            *(self._link, _path(source), _path(destination)),
            user=checked_user(user),
            exclude=exclude,
            delete=check_flag("delete", delete),
            on_progress=on_progress,
        )

    async def download(
        self,
        source: GuestPath,
        destination: LocalPath,
        *,
        exclude: Iterable[str] = (),
        delete: bool = False,
        max_size: str = "10 GiB",
        on_progress: ProgressCallback | None = None,
        user: str | None = None,
    ) -> Transfer:
        """Copy a file or tree out, as `upload` copies one in. Raise LimitExceeded past `max_size`.

        Nothing is written or deleted outside `destination`. Links are made as they are and never
        followed, so take care before following one yourself. Set-id bits and others' right to write
        are dropped.
        """
        local.require_linux("download")
        from . import trees

        return await trees.download(
            *(self._link, _path(source), _path(destination)),
            user=checked_user(user),
            max_size=parse_size(max_size, "max_size"),
            exclude=exclude,
            delete=check_flag("delete", delete),
            on_progress=on_progress,
        )

    @contextlib.asynccontextmanager
    async def watch(
        self, path: GuestPath, *, recursive: bool = True, user: str | None = None
    ) -> AsyncIterator[AsyncIterator[FileChange]]:
        """Yield the changes in a folder from now on, until the folder itself is removed or moved.

        Waiting for one lets the sandbox sleep. If changes are lost, as when the reader is far
        behind, one of the kind "missed" says so. After a restore or reboot it raises StaleHandle.

        What a new folder already holds is reported too, perhaps twice.
        """
        folder, recursive = self._at(path, user), check_flag("recursive", recursive)
        local.require_linux("watch", "the HTTP API has one too")
        from . import watches

        async with watches.watching(self._link, folder, recursive=recursive) as changes:
            yield changes

    async def list(
        self, path: GuestPath = ".", *, user: str | None = None
    ) -> builtins.list[FileInfo]:
        """Return a folder's entries, sorted by name. Links are described, not followed."""
        entries = await listing.entries(
            self._link, _path(path), checked_user(user), listing.Tally()
        )
        return [_info(entry) for entry in entries]

    async def stat(
        self, path: GuestPath, *, follow_symlinks: bool = True, user: str | None = None
    ) -> FileInfo:
        """Describe a file."""
        request = guest.Stat(**self._at(path, user), follow=bool(follow_symlinks))
        return _info(await self._link.call(request))

    async def exists(self, path: GuestPath, *, user: str | None = None) -> bool:
        """Return whether a path leads to anything."""
        try:
            await self.stat(path, user=user)
        except (FileNotFoundError, NotADirectoryError):
            return False
        return True

    async def mkdir(
        self,
        path: GuestPath,
        *,
        mode: int | None = None,
        parents: bool = True,
        exist_ok: bool = True,
        user: str | None = None,
    ) -> None:
        """Make a folder; by default as `mkdir -p` does."""
        check_range("mode", mode, 0, 0o7777)
        request = guest.MakeFolder(
            **self._at(path, user), mode=mode, parents=bool(parents), exist_ok=bool(exist_ok)
        )
        await self._link.call(request)

    async def remove(
        self,
        path: GuestPath,
        *,
        recursive: bool = False,
        missing_ok: bool = False,
        user: str | None = None,
    ) -> None:
        """Remove a file, a link, an empty folder, or with `recursive` a whole tree."""
        await self._link.call(
            guest.Remove(
                **self._at(path, user), recursive=bool(recursive), missing_ok=bool(missing_ok)
            )
        )

    async def move(
        self, source: GuestPath, destination: GuestPath, *, user: str | None = None
    ) -> None:
        """Rename `source` to `destination`, making its parents and replacing a file there."""
        await self._link.call(guest.Move(**self._at(source, user), destination=_path(destination)))

    async def copy(
        self, source: GuestPath, destination: GuestPath, *, user: str | None = None
    ) -> None:
        """Copy a file or tree inside the guest to become `destination`, with modes and links."""
        await self._link.call(guest.Copy(**self._at(source, user), destination=_path(destination)))

    async def chmod(self, path: GuestPath, mode: int, *, user: str | None = None) -> None:
        """Set a file's permission bits, such as 0o755."""
        require_range("mode", mode, 0, 0o7777)
        await self._link.call(guest.Chmod(**self._at(path, user), mode=mode))

    async def set_attributes(
        self, path: GuestPath, attributes: Mapping[str, str | None], *, user: str | None = None
    ) -> None:
        """Set extended attributes, as `FileInfo` names them. None removes one, and others stay."""
        if not isinstance(attributes, Mapping):
            raise InvalidOption(f"attributes must be a mapping, not {type(attributes).__name__}")
        given = {
            guest_bytes(name, "an attribute's name"): (
                None if value is None else guest_bytes(value, "an attribute")
            )
            for name, value in attributes.items()
        }
        if (
            sum(len(b"user." + name + (value or b"")) for name, value in given.items())
            > MAX_ATTRIBUTES
        ):
            raise InvalidOption(f"the attributes are larger than {format_size(MAX_ATTRIBUTES)}")
        await self._link.call(guest.SetAttributes(**self._at(path, user), attributes=given))

    async def symlink(self, target: GuestPath, path: GuestPath, *, user: str | None = None) -> None:
        """Make `path` a link to `target`. The order is that of `ln -s`."""
        request = guest.Symlink(**self._at(path, user), target=_path(target), replace=False)
        await self._link.call(request)

    def _at(self, path: GuestPath, user: str | None) -> FileKey:
        return self._link.file(_path(path), checked_user(user))


def _path(path: object) -> bytes:
    if not (data := guest_bytes(path, "a path")):
        raise InvalidOption("a path cannot be empty")
    return data


def _info(entry: guest.Entry) -> FileInfo:
    target = None if entry.target is None else guest_text(entry.target)
    attributes = {
        guest_text(name.removeprefix(b"user.")): guest_text(value)
        for name, value in entry.attributes.items()
    }
    texts = {"name": guest_text(entry.name), "target": target, "attributes": attributes}
    return FileInfo(**{**attrs.asdict(entry), **texts})

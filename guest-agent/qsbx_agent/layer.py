"""Applying one OCI layer to the root folder. The caller has changed root to the new image."""

import errno
import os
import shutil
import stat
import tarfile
from collections.abc import Callable
from typing import BinaryIO

_WHITEOUT, _OPAQUE = ".wh.", ".wh..wh..opq"
_XATTR = "SCHILY.xattr."
_NODES = {
    tarfile.CHRTYPE: stat.S_IFCHR,
    tarfile.BLKTYPE: stat.S_IFBLK,
    tarfile.FIFOTYPE: stat.S_IFIFO,
}


class Layer:
    """The tar archive from `start` to `end` of `source`, which has zeros after it.

    `make_room` is given each entry's size before the entry is written.
    """

    def __init__(
        self, source: BinaryIO, start: int, end: int, make_room: Callable[[int], None]
    ) -> None:
        self._source = source
        self._start, self._end = start, end
        self._make_room = make_room
        self._own = {"/"}  # What this layer has made, which its whiteouts do not hide.
        self._folder_times: dict[str, float] = {}

    def apply(self) -> None:
        """Raise ValueError, naming the entry, for a layer that cannot be applied."""
        self._source.seek(self._start)
        with tarfile.TarFile(fileobj=self._source, encoding="utf-8") as archive:
            while (entry := archive.next()) is not None:
                archive.members.clear()  # type: ignore[attr-defined]
                try:
                    self._add(entry)
                except (OSError, OverflowError, ValueError) as error:
                    why = getattr(error, "strerror", None) or error
                    raise ValueError(f"{entry.name[:200]!r}: {why}") from None
            # TarFile takes a bad header for the end.
            if any(os.pread(self._source.fileno(), tarfile.BLOCKSIZE, archive.offset)):
                raise ValueError("it is not an intact tar archive")
        for path, mtime in self._folder_times.items():
            if _is_folder(path):
                os.utime(path, (mtime, mtime))

    def _add(self, entry: tarfile.TarInfo) -> None:
        path = _absolute(entry.name)
        parent, name = os.path.split(path)
        if name == _OPAQUE:
            self._make_parent(parent)
            return self._hide_inside(parent)
        if "/.wh..wh." in path:  # The records of aufs.
            return None
        if name.startswith(_WHITEOUT):
            if name.removeprefix(_WHITEOUT) in ("", ".", ".."):
                raise ValueError("the whiteout names no file")
            return self._hide(os.path.join(parent, name.removeprefix(_WHITEOUT)))
        if path == "/" and not entry.isdir():
            raise ValueError("the root must be a folder")
        self._make_room(entry.size)
        self._make_parent(parent)
        if not (entry.isdir() and _is_folder(path)):
            try:
                self._create(entry, path)
            except FileExistsError:
                _remove(path)
                self._create(entry, path)
        self._own.add(path)
        if entry.isdir():
            self._folder_times[path] = entry.mtime
        if not entry.islnk():
            _set_attributes(entry, path)
        return None

    def _make_parent(self, path: str) -> None:
        if path not in self._own:
            os.makedirs(path, exist_ok=True)
        while path not in self._own:
            self._own.add(path)
            path = os.path.dirname(path)

    def _create(self, entry: tarfile.TarInfo, path: str) -> None:
        if entry.isdir():
            os.mkdir(path)
        elif entry.issym():
            os.symlink(entry.linkname, path)
        elif entry.islnk():
            os.link(_absolute(entry.linkname), path, follow_symlinks=False)
        elif entry.type in _NODES:
            os.mknod(path, _NODES[entry.type], os.makedev(entry.devmajor, entry.devminor))
        else:
            fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
            try:
                self._copy(entry, fd)
            finally:
                os.close(fd)

    def _copy(self, entry: tarfile.TarInfo, fd: int) -> None:
        at = entry.offset_data
        runs: list[tuple[int, int]] = entry.sparse or [(0, entry.size)]  # type: ignore[assignment]
        for offset, size in runs:
            if (end := at + size) > self._end:
                raise ValueError("the layer ends in the middle of it")
            if offset:
                os.lseek(fd, offset, os.SEEK_SET)
            while at < end:
                at += os.sendfile(fd, self._source.fileno(), at, end - at)
        if entry.sparse is not None:
            os.ftruncate(fd, entry.size)

    def _hide(self, path: str) -> None:
        if path not in self._own:
            _remove(path)
        elif _is_folder(path):
            self._hide_inside(path)

    def _hide_inside(self, folder: str) -> None:
        for name in os.listdir(folder):
            self._hide(os.path.join(folder, name))


def _absolute(name: str) -> str:
    return os.path.normpath("/" + name.lstrip("/"))


def _is_folder(path: str) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)


def _remove(path: str) -> None:
    if _is_folder(path):
        shutil.rmtree(path)
    elif os.path.lexists(path):
        os.unlink(path)


def _set_attributes(entry: tarfile.TarInfo, path: str) -> None:
    # In this order, since a change of owner clears the set-id bits and the capabilities.
    os.lchown(path, entry.uid, entry.gid)
    if not entry.issym():
        os.chmod(path, stat.S_IMODE(entry.mode))
    for key, value in entry.pax_headers.items():
        if key.startswith(_XATTR) and not key.startswith(f"{_XATTR}trusted.overlay."):
            data = value.encode(errors="surrogateescape")
            try:
                os.setxattr(path, key.removeprefix(_XATTR), data, follow_symlinks=False)
            except OSError as error:
                if error.errno not in (errno.ENOTSUP, errno.EPERM):  # Such as those of macOS.
                    raise
    os.utime(path, (entry.mtime, entry.mtime), follow_symlinks=False)

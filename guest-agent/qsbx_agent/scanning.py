"""Listing and reading a tree, for a copy. The host does this to its own side with the same code.

Each function takes the `path` of the tree's top, and paths within it, where b"" is the top itself.
Its loops over entries are `map`s where they can be, as a step of Python costs more than a stat.
"""

import contextlib
import errno
import functools
import itertools
import operator
import os
import stat
import struct
import time
from _blake2 import blake2b  # `hashlib` would load OpenSSL into every guest.
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from .wire import CHUNK

Xattrs = dict[bytes, bytes]

MAX_XATTRS = 64 << 10  # Bytes of one file's. Those that do not fit are left out.
MAX_EXTENTS = 1024  # The holes after so many ranges of data are copied as zeros.
STAT = struct.Struct("<IQqqqQQI")
PAIRING = struct.Struct("<16sqq")  # A folder of the host's, the host's time, and the guest's.
_FIELDS = operator.attrgetter(
    *("st_mode", "st_size", "st_atime_ns", "st_mtime_ns", "st_ctime_ns"),
    *("st_dev", "st_ino", "st_nlink"),
)
_LATEST = (1 << 63) - 1
_SLICE = 200  # Entries. With a link's longest target in each, they still fit in a message.
_OPEN_AT_ONCE = 32
_READ = os.O_RDONLY | os.O_NONBLOCK
_CLOCK_REALTIME_COARSE = 5


class Stamp(NamedTuple):
    """What a copy is given besides its contents. Times are in nanoseconds."""

    mode: int
    size: int
    atime: int
    mtime: int
    xattrs: Xattrs


def now() -> int:
    """Return the earliest time that a change from now on can be given."""
    return time.clock_gettime_ns(_CLOCK_REALTIME_COARSE)


def join(top: bytes, path: bytes) -> bytes:
    return os.path.join(top, path) if path else top


def pack_stat(info: os.stat_result) -> bytes:
    mode, size, *times, device, inode, links = _FIELDS(info)
    times = [max(-_LATEST, min(each, _LATEST)) for each in times]
    return STAT.pack(mode, size, *times, device, inode, links)


def get_xattrs(fd: int | bytes, room: int = MAX_XATTRS) -> Xattrs:
    """Return the attributes in the `user` namespace. The others are about owners and privileges."""
    found = {}
    with contextlib.suppress(OSError):
        for name in sorted(map(os.fsencode, os.listxattr(fd))):
            if name.startswith(b"user."):
                value = os.getxattr(fd, name)
                if (room := room - len(name) - len(value)) >= 0:
                    found[name] = value
    return found


def set_xattrs(fd: int, xattrs: Xattrs) -> None:
    """As with `cp -a`, those that the filesystem does not take are left out."""
    for name in get_xattrs(fd).keys() - xattrs.keys():
        with contextlib.suppress(OSError):
            os.removexattr(fd, name)
    for name, value in xattrs.items():
        if name.startswith(b"user."):
            with contextlib.suppress(OSError, ValueError):
                os.setxattr(fd, name, value)


def records(path: bytes, folders: list[bytes]) -> Iterator[list[Any]]:
    """For each folder yield [stat, xattrs], and then its entries as [names, stats, targets]s.

    Each name and each link's target ends with a NUL, and each stat is packed as `STAT`.
    """
    for folder in folders:
        fd = os.open(where := join(path, folder), os.O_RDONLY | os.O_DIRECTORY)
        try:
            yield [pack_stat(os.fstat(fd)), get_xattrs(fd)]
            yield from describe_all(fd)
        except OSError as error:
            raise OSError(error.errno, error.strerror, where) from None
        finally:
            os.close(fd)


def describe_all(folder: int) -> Iterator[list[bytes]]:
    with os.scandir(folder) as entries:
        while some := list(itertools.islice(entries, _SLICE)):
            yield _describe(folder, some)


def describe_some(folder: int, names: Sequence[bytes]) -> Iterator[list[bytes]]:
    """Like `describe_all`, for those of `names` that exist."""
    for start in range(0, len(names), _SLICE):
        stats, targets, found = b"", [], []
        for name in names[start : start + _SLICE]:
            with contextlib.suppress(FileNotFoundError):
                info = os.lstat(name, dir_fd=folder)
                if stat.S_ISLNK(info.st_mode):
                    targets.append(os.readlink(name, dir_fd=folder))
                stats += pack_stat(info)
                found.append(name)
        yield [b"\0".join([*found, b""]), stats, b"\0".join([*targets, b""])]


def _describe(folder: int, entries: list[os.DirEntry[str]]) -> list[bytes]:
    try:
        infos = list(map(operator.methodcaller("stat", follow_symlinks=False), entries))
        stats = b"".join(itertools.starmap(STAT.pack, map(_FIELDS, infos)))
        names = list(map(operator.attrgetter("name"), entries))
        links = itertools.compress(names, map(stat.S_ISLNK, map(operator.itemgetter(0), infos)))
        targets = list(map(functools.partial(os.readlink, dir_fd=folder), links))
    except (OSError, struct.error):  # One has just changed, or is dated beyond the year 2262.
        return next(describe_some(folder, [os.fsencode(entry.name) for entry in entries]))
    return [os.fsencode("\0".join([*names, ""])), stats, os.fsencode("\0".join([*targets, ""]))]


def read(path: bytes, paths: list[bytes], sizes: list[int]) -> dict[str, Any]:
    """Return whole small files, joined, with the positions of those that are `missed`.

    One is missed if it cannot be read, has not the size that is given, or has extended attributes.
    """
    parts: list[bytes | None] = []
    top = os.open(path, os.O_PATH | os.O_DIRECTORY)
    try:
        for start in range(0, len(paths), _OPEN_AT_ONCE):
            some = slice(start, start + _OPEN_AT_ONCE)
            parts += _read_whole(top, paths[some], sizes[some])
    finally:
        os.close(top)
    missed = [index for index, part in enumerate(parts) if part is None] if None in parts else []
    return {"data": b"".join(filter(None, parts)), "missed": missed}


def _read_whole(top: int, paths: list[bytes], sizes: list[int]) -> Sequence[bytes | None]:
    fds: list[int] = []
    try:
        flags = itertools.repeat(_READ | os.O_NOFOLLOW)
        fds.extend(map(functools.partial(os.open, dir_fd=top), paths, flags))
        parts = list(map(os.read, fds, map(operator.add, sizes, itertools.repeat(1))))
        if list(map(len, parts)) == sizes and not _has_xattrs(fds):
            return parts
    except OSError:
        pass
    finally:
        list(map(os.close, fds))
    if len(paths) == 1:
        return [None]
    return [_read_whole(top, [path], [size])[0] for path, size in zip(paths, sizes, strict=True)]


def _has_xattrs(fds: list[int]) -> bool:
    try:
        return any(map(get_xattrs, filter(os.listxattr, fds)))
    except OSError:  # The filesystem has none.
        return False


def inspect(path: bytes, paths: list[bytes], digests: bool) -> dict[str, Any]:
    """Describe as many of the first files as fit in a message. Links are followed.

    With `digests`, each has one of its contents and attributes, or None if it cannot be read.
    """
    found, room = [], CHUNK // 2
    for name in paths:
        each: dict[str, Any] = {"stat": pack_stat(info := os.stat(join(path, name)))}
        if stat.S_ISREG(info.st_mode):
            with contextlib.suppress(PermissionError):
                fd = os.open(join(path, name), _READ)
                try:
                    each |= {"digest": _digest(fd)} if digests else _layout(fd, info)
                finally:
                    os.close(fd)
        found.append(each)
        if (room := room - len(repr(each))) < 0:
            break
    return {"files": found}


def _layout(fd: int, info: os.stat_result) -> dict[str, object]:
    is_sparse = info.st_blocks * 512 < info.st_size and info.st_size > CHUNK
    return {"xattrs": get_xattrs(fd), "extents": _extents(fd, info.st_size) if is_sparse else None}


def _extents(fd: int, size: int) -> list[int] | None:
    """Return where each range of data starts and ends, or None if that cannot be told."""
    edges = [0]
    try:
        while edges[-1] < size:
            start = os.lseek(fd, edges[-1], os.SEEK_DATA)
            is_last = len(edges) // 2 == MAX_EXTENTS - 1
            edges += [start, size if is_last else os.lseek(fd, start, os.SEEK_HOLE)]
    except OSError as error:
        if error.errno != errno.ENXIO:
            return None
    return edges[1:]


def _digest(fd: int) -> bytes:
    digest = blake2b(repr(get_xattrs(fd)).encode(), digest_size=32)
    while data := os.read(fd, 64 << 10):
        digest.update(data)
    return digest.digest()

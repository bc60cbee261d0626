"""Resolving a guest's symbolic links, with no help from the programs in its image."""

import errno
import os
import posixpath

import qsbx.aio

_MAX_LINKS = 40  # As in Linux.


async def realpath(files: qsbx.aio.Files, path: str) -> str:
    """Resolve an absolute path, keeping the parts that do not exist. A loop raises OSError."""
    resolved, pending, links = "/", path.split("/")[::-1], 0
    while pending:
        name = pending.pop()
        if name == "..":
            resolved = posixpath.dirname(resolved)
        elif name not in ("", "."):
            entry = posixpath.join(resolved, name)
            if (target := await _target(files, entry)) is None:
                resolved = entry
            elif (links := links + 1) > _MAX_LINKS:
                raise OSError(errno.ELOOP, os.strerror(errno.ELOOP), path)
            else:
                resolved = "/" if target.startswith("/") else resolved
                pending += target.split("/")[::-1]
    return resolved


async def _target(files: qsbx.aio.Files, path: str) -> str | None:
    try:
        return (await files.stat(path, follow_symlinks=False)).target
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return None

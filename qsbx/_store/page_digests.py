"""A cache of the digests of stored files' pages. With it, a file's next version sends only news."""

import contextlib
import os
from pathlib import Path

from .._model.names import new_id
from .._model.units import MiB
from . import files

LIMIT = 512 * MiB  # Which describes 73 GiB. The oldest go first.


class PageDigests:
    """By each file's own digest. All calls block, and a failure costs only a longer upload."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def __contains__(self, digest: str) -> bool:
        return (self._path / digest).exists()

    def read(self, digest: str) -> bytes:
        with contextlib.suppress(OSError):
            return (self._path / digest).read_bytes()
        return b""

    def write(self, digest: str, data: bytes) -> None:
        with contextlib.suppress(OSError):
            self._path.mkdir(0o700, exist_ok=True)
            files.write_new(pending := self._path / new_id(), data)
            files.sync(pending)
            pending.rename(self._path / digest)

    def trim(self, limit: int = LIMIT) -> None:
        with contextlib.suppress(OSError):
            for entry in sorted(os.scandir(self._path), key=lambda each: -each.stat().st_mtime):
                if (limit := limit - max(entry.stat().st_size, files.BLOCK)) < 0:
                    os.unlink(entry)

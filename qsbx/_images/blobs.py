"""OCI layers as files: decompressing and checking them, and naming a stack of them."""

import gzip
import hashlib
import itertools
import shutil
import zlib
from collections.abc import Sequence
from pathlib import Path

import trio

from .._model.errors import BuildError, CapacityError, Error
from .._model.units import MiB
from .._store import files
from . import tools

_ZSTD = b"\x28\xb5\x2f\xfd"
_GZIP = b"\x1f\x8b"
_ALIGNMENT = 4096


def chain_ids(diff_ids: Sequence[str]) -> list[str]:
    """Return OCI's id for each layer together with all beneath it."""
    return list(
        itertools.accumulate(
            diff_ids, lambda a, b: "sha256:" + hashlib.sha256(f"{a} {b}".encode()).hexdigest()
        )
    )


class Pile:
    """A file of tar archives, each followed by zeros, to be given to a VM as a disk.

    It raises `too_large` at `limit` bytes, and CapacityError with only `reserve` bytes free.
    """

    def __init__(self, path: Path, limit: int, too_large: Error, reserve: int) -> None:
        self._path = path
        self._too_large = too_large
        self._limit = limit
        self._reserve = reserve
        files.write_new(path)

    async def add(self, blob: Path, diff_id: str, what: str) -> tuple[int, int]:
        """Decompress a layer, check its digest, and return where it starts and ends."""
        total = hashlib.sha256()
        with open(self._path, "ab") as pile:
            start = pile.tell()

            def write(data: bytes) -> bool:
                if pile.tell() + len(data) > self._limit:
                    raise self._too_large
                if shutil.disk_usage(self._path).free < self._reserve:
                    raise CapacityError(f"the host's disk has no room for {what}")
                total.update(data)
                return bool(pile.write(data))

            with open(blob, "rb") as file:
                head = file.read(4)
            try:
                if head == _ZSTD:
                    await tools.filter_file(["zstd", "-dcq"], blob, write)
                else:
                    with gzip.open(blob) if head.startswith(_GZIP) else open(blob, "rb") as tar:
                        while await trio.to_thread.run_sync(lambda: write(tar.read(4 * MiB))):
                            pass
            except (EOFError, zlib.error, gzip.BadGzipFile) as error:
                raise BuildError(f"{what} is damaged: {error}") from None
            end = pile.tell()
            pile.write(bytes(_ALIGNMENT + -end % _ALIGNMENT))
        if (found := f"sha256:{total.hexdigest()}") != diff_id:
            raise BuildError(f"{what} has the digest {found}, not {diff_id}")
        return start, end

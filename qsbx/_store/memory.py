"""How a guest's RAM is stored: as a base, and the pages that differ from it. All calls block.

A base is a sparse image of the RAM, which QEMUs map privately and folders share by hard links. A
file of changed pages has the number of runs, each run's offset and length, and then their data.
"""

import concurrent.futures
import contextlib
import mmap
import os
import struct
import threading
from collections.abc import Generator, Iterable, Iterator, Sequence
from typing import BinaryIO, Protocol

from .._model.errors import StorageError
from .._model.names import new_id
from .._model.units import MiB
from . import files
from .files import Check
from .folders import Folder, is_sealed

Run = tuple[int, int]

# Changed pages cost every wake and every clone about a millisecond for each MiB. So beyond a limit
# they are merged into a base: a low one if that is only a write, and higher if it takes a copy.
OWN_LIMIT, SHARED_LIMIT, HIGHEST_LIMIT = 8 * MiB, 32 * MiB, 256 * MiB
_COPY_RATIO = 16
_THREADS = 3  # One writes while the others read.
_COUNT, _RUN = struct.Struct(">Q"), struct.Struct(">QQ")


class Ram(Protocol):
    size: int

    def changed(self, *, without_zeros: bool = False) -> list[Run]: ...
    def read_into(self, buffer: memoryview, offset: int) -> None: ...
    def write(self, data: bytes | memoryview, offset: int) -> None: ...


def total(runs: Sequence[Run]) -> int:
    return sum(length for _, length in runs)


def should_merge(folder: Folder, base: str | None, runs: Sequence[Run], *, in_place: bool) -> bool:
    if base is None or in_place:
        return base is None or total(runs) > OWN_LIMIT
    copied = folder.allocated([base])
    return total(runs) > min(HIGHEST_LIMIT, max(SHARED_LIMIT, copied // _COPY_RATIO))


def new_name(kind: str) -> str:
    return f"{kind}-{new_id()}"


def pack(ram: Ram, runs: Sequence[Run], folder: Folder, name: str, check: Check) -> None:
    """Write some pages of a stopped guest into a new file of changed pages."""
    buffer = memoryview(bytearray(files.STEP))
    with open(files.create(folder.file(name)), "wb", files.STEP) as file:
        file.write(_COUNT.pack(len(runs)) + b"".join(_RUN.pack(*run) for run in runs))
        for step in _steps(runs):
            for offset, length in step:
                ram.read_into(buffer[:length], offset)
                file.write(buffer[:length])
            check()


def unpack(folder: Folder, name: str, ram: Ram) -> None:
    """Write changed pages into the RAM of a guest that has yet to be loaded."""
    with open(folder.file(name), "rb") as file:
        for step in _steps(_read_runs(file, ram.size)):
            data = memoryview(file.read(total(step)))
            for offset, length in step:
                ram.write(data[:length], offset)
                data = data[length:]


def few_pages(folder: Folder, name: str, size: int) -> set[int]:
    """Return the offsets of the pages in a file of them, or none if they are many."""
    if folder.size(name) > OWN_LIMIT:
        return set()
    with open(folder.file(name), "rb") as file:
        runs = _read_runs(file, size)
    return {page for at, length in runs for page in range(at, at + length, mmap.PAGESIZE)}


def take_copies(ram: Ram, pages: Iterable[int]) -> None:
    """Give a QEMU its own copies of pages of its base, which is most of what `unpack` costs."""
    buffer = memoryview(bytearray(1))
    for offset in pages:
        ram.read_into(buffer, offset)
        ram.write(buffer, offset)


def _read_runs(file: BinaryIO, ram_size: int) -> list[Run]:
    size, count = os.fstat(file.fileno()).st_size, int.from_bytes(file.read(_COUNT.size))
    at = _COUNT.size + count * _RUN.size
    fits = at <= size and count <= ram_size // mmap.PAGESIZE
    runs = list(_RUN.iter_unpack(file.read(count * _RUN.size))) if fits else []
    if not fits or at + total(runs) != size or any(sum(run) > ram_size for run in runs):
        raise StorageError(f"{file.name} is damaged")
    return runs


def new_base(folder: Folder, name: str, size: int) -> None:
    files.write_new(folder.file(name), size=size)


def copy_base(folder: Folder, base: str, blank: str, check: Check) -> None:
    files.fill(folder.file(base), folder.file(blank), check)


def alias(folder: Folder, name: str, other: str) -> str:
    """Give a file a second name, for a record to have in place of the first, and return that."""
    with contextlib.suppress(FileExistsError):  # A name with a digest has that content already.
        os.link(folder.file(name), folder.file(other))
    return other


def merge(
    ram: Ram, runs: Sequence[Run], folder: Folder, base: str, check: Check, is_blank: bool
) -> None:
    """Write pages of a stopped guest into a base that no other guest has."""
    steps, lock = _steps(runs), threading.Lock()

    def work(fd: int, check: Check = lambda: None) -> None:
        buffer = memoryview(bytearray(files.STEP))
        try:
            while True:
                with lock:
                    if (step := next(steps, None)) is None:
                        return
                for offset, length in step:
                    ram.read_into(data := buffer[:length], offset)
                    for start, end in _without_zeros(data) if is_blank else [(0, length)]:
                        files.write_at(fd, data[start:end], offset + start)
                check()
        finally:
            with lock:
                steps.close()  # So that one thread's failure ends the others.

    folder.file(base).chmod(0o600)
    with (
        open(folder.file(base), "r+b") as file,
        concurrent.futures.ThreadPoolExecutor(_THREADS - 1) as pool,
    ):
        others = [pool.submit(work, file.fileno()) for _ in range(_THREADS - 1)]
        work(file.fileno(), check)
        for other in others:
            other.result()


def save(
    ram: Ram, folder: Folder, base: str | None, *, as_base: bool = False
) -> tuple[str, str | None]:
    """Store a stopped guest's RAM for good, and return its base and its changed pages.

    With `as_base` there are none of those, so that its clones share all of it.
    """

    def go_on() -> None:
        pass

    runs = ram.changed()
    if base is not None and not (as_base or should_merge(folder, base, runs, in_place=False)):
        pack(ram, runs, folder, changes := new_name("pages"), go_on)
        return base, seal(folder, changes, go_on)
    new_base(folder, merged := new_name("memory"), ram.size)
    if base is not None:
        copy_base(folder, base, merged, go_on)
    merge(ram, runs, folder, merged, go_on, is_blank=base is None)
    return seal(folder, merged, go_on), None


def seal(folder: Folder, name: str, check: Check) -> str:
    """Return a name for a base or for changed pages that has their digest, and mark them so."""
    if is_sealed(name):
        return name
    sealed = f"{name.partition('-')[0]}-{files.digest(folder.file(name), check)}"
    files.mark_sealed(folder.file(alias(folder, name, sealed)))
    return sealed


def looks_intact(folder: Folder, name: str, digest: str | None, size: int) -> bool:
    """Whether a stat shows that `verify` would pass."""
    digest = files.digest_in_name(name) or digest
    return files.looks_intact(folder.file(name), digest) and folder.size(name) == size


def verify(folder: Folder, name: str, digest: str | None, size: int) -> None:
    """Raise StorageError unless a base has its size, and any digest that it or its record gives."""
    files.verify(folder.file(name), files.digest_in_name(name) or digest)
    if folder.size(name) != size:
        raise StorageError(f"{folder.file(name)} has the wrong size")


def _steps(runs: Sequence[Run]) -> Generator[list[Run], None, None]:
    """Cut and group runs into steps of work."""
    step: list[Run] = []
    room = files.STEP
    for offset, length in runs:
        while length:
            step.append((offset, part := min(length, room)))
            offset, length, room = offset + part, length - part, room - part
            if not room:
                yield step
                step, room = [], files.STEP
    yield step


def _without_zeros(data: memoryview) -> Iterator[tuple[int, int]]:
    """Yield the start and end of each stretch between blocks of zeros."""
    start = 0
    for at in range(0, len(data), files.BLOCK):
        if files.ZEROS.startswith(data[at : at + files.BLOCK]):
            if at > start:
                yield start, at
            start = at + files.BLOCK
    if start < len(data):
        yield start, len(data)

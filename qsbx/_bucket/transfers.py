"""Sending files to a store as compressed chunks, and fetching them back, checked."""

import collections
import concurrent.futures
import contextlib
import functools
import hashlib
import os
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path

import attrs
import zstandard

from .._model.errors import StorageError, StoreUnavailable
from .._store import archive, files
from .._store.folders import Folder
from .._store.page_digests import PageDigests
from . import packing, pages, recipes
from .client import Bucket
from .collection import Upload
from .recipes import CHUNK, EXTENT, Extent, Recipe

_THREADS = 8
_NICENESS = 10  # Of the threads of an upload, so that guests and their calls go first.


@attrs.define
class Tally:
    """How far a transfer has come through its files, and what has crossed the network."""

    check: files.Check = lambda: None
    total: int = 0
    done: int = 0
    moved: int = 0


@contextlib.contextmanager
def _workers(
    check: files.Check, niceness: int = 0
) -> Iterator[Callable[[Callable[[], None]], None]]:
    """Yield a function that starts a job once few are waiting. The block ends with the last."""
    waiting = collections.deque[concurrent.futures.Future[None]]()

    def wait_until(count: int) -> None:
        while len(waiting) > count:
            check()
            if concurrent.futures.wait([waiting[0]], timeout=0.2).done:
                waiting.popleft().result()

    def start(job: Callable[[], None]) -> None:
        wait_until(2 * _THREADS)
        waiting.append(pool.submit(job))

    pool = concurrent.futures.ThreadPoolExecutor(
        _THREADS, initializer=os.nice, initargs=(niceness,)
    )
    try:
        yield start
        wait_until(0)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def send(
    upload: Upload,
    cache: PageDigests,
    folder: Folder,
    names: Collection[str],
    before: Mapping[str, str],
    tally: Tally,
) -> dict[str, str]:
    """Store files that never change, and return their keys. `before` has the last version's."""
    keys = {name: before[name] for name in names if name in before}
    new = [name for name in names if name not in keys]
    tally.total = folder.allocated(new)
    dropped = (key for name, key in before.items() if name not in keys)
    known = pages.known_in(upload.bucket, cache, dropped if new else ())
    for name in new:
        path, done = folder.file(name), tally.done
        folder.verify([name])
        digest = files.digest_in_name(name) or files.digest(path, tally.check)
        if (key := upload.find_file(digest)) is None or not _is_whole(upload.bucket, key):
            recipe, notes = _send_chunks(upload, path, known, tally)
            tally.moved += len(data := packing.pack(recipe))
            if key is not None:  # Others may refer to it.
                upload.bucket.put(key, data)
            else:
                upload.bucket.swap(key := upload.file_key(digest), data, None)
            if notes:
                cache.write(digest, notes)
        elif pages.changes_by_pages(name):
            pages.remember(cache, path, key, tally.check)
        keys[name], tally.done = key, done + folder.allocated([name])
    return keys


def _is_whole(bucket: Bucket, key: str) -> bool:
    """An upload that was given up on can leave a recipe whose chunks have been collected."""
    try:
        require_chunks(bucket, [key])
    except StoreUnavailable:
        raise
    except StorageError:
        return False
    return True


def _send_chunks(
    upload: Upload, path: Path, known: pages.Known, tally: Tally
) -> tuple[Recipe, bytes]:
    """Return a file's recipe, and the notes of its pages."""
    chunks: list[str] = [""]  # A new one's key is filled in as it is sent.
    numbers: dict[str, int] = {}
    extents: list[list[int]] = []
    filling, buffer, notes, sizes = 0, bytearray(), bytearray(), list[int]()

    def put(number: int, data: bytes) -> None:
        chunks[number] = key = upload.chunk_key(hashlib.sha256(data).hexdigest())
        if not upload.bucket.has(key):
            upload.bucket.put(key, packed := zstandard.ZstdCompressor(level=1).compress(data))
            sizes.append(len(packed))

    def add(offset: int, length: int, number: int, at: int) -> None:
        last = extents[-1] if extents else [0, 0, -1, 0]
        if (last[0] + last[1], last[2], last[3] + last[1]) == (offset, number, at):
            last[1] += length
        else:
            extents.append([offset, length, number, at])

    by_pages = pages.changes_by_pages(path.name)
    with _workers(tally.check, _NICENESS) as start:
        for offset, data in pages.of_file(path) if by_pages else files.blocks(path):
            tally.done, place = tally.done + len(data), None
            if by_pages:
                notes += pages.NOTE.pack(offset, digest := pages.digest(data))
                place = known.get(digest)
            if place is not None:
                if place[0] not in numbers:
                    numbers[place[0]] = len(chunks)
                    chunks.append(place[0])
                add(offset, len(data), numbers[place[0]], place[1])
                continue
            if len(buffer) + len(data) > CHUNK:
                start(functools.partial(put, filling, bytes(buffer)))
                filling, buffer = len(chunks), bytearray()
                chunks.append("")
            add(offset, len(data), filling, len(buffer))
            buffer += data
        start(functools.partial(put, filling, bytes(buffer)))
    tally.moved += sum(sizes)
    packed = b"".join(EXTENT.pack(*each) for each in extents)
    return Recipe(path.stat().st_size, tuple(chunks), packed), bytes(notes)


def fetch(
    bucket: Bucket, wanted: Mapping[str, tuple[str, Recipe]], into: Folder, tally: Tally
) -> None:
    """Make each named file from its key's recipe, or raise StorageError."""

    def write(path: Path, key: str, extents: list[Extent]) -> None:
        data = memoryview(_read_chunk(bucket, key, path.name))
        with open(path, "r+b") as file:
            for offset, length, _, at in extents:
                files.write_at(file.fileno(), data[at : at + length], offset)
        tally.done += sum(each.length for each in extents)

    tally.total = sum(recipe.used for _, recipe in wanted.values())
    with _workers(tally.check) as start:
        for name, (_, recipe) in wanted.items():
            files.write_new(into.file(name), size=recipe.size)
            by_chunk = collections.defaultdict[str, list[Extent]](list)
            for extent in recipe.extents():
                by_chunk[extent.chunk].append(extent)
            for chunk, extents in by_chunk.items():
                start(functools.partial(write, into.file(name), chunk, extents))
    with _workers(tally.check) as start:
        for name, (key, _) in wanted.items():
            expected = recipes.digest_in(key)
            start(functools.partial(into.sync, [name]))
            start(
                functools.partial(archive.check_file, into.file(name), expected, "was stored with")
            )


def require_chunks(bucket: Bucket, keys: Collection[str]) -> None:
    """Raise StorageError unless the store still has every chunk of some files."""

    def require(chunk: str) -> None:
        if not bucket.has(chunk):
            raise StorageError(f"the store has lost its {chunk}")

    with _workers(lambda: None) as start:
        for chunk in {each for key in keys for each in recipes.read(bucket, key).chunks}:
            start(functools.partial(require, chunk))


def _read_chunk(bucket: Bucket, key: str, name: str) -> bytes:
    if (found := bucket.get(key, is_large=True)) is None:
        raise StorageError(f"the store has lost its {key}, which is part of {name}")
    with contextlib.suppress(ValueError):
        if key.endswith(hashlib.sha256(data := packing.decompress(found[0], CHUNK)).hexdigest()):
            return data
    raise StorageError(f"the store's {key}, which is part of {name}, is damaged")

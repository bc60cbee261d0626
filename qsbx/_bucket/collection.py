"""Freeing what nothing refers to, beside other hosts' uploads and with no lock.

Every key of a file or chunk has a generation. A collection publishes the next, with the files that
it dooms, and waits for the uploads that had begun. Later uploads write only new keys, and take up
no doomed file but their own sandbox's. So what is unreferenced after that wait stays so.
"""

import concurrent.futures
import functools
import time
from collections.abc import Iterator

import attrs

from .._model.errors import StorageError, StoreUnavailable
from .._model.info import Removal
from .._model.names import new_id
from .._store.files import Check
from . import entries, packing, recipes
from .client import Bucket, Listed
from .entries import Directory, Entry, Found

INTERVAL_SECONDS = 6 * 3600
WAIT_SECONDS = 120  # For uploads. Then nothing is removed this time.
ABANDONED_SECONDS = 900  # After its process's last sign of life, an upload may no longer commit.
KEPT_SECONDS = 7 * 86400  # The marks of removals, and sandboxes whose time has run out.
_KEY, _LISTINGS = "collection", 5


@attrs.frozen
class _Plan:
    generation: int = 0
    doomed: tuple[str, ...] = ()
    at: float = 0
    id: str = attrs.Factory(new_id)


def _read_plan(bucket: Bucket) -> tuple[_Plan, str | None]:
    if (found := bucket.get(_KEY, is_large=True)) is None:
        return _Plan(), None
    return packing.unpack(_Plan, _KEY, found[0]), found[1]


class Upload:
    """The right to write files, and then to commit one entry that refers to them."""

    def __init__(self, bucket: Bucket, host: str, owner: str) -> None:
        self.bucket = bucket
        self.mark = f"uploads/{host}/{owner}/{new_id()}"
        self._generation, self._doomed = 0, frozenset[str]()

    def begin(self) -> None:
        self.bucket.put(self.mark, b"")
        plan, _ = _read_plan(self.bucket)
        self._generation, self._doomed = plan.generation, frozenset(plan.doomed)

    def find_file(self, digest: str) -> str | None:
        """Return the key of a stored file that may be taken up."""
        found = recipes.stored(self.bucket, f"files/{digest}") - self._doomed
        return max(found, key=_generation_of, default=None)

    def file_key(self, digest: str) -> str:
        return f"files/{digest}/{self._generation}"

    def chunk_key(self, digest: str) -> str:
        return f"chunks/{self._generation}/{digest}"

    def commit(self, key: str, entry: Entry, old: Found | None) -> Entry | None:
        if not self.bucket.has(self.mark):
            raise StoreUnavailable("the upload was cut off for so long that it must begin again")
        return entries.write(self.bucket, key, entry, old)


def _generation_of(key: str) -> int:
    """One that is not ours is never old enough to be removed."""
    text = key.split("/")[1 if key.startswith("chunks/") else -1]
    return int(text) if text.isascii() and text.isdecimal() else 1 << 62


def is_due(bucket: Bucket) -> bool:
    return time.time() - _read_plan(bucket)[0].at > INTERVAL_SECONDS


def collect(bucket: Bucket, directory: Directory, check: Check) -> Removal:
    def in_use() -> set[str]:
        found = directory.read(strict=True).values()
        return {key for each in found for key in each.entry.files.values()}

    _remove_old_marks(bucket, directory)
    last, etag = _read_plan(bucket)
    stored, used = recipes.stored(bucket), in_use()
    # An earlier collection may yet be removing what it doomed.
    doomed = (stored - used) | (stored & set(last.doomed))
    plan = _Plan(last.generation + 1, tuple(sorted(doomed)), time.time())
    if not bucket.swap(_KEY, packing.pack(plan), etag):
        return Removal(kept=("the store's unused files, which another host is collecting",))
    if not _wait_for_uploads(bucket, check):
        return Removal(kept=("the store's unused files, since a long upload is under way",))
    bucket.delete(files := sorted(doomed - in_use()))
    if (needed := _needed_chunks(bucket)) is None:
        return Removal(kept=("the store's unused chunks, since other hosts are collecting",))
    unused = {
        key: listed.size
        for key, listed in bucket.list("chunks").items()
        if key not in needed and _generation_of(key) < plan.generation
    }
    bucket.delete(list(unused))
    said = f"{len(files)} files and {len(unused)} chunks from the store"
    return Removal(removed=(said,) if files or unused else (), freed=sum(unused.values()))


def _needed_chunks(bucket: Bucket) -> set[str] | None:
    """A file that another collection removes meanwhile may have passed its chunks to a new one."""
    needed, read = set[str](), set[str]()
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        for round in range(_LISTINGS):
            keys = recipes.stored(bucket) - read
            found = list(pool.map(functools.partial(_chunks_of, bucket), keys))
            needed.update(*filter(None, found))
            read |= keys
            if round and None not in found:
                return needed
    return None


def _chunks_of(bucket: Bucket, key: str) -> tuple[str, ...] | None:
    try:
        return recipes.read(bucket, key).chunks
    except StorageError:
        if bucket.has(key):
            raise
        return None  # Another collection has removed it.


def _ages(listed: dict[str, Listed], now: float) -> Iterator[tuple[str, float]]:
    return ((key, now - each.at) for key, each in listed.items())


def _wait_for_uploads(bucket: Bucket, check: Check) -> bool:
    deadline, waiting = time.monotonic() + WAIT_SECONDS, bucket.list("uploads")
    processes = bucket.list("hosts")
    now = max((each.at for each in processes.values()), default=0)
    silence = dict(_ages(processes, now))
    abandoned = [
        key
        for key, age in _ages(waiting, now)
        if min(age, silence.get("/".join(["hosts", *key.split("/")[1:3]]), age)) > ABANDONED_SECONDS
    ]
    bucket.delete(abandoned)
    while waiting.keys() & bucket.list("uploads").keys():
        if time.monotonic() > deadline:
            return False
        check()
        time.sleep(0.5)
    return True


def _remove_old_marks(bucket: Bucket, directory: Directory) -> None:
    old = time.time() - KEPT_SECONDS
    for key, found in directory.read(strict=True).items():
        entry = found.entry
        if entry.thing is None and entry.at < old and key.startswith(entries.sandbox_key("")):
            bucket.delete([key])  # An id is never used again, as a name may be at this moment.
        elif entry.sandbox is not None and entry.sandbox.expired(old):
            entries.write(bucket, key, Entry(host=entry.host, lease=entry.lease), found)
    for prefix in ("hosts", "races"):
        bucket.delete([key for key, each in bucket.list(prefix).items() if each.at < old])

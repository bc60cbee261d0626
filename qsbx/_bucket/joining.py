"""Beginning to use a store: its identity and layout, and whether its conditional writes hold."""

import concurrent.futures
import contextlib
import functools
import threading

import attrs

from .._model.errors import StorageError, StoreUnavailable
from .._model.names import new_id
from . import packing
from .client import Bucket

_KEY = "qsbx"
_RACERS, _ROUNDS_AT_ONCE = 8, 8
_FIRST_ROUNDS, _LATER_ROUNDS = 24, 2


@attrs.frozen
class _Identity:
    id: str


def join(bucket: Bucket) -> str:
    """Return the store's id, making one if it is new. Refuse a store that could split a lease."""
    if (found := bucket.get(_KEY)) is None:
        _race(bucket, _FIRST_ROUNDS)
        bucket.swap(_KEY, packing.pack(_Identity(new_id())), None)
        if (found := bucket.get(_KEY)) is None:
            raise _unfit(bucket, "an object that was written could not be read")
    identity = packing.unpack(_Identity, _KEY, found[0])
    _race(bucket, _LATER_ROUNDS)
    return identity.id


def identity(bucket: Bucket) -> str | None:
    found = bucket.get(_KEY)
    return packing.unpack(_Identity, _KEY, found[0]).id if found else None


def _race(bucket: Bucket, rounds: int) -> None:
    keys = [f"races/{new_id()}" for _ in range(rounds)]
    try:
        with concurrent.futures.ThreadPoolExecutor(_ROUNDS_AT_ONCE) as pool:
            list(pool.map(functools.partial(_round, bucket), keys))
    finally:
        with contextlib.suppress(StoreUnavailable):  # A collection removes them.
            bucket.delete(keys)


def _round(bucket: Bucket, key: str) -> None:
    etag = None
    for what in ("create", "replace"):
        if len(won := _winners(bucket, key, etag)) != 1:
            raise _unfit(bucket, f"{len(won)} of {_RACERS} racers could {what} one object")
        if (found := bucket.get(key)) is None or found[0] != won[0]:
            raise _unfit(bucket, "a write that was refused took effect")
        etag = found[1]


def _winners(bucket: Bucket, key: str, etag: str | None) -> list[bytes]:
    def write(data: bytes) -> bytes | None:
        start.wait()
        return data if bucket.swap(key, data, etag) else None

    start = threading.Barrier(_RACERS)
    with concurrent.futures.ThreadPoolExecutor(_RACERS) as pool:
        racers = [pool.submit(write, new_id().encode()) for _ in range(_RACERS)]
    # A store may answer the losers with an error.
    won = [data for each in racers if not each.exception() and (data := each.result())]
    failures = [error for each in racers if (error := each.exception())]
    if failures and not won:
        raise failures[0]
    return won


def _unfit(bucket: Bucket, why: str) -> StorageError:
    return StorageError(
        f"the store {bucket.url} failed the test of conditional writes: {why}",
        hint="two hosts could own one sandbox there; use a store that honours If-Match",
    )

"""The stored sandboxes, checkpoints, volumes and images: one object each, replaced in one step."""

import concurrent.futures
import hashlib
import threading
import time
from typing import NamedTuple

import attrs

from .._model.errors import StorageError, StoreUnavailable
from .._model.records import Disk, Image, Manifest, Snapshot, Volume
from . import packing
from .client import Bucket

Thing = Manifest | Snapshot | Volume | Image

KINDS: dict[type, str] = {
    Manifest: "sandbox",
    Snapshot: "checkpoint",
    Volume: "volume",
    Image: "image",
}
_PREFIX = "entries"
_READERS = 16


@attrs.frozen(kw_only=True)
class Entry:
    """One thing, or with none the mark of its removal.

    Attributes:
        at: When it was written. It rises with each write, and so names the version.
        files: The key of each file's recipe, by the file's name.
        volume_tenants: By a disk's slot, whose volume it is. The operator can write to a tenant's.
        lease: Whose it is to replace: see `records.Stored`.
        guest: The sandbox's `guest_key`, which is "" if it was running.
        state_at: The time of the sandbox's state.
        moved_to: The host that the sandbox has migrated to, until that stores it here.
    """

    host: str
    at: float = 0
    files: dict[str, str] = attrs.Factory(dict)
    sandbox: Manifest | None = None
    own_checkpoints: tuple[Snapshot, ...] = ()
    volume_tenants: dict[str, str] = attrs.Factory(dict)
    lease: str = ""
    guest: str = ""
    state_at: float = 0
    moved_to: str | None = None
    checkpoint: Snapshot | None = None
    volume: Volume | None = None
    image: Image | None = None

    def __attrs_post_init__(self) -> None:
        records = filter(None, (self.thing, *self.own_checkpoints))
        if self.files.keys() != {name for each in records for name in each.files()}:
            raise ValueError("its files are not those that its records name")

    def tenant_of(self, disk: Disk) -> str | None:
        return self.volume_tenants.get(
            str(disk.slot), self.sandbox.tenant if self.sandbox else None
        )

    @property
    def thing(self) -> Thing | None:
        return self.sandbox or self.checkpoint or self.volume or self.image


class Found(NamedTuple):
    entry: Entry
    etag: str


def sandbox_key(id: str) -> str:
    return f"{_PREFIX}/sandbox/{id}"


def named_key(kind: str, tenant: str | None, name: str) -> str:
    """Not all stores keep the case of a key's letters, and an image's name can have any sign."""
    digest = hashlib.sha256(f"{tenant or ''}/{name}".encode()).hexdigest()
    return f"{_PREFIX}/{kind}/{digest}"


def key_of(thing: Snapshot | Volume | Image) -> str:
    return named_key(KINDS[type(thing)], thing.tenant, str(thing.name))


def read(bucket: Bucket, key: str) -> Found | None:
    found = bucket.get(key)
    return found and Found(packing.unpack(Entry, key, found[0]), found[1])


def write(bucket: Bucket, key: str, entry: Entry, old: Found | None) -> Entry | None:
    """Replace exactly `old`, and return what was written. Return None if another came first."""
    entry = attrs.evolve(entry, at=max(time.time(), old.entry.at + 0.001 if old else 0))
    return entry if bucket.swap(key, packing.pack(entry), old and old.etag) else None


class Directory:
    """Lists entries, and reads only those that have changed since it last did."""

    def __init__(self, bucket: Bucket) -> None:
        self._bucket = bucket
        self._known: dict[str, tuple[str, Found | StorageError | None]] = {}
        self._lock = threading.Lock()

    def read(self, *kinds: str, strict: bool = False) -> dict[str, Found]:
        """Return those of some kinds, or of all. One that is damaged raises only if `strict`."""

        def load(key: str) -> Found | StorageError | None:
            try:
                return read(self._bucket, key)
            except StoreUnavailable:
                raise
            except StorageError as error:
                return error

        prefixes = tuple(f"{_PREFIX}/{kind}" for kind in kinds) or (_PREFIX,)
        with self._lock, concurrent.futures.ThreadPoolExecutor(_READERS) as pool:
            etags = {k: x.etag for each in prefixes for k, x in self._bucket.list(each).items()}
            known = {
                k: x for k, x in self._known.items() if k in etags or not k.startswith(prefixes)
            }
            changed = [key for key in etags if key not in known or known[key][0] != etags[key]]
            for key, loaded in zip(changed, pool.map(load, changed), strict=True):
                known[key] = (etags[key], loaded)
            self._known = known
        found = {key: known[key][1] for key in etags}
        for each in found.values():
            if strict and isinstance(each, StorageError):
                raise StorageError(each.message, hint=each.hint)
        return {key: each for key, each in found.items() if isinstance(each, Found)}

"""What a replicated store gives back: entries, recipes, plans, chunks and listings."""

import hashlib
import tempfile
from pathlib import Path

import pytest
import zstandard
from hypothesis import strategies as st

import qsbx
from qsbx._bucket import collection, entries, hosts, joining, packing, pages, recipes, transfers
from qsbx._bucket.client import Listed
from qsbx._bucket.entries import Directory, Entry
from qsbx._bucket.recipes import EXTENT, Recipe
from qsbx._model import codec
from qsbx._store import files
from qsbx._store.folders import Folder
from tests.fuzz import mutations, samples
from tests.fuzz.harness import MAX_MEMORY, REFUSED, assert_harmless, attempt, fuzz
from tests.fuzz.mutations import ODD_PACKED, mutated_bytes, mutated_text, one_of
from tests.fuzz.test_typed import check_loaded


class Objects(dict):
    """Stands where the bucket's client does, and answers with what a test has put in it."""

    def get(self, key, is_large=False):
        return (self[key], "etag") if key in self else None

    def list(self, prefix):
        below = (key for key in self if key.startswith(f"{prefix}/"))
        return {key: Listed("etag", 2e9, len(self[key])) for key in below}

    def swap(self, key, data, etag):
        self[key] = data
        return True

    def delete(self, keys):
        for key in keys:
            del self[key]

    has, put = dict.__contains__, dict.__setitem__


DATA = b"a" * pages.PAGE + b"b" * pages.PAGE
CHUNK_KEY = f"chunks/0/{hashlib.sha256(DATA).hexdigest()}"
RECIPE = Recipe(
    len(DATA), (CHUNK_KEY,), EXTENT.pack(0, 4096, 0, 0) + EXTENT.pack(4096, 4096, 0, 4096)
)
with tempfile.TemporaryDirectory() as _folder:
    (_path := Path(_folder) / "file").write_bytes(DATA)
    DIGEST = files.digest(_path, lambda: None)
FILE_KEY = f"files/{DIGEST}/0"


def entry_of(kind, field):
    thing = codec.load(kind, samples.RECORDS[kind])
    return Entry(host="h", files=dict.fromkeys(thing.files(), FILE_KEY), **{field: thing})


ENTRIES = [entry_of(kind, field) for kind, field in entries.KINDS.items()]
OTHERS = [RECIPE, collection._Plan(1, (FILE_KEY,), 1.0, "a"), joining._Identity("a")]


def plain(record):
    return [packing.LAYOUT, codec.dump(record)]


def damaged(record):
    """Anyone who can write an object can also give it a right checksum."""
    return mutations.payloads([plain(record)]).map(zstandard.compress)


def check_object(kind, data, memory=MAX_MEMORY):
    found = attempt(qsbx.StorageError, packing.unpack, kind, "it", data, memory=memory)
    check_loaded(kind, found)
    if isinstance(found, Entry):
        assert not any("/" in name or name.startswith(".") for name in found.files)
    return found


def stocked():
    chunk, entry = zstandard.compress(DATA), packing.pack(ENTRIES[0])
    key = entries.sandbox_key("a")
    return Objects({FILE_KEY: packing.pack(RECIPE), CHUNK_KEY: chunk, key: entry})


def fetch(bucket):
    with tempfile.TemporaryDirectory() as name:
        wanted, into = {"raw-a": (FILE_KEY, recipes.read(bucket, FILE_KEY))}, Folder(Path(name))
        transfers.fetch(bucket, wanted, into, transfers.Tally())
        return into.read_bytes("raw-a")


def test_the_samples_are_valid():
    for record in (*ENTRIES, *OTHERS):
        assert check_object(type(record), packing.pack(record)) == record
    assert fetch(stocked()) == DATA


@fuzz(200, one_of([*ENTRIES, *OTHERS]).flatmap(lambda r: st.tuples(st.just(type(r)), damaged(r))))
def test_an_object_is_usable_or_a_storage_error(case):
    check_object(*case)


@pytest.mark.slow
def test_every_odd_value_in_an_objects_own_fields():
    for record in (Entry(host="h"), ENTRIES[2], *OTHERS):
        for changed in mutations.each_with_one_change(plain(record), ODD_PACKED):
            check_object(type(record), zstandard.compress(mutations.pack(changed)))


@fuzz(100, mutated_bytes([packing.pack(ENTRIES[0])]))
def test_an_object_that_was_damaged_as_it_lay_is_found_out(data):
    found = check_object(Entry, data, memory=packing.MAX_RECORD + MAX_MEMORY)
    assert found in (REFUSED, ENTRIES[0])


def with_extents(packed):
    fields = codec.dump(RECIPE) | {"packed": packed}
    return zstandard.compress(mutations.pack([packing.LAYOUT, fields]))


@fuzz(
    100,
    st.tuples(st.just(FILE_KEY), damaged(RECIPE) | mutated_bytes([RECIPE.packed]).map(with_extents))
    | st.tuples(st.just(CHUNK_KEY), mutated_bytes([zstandard.compress(DATA)]))
    | st.tuples(st.just(CHUNK_KEY), mutated_bytes([DATA]).map(zstandard.compress)),
)
def test_a_file_is_fetched_whole_or_not_at_all(change):
    (bucket := stocked()).update([change])
    assert attempt(qsbx.StorageError, fetch, bucket) in (REFUSED, DATA)


_KEYS = [FILE_KEY, f"files/{DIGEST}/", "chunks/0/a", "hosts/h/o", "notices/h/a", "races/a"]


@fuzz(150, mutated_text(_KEYS, [".DS_Store"]).filter(lambda key: len(key) <= 1024))
def test_an_object_that_is_not_ours_stops_nothing(key):
    (bucket := stocked()).setdefault(key, b"something else")
    (upload := collection.Upload(bucket, "h", "o")).begin()
    assert upload.find_file(DIGEST) in (FILE_KEY, key)
    recipes.digest_in(upload.find_file(DIGEST))
    bucket.delete([upload.mark])
    assert_harmless("".join(hosts.notices(bucket, "h")))
    hosts.living(bucket)
    assert collection.collect(bucket, Directory(bucket), lambda: None).kept == ()
    assert fetch(bucket) == DATA

"""What needs no store: its URL, its records' checks, and whose a lease is."""

import contextlib

import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st

import qsbx
from qsbx._bucket import packing
from qsbx._bucket.entries import Entry
from qsbx._bucket.recipes import CHUNK, EXTENT, Recipe
from qsbx._host.storing import read_store
from qsbx._model.records import Stored
from qsbx._replication import leases
from tests.support import records

A_CHUNK = "chunks/0/" + "0" * 64


@pytest.mark.parametrize("url", ["s3://my-bucket/a/b", " S3://my-bucket/a/b/\r\n"])
def test_a_url_is_read_as_people_write_it(url):
    assert read_store(url, "5m").url == "s3://my-bucket/a/b"


@pytest.mark.parametrize(
    "url", ["bucket", "gs://bucket", "s3://", "s3://bucket/../x", "s3://a:pw@bucket"]
)
def test_a_wrong_url_is_refused_and_its_password_not_shown(url):
    with pytest.raises(qsbx.InvalidOption, match="not a bucket and a prefix") as caught:
        read_store(url, "5m")
    assert "pw@" not in str(caught.value)


async def test_a_host_with_no_store_says_so(tmp_path):
    async with qsbx.open_host(tmp_path) as host:
        assert await host.store_info() is None
        with pytest.raises(qsbx.InvalidOption, match="no replicated store"):
            await host.recover("web")


@pytest.mark.parametrize(
    "extents",
    [[(0, 101, 0, 0)], [(0, 1, 1, 0)], [(0, 2, 0, CHUNK - 1)], [(5, 5, 0, 0), (9, 1, 0, 0)]],
)
def test_a_recipe_cannot_reach_outside_its_file_or_chunks(extents):
    with pytest.raises(ValueError, match="out of place"):
        Recipe(100, (A_CHUNK,), b"".join(EXTENT.pack(*each) for each in extents))


def _entry(**changes):
    manifest = records.manifest()
    files = dict.fromkeys(manifest.files(), "files/0/0")
    return Entry(**{"host": "a", "sandbox": manifest, "files": files, "lease": "1", **changes})


@given(st.lists(st.tuples(st.integers(0), st.integers(0, 255)), min_size=1, max_size=4))
def test_any_change_to_an_entry_is_read_or_is_a_storage_error(changes):
    plain = bytearray(zstandard.decompress(packing.pack(_entry())))
    for place, value in changes:
        plain[place % len(plain)] = value
    with contextlib.suppress(qsbx.StorageError):
        assert isinstance(packing.unpack(Entry, "key", zstandard.compress(plain)), Entry)


def test_a_move_hands_the_lease_over_at_the_destinations_first_write():
    old = Stored(store="s", leases=("1",), at=1)
    new = old.handed_over("2")
    assert leases.holds(old, _entry(), "a") and leases.holds(new, _entry(), "b")
    written = _entry(host="b", lease="2")
    assert not leases.holds(old, written, "a") and leases.holds(new, written, "b")


@pytest.mark.parametrize("entry", [None, Entry(host="b", lease="1")], ids=["gone", "removed"])
def test_a_stored_sandbox_that_the_store_lacks_has_lost_its_lease(entry):
    assert not leases.holds(Stored(store="s", leases=("1",), at=1), entry, "a")

"""The layout of the store, on a real one, with no VM."""

import concurrent.futures
import os
import random

import obstore
import pytest
import zstandard

import qsbx
from qsbx._bucket import collection, entries, hosts, joining, packing, recipes, transfers
from qsbx._bucket.client import Bucket
from qsbx._bucket.entries import Directory, Entry
from qsbx._model.names import new_id
from qsbx._model.records import Volume
from qsbx._store import qcow2
from qsbx._store.folders import Folder
from qsbx._store.page_digests import PageDigests
from tests.support.commands import MiB, noise

pytestmark = pytest.mark.slow


class Writer:
    """Keeps a volume of one file in the store."""

    def __init__(self, bucket, folder, name="v"):
        self.bucket, self.folder, self.name = bucket, Folder(folder), name
        self.key = entries.named_key("volume", None, name)

    def send(self, data):
        """Return a function that commits it, and the bytes that were sent."""
        self.folder.file(name := f"layer-{new_id()}").write_bytes(data)
        (upload := collection.Upload(self.bucket, "host", "owner")).begin()
        old, tally = entries.read(self.bucket, self.key), transfers.Tally()
        cache, before = PageDigests(self.folder.path / "cache"), old.entry.files if old else {}
        files = transfers.send(upload, cache, self.folder, [name], before, tally)
        volume = Volume(name=self.name, size=16 * MiB, layers=(name,), created_at=0)

        def commit():
            assert upload.commit(self.key, Entry(host="host", files=files, volume=volume), old)
            self.bucket.delete([upload.mark])

        return commit, tally.moved

    def write(self, data):
        commit, sent = self.send(data)
        commit()
        return sent

    def read(self):
        (key,) = entries.read(self.bucket, self.key).entry.files.values()
        wanted = {(name := f"layer-{new_id()}"): (key, recipes.read(self.bucket, key))}
        transfers.fetch(self.bucket, wanted, self.folder, transfers.Tally())
        return self.folder.read_bytes(name)


@pytest.fixture(autouse=True)
def _any_bytes_are_a_layer(monkeypatch):
    monkeypatch.setattr(qcow2, "check_self_contained", lambda _: None)


@pytest.fixture
def writer(store, tmp_path):
    return Writer(store.bucket, tmp_path)


def collect(bucket):
    hosts.renew(bucket, "host", "owner")
    return collection.collect(bucket, Directory(bucket), lambda: None)


@pytest.mark.parametrize("size", [0, 1, 4097, 2 * MiB, 5 * MiB + 3])
def test_a_file_comes_back_whole(writer, size):
    writer.write(data := noise(size // 2) + bytes(size - size // 2))
    assert writer.read() == data


def test_only_the_pages_that_changed_travel(writer):
    data, chance = bytearray(noise(16 * MiB)), random.Random(1)
    assert writer.write(data) > 16 * MiB
    for _ in range(5):
        for _ in range(100):
            data[chance.randrange(len(data))] ^= 0xFF
        assert writer.write(data) < MiB  # With what was left of a chunk that is let go.
        assert writer.read() == data
    assert writer.write(data) == 0


@pytest.mark.parametrize("prefix", ["chunks", "files", "entries"])
@pytest.mark.parametrize("damage", ["flipped", "cut", "swapped"])
def test_a_damaged_object_is_named(writer, prefix, damage):
    writer.write(noise(3 * MiB))
    data = writer.bucket.get(key := min(writer.bucket.list(prefix)))[0]
    middle = len(data) // 2
    spoilt = {
        "flipped": data[:middle] + bytes([data[middle] ^ 1]) + data[middle + 1 :],
        "cut": data[:middle],
        "swapped": zstandard.compress(noise(MiB, seed=1)),
    }
    writer.bucket.put(key, spoilt[damage])
    with pytest.raises(qsbx.StorageError, match=f"{key}.* is damaged"):
        writer.read()


def test_a_recipe_of_another_file_is_found_out(writer):
    writer.write(noise(MiB))
    (first,) = writer.bucket.list("files")
    writer.write(noise(MiB, seed=1))
    (second,) = writer.bucket.list("files").keys() - {first}
    writer.bucket.put(second, writer.bucket.get(first)[0])
    with pytest.raises(qsbx.StorageError, match="was stored with"):
        writer.read()


def test_a_new_object_that_meets_a_conflict_is_written_again(store, monkeypatch):
    """S3 answers 409 then, which the client reports as it does an object that exists."""
    put, conflicts = obstore.put, [None] * 2

    def conflicting(*args, **options):
        if conflicts:
            raise obstore.exceptions.AlreadyExistsError(conflicts.pop())
        return put(*args, **options)

    monkeypatch.setattr(obstore, "put", conflicting)
    assert store.bucket.swap("new", b"ours", None) and store.bucket.get("new")[0] == b"ours"
    assert not store.bucket.swap("new", b"theirs", None)
    conflicts += [None] * 100
    with pytest.raises(qsbx.StoreUnavailable):
        store.bucket.swap("other", b"", None)


def test_a_collection_frees_only_what_nothing_refers_to(store, writer):
    writer.write(noise(8 * MiB))
    writer.write(data := noise(4 * MiB, seed=1))
    assert collect(store.bucket).freed >= 8 * MiB
    assert 4 * MiB <= store.size("chunks") < 5 * MiB
    assert writer.read() == data


def test_a_collection_keeps_all_while_an_upload_is_under_way(store, writer, monkeypatch):
    monkeypatch.setattr(collection, "WAIT_SECONDS", 0)
    commit, _ = writer.send(data := noise(3 * MiB))
    assert "upload is under way" in collect(store.bucket).kept[0]
    commit()
    assert collect(store.bucket).freed == 0
    assert writer.read() == data


def test_an_upload_that_was_given_up_on_cannot_commit(store, writer, monkeypatch):
    monkeypatch.setattr(collection, "ABANDONED_SECONDS", -1)
    commit, _ = writer.send(noise(MiB))
    assert collect(store.bucket).freed >= MiB
    with pytest.raises(qsbx.StoreUnavailable, match="begin again"):
        commit()


def test_a_recipe_whose_chunks_are_gone_is_not_taken_up(store, writer):
    writer.send(data := noise(3 * MiB))
    store.bucket.delete([min(store.bucket.list("chunks"))])
    writer.write(data)
    assert writer.read() == data


def test_a_collection_that_another_overtakes_keeps_the_new_versions_chunks(
    store, writer, monkeypatch
):
    def overtaken(bucket, key):
        monkeypatch.setattr(collection, "_chunks_of", real)
        writer.write(changed)
        collect(bucket)
        return real(bucket, key)

    writer.write(data := noise(4 * MiB))
    real, changed = collection._chunks_of, data[:-1] + b"x"
    monkeypatch.setattr(collection, "_chunks_of", overtaken)
    collect(store.bucket)
    assert writer.read() == changed


def test_collections_are_safe_beside_uploads_that_reuse_what_they_doom(store, tmp_path):
    def write(number):
        (folder := tmp_path / str(number)).mkdir()
        writer, chance = Writer(store.bucket, folder, f"v{number}"), random.Random(number)
        for _ in range(40):
            writer.write(data := noise(MiB, seed=chance.randrange(6)))
            assert writer.read() == data

    def keep_collecting():
        freed = 0
        while not all(each.done() for each in writers):
            freed += collect(store.bucket).freed
        return freed

    with concurrent.futures.ThreadPoolExecutor() as pool:
        writers = [pool.submit(write, number) for number in range(3)]
        collectors = [pool.submit(keep_collecting) for _ in range(2)]
    for each in writers:
        each.result()
    assert sum(each.result() for each in collectors) > 0


async def test_a_store_whose_conditions_race_is_refused(store, tmp_path, monkeypatch):
    def look_then_write(bucket, key, data, etag):
        if ((found := bucket.get(key)) and found[1]) != etag:
            return False
        bucket.put(key, data)
        return True

    monkeypatch.setattr(Bucket, "swap", look_then_write)
    with pytest.raises(qsbx.StorageError, match="failed the test of conditional writes"):
        async with qsbx.open_host(tmp_path):
            pass
    assert store.bucket.list("") == {}


def test_a_later_layout_is_refused_by_name(store, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(packing, "LAYOUT", 2)
        joining.join(store.bucket)
    with pytest.raises(qsbx.StorageError, match="has layout 2"):
        joining.join(store.bucket)


@pytest.mark.parametrize(
    ("name", "value", "words"),
    [
        ("AWS_SECRET_ACCESS_KEY", "wrong-password", "signature"),
        ("QSBX_STORE", "s3://none", "bucket"),
    ],
)
async def test_a_wrong_setting_is_named(store, tmp_path, monkeypatch, name, value, words):
    monkeypatch.setenv(name, value)
    async with qsbx.open_host(tmp_path) as host:
        problem = (await host.store_info()).problem
    assert words in problem and os.environ["AWS_SECRET_ACCESS_KEY"] not in problem

import gzip
import hashlib
import io
import json
import os
import tarfile

import pytest

import qsbx
from qsbx._model.records import Volume
from qsbx._store import archive, files, qcow2


@pytest.fixture
def packed(tmp_path):
    (source := tmp_path / "source").mkdir()
    with open(source / "disk", "wb") as file:
        file.seek(3 << 20)
        file.write(os.urandom(5 << 20))
        file.truncate(1 << 30)
    layers = (files.seal(source / "disk", "raw"), qcow2.new_layer(source, 1 << 30))
    volume = Volume(name="data", size=1 << 30, layers=layers, created_at=1.0)
    return volume, b"".join(archive.pack("volume", volume, source))


def unpack(tmp_path, data, kind="volume"):
    (tmp_path / "archive").write_bytes(data)
    (target := tmp_path / "target").mkdir()
    return archive.unpack(kind, Volume, tmp_path / "archive", target, reserve=0)


def members_of(data):
    with tarfile.open(fileobj=io.BytesIO(data)) as tar:
        return {member.name: tar.extractfile(member).read() for member in tar}


def repack(members):
    with tarfile.open(fileobj=(data := io.BytesIO()), mode="w", format=tarfile.USTAR_FORMAT) as tar:
        for name, contents in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(contents)
            tar.addfile(member, io.BytesIO(contents))
    return gzip.compress(data.getvalue(), 1)


def test_an_archive_gives_back_the_record_and_its_sparse_files(tmp_path, packed):
    volume, data = packed
    assert unpack(tmp_path, data) == volume
    for name in volume.layers:
        assert files.digest(tmp_path / "target" / name) == files.digest(tmp_path / "source" / name)
    assert len(data) < 6 << 20
    assert files.allocated((tmp_path / "target").iterdir()) < 7 << 20


def test_changed_data_is_refused_with_its_digest(tmp_path, packed):
    volume, members = packed[0], members_of(packed[1])
    members[f"{volume.layers[0]}/{3 << 20}"] = b"other"
    with pytest.raises(qsbx.StorageError, match=files.digest_in_name(volume.layers[0])):
        unpack(tmp_path, repack(members))


@pytest.mark.parametrize("name", ["../escape/0", "/escape", "{layer}/-1", "{layer}/99999999999999"])
def test_no_member_is_written_anywhere_but_inside_a_listed_file(tmp_path, packed, name):
    members = {**members_of(packed[1]), name.format(layer=packed[0].layers[1]): b"x"}
    with pytest.raises(qsbx.StorageError, match="unexpected member"):
        unpack(tmp_path, repack(members))
    assert sorted(os.listdir(tmp_path)) == ["archive", "source", "target"]


def test_a_record_cannot_name_a_host_path(tmp_path, packed):
    members = members_of(packed[1])
    record = json.dumps({**json.loads(members["record.json"]), "layers": ["../mine"]}).encode()
    contents = {
        **json.loads(members["contents.json"]),
        "record_digest": hashlib.sha256(record).hexdigest(),
        "files": {"../mine": {"size": 1, "digest": ""}},
    }
    with pytest.raises(qsbx.StorageError, match=r"layers cannot be '\.\./mine'"):
        unpack(
            tmp_path,
            repack({"contents.json": json.dumps(contents).encode(), "record.json": record}),
        )


@pytest.mark.parametrize("keep", [0, 1, 100, 0.5, 0.999])
def test_a_truncated_archive_is_refused(tmp_path, packed, keep):
    data = packed[1]
    with pytest.raises(qsbx.StorageError, match="not an intact qsbx volume archive"):
        unpack(tmp_path, data[: keep if isinstance(keep, int) else int(len(data) * keep)])


def test_another_kind_of_archive_is_named(tmp_path, packed):
    with pytest.raises(qsbx.StorageError, match="of kind 'volume', not 'image'"):
        unpack(tmp_path, packed[1], "image")

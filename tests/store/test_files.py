import json
import os
import subprocess

import pytest

import qsbx
from qsbx._model.records import Volume
from qsbx._store import files, folders, qcow2

MiB = 1 << 20


def sparse(path, runs, size=64 * MiB):
    with open(path, "wb") as file:
        for offset, data in runs.items():
            file.seek(offset)
            file.write(data)
        file.truncate(size)
    return path


@pytest.mark.parametrize("skip_zeros", [False, True])
def test_a_copy_keeps_contents_and_holes(tmp_path, skip_zeros):
    source = sparse(tmp_path / "a", {5: b"head", 9 * MiB - 3: os.urandom(MiB), 64 * MiB - 1: b"!"})
    if skip_zeros:
        files.copy_without_zeros(source, tmp_path / "b")
    else:
        files.fill(source, sparse(tmp_path / "b", {}))
    assert (tmp_path / "b").read_bytes() == source.read_bytes()
    assert files.allocated([tmp_path / "b"]) < 4 * MiB


def test_a_digest_depends_on_contents_and_not_on_holes(tmp_path):
    with_holes = sparse(tmp_path / "a", {MiB: b"x"}, size=4 * MiB)
    (dense := tmp_path / "b").write_bytes(with_holes.read_bytes())
    others = [sparse(tmp_path / "c", {2 * MiB: b"x"}, 4 * MiB), sparse(tmp_path / "d", {MiB: b"x"})]
    assert files.digest(dense) == files.digest(with_holes)
    assert len({files.digest(path) for path in (dense, *others)}) == 3


def test_a_sealed_file_may_be_touched_but_not_changed(tmp_path):
    path = tmp_path / files.seal(sparse(tmp_path / "a", {0: b"one"}), "raw")
    expected = files.digest_in_name(path.name)
    os.utime(path)
    files.verify(path, expected)
    path.chmod(0o600)
    sparse(path, {0: b"two"})
    with pytest.raises(qsbx.StorageError, match=f"has changed.*not {expected}"):
        files.verify(path, expected)


@pytest.mark.parametrize("size", [16 * MiB, 10 << 30, 2 << 40])
def test_qemu_finds_a_new_layer_sound(tmp_path, size):
    layer = tmp_path / qcow2.new_layer(tmp_path, size)
    subprocess.run(["qemu-img", "check", "-f", "qcow2", layer], check=True, capture_output=True)
    info = json.loads(subprocess.check_output(["qemu-img", "info", "--output=json", layer]))
    assert (info["virtual-size"], info.get("backing-filename")) == (size, None)


def test_a_layer_with_an_external_data_file_is_refused(tmp_path):
    create = ["qemu-img", "create", "-q", "-f", "qcow2", "-o", "data_file=other", "layer", "1M"]
    subprocess.run(create, cwd=tmp_path, check=True)
    with pytest.raises(qsbx.StorageError, match="self-contained"):
        qcow2.check_self_contained(tmp_path / "layer")


def test_a_newer_format_is_refused_by_name(tmp_path):
    (tmp_path / folders.RECORD).write_text('{"format": 7}')
    with pytest.raises(qsbx.StorageError, match=r"record\.json has format 7.*up to format 2"):
        folders.Folder(tmp_path).read(Volume)


@pytest.mark.parametrize("text", ["", "{", "[]", '{"format": 1}', '{"format": "1"}'])
def test_a_damaged_record_is_named(tmp_path, text):
    (tmp_path / folders.RECORD).write_text(text)
    with pytest.raises(qsbx.StorageError, match=r"record\.json is damaged"):
        folders.Folder(tmp_path).read(Volume)

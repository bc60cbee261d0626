"""Exported archives, OCI images and audit logs."""

import contextlib
import gzip
import hashlib
import json
import os
import tarfile
import tempfile
from pathlib import Path

from hypothesis import strategies as st

import qsbx
from qsbx._audit import folder as audit_folder
from qsbx._audit import lines
from qsbx._images import oci
from qsbx._model import codec, imaging
from qsbx._model.audit import AuditEntry
from qsbx._model.records import Volume
from qsbx._remote import messages
from qsbx._store import archive, files, qcow2
from qsbx.cli import audit as audit_command
from tests.fuzz.harness import REFUSED, assert_harmless, attempt, fuzz
from tests.fuzz.mutations import ODD_JSON, mutated_bytes, nested, one_of, restructured
from tests.support.oci import configuration, digest, entry


@contextlib.contextmanager
def folder_with(data):
    with tempfile.TemporaryDirectory() as name:
        (Path(name) / "input").write_bytes(data)
        yield Path(name)


def tar(members, format=tarfile.USTAR_FORMAT):
    """Return an archive without the padding, which would take most of the damage."""
    parts = (entry(name, data) for name, data in members.items())
    return b"".join(i.tobuf(format) + d + bytes(-len(d) % 512) for i, d in parts) + bytes(512)


def with_checksums(data):
    """Mend the headers in a damaged archive, so that their fields are read."""
    blocks = [data[at : at + 512] for at in range(0, len(data), 512)]
    for index, block in enumerate(blocks):
        if len(block) == 512 and block[257:262] == b"ustar":
            total = sum(block[:148]) + 8 * ord(" ") + sum(block[156:])
            blocks[index] = block[:148] + b"%06o\0 " % total + block[156:]
    return b"".join(blocks)


@st.composite
def with_odd_header(draw, data):
    """Change the size or the type of a member."""
    starts = [at for at in range(0, len(data), 512) if data[at + 257 : at + 262] == b"ustar"]
    sizes = [b"\xff" * 12, b"\xff" * 10 + b"\xfc\0", b"\x80" + b"\xff" * 11, b"7" * 12, b"-1000\0"]
    changes = [*((124, size) for size in sizes), *((156, bytes([kind])) for kind in b"1235xgLKS")]
    for _ in range(draw(st.integers(1, 2))):
        offset, new = draw(one_of(changes))
        at = draw(one_of(starts)) + offset
        data = data[:at] + new + data[at + len(new) :]
    return data


def damaged_tar(data):
    return (mutated_bytes([data], [b"../", b"/", b"-"]) | with_odd_header(data)).map(with_checksums)


def exported_volume():
    with folder_with(b"data") as folder:
        layers = (files.seal(folder / "input", "raw"),)
        volume = Volume(name="data", size=1 << 24, layers=layers, created_at=1.0)
        (folder / "tar").write_bytes(b"".join(archive.pack("volume", volume, folder)))
        with tarfile.open(folder / "tar") as packed:
            return {member.name: packed.extractfile(member).read() for member in packed}


EXPORT = exported_volume()
EXPORT_HEAD = {name: json.loads(EXPORT[name]) for name in ("contents.json", "record.json")}


def export_with(head):
    """Return an archive whose record matches its digest, whatever is in them."""
    head = head if isinstance(head, dict) else {}
    record, contents = json.dumps(head.get("record.json")).encode(), head.get("contents.json")
    if isinstance(contents, dict):
        contents = contents | {"record_digest": hashlib.sha256(record).hexdigest()}
    return tar(EXPORT | {"contents.json": json.dumps(contents).encode(), "record.json": record})


def import_volume(data):
    with folder_with(data) as folder:
        (target := folder / "target").mkdir()
        arguments = ("volume", Volume, folder / "input", target, 0)
        volume = attempt(qsbx.StorageError, archive.unpack, *arguments)
        assert sorted(os.listdir(folder)) == ["input", "target"]
        if volume is not REFUSED:
            assert [path.read_bytes() for path in target.iterdir()] == [b"data"]
            messages.pack(codec.dump(volume))
            qcow2.new_layer(target, volume.size)
        return volume


@fuzz(
    150,
    st.one_of(
        damaged_tar(tar(EXPORT)).map(gzip.compress),
        restructured([EXPORT_HEAD], ODD_JSON).map(export_with).map(gzip.compress),
        mutated_bytes([gzip.compress(tar(EXPORT), mtime=0)]),
    ),
)
def test_an_archive_gives_the_exported_data_or_a_storage_error(data):
    import_volume(data)


LAYER = b"layer"
CONFIG = json.loads(configuration([LAYER], User="a", WorkingDir="/a", Env=["A=b"]))
SAVED = {
    "manifest.json": [{"Config": "config.json", "RepoTags": ["a:1"], "Layers": ["layer.tar"]}],
    "config.json": CONFIG,
    "layer.tar": "",
}
_PLATFORM = {"os": "linux", "architecture": "amd64"}
_NOTES = {"org.opencontainers.image.ref.name": "a"}
LAYOUT = {
    "index.json": {"manifests": [{"digest": "a:1", "platform": _PLATFORM, "annotations": _NOTES}]},
    "blobs/a/1": {"manifests": [{"digest": "a:2"}]},
    "blobs/a/2": {"config": {"digest": "a:3"}, "layers": [{"digest": "a:4"}]},
    "blobs/a/3": CONFIG,
    "blobs/a/4": "",
}


def as_files(documents):
    known = documents if isinstance(documents, dict) else {}
    return {n: json.dumps(d).encode() for n, d in known.items() if n in SAVED or n in LAYOUT}


def read_image(path):
    """Do all that an import does before the host has the layers."""
    with oci.open_bundle(path, "it") as bundle:
        found = bundle.read(imaging.Platform(arch="x86_64", level=3))
        for blob in found.blobs:
            with bundle.open(blob) as file:
                file.read(1 << 20)
    attempt(qsbx.InvalidOption, qsbx.parse_image_name, found.reference)
    image = found.description
    shared = {"arch": image.arch, "defaults": image.defaults, "diff_ids": image.diff_ids}
    request = imaging.AssembleImage(name="a", uploads=found.blobs, **shared)
    messages.pack(codec.dump(request))
    return image


def test_the_samples_are_valid():
    assert import_volume(gzip.compress(export_with(EXPORT_HEAD))).name == "data"
    for documents in (SAVED, LAYOUT):
        with folder_with(with_checksums(tar(as_files(documents)))) as folder:
            assert read_image(folder / "input").diff_ids == (digest(LAYER),)
    assert lines.parse(sealed(ENTRY)).seq == 1


@fuzz(120, restructured([SAVED, LAYOUT], [*ODD_JSON, "a:1", "a:" + "1" * 300, "/", "blobs"]))
def test_an_image_description_is_usable_or_an_invalid_option(documents):
    members = as_files(documents)
    with folder_with(tar(members)) as folder:
        for name, data in members.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(data)
        for path in (folder, folder / "input"):
            attempt(qsbx.InvalidOption, read_image, path)


@fuzz(
    120,
    damaged_tar(tar(as_files(SAVED) | {"é" * 80: b"21 GNU.sparse.map=a,\n"}, tarfile.PAX_FORMAT)),
)
def test_an_image_archive_is_usable_or_an_invalid_option(data):
    with folder_with(data) as folder:
        attempt(qsbx.InvalidOption, read_image, folder / "input")


ENTRY = {"v": 1, "chain": "a", "seq": 1, "at": 1.5, "type": "Requested"}
ENTRY |= {"data": {"operation": "run", "details": {"a": "b"}}}
ENTRY |= dict.fromkeys(("prev_main", "prev_guest"), lines.NO_HASH)


def sealed(fields):
    """Anyone who can write a log can also work out a line's hash."""
    body = fields if isinstance(fields, bytes) else json.dumps(fields).encode()[:-1]
    return b'%s,"hash":"%s"}\n' % (body, lines.digest(body).encode())


@fuzz(
    150,
    st.one_of(
        restructured([ENTRY], [*ODD_JSON, nested(700)]).map(sealed),
        mutated_bytes([json.dumps(ENTRY).encode()[:-1]], [b"[" * 9999, b"e999"]).map(sealed),
        mutated_bytes([sealed(ENTRY)]),
    ),
)
def test_an_audit_line_can_be_sent_shown_and_followed_or_is_a_value_error(line):
    if (found := attempt(ValueError, lines.parse, line)) is not REFUSED:
        told = {"seq": found.seq, "at": found.at, "type": found.type, "line": line.decode()}
        entry = AuditEntry(chain="a", name="", denied=lines.is_denial(found.data), **told)
        assert codec.load(AuditEntry, messages.unpack(messages.pack(codec.dump(entry)))[0]) == entry
        assert_harmless(audit_command._describe(entry))
        head = audit_folder.Head(main=audit_folder.Tip(1, found.seq + 1, found.hash))
        assert audit_folder.parse_head(head.to_bytes()) == head
        assert len(head.to_bytes()) == audit_folder.HEAD_BYTES

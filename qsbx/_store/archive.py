"""One record and its files as a single .tar.gz. All calls block.

The first member is `contents.json`: the kind, and each file's size and digest. Then come
`record.json` and the files' data, as members named `FILE/OFFSET`, so that holes take no room.
Nothing is extracted by its name in the archive.
"""

import gzip
import hashlib
import json
import shutil
import tarfile
import zlib
from collections.abc import Generator, Iterator
from pathlib import Path

import attrs

from .._model import codec
from .._model.errors import CapacityError, StorageError
from .._model.options import MAX_DISK
from .._model.records import format_of
from .._model.units import MiB, format_size
from . import files, folders, qcow2
from .folders import R, Record

_MAX_MEMBER = 4 * MiB  # Each member is held in memory.
_CONTENTS = "contents.json"


@attrs.frozen
class _File:
    size: int = attrs.field(validator=[attrs.validators.ge(0), attrs.validators.le(2 * MAX_DISK)])
    digest: str


@attrs.frozen
class _Contents:
    format: int
    kind: str
    record_digest: str
    files: dict[str, _File]


def pack(kind: str, record: Record, folder: Path) -> Generator[bytes, None, None]:
    """Yield the archive of `record`, whose files are in `folder`."""
    compressor = zlib.compressobj(level=1, wbits=31)
    for name, data in _members(kind, record, folder):
        member = tarfile.TarInfo(name)
        member.size = len(data)
        padding = bytes(-len(data) % tarfile.BLOCKSIZE)
        yield compressor.compress(member.tobuf(tarfile.USTAR_FORMAT) + data + padding)
    yield compressor.compress(bytes(2 * tarfile.BLOCKSIZE)) + compressor.flush()


def _members(kind: str, record: Record, folder: Path) -> Iterator[tuple[str, bytes]]:
    text = folders.encode(record)
    listed = {
        name: _File(
            (folder / name).stat().st_size,
            files.digest_in_name(name) or files.digest(folder / name),
        )
        for name in record.files()
    }
    contents = _Contents(format_of(record), kind, hashlib.sha256(text).hexdigest(), listed)
    yield _CONTENTS, json.dumps(codec.dump(contents), indent=1).encode()
    yield folders.RECORD, text
    for name in listed:
        start, run = 0, bytearray()
        for offset, data in files.blocks(folder / name):
            if run and (offset != start + len(run) or len(run) >= _MAX_MEMBER):
                yield f"{name}/{start}", bytes(run)
                run.clear()
            start = start if run else offset
            run += data
        if run:
            yield f"{name}/{start}", bytes(run)


def unpack(kind: str, record_type: type[R], archive: Path, folder: Path, reserve: int) -> R:
    """Check an untrusted archive, put its files in `folder`, and return its record.

    Stops with CapacityError rather than leave less than `reserve` bytes free.
    """
    try:
        with gzip.open(archive) as stream:
            members = _read_members(stream)
            contents, record = _read_head(members, kind, record_type)
            for name, listed in contents.files.items():
                files.write_new(folder / name, size=listed.size)
            for path, data in members:
                if shutil.disk_usage(folder).free < reserve:
                    raise CapacityError(f"the import would leave under {format_size(reserve)} free")
                _write_run(folder, contents, path, data)
    except (ValueError, EOFError, tarfile.TarError, zlib.error, gzip.BadGzipFile) as error:
        raise StorageError(
            f"the file is not an intact qsbx {kind} archive: {error}", hint="export it again"
        ) from None
    for name, listed in contents.files.items():
        check_file(folder / name, listed.digest, "in the archive has")
    return record


def _read_members(stream: gzip.GzipFile) -> Iterator[tuple[str, bytes]]:
    # TarFile would load extension headers of any size, and remember every member.
    while (header := stream.read(tarfile.BLOCKSIZE)) != bytes(tarfile.BLOCKSIZE):
        member = tarfile.TarInfo.frombuf(header, "utf-8", "replace")
        if member.type != tarfile.REGTYPE or not 0 <= member.size <= _MAX_MEMBER:
            raise ValueError(f"unexpected member {member.name!r}")
        yield member.name, stream.read(member.size)
        stream.read(-member.size % tarfile.BLOCKSIZE)


def _read_head(
    members: Iterator[tuple[str, bytes]], kind: str, record_type: type[R]
) -> tuple[_Contents, R]:
    head = dict(next(members, ("", b"")) for _ in range(2))
    if head.keys() != {_CONTENTS, folders.RECORD}:
        raise ValueError(f"it does not start with {_CONTENTS} and {folders.RECORD}")
    try:
        data = json.loads(head[_CONTENTS])
        folders.check_format(data["format"], "the archive")
    except (KeyError, TypeError, RecursionError):
        raise ValueError(f"{_CONTENTS} names no format") from None
    contents = codec.load(_Contents, data)
    if contents.kind != kind:
        raise StorageError(f"the archive is of kind {contents.kind!r}, not {kind!r}")
    if hashlib.sha256(head[folders.RECORD]).hexdigest() != contents.record_digest:
        raise ValueError("the record does not match its digest")
    record = folders.decode(record_type, head[folders.RECORD], "the archive's record")
    if contents.files.keys() != set(record.files()):
        raise ValueError("its files are not those that its record names")
    return contents, record


def _write_run(folder: Path, contents: _Contents, path: str, data: bytes) -> None:
    name, _, offset = path.partition("/")
    if name not in contents.files or not 0 <= int(offset) <= contents.files[name].size - len(data):
        raise ValueError(f"unexpected member {path!r}")
    files.write_into(folder / name, data, int(offset))


def check_file(path: Path, digest: str | None, has: str) -> None:
    """Seal a file from elsewhere, if it is whole and names no other. `has` words the error."""
    expected = files.digest_in_name(path.name) or digest
    if (found := files.digest(path)) != expected:
        raise StorageError(f"{path.name} {has} the digest {found}, not {expected}")
    if path.name.startswith("layer-"):
        qcow2.check_self_contained(path)
    files.mark_sealed(path)

"""Imports. The client reads the source, so the host sees no path, registry or password."""

import contextlib
import errno
import gzip
import os
import platform
import shutil
import tempfile
import zlib
from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from typing import IO

import trio

from .._images import oci, skopeo
from .._machine.builder_vm import MAX_UNPACKED
from .._machine.capacity import DISK_FLOOR
from .._model import imaging, requests
from .._model.errors import CapacityError, Error, InvalidOption
from .._model.info import ImageInfo
from .._model.names import check_name, new_id
from .._model.transport import Transport
from .._model.units import format_size
from . import local
from .local import LocalPath

_HEAD_SIZE = 4096
_GZIP = b"\x1f\x8b"


@contextlib.contextmanager
def scratch() -> Iterator[Path]:
    with local.errors(tempfile.gettempdir()):
        folder = tempfile.TemporaryDirectory(prefix="qsbx-")
    with folder as name:
        yield Path(name)


@contextlib.asynccontextmanager
async def uploaded(
    transport: Transport, file: IO[bytes], shown: object, head: bytes = b""
) -> AsyncIterator[str]:
    """Yield the id under which the host holds `head` and the rest of `file` during the block."""
    id, offset = new_id(), len(head)
    try:
        if head:
            await transport.call(requests.Upload(id=id, offset=0, data=head))
        async for data in local.pieces(file, shown):
            await transport.call(requests.Upload(id=id, offset=offset, data=data))
            offset += len(data)
        yield id
    finally:
        with trio.CancelScope(shield=True), contextlib.suppress(Error):
            await transport.call(requests.Upload(id=id, offset=0, data=None))


async def import_image(
    transport: Transport,
    source: LocalPath | IO[bytes],
    name: str | None,
    credentials: tuple[str, str] | None,
    insecure: bool,
) -> ImageInfo:
    """Import a registry's image, an export, an OCI layout or an archive, whichever `source` is."""
    if name is not None:
        check_name(name, "image")
    if isinstance(source, str) and source.startswith(skopeo.PREFIX):
        skopeo.check_reference(source)
        name = _choose_name(name, source)
        await transport.call(imaging.PlanImage(name=name, diff_ids=()))  # Before a long download.
        with scratch() as folder:
            layout = await skopeo.pull(source, folder, credentials, insecure)
            return await from_bundle(transport, layout, source, name)
    if credentials is not None or insecure:
        raise InvalidOption(f"credentials and insecure are only for {skopeo.PREFIX} references")
    if not isinstance(source, str | os.PathLike):
        return await _from_stream(transport, source, "the archive", name, None)
    if os.path.isdir(source):
        return await from_bundle(transport, Path(source), os.fspath(source), name)
    if isinstance(source, str) and "\0" not in source and not os.path.lexists(source):
        raise InvalidOption(
            f"cannot use the local path {source!r}: {os.strerror(errno.ENOENT)}",
            hint=f"an image in a registry is named like {skopeo.PREFIX}REGISTRY/NAME:TAG",
        )
    with local.open_to_read(source) as file:
        path = Path(source) if os.path.isfile(source) else None
        return await _from_stream(transport, file, os.fspath(source), name, path)


async def _from_stream(
    transport: Transport, file: IO[bytes], shown: str, name: str | None, path: Path | None
) -> ImageInfo:
    head = b""
    while len(head) < _HEAD_SIZE and (data := await local.on_thread(shown, file.read, _HEAD_SIZE)):
        head += data
    if not _is_foreign_tar(head):
        async with uploaded(transport, file, shown, head) as id:
            return await transport.call(imaging.ImportImage(upload=id, name=name))
    with scratch() as folder:
        if path is None:
            await _copy(file, path := folder / "archive", head)
        if head.startswith(_GZIP):
            try:
                with gzip.open(path) as packed:
                    await _copy(packed, path := folder / "archive.tar", b"")
            except (EOFError, zlib.error, gzip.BadGzipFile) as error:
                raise InvalidOption(f"{shown} is not an intact gzip file: {error}") from None
        return await from_bundle(transport, path, shown, name)


def _is_foreign_tar(head: bytes) -> bool:
    """Whether these are the first bytes of a tar archive that is not one of qsbx's exports."""
    if head.startswith(_GZIP):
        try:
            head = zlib.decompressobj(wbits=31).decompress(head, _HEAD_SIZE)
        except zlib.error:
            return False
    return head[257:262] == b"ustar" and not head.startswith(b"contents.json\0")


async def _copy(source: IO[bytes] | gzip.GzipFile, path: Path, head: bytes) -> None:
    """Copy to a temporary file within the host's limits, since gzip can expand without bound."""

    def step() -> int:
        data = source.read(4 << 20)
        if target.tell() + len(data) > MAX_UNPACKED:
            raise InvalidOption(f"an image's archive holds at most {format_size(MAX_UNPACKED)}")
        if shutil.disk_usage(path).free - len(data) < DISK_FLOOR:
            raise CapacityError(
                f"the archive would leave under {format_size(DISK_FLOOR)} free in "
                f"{tempfile.gettempdir()}",
                hint="set TMPDIR to a folder with more room, or give a plain archive by its path",
            )
        return target.write(data)

    with local.errors(path), open(path, "wb") as target:
        target.write(head)
        try:
            while await trio.to_thread.run_sync(step):
                pass
        except gzip.BadGzipFile as error:  # An OSError, though no fault of the path.
            raise zlib.error(error) from None


async def from_bundle(transport: Transport, path: Path, shown: str, name: str | None) -> ImageInfo:
    """Import the OCI image at `path`, sending only the layers that the host lacks."""
    async with contextlib.AsyncExitStack() as stack:
        bundle = await local.on_thread(shown, stack.enter_context, oci.open_bundle(path, shown))
        found = await local.on_thread(shown, bundle.read, platform.machine())
        name = _choose_name(name, found.reference)
        plan = await transport.call(imaging.PlanImage(name=name, diff_ids=found.diff_ids))
        uploads: list[str | None] = [None] * plan.present
        for blob in found.blobs[plan.present :]:
            with await local.on_thread(shown, bundle.open, blob) as file:
                uploads.append(await stack.enter_async_context(uploaded(transport, file, shown)))
        return await transport.call(
            imaging.AssembleImage(
                name=name,
                arch=found.arch,
                defaults=found.defaults,
                diff_ids=found.diff_ids,
                uploads=tuple(uploads),
            )
        )


def _choose_name(name: str | None, reference: str) -> str:
    if not (name := name or oci.suggest_name(reference)):
        raise InvalidOption("the image has no name", hint="give it one with name=, or --name")
    return check_name(name, "image")

"""Imports. The client reads the source, so the host sees no path, registry or password."""

import contextlib
import errno
import gzip
import os
import shutil
import tempfile
import zlib
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import IO

import trio

from .._images import oci, skopeo
from .._images.oci_config import Description
from .._machine.builder_vm import MAX_UNPACKED
from .._machine.capacity import DISK_FLOOR
from .._model import imaging, references, requests
from .._model.errors import CapacityError, Error, InvalidOption, NotFound
from .._model.info import ImageInfo
from .._model.names import new_id
from .._model.transport import Transport
from .._model.units import format_size
from . import local
from .local import LocalPath

_HEAD_SIZE = 4096
_GZIP = b"\x1f\x8b"

OpenLayer = Callable[[int], AbstractAsyncContextManager[AsyncIterable[bytes]]]


@contextlib.contextmanager
def scratch() -> Iterator[Path]:
    with local.errors(tempfile.gettempdir()):
        folder = tempfile.TemporaryDirectory(prefix="qsbx-")
    with folder as name:
        yield Path(name)


@contextlib.asynccontextmanager
async def uploaded(
    transport: Transport, pieces: AsyncIterable[bytes], head: bytes = b""
) -> AsyncIterator[str]:
    """Yield the id under which the host holds `head` and then `pieces`, during the block."""
    id, offset = new_id(), len(head)
    try:
        if head:
            await transport.call(requests.Upload(id=id, offset=0, data=head))
        async for data in pieces:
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
    name = None if name is None else references.parse_image_name(name)
    if isinstance(source, str) and source.startswith(skopeo.PREFIX):
        reference = skopeo.parse_reference(source)
        with scratch() as folder:
            pull = skopeo.Pull(reference, folder, credentials, insecure)
            return await _from_registry(transport, pull, source, name or str(reference))
    if credentials is not None or insecure:
        raise InvalidOption(f"credentials and insecure are only for {skopeo.PREFIX} references")
    if not isinstance(source, str | os.PathLike):
        return await _from_stream(transport, source, "the archive", name, None)
    if os.path.isdir(source):
        return await _from_bundle(transport, Path(source), os.fspath(source), name)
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
        if not head.startswith(_GZIP):
            raise InvalidOption(
                f"{shown} is neither a tar archive nor an export of qsbx's",
                hint="give what `docker save` or `qsbx image export` writes; it may be gzipped",
            )
        async with uploaded(transport, local.pieces(file, shown), head) as id:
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
        return await _from_bundle(transport, path, shown, name)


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


async def _from_registry(
    transport: Transport, pull: skopeo.Pull, shown: str, name: str
) -> ImageInfo:
    """Download only the layers that the host lacks, and nothing if it has the image."""
    platform = (await transport.call(imaging.PlanImage(name=name))).platform
    digest = await pull.resolve()
    with contextlib.suppress(NotFound):
        if digest in (await transport.call(imaging.InspectImage(name=digest))).digests:
            return await transport.call(imaging.TagImage(source=digest, name=name))
    diff_ids = (await pull.describe(platform)).diff_ids
    plan = await transport.call(imaging.PlanImage(name=name, diff_ids=diff_ids))
    return await _from_bundle(transport, await pull.download(plan.present), shown, name, [digest])


async def _from_bundle(
    transport: Transport, path: Path, shown: str, name: str | None, digests: Sequence[str] = ()
) -> ImageInfo:
    platform = (await transport.call(imaging.PlanImage(name=name))).platform
    with contextlib.ExitStack() as stack:
        bundle = await local.on_thread(shown, stack.enter_context, oci.open_bundle(path, shown))
        found = await local.on_thread(shown, bundle.read, platform)
        if name is None and found.reference in ("", "latest"):
            raise InvalidOption("the image has no name", hint="give it one with name=, or --name")
        name = name or references.parse_image_name(found.reference)
        plan = await transport.call(
            imaging.PlanImage(name=name, diff_ids=found.description.diff_ids)
        )
        await local.on_thread(shown, bundle.require, found.blobs[plan.present :])

        @contextlib.asynccontextmanager
        async def open_layer(index: int) -> AsyncIterator[AsyncIterable[bytes]]:
            with await local.on_thread(shown, bundle.open, found.blobs[index]) as file:
                yield local.pieces(file, shown)

        digests = [*dict.fromkeys([*digests, *found.digests])]
        return await assemble(transport, name, found.description, plan.present, open_layer, digests)


async def assemble(
    transport: Transport,
    name: str,
    image: Description,
    present: int,
    open_layer: OpenLayer,
    digests: Sequence[str] = (),
) -> ImageInfo:
    """Send all but the first `present` layers, and have the host make the image."""
    async with contextlib.AsyncExitStack() as stack:
        uploads: list[str | None] = [None] * present
        for index in range(present, len(image.diff_ids)):
            async with open_layer(index) as pieces:
                uploads.append(await stack.enter_async_context(uploaded(transport, pieces)))
        return await transport.call(
            imaging.AssembleImage(
                name=name,
                id=image.id,
                digests=tuple(digests),
                arch=image.arch,
                defaults=image.defaults,
                diff_ids=image.diff_ids,
                uploads=tuple(uploads),
            )
        )

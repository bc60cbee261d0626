"""The routes of a sandbox's files."""

from typing import Annotated

from fastapi import Query, Response

from .._model.results import FileInfo
from .._model.syncing import FileChange
from . import context
from .context import Body, Named, Paged, Upload
from .replies import (
    GIVES_BYTES,
    NO_CONTENT,
    TAKES_BYTES,
    Emit,
    Streamed,
    Write,
    gives,
    gives_lines,
    gives_page,
    lines,
    reply,
)

router = context.router("files", "/sandboxes/{sandbox}")

GuestPath = Annotated[str, Query(description="Absolute, or from the sandbox's workdir.")]
User = Annotated[
    str | None, Query(description="Whose permissions apply; by default the sandbox's.")
]
Mode = Annotated[str | None, Query(pattern="^[0-7]{3,4}$", description="In octal, such as 755.")]


class Move(Body):
    source: str
    destination: str
    user: str | None = None


def _bits(mode: str | None) -> int | None:
    return None if mode is None else int(mode, 8)


@router.get("/files", **GIVES_BYTES)
async def read_file(
    sb: Named, path: GuestPath, offset: int = 0, length: int | None = None, user: User = None
) -> Response:
    """Send a file's contents, or a range of them."""

    async def produce(write: Write) -> None:
        async with sb.files.read_stream(path, offset=offset, length=length, user=user) as stream:
            async for data in stream:
                await write(bytes(data))

    return Streamed(produce)


@router.put("/files", **NO_CONTENT, **TAKES_BYTES)
async def write_file(
    sb: Named, path: GuestPath, body: Upload, mode: Mode = None, user: User = None
) -> None:
    """Write the body to a file, making its parents. If this fails, the file is as it was."""
    await sb.files.write(path, body, mode=_bits(mode), user=user)


@router.delete("/files", **NO_CONTENT)
async def remove_file(
    sb: Named, path: GuestPath, recursive: bool = False, user: User = None
) -> None:
    """Remove a file, a link or an empty folder, or with `recursive` a whole tree."""
    await sb.files.remove(path, recursive=recursive, user=user)


@router.get("/files/stat", **gives(FileInfo))
async def stat_file(
    sb: Named, path: GuestPath, follow_symlinks: bool = True, user: User = None
) -> Response:
    """Describe a file."""
    return reply(await sb.files.stat(path, follow_symlinks=follow_symlinks, user=user))


@router.get("/files/list", **gives_page(FileInfo))
async def list_folder(
    sb: Named, paging: Paged, path: GuestPath = ".", user: User = None
) -> Response:
    """List a folder by name."""
    return paging.page(await sb.files.list(path, user=user), lambda entry: entry.name)


@router.post("/files/mkdir", **NO_CONTENT)
async def make_folder(sb: Named, path: GuestPath, mode: Mode = None, user: User = None) -> None:
    """Make a folder, as `mkdir -p` does."""
    await sb.files.mkdir(path, mode=_bits(mode), user=user)


@router.post("/files/move", **NO_CONTENT)
async def move_file(sb: Named, body: Move) -> None:
    """Rename a file or a tree, replacing a file that is there."""
    await sb.files.move(body.source, body.destination, user=body.user)


@router.get("/files/watch", **gives_lines(FileChange))
async def watch_folder(
    sb: Named, path: GuestPath = ".", recursive: bool = True, user: User = None
) -> Response:
    """Follow the changes in a folder, from the reply's head on."""

    async def produce(emit: Emit) -> None:
        async with sb.files.watch(path, recursive=recursive, user=user) as changes:
            await emit(None)
            async for change in changes:
                await emit(change)

    return lines(produce)

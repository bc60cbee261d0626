"""E2B's routes for files."""

import errno
import os
import posixpath
from typing import Any

import trio
from fastapi import APIRouter, Request, Response
from pydantic import Field
from python_multipart.multipart import parse_options_header

from ..._model.results import FileInfo
from ..context import Upload
from ..replies import Streamed, Write, reply
from .guest import Guest, OwnGuest, valid_text
from .uploads import Form, Gunzipped
from .wire import Message, Refused, unsupported

MAX_ENTRIES = 100_000
SERVICE = "/filesystem.Filesystem"
_METADATA = "x-metadata-"

router = APIRouter()


class Place(Message):
    path: str = ""


class Listing(Place):
    depth: int = Field(1, ge=0)


class Move(Message):
    source: str
    destination: str


@router.get("/health", status_code=204)
async def health(guest: OwnGuest) -> Response:
    return Response(status_code=204)


@router.get("/files")
async def read(guest: OwnGuest, path: str = "") -> Response:
    async def produce(write: Write) -> None:
        async with guest.sb.files.read_stream(await guest.path(path), user=guest.user) as stream:
            async for data in stream:
                await write(bytes(data))

    return Streamed(produce)


@router.post("/files")
async def write(request: Request, guest: OwnGuest, body: Upload, path: str = "") -> Response:
    written: list[dict[str, Any]] = []
    named = (each for each in request.headers.items() if each[0].startswith(_METADATA))
    metadata = {name.removeprefix(_METADATA): value for name, value in named}

    async def store(given: str, data: Upload) -> None:
        if not given or len(written) >= MAX_ENTRIES:
            raise Refused(400, f"a request takes up to {MAX_ENTRIES} files, each with a path")
        await guest.sb.files.write(full := await guest.path(given), data, user=guest.user)
        await guest.set_metadata(full, metadata)
        name = posixpath.basename(shown := valid_text(full))
        written.append({"name": name, "path": shown, "type": "file", "metadata": metadata})

    if (encoding := request.headers.get("content-encoding", "identity")) == "gzip":
        body = Gunzipped(body)
    elif encoding != "identity":
        raise unsupported(f"the encoding {encoding[:200]!r}")
    kind, details = parse_options_header(request.headers.get("content-type"))
    if kind == b"multipart/form-data":
        form = Form(body, details.get(b"boundary", b""))
        while (name := await form.next_file()) is not None:
            await store(path or name, form)
    else:
        await store(path, body)
    return reply(written)


@router.post(f"{SERVICE}/Stat")
async def stat(guest: OwnGuest, body: Place) -> Response:
    try:
        return reply({"entry": await guest.stat(await guest.path(body.path))})
    except NotADirectoryError as error:
        raise Refused(404, str(error)) from None


@router.post(f"{SERVICE}/MakeDir")
async def make_folder(guest: OwnGuest, body: Place) -> Response:
    path = await guest.path(body.path)
    try:
        await guest.sb.files.mkdir(path, exist_ok=False, user=guest.user)
    except FileExistsError:
        if (await guest.sb.files.stat(path, user=guest.user)).is_dir:
            raise
        raise NotADirectoryError(errno.ENOTDIR, os.strerror(errno.ENOTDIR), path) from None
    return reply({"entry": await guest.stat(path)})


@router.post(f"{SERVICE}/Move")
async def move(guest: OwnGuest, body: Move) -> Response:
    source, destination = await guest.path(body.source), await guest.path(body.destination)
    await guest.sb.files.stat(source, follow_symlinks=False, user=guest.user)
    await guest.sb.files.mkdir(posixpath.dirname(destination), user=guest.user)
    await guest.sb.files.move(source, destination, user=guest.user)
    return reply({"entry": await guest.stat(destination)})


@router.post(f"{SERVICE}/Remove")
async def remove(guest: OwnGuest, body: Place) -> Response:
    if not body.path:
        raise Refused(400, "the path is empty")
    path = await guest.path(body.path)
    await guest.sb.files.remove(path, recursive=True, missing_ok=True, user=guest.user)
    return reply({})


async def _walk(guest: Guest, top: str, depth: int) -> list[dict[str, Any]]:
    async def children(folder: str, level: int) -> list[tuple[str, FileInfo, int]]:
        found = await guest.sb.files.list(folder, user=guest.user)
        return [(posixpath.join(folder, each.name), each, level) for each in reversed(found)]

    entries, waiting = [], await children(top, 1)
    while waiting:
        await trio.lowlevel.checkpoint()
        path, found, level = waiting.pop()
        entries.append(await guest.entry(path, found))
        if found.is_dir and level < depth:
            waiting += await children(path, level + 1)
        if len(entries) + len(waiting) > MAX_ENTRIES:
            raise Refused(413, f"the listing has more than {MAX_ENTRIES} entries")
    return entries


@router.post(f"{SERVICE}/ListDir")
async def list_folder(guest: OwnGuest, body: Listing) -> Response:
    return reply({"entries": await _walk(guest, await guest.path(body.path), body.depth)})

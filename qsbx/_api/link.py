"""What every handle on one sandbox shares."""

import contextlib
import copy
import os
from typing import TypedDict

import trio

from .._model.checks import check_range
from .._model.errors import Error, InvalidOption
from .._model.guest import GuestRequest, Release
from .._model.names import new_id
from .._model.transport import Done, R, Request, Transport

_CHUNKS_IN_FLIGHT = 8  # Of all transfers together, so that a keystroke never queues behind more.


class FileKey(TypedDict):
    """The fields by which a request names a file, and the user whose permissions apply."""

    sandbox: str
    path: bytes
    user: str | None


class ProcessKey(TypedDict):
    """The fields by which a request names a process."""

    sandbox: str
    epoch: str | None
    id: str


class Link:
    """A transport, and the id of the sandbox that requests through it are for."""

    def __init__(self, transport: Transport, sandbox: str) -> None:
        self.transport = transport
        self.sandbox = sandbox
        self.call = transport.call
        self.chunk_slots = trio.Semaphore(_CHUNKS_IN_FLIGHT)

    def within(self, epoch: str) -> "Link":
        """Return a link whose calls raise StaleHandle once the guest is restored or rebooted."""

        async def call(request: Request[R]) -> R:
            return await self.call(request.but(epoch=epoch))

        link = copy.copy(self)
        link.call = call
        return link

    def new_resource_id(self) -> str:
        """Return an id for something held open in the guest, which goes when this client does."""
        return f"{self.transport.client}-{new_id()}"

    def file(self, path: bytes, user: str | None) -> FileKey:
        return FileKey(sandbox=self.sandbox, path=path, user=user)

    async def post(self, request: GuestRequest[Done]) -> None:
        """Send a clean-up request without waiting for the guest, and ignore a failure to send."""
        with trio.CancelScope(shield=True), contextlib.suppress(Error):
            await self.call(request)

    async def release(self, id: str) -> None:
        await self.post(Release(sandbox=self.sandbox, prefix=id))


def guest_bytes(value: object, what: str) -> bytes:
    """Return a path or argument as the guest will see it."""
    data = os.fspath(value) if isinstance(value, os.PathLike) else value
    if isinstance(data, str):
        with contextlib.suppress(UnicodeError):
            data = data.encode(errors="surrogateescape")
    if not isinstance(data, bytes):
        raise InvalidOption(f"{what} must be text, bytes or a path, not {value!r}")
    if b"\0" in data:
        raise InvalidOption(f"{what} cannot contain a NUL byte")
    return data


def require_range(option: str, value: object, low: int, high: int) -> None:
    """Like `check_range`, for a number that cannot be left out."""
    if value is None:
        raise InvalidOption(f"{option} cannot be None")
    check_range(option, value, low, high)


def guest_text(data: bytes) -> str:
    return data.decode(errors="surrogateescape")

"""Sending a local file to the host, for a request that follows."""

import contextlib
from collections.abc import AsyncIterator
from typing import IO

import trio

from .._model import requests
from .._model.errors import Error
from .._model.names import new_id
from .._model.transport import Transport
from . import local


@contextlib.asynccontextmanager
async def uploaded(
    transport: Transport, file: IO[bytes], shown: object, head: bytes = b""
) -> AsyncIterator[str]:
    """Yield the id under which the host holds `head` and the rest of `file` during the block."""
    id, offset = new_id(), len(head)
    try:
        if head:
            await transport.call(requests.Upload(id=id, offset=0, data=head))
        async for data in local.Reader(file, shown):
            await transport.call(requests.Upload(id=id, offset=offset, data=data))
            offset += len(data)
        yield id
    finally:
        with trio.CancelScope(shield=True), contextlib.suppress(Error):
            await transport.call(requests.Upload(id=id, offset=0, data=None))

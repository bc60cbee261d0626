"""Opening the host for an adapter that is given none."""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager
from pathlib import Path

import qsbx.aio


def from_environment() -> AbstractAsyncContextManager[qsbx.aio.Host]:
    """Choose between a server and the home by the same variables as the command line."""
    url, token, ca_certs, proxy = (
        os.environ.get(f"QSBX_{name}", "").strip() or None
        for name in ("HOST", "TOKEN", "CA_CERTS", "PROXY")
    )
    if url is None:
        return qsbx.aio.open_host(proxy=proxy)
    return qsbx.aio.connect(url, token, ca_certs=Path(ca_certs) if ca_certs else None)


class Shared:
    """One host for all who want it at the same time."""

    def __init__(self) -> None:
        self._borrowers = 0
        self._lock = asyncio.Lock()
        self._stack = contextlib.AsyncExitStack()
        self._host: qsbx.aio.Host | None = None

    @contextlib.asynccontextmanager
    async def lend(self) -> AsyncIterator[qsbx.aio.Host]:
        self._borrowers += 1
        try:
            async with self._lock:
                self._host = self._host or await self._stack.enter_async_context(from_environment())
            yield self._host
        finally:
            self._borrowers -= 1
            if not self._borrowers:
                self._host, self._lock = None, asyncio.Lock()  # The next may have another loop.
                await self._stack.pop_all().aclose()

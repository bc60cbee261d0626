"""Accepting connections for an ASGI app, within limits. Hypercorn speaks HTTP on each."""

import contextlib
import functools
import logging
import ssl
from collections.abc import AsyncIterator
from typing import Any, cast

import trio
from hypercorn.app_wrappers import ASGIWrapper
from hypercorn.config import Config
from hypercorn.trio.tcp_server import TCPServer
from hypercorn.trio.worker_context import WorkerContext
from starlette.types import ASGIApp

from .. import _http, _tasks

MAX_CONNECTIONS = 4096  # More wait in the listener's queue.
HEAD_SECONDS = 75  # For a request's head, and so also between requests.
STALL_SECONDS = 300  # For a client to take more of a reply, or to send more of a body.


class _Stream:
    """Hypercorn shields its writes, so the deadline for a client that does not read is here."""

    def __init__(self, accepted: trio.SocketStream, tls: ssl.SSLContext | None) -> None:
        self.socket = accepted.socket
        self._stream: trio.abc.Stream = accepted
        if tls is not None:
            self._stream = trio.SSLStream(accepted, tls, server_side=True, https_compatible=True)
        self.receive_some, self.aclose = self._stream.receive_some, self._stream.aclose

    async def send_all(self, data: bytes) -> None:
        with trio.move_on_after(STALL_SECONDS):
            return await self._stream.send_all(data)
        self.socket.close()
        raise trio.BrokenResourceError


def _config() -> Config:
    config = Config()
    config.keep_alive_timeout, config.h11_max_incomplete_size = HEAD_SECONDS, _http.MAX_HEAD
    config.include_server_header, config.errorlog = False, logging.getLogger("qsbx")
    config.keep_alive_max_requests, config.max_app_queue_size = 1 << 62, 16
    config.h2_max_concurrent_streams = 16
    return config


async def _handle(
    app: ASGIApp, config: Config, tls: ssl.SSLContext | None, accepted: trio.SocketStream
) -> None:
    async def close_when_cancelled() -> None:
        try:
            await trio.sleep_forever()
        finally:
            accepted.socket.close()

    async with trio.open_nursery() as nursery:
        nursery.start_soon(close_when_cancelled)
        state, stream = {"hang_up": nursery.cancel_scope.cancel}, _Stream(accepted, tls)
        wrapped, context = ASGIWrapper(cast(Any, app)), WorkerContext(None)
        await TCPServer(wrapped, config, context, state, cast(Any, stream)).run()
        nursery.cancel_scope.cancel()


@contextlib.asynccontextmanager
async def serving(
    app: ASGIApp, listener: trio.SocketListener, tls: ssl.SSLContext | None, spawn: _tasks.Spawn
) -> AsyncIterator[None]:
    """Serve during the block, in a task of `spawn`'s. At its end, disconnect all clients."""
    handle = functools.partial(_handle, app, _config(), tls)
    accept = functools.partial(_tasks.accept_forever, listener, handle, MAX_CONNECTIONS)
    async with _tasks.running(spawn, accept):
        yield

"""Ways into a sandbox: connections to its ports, and forwards from this machine's."""

import contextlib
import errno
import functools
import logging
import os
import socket
from collections.abc import AsyncIterator

import trio

from .. import _tasks
from .._model import requests
from .._model.errors import AlreadyExists, Error, InvalidOption
from .._net import peers, relay, stream
from .._net.stream import Connection
from . import local
from .link import Link, require_range

_MAX_FORWARDED = 256  # Open through one forward. More wait in the listener's queue.
_LOOPBACK = "127.0.0.1"

_log = logging.getLogger("qsbx")


async def open_connection(link: Link, port: int) -> Connection:
    require_range("port", port, 1, 65535)
    return await stream.connect(link.call, link.sandbox, link.new_resource_id(), port)


@contextlib.asynccontextmanager
async def forward(
    link: Link, port: int, local_port: int, any_user: bool
) -> AsyncIterator[tuple[str, int]]:
    require_range("port", port, 1, 65535)
    require_range("local_port", local_port, 0, 65535)
    if not isinstance(any_user, bool):
        raise InvalidOption("any_user must be True or False")
    await link.call(requests.Info(sandbox=link.sandbox))  # It may be gone.
    try:
        plain = socket.create_server((_LOOPBACK, local_port), backlog=socket.SOMAXCONN)
    except OSError as error:
        kind = AlreadyExists if error.errno == errno.EADDRINUSE else InvalidOption
        message = f"cannot listen on port {local_port}: {os.strerror(error.errno or 0)}"
        raise kind(message, hint="with local_port=0, a free one is chosen") from None
    with trio.socket.from_stdlib_socket(plain) as sock:
        if not any_user:
            _require_known_users(sock.getsockname())
        async with _tasks.open_nursery() as nursery:
            listener = trio.SocketListener(sock)
            handle = functools.partial(_forward_connection, link, port, any_user)
            nursery.start_soon(_tasks.accept_forever, listener, handle, _MAX_FORWARDED)
            yield sock.getsockname()
            nursery.cancel_scope.cancel()


def _require_known_users(listening: peers.Address) -> None:
    local.require_linux("telling which user connects to a port", "admit all with any_user=True")
    try:
        peers.owner(listening, ("0.0.0.0", 0))
    except OSError as error:
        raise InvalidOption(
            f"this kernel does not tell which user connects to a port: {error}",
            hint="sudo modprobe tcp_diag; or admit all with any_user=True, or --any-user",
        ) from None


def _admits(client: trio.SocketStream, port: int) -> bool:
    """Whether the client is this user's, or root's, who could use the sandbox anyway."""
    try:
        uid = peers.owner(client.socket.getpeername(), client.socket.getsockname())
    except OSError:
        # It has closed, and so can read nothing. To refuse it could lose this user's own data.
        return True
    if uid not in (0, os.geteuid()):
        _log.warning("port %d refuses a connection: it is from uid %d; see any_user", port, uid)
    return uid in (0, os.geteuid())


async def _forward_connection(
    link: Link, port: int, any_user: bool, client: trio.SocketStream
) -> None:
    server = None
    try:
        if not (any_user or _admits(client, port)):
            return
        server = await open_connection(link, port)
        await relay.relay(client, server)
        await server.aclose()
        await client.aclose()
    except (Error, trio.BrokenResourceError) as error:
        _log.info("a connection forwarded to port %d was reset: %s", port, error)
    finally:
        await relay.abort(client)
        if server is not None:
            await server.abort()

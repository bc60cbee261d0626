"""Accepting connections: who is calling, and which session or page they get."""

import contextlib
import functools
import logging
import math
import re
import socket
import ssl
import struct
from collections.abc import AsyncIterator, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any, Protocol

import attrs
import h11
import trio
import trio_websocket

from .. import _http, _tasks
from .._model.errors import CapacityError, Error, NotFound, PermissionDenied, ProtocolError
from .._model.transport import Transport
from . import messages, tunnel, wire
from .session import Session

MAX_CONNECTIONS = 4096  # For each listener. More wait in its queue.
MAX_SESSIONS = 1024  # For each token or user, with those that are waiting for a reconnect.
_RECHECK_SECONDS = 0.5
_CLIENT_ID = re.compile(r"[0-9a-f]{16,32}")

_log = logging.getLogger("qsbx")


@attrs.frozen
class Caller:
    """`uid` is known only over a Unix socket. `origin` says where it is, for the audit log."""

    token: str | None = attrs.field(repr=False)
    uid: int | None
    origin: str


class Credentials(Protocol):
    """What one caller may do. Only the holder of the same `key` can resume its sessions."""

    @property
    def key(self) -> str: ...

    def check(self) -> None:
        """Raise PermissionDenied if it has expired or been revoked."""

    def open(self, client: str, name: str | None) -> AbstractAsyncContextManager[Transport]:
        """Yield the transport for one client, and clean up after the client on exit."""

    def tunnel(self, move: str, name: str) -> trio.abc.Stream:
        """Return a stream to the QEMU that a guest is migrating to."""


class Authenticator(Protocol):
    def admit(self, caller: Caller) -> Credentials:
        """Raise PermissionDenied for an unknown caller."""

    async def page(self, path: str, caller: Caller) -> str:
        """Return a page's text, or raise Refusal or PermissionDenied."""


@attrs.define
class _Slot:
    """A client's place at the server, which lasts from one connection to the next.

    Cancelling `scope` ends it. `ready` is set once `session` has started or has failed to, and
    `ended` once the server has cleaned up after it.
    """

    scope: trio.CancelScope = attrs.Factory(trio.CancelScope)
    ready: trio.Event = attrs.Factory(trio.Event)
    ended: trio.Event = attrs.Factory(trio.Event)
    session: Session | None = None
    connections: int = 0


class Server:
    """A session ends `grace` seconds after its last connection, unless another comes."""

    def __init__(self, authenticator: Authenticator, grace: float) -> None:
        self._authenticator = authenticator
        self._grace = grace
        self._slots: dict[str, dict[str, _Slot]] = {}

    @property
    def clients(self) -> int:
        return sum(map(len, self._slots.values()))

    @contextlib.asynccontextmanager
    async def serving(
        self,
        listeners: Sequence[tuple[trio.SocketListener, ssl.SSLContext | None]],
        spawn: _tasks.Spawn,
    ) -> AsyncIterator[None]:
        """Serve during the block, in a task of `spawn`'s. At its end, disconnect all clients."""

        async def serve() -> None:
            async with trio.open_nursery() as nursery:
                for listener, tls in listeners:
                    handle = functools.partial(self._handle, nursery, tls)
                    nursery.start_soon(_tasks.accept_forever, listener, handle, MAX_CONNECTIONS)

        async with _tasks.running(spawn, serve):
            yield

    async def _handle(
        self, sessions: trio.Nursery, tls: ssl.SSLContext | None, accepted: trio.SocketStream
    ) -> None:
        stream: trio.abc.Stream = accepted
        if tls is not None:
            stream = trio.SSLStream(accepted, tls, server_side=True, https_compatible=True)
        method = b"GET"
        try:
            with trio.fail_after(messages.HANDSHAKE_SECONDS):
                request, head = await _read_head(stream)
                caller, method = _identify(accepted.socket, request), request.method
                if _http.values(request.headers, b"origin"):
                    raise _http.Refusal(403, "web pages may not call a qsbx server")
                if not _http.values(request.headers, b"upgrade"):
                    path = request.target.decode().partition("?")[0]
                    text = await self._authenticator.page(path, caller)
                    return await _http.answer(stream, 200, text, method=method)
                credentials = self._authenticator.admit(caller)
                target = _tunnel_for(request, credentials)
        except PermissionDenied as denied:
            challenge = [(b"WWW-Authenticate", b"Bearer")]
            return await _http.answer(stream, 401, denied.message, challenge, method=method)
        except _http.Refusal as refusal:
            return await _http.answer(stream, refusal.status, refusal.text, method=method)
        if target is not None:
            async with target:
                return await tunnel.accept_tunnel(stream, target)
        try:
            await self._serve_websocket(
                sessions, wire.Wire(stream, head), credentials, caller.uid is None
            )
        except* wire.BROKEN:
            pass  # The client has left, or will connect again.

    async def _serve_websocket(
        self, sessions: trio.Nursery, stream: wire.Wire, credentials: Credentials, over_tcp: bool
    ) -> None:
        async with trio.open_nursery() as nursery:
            with trio.fail_after(messages.HANDSHAKE_SECONDS):
                opening = await trio_websocket.wrap_server_stream(
                    nursery, stream, **messages.SOCKET_OPTIONS
                )
                connection = await opening.accept()
                stream.opened = True
                hello = await connection.get_message()
            if over_tcp:  # Over a Unix socket a dead client is noticed, and a stopped one is kept.
                nursery.start_soon(stream.keep_alive, connection)
            try:
                await self._attach(sessions, connection, credentials, messages.unpack(hello))
            except* Error as group:
                error = _tasks.first_error(group)
                with trio.move_on_after(messages.HANDSHAKE_SECONDS):
                    last = messages.pack(messages.ERROR, None, messages.dump_error(error))
                    await connection.send_message(last)
                    await connection.aclose()
            nursery.cancel_scope.cancel()

    async def _attach(
        self,
        sessions: trio.Nursery,
        connection: trio_websocket.WebSocketConnection,
        credentials: Credentials,
        hello: Any,
    ) -> None:
        client, waiting, name, takes_warnings = _read_hello(hello)
        slot = await self._find_or_start(sessions, credentials, client, name)
        slot.connections += 1
        slot.scope.deadline = math.inf
        try:
            await slot.ready.wait()
            if slot.session is not None and await slot.session.attach(
                connection, waiting, takes_warnings=takes_warnings
            ):
                slot.scope.cancel()
                await slot.ended.wait()
        finally:
            slot.connections -= 1
            if not slot.connections:
                slot.scope.relative_deadline = self._grace

    async def _find_or_start(
        self, sessions: trio.Nursery, credentials: Credentials, client: str, name: str | None
    ) -> _Slot:
        while (slot := self._slots.get(credentials.key, {}).get(client)) is not None:
            if not slot.scope.cancel_called:
                return slot
            await slot.ended.wait()
        slots = self._slots.setdefault(credentials.key, {})
        if len(slots) >= MAX_SESSIONS:
            raise CapacityError(f"a token or user can have {MAX_SESSIONS} clients at once")
        slots[client] = slot = _Slot()
        sessions.start_soon(self._run_client, slot, credentials, client, name)
        return slot

    async def _run_client(
        self, slot: _Slot, credentials: Credentials, client: str, name: str | None
    ) -> None:
        try:
            async with credentials.open(client, name) as transport:
                with slot.scope:
                    await _run_session(slot, transport, credentials)
        except Exception:
            _log.exception("clearing up after a client failed")
        finally:
            slot.scope.cancel()
            del self._slots[credentials.key][client]
            if not self._slots[credentials.key]:
                del self._slots[credentials.key]
            slot.ready.set()
            slot.ended.set()


async def _run_session(slot: _Slot, transport: Transport, credentials: Credentials) -> None:
    async with trio.open_nursery() as nursery:
        slot.session = session = Session(transport, nursery)
        slot.ready.set()
        try:
            with contextlib.suppress(PermissionDenied):
                while True:
                    await trio.sleep(_RECHECK_SECONDS)
                    credentials.check()
        finally:
            slot.scope.cancel()
            slot.session = None
            session.detach()


async def _read_head(stream: trio.abc.Stream) -> tuple[h11.Request, bytes]:
    """Return a request, and all the bytes that were read for it."""
    parser, head = h11.Connection(h11.SERVER, _http.MAX_HEAD), b""
    try:
        while (event := parser.next_event()) is h11.NEED_DATA:
            parser.receive_data(data := bytes(await stream.receive_some()))
            head += data
    except h11.RemoteProtocolError:
        raise _http.Refusal(400, "that is not an HTTP request") from None
    if not isinstance(event, h11.Request):
        raise trio.BrokenResourceError
    if event.method not in (b"GET", b"HEAD"):
        raise _http.Refusal(405, "only GET is served here")
    return event, head


def _tunnel_for(request: h11.Request, credentials: Credentials) -> trio.abc.Stream | None:
    if _http.values(request.headers, b"upgrade") != [tunnel.PROTOCOL]:
        return None
    match request.target.decode().split("/"):
        case ["", "tunnel", move, name]:
            with contextlib.suppress(NotFound, OSError):
                return credentials.tunnel(move, name)
    raise _http.Refusal(404, "there is no such tunnel")


def _identify(sock: trio.socket.SocketType, request: h11.Request) -> Caller:
    token = _http.bearer(request.headers)
    if sock.family == socket.AF_UNIX:
        peer = sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        pid, uid, _ = struct.unpack("iII", peer)
        return Caller(token, uid, f"uid {uid}, pid {pid}")
    try:
        return Caller(token, None, sock.getpeername()[0])
    except OSError:
        raise trio.BrokenResourceError from None


def _read_hello(message: Any) -> tuple[str, set[int], str | None, bool]:
    match message:
        case [messages.HELLO, int(version), {"client": str(client)} as body] if version >= 1:
            waiting, name = body.get("waiting", []), body.get("name")
            if (
                _CLIENT_ID.fullmatch(client)
                and isinstance(name, str | None)
                and isinstance(waiting, list)
                and all(type(number) is int for number in waiting)
            ):
                return client, set(waiting), name, body.get("warnings") is True
    raise ProtocolError("the first message is not a hello with a client's id of 16 hex digits")

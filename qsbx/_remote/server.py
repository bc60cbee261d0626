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
MAX_SESSIONS = 1024  # For each token or user, with those in their time of grace.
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
        """Yield a client's way to the host, and clear up after the client on exit."""

    def tunnel(self, move: str, name: str) -> trio.abc.Stream:
        """Return a stream to the QEMU that a guest is migrating to."""


class Authenticator(Protocol):
    def admit(self, caller: Caller) -> Credentials:
        """Raise PermissionDenied for a stranger."""

    async def page(self, path: str, caller: Caller) -> str:
        """Return a page's text, or raise Refusal or PermissionDenied."""


@attrs.define
class _Visit:
    """A session. It is over when `scope` is cancelled, and cleared up when `ended` is set."""

    scope: trio.CancelScope = attrs.Factory(trio.CancelScope)
    ready: trio.Event = attrs.Factory(trio.Event)
    ended: trio.Event = attrs.Factory(trio.Event)
    session: Session | None = None
    connections: int = 0


class Server:
    """A session ends `grace` seconds after its last connection, unless another comes."""

    def __init__(self, reception: Authenticator, grace: float) -> None:
        self._reception = reception
        self._grace = grace
        self._visits: dict[str, dict[str, _Visit]] = {}

    @property
    def clients(self) -> int:
        return sum(map(len, self._visits.values()))

    @contextlib.asynccontextmanager
    async def serving(
        self,
        listeners: Sequence[tuple[trio.SocketListener, ssl.SSLContext | None]],
        spawn: _tasks.Spawn,
    ) -> AsyncIterator[None]:
        """Serve during the block. At its end clients are cut off, and so hear of no failure."""
        scope, stopped = trio.CancelScope(), trio.Event()

        async def serve() -> None:
            try:
                with scope:
                    async with trio.open_nursery() as nursery:
                        for listener, tls in listeners:
                            handle = functools.partial(self._handle, nursery, tls)
                            nursery.start_soon(
                                _tasks.accept_forever, listener, handle, MAX_CONNECTIONS
                            )
            finally:
                stopped.set()

        spawn(serve)
        try:
            yield
        finally:
            scope.cancel()
            with trio.CancelScope(shield=True):
                await stopped.wait()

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
                    text = await self._reception.page(path, caller)
                    return await _http.answer(stream, 200, text, method=method)
                admitted = self._reception.admit(caller)
                target = _tunnel_for(request, admitted)
        except PermissionDenied as denied:
            challenge = [(b"WWW-Authenticate", b"Bearer")]
            return await _http.answer(stream, 401, denied.message, challenge, method=method)
        except _http.Refusal as refusal:
            return await _http.answer(stream, refusal.status, refusal.text, method=method)
        if target is not None:
            async with target:
                return await tunnel.accept_tunnel(stream, target)
        try:
            await self._converse(sessions, wire.Wire(stream, head), admitted, caller.uid is None)
        except* wire.BROKEN:
            pass  # The client has left, or will connect again.

    async def _converse(
        self, sessions: trio.Nursery, stream: wire.Wire, admitted: Credentials, over_tcp: bool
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
                await self._attend(sessions, connection, admitted, messages.unpack(hello))
            except* Error as group:
                error = _tasks.first_error(group)
                with trio.move_on_after(messages.HANDSHAKE_SECONDS):
                    last = messages.pack(messages.ERROR, None, messages.dump_error(error))
                    await connection.send_message(last)
                    await connection.aclose()
            nursery.cancel_scope.cancel()

    async def _attend(
        self,
        sessions: trio.Nursery,
        connection: trio_websocket.WebSocketConnection,
        admitted: Credentials,
        hello: Any,
    ) -> None:
        client, waiting, name, takes_warnings = _read_hello(hello)
        visit = await self._visit(sessions, admitted, client, name)
        visit.connections += 1
        visit.scope.deadline = math.inf
        try:
            await visit.ready.wait()
            if visit.session is not None and await visit.session.attach(
                connection, waiting, takes_warnings=takes_warnings
            ):
                visit.scope.cancel()
                await visit.ended.wait()
        finally:
            visit.connections -= 1
            if not visit.connections:
                visit.scope.relative_deadline = self._grace

    async def _visit(
        self, sessions: trio.Nursery, admitted: Credentials, client: str, name: str | None
    ) -> _Visit:
        while (visit := self._visits.get(admitted.key, {}).get(client)) is not None:
            if not visit.scope.cancel_called:
                return visit
            await visit.ended.wait()
        visits = self._visits.setdefault(admitted.key, {})
        if len(visits) >= MAX_SESSIONS:
            raise CapacityError(f"a token or user can have {MAX_SESSIONS} clients at once")
        visits[client] = visit = _Visit()
        sessions.start_soon(self._host, visit, admitted, client, name)
        return visit

    async def _host(
        self, visit: _Visit, admitted: Credentials, client: str, name: str | None
    ) -> None:
        try:
            async with admitted.open(client, name) as transport:
                with visit.scope:
                    await _run_session(visit, transport, admitted)
        except Exception:
            _log.exception("clearing up after a client failed")
        finally:
            visit.scope.cancel()
            del self._visits[admitted.key][client]
            if not self._visits[admitted.key]:
                del self._visits[admitted.key]
            visit.ready.set()
            visit.ended.set()


async def _run_session(visit: _Visit, transport: Transport, admitted: Credentials) -> None:
    async with trio.open_nursery() as nursery:
        visit.session = session = Session(transport, nursery)
        visit.ready.set()
        try:
            with contextlib.suppress(PermissionDenied):
                while True:
                    await trio.sleep(_RECHECK_SECONDS)
                    admitted.check()
        finally:
            visit.scope.cancel()
            visit.session = None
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


def _tunnel_for(request: h11.Request, admitted: Credentials) -> trio.abc.Stream | None:
    if _http.values(request.headers, b"upgrade") != [tunnel.PROTOCOL]:
        return None
    match request.target.decode().split("/"):
        case ["", "tunnel", move, name]:
            with contextlib.suppress(NotFound, OSError):
                return admitted.tunnel(move, name)
    raise _http.Refusal(404, "there is no such tunnel")


def _identify(sock: trio.socket.SocketType, request: h11.Request) -> Caller:
    token = _http.bearer(request.headers)
    if sock.family == socket.AF_UNIX:
        credentials = sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        pid, uid, _ = struct.unpack("iII", credentials)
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

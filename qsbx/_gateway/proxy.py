"""Proxying one client's HTTP/1.1 requests to a guest, each over a connection of its own."""

from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from typing import Any, Protocol

import h11
import trio

from qsbx_agent.wire import CHUNK, SOCKET_CHUNK

from .. import _http, _tasks
from .._http import Headers, Refusal
from .._model.errors import ConnectionRefused, Error, SandboxGone
from .._net import relay
from .._net.stream import Connection
from . import credential

_HEAD_SECONDS = 75  # For a request's head, and so also between requests.
_HOP_BY_HOP = (b"connection", b"keep-alive", b"proxy-connection", b"upgrade", b"te")
_TO_WEBSOCKET = [(b"Connection", b"Upgrade"), (b"Upgrade", b"websocket")]

Connect = Callable[[], Awaitable[Connection]]


class Route(Protocol):
    def admit(
        self, method: bytes, target: bytes, headers: Headers
    ) -> AbstractAsyncContextManager[tuple[credential.Admitted, Connect]]:
        """Check a request, or raise Refusal. The block ends early if the route does."""


Find = Callable[[bytes], Route | None]


async def serve(stream: trio.abc.Stream, find: Find) -> None:
    """Answer requests until the connection ends. `find` takes a Host header."""
    client = _http.Connection(h11.SERVER, stream, SOCKET_CHUNK)
    while await _serve_one(client, find):
        client.http.start_next_cycle()


async def _serve_one(client: _http.Connection, find: Find) -> bool:
    """Return whether the connection can carry another request."""
    method = b"GET"
    try:
        with trio.fail_after(_HEAD_SECONDS):
            request = await client.next()
        if not isinstance(request, h11.Request):
            return False
        method, headers = request.method, request.headers.raw_items()
        if (route := find(b"".join(_http.values(headers, b"host")))) is None:
            raise Refusal(404, "nothing is exposed at this address")
        if not request.target.startswith(b"/"):
            raise Refusal(400, "the gateway is not a forward proxy")
        async with route.admit(method, request.target, headers) as (admitted, connect):
            await _exchange(client, method, admitted, connect)
    except (Refusal, h11.ProtocolError) as error:
        refusal = error if isinstance(error, Refusal) else Refusal(400, "that is not valid HTTP")
        if client.http.our_state not in (h11.IDLE, h11.SEND_RESPONSE):
            await relay.abort(client.stream)
        else:
            status, text = refusal.status, refusal.text
            await _http.answer(client.stream, status, text, refusal.headers, method=method)
        return False
    return client.http.states == {h11.CLIENT: h11.DONE, h11.SERVER: h11.DONE}


async def _exchange(
    client: _http.Connection,
    method: bytes,
    admitted: credential.Admitted,
    connect: Connect,
) -> None:
    headers = admitted.headers
    if _http.values(headers, b"content-length") and _http.values(headers, b"transfer-encoding"):
        raise Refusal(400, "the request has two lengths")
    # After any other upgrade, such as h2c, later requests would pass unseen with the credential.
    to_websocket = [value.lower() for value in _http.values(headers, b"upgrade")] == [b"websocket"]
    headers = _http.without(headers, *_HOP_BY_HOP)
    headers += _TO_WEBSOCKET if to_websocket else [(b"Connection", b"close")]
    request = h11.Request(method=method, target=admitted.target, headers=headers)
    try:
        connection = await connect()
    except Error as error:
        status = {ConnectionRefused: 502, SandboxGone: 410}.get(type(error), 503)
        raise Refusal(status, error.message) from None
    guest, switched = _http.Connection(h11.CLIENT, connection, CHUNK), False
    try:
        async with _tasks.open_nursery() as nursery:
            nursery.start_soon(_send_request, client, guest, request, nursery.cancel_scope)
            switched = await _send_response(guest, client, admitted.added)
            nursery.cancel_scope.cancel()
        if switched:
            await connection.send_all(client.http.trailing_data[0])
            await client.stream.send_all(guest.http.trailing_data[0])
            await relay.relay(client.stream, connection)
    finally:
        with trio.CancelScope(shield=True):
            await connection.aclose()


async def _send_request(
    client: _http.Connection,
    guest: _http.Connection,
    request: h11.Request,
    exchange: trio.CancelScope,
) -> None:
    event: Any = request
    while True:
        try:
            await guest.send(event)
        except trio.BrokenResourceError:
            return  # The guest may have answered before it hung up.
        if isinstance(event, h11.EndOfMessage):
            break
        event = await client.next()
    # A client that leaves must not hold a silent response open for ever.
    if data := await relay.receive_from(client.stream):
        client.http.receive_data(data)
    else:
        exchange.cancel()


async def _send_response(guest: _http.Connection, client: _http.Connection, added: Headers) -> bool:
    """Return whether the guest has switched to WebSocket."""
    while True:
        try:
            event = await guest.next()
        except (h11.RemoteProtocolError, trio.BrokenResourceError):
            raise Refusal(502, "the guest's server did not answer in HTTP") from None
        if isinstance(event, h11.Response | h11.InformationalResponse):
            headers = _http.without(event.headers.raw_items(), *_HOP_BY_HOP)
            headers = credential.confine_cookies(headers) + added
            headers += _TO_WEBSOCKET if event.status_code == 101 else []
            event = type(event)(status_code=event.status_code, reason=event.reason, headers=headers)
        elif isinstance(event, h11.EndOfMessage):
            event = h11.EndOfMessage()
        await client.send(event)
        if isinstance(event, h11.InformationalResponse) and event.status_code == 101:
            return True
        if isinstance(event, h11.EndOfMessage):
            return False

"""The app: who may call it, what no request may do, and how failures are answered."""

import functools
import importlib.metadata
import math
import urllib.parse
from typing import Any, cast

import trio
from fastapi import FastAPI, Request, Response
from fastapi.routing import APIRoute
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.responses import PlainTextResponse
from starlette.types import Message, Receive, Scope, Send

from .. import _http
from .._api.host import Host
from .._host import sessions
from .._model.errors import PermissionDenied
from .._model.names import new_id
from .._model.units import format_size
from .._remote.server import Caller
from .._server.authenticator import Authenticator
from .._tasks import Spawn
from . import commands, console, files, hosts, ports, replication, sandboxes, stored, tokens
from .e2b import app as e2b
from .e2b.ports import Ports
from .e2b.wire import Refused
from .exchange import Exchange
from .replies import HANDLED, MAX_JSON, Failure, explain, failure_of, refusal, reply, schema_of

_ROUTERS = [
    each.router for each in (sandboxes, commands, files, ports, stored, replication, hosts, tokens)
]
_HEADERS = [
    (b"x-content-type-options", b"nosniff"),
    (b"content-security-policy", b"default-src 'none'; sandbox"),  # A guest's file is no page.
]


class Api(FastAPI):
    def __init__(self) -> None:
        failure = {"model": schema_of(Failure), "description": "It failed."}
        super().__init__(
            title="qsbx",
            summary="Real Linux VMs for AI agents.",
            version=importlib.metadata.version("qsbx"),
            docs_url=None,
            redoc_url=None,
            redirect_slashes=False,
        )
        for router in _ROUTERS:
            self.include_router(router, responses={"4XX": failure, "5XX": failure})
        for kind in HANDLED:
            self.add_exception_handler(kind, _explain)

    def openapi(self) -> dict[str, Any]:
        schema = super().openapi()
        schema["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
        for operations in schema["paths"].values():
            for operation in operations.values():  # A failure is JSON, whatever success is.
                operation["security"] = [{"token": []}]
                for code in ("4XX", "5XX"):
                    failure = {"schema": {"$ref": "#/components/schemas/Failure"}}
                    operation["responses"][code]["content"] = {"application/json": failure}
        return schema


async def _explain(request: Request, error: Exception) -> Response:
    return reply(*explain(error), error.headers if isinstance(error, HTTPException) else None)


def _with_limit(scope: Scope, receive: Receive) -> Receive:
    """Bound a body that is read whole. Those that are streamed to a guest have its disk's bound."""
    size = 0

    async def receive_within_limit() -> Message:
        nonlocal size
        size += len((message := await receive()).get("body", b""))
        if size > MAX_JSON and cast(APIRoute, scope["route"]).body_field is not None:
            raise HTTPException(413, f"the body is larger than {format_size(MAX_JSON)}")
        return message

    return receive_within_limit


def _is_from_another_origin(headers: Headers) -> bool:
    """No credential is a cookie, so this is only a second guard."""
    if (site := headers.get("sec-fetch-site")) is not None:
        return site != "same-origin" and (site != "none" or "origin" in headers)
    origin = headers.get("origin")
    return origin is not None and origin.partition("://")[2] != headers.get("host")


class App:
    """Each request is a client of its own, with all the checks that a WebSocket's has."""

    def __init__(self, authenticator: Authenticator, ports: Ports, spawn: Spawn) -> None:
        self._authenticator = authenticator
        self._api, self._e2b = Api(), e2b.Apis(spawn, ports)
        self._pages = console.Pages()
        self.session_used_at = -math.inf

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_guarded(message: Message) -> None:
            if message["type"] == "http.response.start":
                message = {**message, "headers": [*message["headers"], *_HEADERS]}
            await send(message)

        if scope["type"] != "http":
            await send({"type": "websocket.close"})
        elif (page := self._pages.find(scope)) is not None:
            await Exchange(scope, receive, send).run(page, lambda: None)
        else:
            await self._serve(scope, Exchange(scope, receive, send_guarded))

    async def _serve(self, scope: Scope, exchange: Exchange) -> None:
        if (answer := await self._answer_without_token(scope)) is not None:
            await exchange.run(answer, lambda: None)
            return
        headers = Headers(scope=scope)
        is_e2b = e2b.is_for_e2b(headers, scope["path"])
        secret, sandbox = (
            e2b.credential(headers, scope["path"])
            if is_e2b
            else (_http.bearer(scope["headers"]), None)
        )
        caller = Caller(secret, None, scope["client"][0])
        also = [] if is_e2b else [sessions.SESSION]
        if also and (scope["method"], scope["path"]) == ("POST", "/v1/session"):
            also.append(sessions.LINK)
        try:
            credentials = self._authenticator.admit(caller, sandbox, also=also)
        except PermissionDenied as denied:
            answer = reply(failure_of(denied)[0], 401, {"WWW-Authenticate": "Bearer"})
            if is_e2b:
                answer = e2b.answer(headers, Refused(401, denied.message))
            await exchange.run(answer, lambda: None)
            return
        if credentials.session is not None:
            self.session_used_at = trio.current_time()
        api: FastAPI = self._api
        if is_e2b:
            api = self._e2b.control if sandbox is None else self._e2b.guest
        async with credentials.open(new_id(), None) as transport:
            scope["qsbx.host"], scope["qsbx.credentials"] = Host(cast(Any, transport)), credentials
            await exchange.run(functools.partial(self._route, api), credentials.check)

    async def _route(self, api: FastAPI, scope: Scope, receive: Receive, send: Send) -> None:
        steps = map(urllib.parse.unquote, scope["raw_path"].split(b"/"))
        scope["path"] = "/".join(step.replace("/", "%2F") for step in steps)  # As in TENANT/NAME.
        await api(scope, _with_limit(scope, receive), send)

    async def _answer_without_token(self, scope: Scope) -> Response | None:
        headers = Headers(scope=scope)
        is_signed = e2b.is_signed(headers, scope["path"])
        is_link = is_signed and headers.get("sec-fetch-dest") == "document"
        if _is_from_another_origin(headers) and ("origin" in headers or not is_link):
            return refusal(403, "PermissionDenied", "other web pages may not call a qsbx server")
        if is_signed:
            try:
                await self._e2b.resolve_signature(scope)
            except Refused as refused:
                return e2b.answer(headers, refused)
        if scope["path"] != "/healthz":
            return e2b.not_served(headers)
        try:
            caller = Caller(None, None, scope["client"][0])
            return PlainTextResponse(await self._authenticator.page("/healthz", caller))
        except _http.Refusal as unwell:
            return refusal(unwell.status, "CapacityError", unwell.text)

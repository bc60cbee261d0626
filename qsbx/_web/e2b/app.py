"""Which of E2B's two services a request is for, what its credential is, and how it is refused."""

import re

from fastapi import APIRouter, FastAPI, Request, Response
from starlette.datastructures import Headers, MutableHeaders, QueryParams
from starlette.types import Scope

from ..._model.errors import Error, SandboxGone
from ..._tasks import Spawn
from ..replies import HANDLED, explain, reply
from . import code, files, processes, sandboxes, watches
from .ports import Ports
from .signatures import Signatures
from .wire import Refused, refusal_of, unsupported

_PORTS = ("49983", "49999")  # Of files and processes, and of the interpreter.
_CONTEXTS = re.compile("/contexts(/[a-z0-9]+(/restart)?)?")  # The SDKs send these no access token.
_KEY = re.compile("e2b_([0-9a-f]{16})([0-9a-f]{48})")


def is_for_e2b(headers: Headers, path: str) -> bool:
    return "e2b-sandbox-id" in headers or "x-api-key" in headers or path == "/files"


def credential(headers: Headers, path: str) -> tuple[str | None, str | None]:
    """Return the secret, and its subject if it is one sandbox's."""
    if (sandbox := headers.get("e2b-sandbox-id")) is not None:
        if "x-access-token" not in headers and _CONTEXTS.fullmatch(path):
            return headers.get("e2b-traffic-access-token"), f"{sandbox} ports"
        return headers.get("x-access-token"), sandbox
    key = headers.get("x-api-key")
    return key and (_KEY.sub(r"qsbx_\1_\2", key) if _KEY.fullmatch(key) else key), None


def is_signed(headers: Headers, path: str) -> bool:
    return path == "/files" and "e2b-sandbox-id" not in headers


def not_served(headers: Headers) -> Response | None:
    """A guest's pages must not have the API's origin."""
    if headers.get("e2b-sandbox-port", _PORTS[0]) not in _PORTS:
        return answer(headers, unsupported("a guest's ports at this address", "use `get_host`"))
    return None


def answer(headers: Headers, refused: Refused) -> Response:
    """Connect-RPC's codes are words, and those of the routes that take an API key are numbers."""
    if "e2b-sandbox-id" in headers:
        return reply({"code": refused.code, "message": refused.message}, refused.status)
    return reply({"code": refused.status, "message": refused.message}, refused.status)


async def _explain(request: Request, error: Exception) -> Response:
    if "endpoint" not in request.scope or getattr(error, "status_code", None) == 405:
        refused = unsupported(f"{request.method} {request.scope['path'][:200]} of E2B's API")
    elif isinstance(error, SandboxGone) and "e2b-sandbox-id" not in request.headers:
        refused = Refused(404, error.message)
    elif isinstance(error, Error | OSError):
        refused = refusal_of(error)
    else:
        failure, status = explain(error)
        refused = Refused(status, failure.error.message)
    return answer(request.headers, refused)


def _api(*routers: APIRouter) -> FastAPI:
    api = FastAPI(openapi_url=None, redirect_slashes=False)
    for router in routers:
        api.include_router(router)
    for kind in HANDLED:
        api.add_exception_handler(kind, _explain)
    return api


class Apis:
    """A sandbox's own secret reaches only the second, and there only that sandbox."""

    def __init__(self, spawn: Spawn, ports: Ports) -> None:
        self._signatures = Signatures(ports.authenticator)
        self.control = _api(sandboxes.router)
        self.control.state.ports, self.control.state.signatures = ports, self._signatures
        self.guest = _api(processes.router, files.router, watches.router, code.router)
        self.guest.state.watchers = watches.Watchers(spawn)

    async def resolve_signature(self, scope: Scope) -> None:
        """Make a signed request into one that names its sandbox, and only the signed user."""
        query = QueryParams(scope["query_string"])
        secret, sandbox = await self._signatures.find(scope["method"], query)
        headers = MutableHeaders(scope=scope)
        del headers["authorization"]
        headers.update({"e2b-sandbox-id": sandbox, "x-access-token": secret})

"""The shapes of replies: values, pages, streams and errors, and their schemas."""

import base64
import binascii
import enum
import errno
import functools
import inspect
import json
import os
import types
import typing
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Any, Literal, TypeVar

import attrs
import pydantic
import trio
from fastapi import Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from .. import _tasks
from .._model import codec, errors
from .._model.units import MiB

T = TypeVar("T")
Write = Callable[[bytes], Awaitable[None]]
Emit = Callable[[object], Awaitable[None]]

MAX_JSON = 16 * MiB
DEFAULT_PAGE, MAX_PAGE = 100, 1000
KEEP_ALIVE_SECONDS = 15
LINES, BYTES = "application/x-ndjson", "application/octet-stream"
HANDLED = (
    errors.Error,
    OSError,
    RequestValidationError,
    HTTPException,
    ClientDisconnect,
    Exception,
)
_MAX_LISTED = 5
_STATUS: dict[int, tuple[type[errors.Error], ...]] = {
    400: (errors.InvalidOption,),
    403: (errors.PermissionDenied,),
    404: (errors.NotFound,),
    409: (
        *(errors.AlreadyExists, errors.InUse, errors.NotRunning, errors.StaleHandle),
        *(errors.NotReady, errors.ConnectionRefused, errors.KernelDied, errors.OutputLost),
    ),
    410: (errors.SandboxGone,),
    413: (errors.LimitExceeded,),
    429: (errors.CapacityError,),
    502: (errors.ProtocolError, errors.HostUnreachable),
    503: (errors.StoreUnavailable,),
    504: (errors.OutcomeUnknown,),
}
_STATUS_OF_ERRNO = {
    **dict.fromkeys((errno.EACCES, errno.EPERM, errno.EROFS), 403),
    **dict.fromkeys((errno.EEXIST, errno.ENOTEMPTY, errno.EBUSY, errno.ENOSPC), 409),
    errno.ENOENT: 404,
}


@attrs.frozen(kw_only=True)
class Problem:
    """`type` is the name of the library's error, or of the errno in the guest, such as ENOENT.

    `retryable` says whether the same request is safe to repeat, and may then succeed.
    """

    type: str
    message: str
    hint: str = ""
    retryable: bool = False


@attrs.frozen
class Failure:
    """Any error. It is also the last line of a stream that fails."""

    error: Problem


def encode(value: object) -> bytes:
    """It is ASCII, since a guest's names need not be valid text."""
    return json.dumps(codec.dump(value), separators=(",", ":")).encode()


def reply(value: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(encode(value), status, headers, "application/json")


def refusal(
    status: int, type: str, message: str, headers: Mapping[str, str] | None = None
) -> Response:
    return reply(Failure(Problem(type=type, message=message)), status, headers)


def failure_of(error: errors.Error | OSError) -> tuple[Failure, int]:
    if isinstance(error, OSError):
        place = "" if error.filename is None else f"{os.fsdecode(error.filename)}: "
        name = errno.errorcode.get(code := error.errno or 0, "OSError")
        problem = Problem(type=name, message=f"{place}{error.strerror}")
        return Failure(problem), _STATUS_OF_ERRNO.get(code, 400)
    message = "\n".join(filter(None, [error.message, error.stderr.strip()]))
    problem = Problem(
        type=type(error).__name__, message=message, hint=error.hint, retryable=error.retryable
    )
    return Failure(problem), next(
        (n for n, kinds in _STATUS.items() if isinstance(error, kinds)), 500
    )


def explain(error: Exception) -> tuple[Failure, int]:
    if isinstance(error, errors.Error | OSError):
        return failure_of(error)
    status, message = 500, "the server has failed, and its log says why"
    if isinstance(error, RequestValidationError):
        found = error.errors()[:_MAX_LISTED]  # Their inputs are left out: one may be a secret.
        causes = (f"{'.'.join(map(str, each['loc']))[:200]}: {each['msg']}" for each in found)
        status, message = 400, "; ".join(causes)
    elif isinstance(error, HTTPException):
        status, message = error.status_code, error.detail
    elif isinstance(error, ClientDisconnect):
        status, message = 408, "the rest of the body did not come"
    kind = {404: "NotFound", 413: "LimitExceeded", 500: "Error"}.get(status, "InvalidOption")
    return Failure(Problem(type=kind, message=message)), status


@attrs.frozen
class Paging:
    limit: int
    cursor: str

    def cut(
        self, items: Iterable[T], key: Callable[[T], str], *, reverse: bool = False
    ) -> tuple[list[T], str | None]:
        """A cursor is a key, so nothing is repeated or skipped when other items come and go."""
        try:
            last = base64.b64decode(self.cursor, b"-_", validate=True)
        except (binascii.Error, ValueError):
            raise errors.InvalidOption("the cursor is not one that a page gave") from None
        keyed = [(os.fsencode(key(item)), item) for item in items]
        later = [x for x in keyed if not last or (x[0] < last if reverse else x[0] > last)]
        shown = sorted(later, key=lambda each: each[0], reverse=reverse)[: self.limit]
        next = base64.urlsafe_b64encode(shown[-1][0]).decode() if later[self.limit :] else None
        return [item for _, item in shown], next

    def page(self, items: Iterable[T], key: Callable[[T], str]) -> Response:
        shown, next = self.cut(items, key)
        return reply({"items": shown, "next": next})


def by_age(created_at: float, id: str) -> str:
    return f"{created_at:020.6f}{id}"


class Streamed(Response):
    """A reply that `produce` writes. Until it has written, an error is an ordinary reply."""

    def __init__(
        self, produce: Callable[[Write], Awaitable[None]], media_type: str = BYTES
    ) -> None:
        super().__init__(media_type=media_type, headers={"Cache-Control": "no-store"})
        del self.headers["content-length"]
        self._produce = produce
        self.has_begun = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        turn = trio.StrictFIFOLock()

        async def write(data: bytes, *, is_last: bool = False) -> None:
            async with turn:
                if not self.has_begun:
                    self.has_begun = True
                    await send(
                        {"type": "http.response.start", "status": 200, "headers": self.raw_headers}
                    )
                await send({"type": "http.response.body", "body": data, "more_body": not is_last})

        try:
            await self._produce(write)
        except (errors.Error, OSError) as error:
            if not self.has_begun:
                raise
            if self.media_type != LINES:
                return  # Unfinished, which the client sees.
            await write(encode(failure_of(error)[0]) + b"\n")
        await write(b"", is_last=True)


def lines(produce: Callable[[Emit], Awaitable[None]]) -> Response:
    """Return a reply with a line of JSON for each value. None only sends the reply's head.

    A silence is filled with empty lines, since proxies end a connection that is idle.
    """

    async def produce_lines(write: Write) -> None:
        async def keep_alive() -> None:
            while True:
                await trio.sleep(KEEP_ALIVE_SECONDS)
                await write(b"\n")

        async with _tasks.open_nursery() as nursery:
            nursery.start_soon(keep_alive)
            await produce(lambda value: write(b"" if value is None else encode(value) + b"\n"))
            nursery.cancel_scope.cancel()

    return Streamed(produce_lines, LINES)


@functools.cache
def schema_of(kind: Any) -> Any:
    """Return the type that describes what `encode` makes of a `kind`."""
    origin, args = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        return functools.reduce(lambda a, b: a | b, map(schema_of, args))
    if origin in (tuple, list):
        return types.GenericAlias(list, schema_of(args[0]))
    if origin in (dict, Mapping):
        return types.GenericAlias(dict, (str, schema_of(args[1])))
    if isinstance(kind, enum.EnumType):
        return Literal[*(each.value for each in typing.cast(Any, kind))]
    if not attrs.has(kind):
        return kind
    hints = typing.get_type_hints(kind)
    fields: dict[str, Any] = {
        name: (schema_of(hints[name]), ...) for name in attrs.fields_dict(kind)
    }
    return pydantic.create_model(kind.__name__, __doc__=inspect.getdoc(kind), **fields)


@functools.cache
def page_of(kind: type) -> Any:
    items: Any = types.GenericAlias(list, schema_of(kind))
    fields: dict[str, Any] = {"items": (items, ...), "next": (str | None, ...)}
    return pydantic.create_model(f"{kind.__name__}Page", **fields)


def gives(kind: Any, status: int = 200) -> dict[str, Any]:
    """Return a route's options for a reply of `kind`."""
    return {"response_model": schema_of(kind), "status_code": status}


def gives_page(kind: type) -> dict[str, Any]:
    return {"response_model": page_of(kind)}


class _Lines(Response):
    media_type = LINES


def gives_lines(kind: Any) -> dict[str, Any]:
    described = {"model": schema_of(kind | Failure), "description": "One of these on each line."}
    return {"response_class": _Lines, "response_model": None, "responses": {200: described}}


NO_CONTENT: dict[str, Any] = {
    "status_code": 204,
    "response_class": Response,
    "response_model": None,
}
_BINARY = {"content": {BYTES: {"schema": {"type": "string", "format": "binary"}}}}
GIVES_BYTES: dict[str, Any] = {"response_class": Response, "responses": {200: _BINARY}}
TAKES_BYTES: dict[str, Any] = {"openapi_extra": {"requestBody": _BINARY}}

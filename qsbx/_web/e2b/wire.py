"""The shapes of E2B's requests, errors and streams. Files and processes use Connect-RPC in JSON."""

import datetime
import struct
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import TypeVar

import pydantic
import trio
from fastapi import Response
from pydantic.alias_generators import to_camel

from ... import _tasks
from ..._model import errors
from ..._model.units import format_size
from ..replies import KEEP_ALIVE_SECONDS, MAX_JSON, Emit, Streamed, Write, encode, failure_of

_FRAME = struct.Struct(">BI")
_END_OF_STREAM = 2
_CODES = {
    400: "invalid_argument",
    401: "unauthenticated",
    403: "permission_denied",
    404: "not_found",
    409: "failed_precondition",
    413: "invalid_argument",
    429: "resource_exhausted",
    501: "unimplemented",
    502: "unavailable",
    507: "resource_exhausted",
}


class Message(pydantic.BaseModel):
    """A field that is not known here is refused, so that no option is ignored."""

    model_config = pydantic.ConfigDict(
        extra="forbid", alias_generator=to_camel, populate_by_name=True, allow_inf_nan=False
    )


M = TypeVar("M", bound=Message)


class Refused(errors.Error):
    """A failure that the SDKs know by its status or its Connect-RPC code."""

    def __init__(self, status: int, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code or _CODES.get(status, "internal")


def unsupported(what: str, instead: str = "") -> Refused:
    return Refused(501, "; ".join(filter(None, [f"qsbx does not support {what}", instead])))


def gone(why: str = "was killed or reached its end of life") -> Refused:
    """The SDKs look for these words."""
    return Refused(502, f"The sandbox was not found running: the sandbox {why}")


def refusal_of(error: errors.Error | OSError) -> Refused:
    if isinstance(error, Refused):
        return error
    if isinstance(error, errors.SandboxGone):
        return gone()
    failure, status = failure_of(error)
    message = "; ".join(filter(None, [failure.error.message, failure.error.hint]))
    if failure.error.type == "EEXIST":
        return Refused(status, message, "already_exists")
    return Refused(507 if failure.error.type == "ENOSPC" else status, message)


def timestamp(seconds: float) -> str:
    """A guest can give a file any time, and the format's years have four digits."""
    at = datetime.datetime.fromtimestamp(min(max(seconds, 0), 253402300799), datetime.UTC)
    return at.strftime("%Y-%m-%dT%H:%M:%S.%fZ")


def messages(kind: type[M], body: AsyncIterator[bytes]) -> Callable[[], Awaitable[M | None]]:
    """Return a function that gives each message of a streamed request, and then None."""
    buffer = bytearray()

    async def take(size: int) -> bytes:
        while len(buffer) < size and (data := await anext(body, None)) is not None:
            buffer.extend(data)
        taken, buffer[:size] = bytes(buffer[:size]), b""
        return taken

    async def next_message() -> M | None:
        if not (head := await take(_FRAME.size)):
            return None
        flags, size = _FRAME.unpack(head) if len(head) == _FRAME.size else (1, 0)
        if flags:
            raise Refused(400, "the body is not in frames of uncompressed JSON")
        if size > MAX_JSON:
            raise Refused(413, f"a message is larger than {format_size(MAX_JSON)}")
        try:
            return kind.model_validate_json(await take(size))
        except pydantic.ValidationError as error:
            first = error.errors()[0]
            raise Refused(400, f"{first['loc']!s:.200}: {first['msg']}") from None

    return next_message


async def only_message(kind: type[M], body: AsyncIterator[bytes]) -> M:
    if (message := await messages(kind, body)()) is None:
        raise Refused(400, "the request has no message")
    return message


def frames(produce: Callable[[Emit], Awaitable[None]], filler: object = None) -> Response:
    """Return a stream of messages, whose last frame has any error. `filler` fills a silence."""

    async def produce_frames(write: Write) -> None:
        has_begun = trio.Event()

        async def emit(value: object, flags: int = 0) -> None:
            await write(_FRAME.pack(flags, len(data := encode(value))) + data)
            has_begun.set()

        async def keep_alive() -> None:
            await has_begun.wait()
            while filler is not None:
                await trio.sleep(KEEP_ALIVE_SECONDS)
                await emit(filler)

        end = {}
        try:
            async with _tasks.open_nursery() as nursery:
                nursery.start_soon(keep_alive)
                await produce(emit)
                nursery.cancel_scope.cancel()
        except (errors.Error, OSError) as error:
            refused = refusal_of(error)
            end["error"] = {"code": refused.code, "message": refused.message}
        await emit(end, _END_OF_STREAM)

    return Streamed(produce_frames, "application/connect+json")

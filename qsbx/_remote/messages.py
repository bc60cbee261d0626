"""What the two ends send: msgpack arrays. docs/server-protocol.md describes them."""

import os
from typing import Any

import attrs
import msgpack

from .._model import codec, errors, packed, transport
from .._model.events import EVENTS, Event

VERSION = 1
HELLO, CALL, CANCEL, BYE = "hello", "call", "cancel", "bye"
WELCOME, RESULT, ERROR, CANCELLED = "welcome", "result", "error", "cancelled"
NEXT = "next"  # The operation that takes a stream's next items.

MAX_MESSAGE = 16 << 20
MAX_CALLS = 8192  # In flight for one client, with its open streams.
HANDSHAKE_SECONDS = 30
SOCKET_OPTIONS: dict[str, Any] = {"max_message_size": MAX_MESSAGE, "receive_buffer_size": 1 << 18}

_MAX_ERROR_TEXT = 64 << 10  # An error may quote its request, and must still fit in a message.
_MAX_WARNING_TEXT = 2000


@attrs.frozen
class _Typed:
    type: str


@attrs.frozen
class _Error:
    message: str
    hint: str
    stderr: str
    console: str


@attrs.frozen
class _Warning:
    type: str
    message: str


@attrs.frozen
class _OSError:
    errno: int | None
    message: str | None
    name: bytes | None


def pack(*message: object) -> bytes:
    return msgpack.packb(message, unicode_errors="surrogateescape")


def unpack(data: bytes | str) -> Any:
    """Return plain data, or raise ProtocolError."""
    if isinstance(data, str):
        raise errors.ProtocolError("a message is not valid msgpack: it was sent as text")
    try:
        return packed.from_peer(data)
    except ValueError as error:
        raise errors.ProtocolError(f"a message is not valid msgpack: {error}") from None


def dump_item(item: object) -> object:
    data = codec.dump(item)
    return {"type": type(item).__name__, **data} if isinstance(item, Event) else data


def load_item(kind: Any, data: Any) -> Any:
    """Raise ValueError for a wrong item. An event of a later release comes out as an `Event`."""
    if kind is Event:
        kind = EVENTS.get(codec.load(_Typed, data).type, Event)
    return codec.load(kind, data)


def dump_error(error: errors.Error | OSError) -> dict[str, object]:
    if isinstance(error, OSError):
        name = None if isinstance(error.filename, int | None) else os.fsencode(error.filename)
        return {"type": "OSError", "errno": error.errno, "message": error.strerror, "name": name}
    known = (errors.__name__, transport.__name__)
    public = next(kind for kind in type(error).__mro__ if kind.__module__ in known)
    texts = {key: getattr(error, key)[:_MAX_ERROR_TEXT] for key in attrs.fields_dict(_Error)}
    return {"type": public.__name__, **texts}


def load_error(data: object) -> errors.Error | OSError:
    """Return the error that `data` describes, or raise ValueError."""
    if (name := codec.load(_Typed, data).type) == "OSError":
        failure = codec.load(_OSError, data)
        path = None if failure.name is None else os.fsdecode(failure.name)
        return OSError(failure.errno, failure.message, path)
    kind = getattr(errors, name, None) or getattr(transport, name, None)
    if not (isinstance(kind, type) and issubclass(kind, errors.Error)):
        kind = errors.Error
    fields = codec.load(_Error, data)
    return kind(fields.message, hint=fields.hint, stderr=fields.stderr, console=fields.console)


def dump_warning(warning: Warning) -> dict[str, str]:
    return {"type": type(warning).__name__, "message": str(warning)[:_MAX_WARNING_TEXT]}


def load_warning(data: object) -> Warning:
    """Raise ValueError for a wrong one. One of a later release comes out as a `UserWarning`."""
    fields = codec.load(_Warning, data)
    kind = getattr(errors, fields.type, None)
    text = errors.printable(fields.message[:_MAX_WARNING_TEXT])
    return kind(text) if isinstance(kind, type) and issubclass(kind, Warning) else UserWarning(text)

"""What the two ends send: msgpack arrays. docs/server-protocol.md describes them."""

import os
from typing import Any

import msgpack

from .._model import codec, errors, seam
from .._model.events import EVENTS, Event

VERSION = 1
HELLO, CALL, CANCEL, BYE = "hello", "call", "cancel", "bye"
WELCOME, RESULT, ERROR, CANCELLED = "welcome", "result", "error", "cancelled"
NEXT = "next"  # The operation that takes a stream's next items.

MAX_MESSAGE = 16 << 20
MAX_CALLS = 8192  # In flight for one client, with its open streams.
HANDSHAKE_SECONDS = 30
SOCKET_OPTIONS: dict[str, Any] = {"max_message_size": MAX_MESSAGE, "receive_buffer_size": 1 << 18}


def pack(*message: object) -> bytes:
    return msgpack.packb(message, unicode_errors="surrogateescape")


def unpack(data: bytes | str) -> Any:
    try:
        return msgpack.unpackb(data, unicode_errors="surrogateescape")  # type: ignore[arg-type]
    except (ValueError, TypeError, msgpack.UnpackException) as error:
        raise errors.ProtocolError(f"a message is not valid msgpack: {error!r}") from None


def dump_item(item: object) -> object:
    data = codec.dump(item)
    return {"type": type(item).__name__, **data} if isinstance(item, Event) else data


def load_item(kind: Any, data: Any) -> Any:
    """An event of a later release comes out as a bare `Event`."""
    return codec.load(EVENTS.get(data["type"], Event) if kind is Event else kind, data)


def dump_error(error: errors.Error | OSError) -> dict[str, object]:
    if isinstance(error, OSError):
        name = error.filename and os.fsencode(error.filename)
        return {"type": "OSError", "errno": error.errno, "message": error.strerror, "name": name}
    known = (errors.__name__, seam.__name__)
    public = next(kind for kind in type(error).__mro__ if kind.__module__ in known)
    evidence = {key: getattr(error, key) for key in ("hint", "stderr", "console")}
    return {"type": public.__name__, "message": error.message, **evidence}


def load_error(data: dict[str, Any]) -> errors.Error | OSError:
    if data["type"] == "OSError":
        return OSError(data["errno"], data["message"], data["name"] and os.fsdecode(data["name"]))
    kind = getattr(errors, data["type"], None) or getattr(seam, data["type"], None)
    if not (isinstance(kind, type) and issubclass(kind, errors.Error)):
        kind = errors.Error
    return kind(data["message"], hint=data["hint"], stderr=data["stderr"], console=data["console"])

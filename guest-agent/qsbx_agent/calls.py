"""One request being handled, and how failures travel to the host."""

import os
import traceback
from collections.abc import Callable

from .wire import Responder


class Refusal(Exception):
    """A failure that the host raises as one of its own errors.

    `kind` is "invalid", "missing", "exists", "stale" or "capacity".
    """

    def __init__(self, kind: str, message: str) -> None:
        super().__init__(message)
        self.kind = kind


class Call:
    """A request that is answered once, at any time, on the loop's thread."""

    def __init__(
        self, responder: Responder, parked: dict[str, "Call"], id: str, *, once: bool
    ) -> None:
        self._responder = responder
        self._parked = parked
        self._id = id
        self._once = once
        self._on_drop: Callable[[], object] | None = None
        self.epoch = responder.epoch

    def reply(self, value: object = None) -> None:
        try:
            self._answer(True, {} if value is None else value)
        except ValueError as error:
            self.fail(Refusal("capacity", str(error)))

    def fail(self, error: BaseException) -> None:
        self._answer(False, _describe(error))

    def settle(self, value: object, error: Exception | None) -> None:
        if error is None:
            self.reply(value)
        else:
            self.fail(error)

    def park(self, on_drop: Callable[[], object]) -> None:
        """Mark this call as only waiting, so that a cancel or a new session drops it."""
        self._on_drop = on_drop
        self._parked[self._id] = self

    def drop(self) -> None:
        del self._parked[self._id]
        self._responder.drop(self._id)
        if self._on_drop is not None:
            self._on_drop()

    def _answer(self, ok: bool, value: object) -> None:
        self._parked.pop(self._id, None)
        if self.epoch == self._responder.epoch:
            self._responder.reply(self._id, ok, value, remember=self._once)


def _describe(error: BaseException) -> dict[str, object]:
    if isinstance(error, Refusal):
        return {"kind": error.kind, "message": _text(error)}
    if isinstance(error, OSError) and error.errno:
        name = error.filename
        return {
            "kind": "os",
            "message": _text(error.strerror),
            "errno": error.errno,
            "filename": os.fsencode(name) if isinstance(name, str | bytes) else None,
        }
    traceback.print_exception(error)
    return {"kind": "fault", "message": _text(repr(error))}


def _text(value: object) -> str:
    return str(value)[:2000].encode(errors="backslashreplace").decode()

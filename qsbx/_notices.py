"""Warnings for whoever asked for the work that is under way, in this process or across a socket."""

import contextlib
import contextvars
import warnings
from collections.abc import Iterator

_MAX_COLLECTED = 16

_collected: contextvars.ContextVar[list[Warning] | None] = contextvars.ContextVar(
    "collected", default=None
)
_said: set[str] = set()


def warn(warning: Warning) -> None:
    """Give a warning to the client whose request this is, or else to Python's `warnings`."""
    text = str(warning)
    if (collected := _collected.get()) is not None:
        if len(collected) < _MAX_COLLECTED and text not in map(str, collected):
            collected.append(warning)
    elif text not in _said:
        # No line of the caller's is to blame, so none is quoted.
        warnings.warn_explicit(warning, type(warning), "qsbx", 0)
        if getattr(warning, "once", False):
            _said.add(text)


@contextlib.contextmanager
def collecting() -> Iterator[list[Warning]]:
    """Gather the warnings of the block, and of the tasks that it starts."""
    token = _collected.set(collected := list[Warning]())
    try:
        yield collected
    finally:
        _collected.reset(token)

"""Warnings for whoever asked for the work that is under way, in this process or across a socket."""

import contextlib
import contextvars
import warnings
from collections.abc import Iterator

_MAX_COLLECTED = 16  # For one request, whose reply carries them.


class _Collector:
    """It closes with its block. A task that lives on has nobody left to tell but `warnings`."""

    def __init__(self) -> None:
        self.warnings: list[Warning] = []
        self.is_open = True


_collector: contextvars.ContextVar[_Collector] = contextvars.ContextVar("collector")
_said: set[type[Warning]] = set()


def warn(warning: Warning) -> None:
    """Give a warning to the client whose request this is, or else to Python's `warnings`."""
    if (collector := _collector.get(None)) is not None and collector.is_open:
        collected = collector.warnings
        if len(collected) < _MAX_COLLECTED and str(warning) not in map(str, collected):
            collected.append(warning)
    elif type(warning) not in _said:
        # No line of the caller's is to blame, so none is quoted.
        warnings.warn_explicit(warning, type(warning), "qsbx", 0)
        if getattr(warning, "once", False):
            _said.add(type(warning))


@contextlib.contextmanager
def collecting() -> Iterator[list[Warning]]:
    """Gather the warnings of the block, and of the tasks that it starts."""
    token = _collector.set(collector := _Collector())
    try:
        yield collector.warnings
    finally:
        collector.is_open = False
        _collector.reset(token)

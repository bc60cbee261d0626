"""The events that say who asked for what, and how it ended."""

import contextlib
from collections.abc import AsyncIterator, Iterator
from typing import Any

from .._model.errors import Error
from .._model.events import Emit, Requested, RequestFailed
from .._model.guest import Command
from .._model.options import TABLE, Options
from .._model.transport import Migrated, Principal, Request


def requested(principal: Principal, request: Request[Any], sandbox: str | None) -> Requested:
    return Requested(
        sandbox=sandbox, principal=principal.name, operation=request.op, details=details(request)
    )


def details(request: Request[Any]) -> dict[str, str]:
    """Return what the audit log may hold of a request."""
    values: dict[str, object] = {}
    for name in request.audited or ():
        value = getattr(request, name)
        if isinstance(value, Command):
            values.update(id=value.id, command=value, user=value.user, cwd=value.cwd)
        elif isinstance(value, Options):
            values.update(
                (name, given) for name, given in value.given().items() if TABLE[name].audited
            )
        else:
            values[name] = value
    return {name: _text(value) for name, value in values.items() if value is not None}


@contextlib.contextmanager
def recorded(emit: Emit, principal: Principal, request: Request[Any]) -> Iterator[Requested | None]:
    """Log a request before the block handles it, and again if that fails."""
    if request.audited is None:
        yield None
        return
    emit(event := requested(principal, request, getattr(request, "sandbox", None)))
    with _failure_recorded(emit, event):
        yield event


async def next_recorded(emit: Emit, asked: Requested, items: AsyncIterator[Any]) -> Any:
    """Return the next item of a stream that was `asked` for, and log the stream's failure."""
    with _failure_recorded(emit, asked):
        return await anext(items)


@contextlib.contextmanager
def _failure_recorded(emit: Emit, asked: Requested) -> Iterator[None]:
    try:
        yield
    except Migrated:
        raise  # The next host logs how it ends.
    except (Error, OSError) as error:
        why = f"{type(error).__name__}: {getattr(error, 'message', error)}"
        emit(
            RequestFailed(
                sandbox=asked.sandbox, operation=asked.operation, details=asked.details, error=why
            )
        )
        raise


def _text(value: object) -> str:
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)

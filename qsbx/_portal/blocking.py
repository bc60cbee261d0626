"""Waiting for the trio thread by blocking."""

import contextlib
import contextvars
import functools
import inspect
import math
import queue
import threading
import time
from collections.abc import AsyncIterable, Awaitable, Callable, Iterator
from typing import Any, ParamSpec, TypeVar

from .._model.errors import InvalidOption
from .._model.units import Duration, parse_duration
from . import thread
from .facades import BaseContext, Reads, prepare

P = ParamSpec("P")
T = TypeVar("T")
F = TypeVar("F")

_deadline = contextvars.ContextVar("qsbx.sync deadline", default=math.inf)


@contextlib.contextmanager
def fail_after(timeout: Duration) -> Iterator[None]:
    """Cancel any `qsbx.sync` call in this block that is waiting after `timeout`.

    That call raises TimeoutError once it has cleaned up. Other code is not interrupted.
    """
    deadline = time.monotonic() + parse_duration(timeout, "timeout")
    token = _deadline.set(min(deadline, _deadline.get()))
    try:
        yield
    finally:
        _deadline.reset(token)


def call(function: Callable[P, Awaitable[T]], /, *args: P.args, **kwargs: P.kwargs) -> T:
    """Run `function` on the trio thread, and the callbacks among its arguments on this one.

    Ctrl-C cancels it and waits for it to clean up. A second Ctrl-C does not wait.
    """
    callbacks: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
    running = prepare(function, args, kwargs, functools.partial(_adapt, callbacks.put))
    try:
        running.start(lambda: callbacks.put(None))
        while callback := _take(callbacks):
            callback()
    except BaseException:
        cleaned_up = threading.Event()
        running.abandon(cleaned_up.set)
        cleaned_up.wait()
        raise
    return running.result()


def finish(function: Callable[P, Awaitable[T]], /, *args: P.args, **kwargs: P.kwargs) -> T:
    """Like `call`, for clean-up, which no deadline cuts short."""
    token = _deadline.set(math.inf)
    try:
        return call(function, *args, **kwargs)
    finally:
        _deadline.reset(token)


def _take(callbacks: queue.SimpleQueue[T]) -> T:
    if (remaining := _deadline.get() - time.monotonic()) > 0:
        with contextlib.suppress(queue.Empty):
            return callbacks.get(timeout=min(remaining, threading.TIMEOUT_MAX))
    raise TimeoutError("the deadline of fail_after has passed")


def _adapt(send: Callable[[Callable[[], object]], None], value: object) -> object:
    if isinstance(value, AsyncIterable):
        raise InvalidOption("qsbx.sync cannot read an async iterable", hint="use qsbx.aio")
    if not callable(value):
        return value

    def callback(args: tuple[object, ...], answer: Callable[[Callable[[], object]], None]) -> None:
        if inspect.iscoroutine(result := value(*args)):
            result.close()
            raise InvalidOption("qsbx.sync cannot run an async callback", hint="use qsbx.aio")
        answer(lambda: result)

    async def relay(*args: object) -> object:
        return await thread.ask(lambda answer: send(lambda: callback(args, answer)))

    return relay


class Context(BaseContext[F]):
    """An async context manager as a blocking one. If still open, it is closed at exit."""

    def __enter__(self) -> F:
        return self._wrap(self._enter(call))

    def __exit__(self, *exc_info: object) -> None:
        finish(self._context.leave)


class Items(Iterator[F]):
    """An async iterator as a blocking one."""

    def __init__(self, wrap: Callable[[Any], F], reads: Reads) -> None:
        self._wrap = wrap
        self._reads = reads

    def __next__(self) -> F:
        for item in call(self._reads.next):
            return self._wrap(item)
        raise StopIteration

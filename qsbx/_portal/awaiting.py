"""Waiting for the trio thread from asyncio."""

import asyncio
import contextlib
import contextvars
import functools
import inspect
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable
from typing import Any, ParamSpec, TypeVar

from .._model import transport
from . import thread
from .facades import BaseContext, Reads, prepare

P = ParamSpec("P")
T = TypeVar("T")
F = TypeVar("F")

_END = object()


async def call(function: Callable[P, Awaitable[T]], /, *args: P.args, **kwargs: P.kwargs) -> T:
    """Run `function` on the trio thread, and its callbacks and async sources in this loop.

    Cancelling this cancels it and waits for it to clean up. A second cancellation does not wait.
    """
    caller, finished, cleaned_up = _CallerLoop(), asyncio.Event(), asyncio.Event()
    running = prepare(function, args, kwargs, caller.adapt)
    running.start(lambda: caller.soon(finished.set))
    try:
        await finished.wait()
        await caller.end_tasks()
    except GeneratorExit:  # The loop was closed under this task, so it cannot wait.
        running.abandon(lambda: None)
        raise
    except BaseException:
        running.abandon(lambda: caller.soon(cleaned_up.set))
        try:
            await cleaned_up.wait()
        finally:
            await caller.end_tasks()
        raise
    return running.result()


finish = call


class _CallerLoop:
    """Runs the caller's code for one call, in tasks that end before the call does."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._context = contextvars.copy_context()
        self._tasks: set[asyncio.Task[Any]] = set()
        self._ended = False

    def soon(self, function: Callable[..., object], *args: object) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(function, *args)

    def adapt(self, value: object) -> object:
        if isinstance(value, AsyncIterable):
            return transport.Items(functools.partial(self._pull, aiter(value)))
        return functools.partial(self._relay, value) if callable(value) else value

    async def end_tasks(self) -> None:
        self._ended = True
        for task in self._tasks:
            task.cancel()
        if self._tasks:
            await asyncio.wait(self._tasks)

    async def _pull(self, source: AsyncIterator[object]) -> object:
        if (item := await self._relay(anext, source, _END)) is _END:
            raise StopAsyncIteration
        return item

    async def _relay(self, function: Callable[..., object], *args: object) -> object:
        """Have the caller's loop run `function`. For the trio thread."""
        job = functools.partial(function, *args)
        return await thread.ask(lambda answer: self.soon(self._start, job, answer))

    def _start(
        self, job: Callable[[], object], answer: Callable[[Callable[[], object]], None]
    ) -> None:
        async def run() -> object:
            return await result if inspect.isawaitable(result := job()) else result

        def done(task: asyncio.Task[object]) -> None:
            self._tasks.remove(task)
            answer(task.result)

        if not self._ended:
            self._tasks.add(task := self._loop.create_task(run(), context=self._context))
            task.add_done_callback(done)


class Context(BaseContext[F]):
    """A trio context manager for asyncio. If still open, it is closed at exit."""

    async def __aenter__(self) -> F:
        return self._wrap(await self._enter(call))

    async def __aexit__(self, *exc_info: object) -> None:
        await call(self._context.leave)


class Items(AsyncIterator[F]):
    """A trio async iterator for asyncio."""

    def __init__(self, wrap: Callable[[Any], F], reads: Reads) -> None:
        self._wrap = wrap
        self._reads = reads

    async def __anext__(self) -> F:
        for item in await call(self._reads.next):
            return self._wrap(item)
        raise StopAsyncIteration

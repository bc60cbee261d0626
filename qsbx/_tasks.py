"""Helpers for trio tasks. Their nurseries raise a plain exception rather than a group."""

import contextlib
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from typing import ParamSpec, TypeVar

import trio

P = ParamSpec("P")
T = TypeVar("T")
E = TypeVar("E", bound=BaseException)

Spawn = Callable[[Callable[[], Awaitable[object]]], None]
"""Starts a background task. Whoever gave out this function owns the task, and ends it."""

_ACCEPT_AGAIN_SECONDS = 0.1

_log = logging.getLogger("qsbx")


def first_error(group: BaseExceptionGroup[E]) -> E:
    """Return the first exception in a group, however deeply it is nested."""
    error = group.exceptions[0]
    return first_error(error) if isinstance(error, BaseExceptionGroup) else error


@contextlib.asynccontextmanager
async def open_nursery() -> AsyncIterator[trio.Nursery]:
    """Like `trio.open_nursery`, but raise only the first exception, and not a group."""
    try:
        async with trio.open_nursery() as nursery:
            yield nursery
        return
    except BaseExceptionGroup as group:
        errors = group.exceptions
        first = next(
            (error for error in errors if not isinstance(error, trio.Cancelled)), errors[0]
        )
    raise first


async def shielded(function: Callable[P, Awaitable[T]], *args: P.args, **kwargs: P.kwargs) -> T:
    """Await a call to its end, even if cancelled."""
    with trio.CancelScope(shield=True):
        result = await function(*args, **kwargs)
    return result  # noqa: RET504 - type checkers take it that a cancel scope may swallow


async def gather(jobs: Iterable[Callable[[], Awaitable[T]]]) -> list[T]:
    """Run jobs at once and return their results in order. One that fails cancels the rest."""
    results: dict[int, T] = {}
    jobs = list(jobs)
    if len(jobs) == 1:
        return [await jobs[0]()]

    async def run(index: int) -> None:
        results[index] = await jobs[index]()

    async with open_nursery() as nursery:
        for index in range(len(jobs)):
            nursery.start_soon(run, index)
    return [results[index] for index in range(len(jobs))]


@contextlib.asynccontextmanager
async def open_services() -> AsyncIterator[Spawn]:
    """Yield a function that starts background tasks, which run until the block has ended.

    Neither cancellation nor Ctrl-C reaches them sooner, so the block's clean-up can rely on them.
    For the same reason, one that fails is logged, and does not end the others.
    """

    @trio.lowlevel.enable_ki_protection
    async def protected(job: Callable[[], Awaitable[object]]) -> None:
        try:
            await job()
        except Exception:
            _log.exception("a background task failed")

    @trio.lowlevel.enable_ki_protection
    async def keep_open(task_status: trio.TaskStatus[trio.Nursery]) -> None:
        async with open_nursery() as services:
            services.cancel_scope.shield = True
            task_status.started(services)
            await trio.sleep_forever()

    async with open_nursery() as outer:
        with trio.CancelScope(shield=True):
            services = await outer.start(keep_open)
        assert isinstance(services, trio.Nursery)
        try:
            yield lambda job: services.start_soon(protected, job)
        finally:
            services.cancel_scope.cancel()


class StreamGuard:
    """Lets one task at a time use a stream, and interrupts it when another closes the stream."""

    def __init__(self, noun: str = "stream", verb: str = "using") -> None:
        self._noun, self._verb = noun, verb
        self._closed = False
        self._scope: trio.CancelScope | None = None

    @contextlib.contextmanager
    def using(self) -> Iterator[None]:
        if self._scope is not None:
            raise trio.BusyResourceError(f"another task is {self._verb} this {self._noun}")
        if self._closed:
            raise trio.ClosedResourceError(f"the {self._noun} is closed")
        try:
            with trio.CancelScope() as self._scope:
                yield
            if self._scope.cancelled_caught:
                raise trio.ClosedResourceError(f"the {self._noun} was closed")
        finally:
            self._scope = None

    def close(self) -> bool:
        """Return whether it was open."""
        was_open, self._closed = not self._closed, True
        if self._scope is not None:
            self._scope.cancel()
        return was_open


@contextlib.asynccontextmanager
async def running(spawn: Spawn, job: Callable[[], Awaitable[object]]) -> AsyncIterator[None]:
    """Run `job` in a task of `spawn`'s during the block. Then cancel it, and wait for its end."""
    scope, stopped = trio.CancelScope(), trio.Event()

    async def run() -> None:
        try:
            with scope:
                await job()
        finally:
            stopped.set()

    spawn(run)
    try:
        yield
    finally:
        scope.cancel()
        await shielded(stopped.wait)


async def accept_forever(
    listener: trio.SocketListener,
    handle: Callable[[trio.SocketStream], Awaitable[None]],
    limit: int,
) -> None:
    """Handle up to `limit` connections at once, and close each. None can end the others."""
    slots = trio.Semaphore(limit)

    async def serve(stream: trio.SocketStream) -> None:
        try:
            await handle(stream)
        except* (trio.BrokenResourceError, trio.ClosedResourceError, trio.TooSlowError):
            pass
        except* Exception:
            _log.exception("a connection failed")
        finally:
            slots.release()
            await trio.aclose_forcefully(stream)

    async with trio.open_nursery() as nursery:
        while True:
            await slots.acquire()
            try:
                nursery.start_soon(serve, await listener.accept())
            except OSError:  # Out of descriptors, for now.
                slots.release()
                await trio.sleep(_ACCEPT_AGAIN_SECONDS)

"""The trio thread that all facades share, and the calls and contexts that run on it."""

import atexit
import contextlib
import os
import queue
import threading
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from typing import Any, Generic, TypeVar

import trio

T = TypeVar("T")
Notify = Callable[[], object]


class _Portal:
    """The thread starts at the first call and lasts as long as the process."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._lock = threading.Lock()
        self._token: trio.lowlevel.TrioToken | None = None
        self.nursery: trio.Nursery
        self.contexts: list[OpenContext[Any]] = []

    def soon(self, function: Callable[..., object], *args: object) -> None:
        """Have the trio thread call `function`, after all that was sent before."""
        with self._lock:
            if self._token is None:
                ready: queue.SimpleQueue[_Started] = queue.SimpleQueue()
                threading.Thread(
                    target=trio.run, args=(_serve, ready.put), name="qsbx-trio", daemon=True
                ).start()
                self._token, self.nursery = ready.get()
        self._token.run_sync_soon(function, *args)

    def close_all(self) -> None:
        """Leave the contexts that are still open, newest first, as their blocks would have."""

        def leave(context: OpenContext[Any]) -> None:
            left, leaving = threading.Event(), Call(context.leave)
            leaving.start(left.set)
            left.wait()
            leaving.result()

        with contextlib.ExitStack() as stack:
            for context in list(self.contexts):
                stack.callback(leave, context)


_Started = tuple[trio.lowlevel.TrioToken, trio.Nursery]


async def _serve(ready: Callable[[_Started], None]) -> None:
    async with trio.open_nursery() as nursery:
        ready((trio.lowlevel.current_trio_token(), nursery))
        await trio.sleep_forever()


portal = _Portal()
atexit.register(portal.close_all)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=portal.reset)


class Call(Generic[T]):
    """One call on the trio thread. Its methods are for the caller's thread.

    Args:
        undo: Releases a result that arrived after its caller was cancelled.
    """

    def __init__(
        self,
        function: Callable[[], Awaitable[T]],
        undo: Callable[[T], Awaitable[object]] | None = None,
    ) -> None:
        self._function = function
        self._undo = undo
        self._scope = trio.CancelScope()
        self._finished: trio.Event | None = None
        self._values: list[T] = []
        self._error: BaseException | None = None

    def start(self, finished: Notify) -> None:
        """Begin. The trio thread calls `finished` when there is a `result`."""
        portal.soon(self._start, finished)

    def result(self) -> T:
        if self._error is None:
            return self._values[0]
        try:
            raise self._error
        finally:
            self._error = None  # Or the traceback and this would keep each other alive.

    def abandon(self, cleaned_up: Notify) -> None:
        """Cancel it, at whatever stage. The trio thread calls `cleaned_up` once it has unwound."""
        portal.soon(lambda: portal.nursery.start_soon(self._abandon, cleaned_up))

    def _start(self, finished: Notify) -> None:
        self._finished = trio.Event()
        portal.nursery.start_soon(self._run, self._finished.set, finished)

    async def _run(self, *listeners: Notify) -> None:
        try:
            with self._scope:
                self._values.append(await self._function())
        except BaseException as error:
            self._error = error
        for notify in listeners:
            notify()

    async def _abandon(self, cleaned_up: Notify) -> None:
        self._scope.cancel()
        if self._finished is not None:
            await self._finished.wait()
        if self._values and (undo := self._undo) is not None:
            value = self._values.pop()
            await Call(lambda: undo(value))._run()  # If this fails, nobody is left to tell.
        cleaned_up()


class OpenContext(Generic[T]):
    """Keeps an async context open in a task of its own, since it may have a nursery in it.

    The context ends as if its block had gone well: the caller's exception stays with the caller.
    """

    def __init__(self, opener: Callable[..., AbstractAsyncContextManager[T]]) -> None:
        self._opener = opener
        self._pid = os.getpid()
        self._leaving, self._left = trio.Event(), trio.Event()
        self._error: BaseException | None = None

    async def enter(self, /, *args: Any, **kwargs: Any) -> T:
        value: T = await portal.nursery.start(self._hold, self._opener(*args, **kwargs))
        return value

    async def leave(self) -> None:
        """End the context, even if cancelled, and raise whatever it raised."""
        if os.getpid() != self._pid:
            return  # It is the parent process's to end.
        self._leaving.set()
        with trio.CancelScope(shield=True):
            await self._left.wait()
        if self._error is not None:
            raise self._error

    async def _hold(
        self, context: AbstractAsyncContextManager[T], task_status: trio.TaskStatus[T]
    ) -> None:
        entered = False
        try:
            async with context as value:
                portal.contexts.append(self)
                task_status.started(value)
                entered = True
                await self._leaving.wait()
        except BaseException as error:
            # Only a task that `start` has yet to hand over can be cancelled from outside.
            if not entered or _is_cancellation(error):
                raise
            self._error = error
        finally:
            if self in portal.contexts:
                portal.contexts.remove(self)
            self._left.set()


def _is_cancellation(error: BaseException) -> bool:
    if isinstance(error, BaseExceptionGroup):
        return error.subgroup(trio.Cancelled) is not None
    return isinstance(error, trio.Cancelled)


async def ask(send: Callable[[Callable[[Callable[[], T]], None]], object]) -> T:
    """Wait for another thread's answer.

    `send` is given a function for that thread, which takes one that returns or raises the answer.
    """
    answers: list[Callable[[], T]] = []
    answered = trio.Event()

    def answer(get: Callable[[], T]) -> None:
        answers.append(get)
        portal.soon(answered.set)

    send(answer)
    await answered.wait()
    return answers[0]()

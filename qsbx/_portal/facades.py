"""What facades of both kinds share: the handle behind them, and clean-up after cancellation.

In trio, a call either is cancelled or has its result delivered. Across threads a cancellation can
cross with the result, so results that own something are released here.
"""

import functools
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from typing import Any, Generic, ParamSpec, TypeVar

import trio

from .. import _tasks
from .._api.host import Host
from .._api.sandbox import Sandbox
from .._model.errors import StaleHandle
from .thread import Call, OpenContext

P = ParamSpec("P")
R = TypeVar("R")
T = TypeVar("T")


class Facade(Generic[T]):
    """Wraps a handle that lives on the trio thread.

    Made from another facade, as in `qsbx.aio.Sandbox(blocking)`, it wraps the same handle.
    """

    def __init__(self, handle: "T | Facade[T]") -> None:
        self.__handle: T = unwrap(handle)
        self.__pid = os.getpid()

    def __repr__(self) -> str:
        return repr(self.__handle)

    @property
    def _handle(self) -> T:
        if os.getpid() != self.__pid:
            raise StaleHandle(
                "this handle belongs to the process that this one was forked from",
                hint="open a host here, and find the sandbox with `get`",
            )
        return self.__handle

    @property
    def _reads(self) -> "Reads":
        handle = self._handle
        # In one step, since several threads may share a facade.
        reads: Reads = vars(self).setdefault("reads", Reads(handle))
        return reads


def unwrap(value: object) -> Any:
    """Return the handle behind a facade, and anything else as it is."""
    return value._handle if isinstance(value, Facade) else value


class BaseContext(Generic[T]):
    """A trio context manager that has yet to be entered, and how to `wrap` what it yields."""

    def __init__(
        self,
        wrap: Callable[[Any], T],
        opener: Callable[P, AbstractAsyncContextManager[Any]],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> None:
        self._wrap = wrap
        self._context = OpenContext(opener)
        self._arguments = [(args, kwargs)]

    def _enter(self, call: Callable[..., R]) -> R:
        if not self._arguments:
            raise RuntimeError("this context manager can be entered only once")
        args, kwargs = self._arguments.pop()
        return call(self._context.enter, *args, **kwargs)


class Reads:
    """Reads a stream or an async iterator, and keeps what a cancelled read got for the next."""

    def __init__(self, source: Any) -> None:
        self._source = source
        self._items: AsyncIterator[Any] | None = None
        self._unread: list[Any] = []

    @property
    def unclaimed_bytes(self) -> int:
        return sum(map(len, self._unread))

    async def receive_some(self, max_bytes: int | None = None) -> bytes:
        if not self._unread or (max_bytes is not None and max_bytes < 1):
            return bytes(await self._source.receive_some(max_bytes))
        data: bytes = self._unread.pop()
        if max_bytes is not None and len(data) > max_bytes:
            self._unread.append(data[max_bytes:])
        return data[:max_bytes]

    async def next(self) -> list[Any]:
        """Return a list of the next item, which is empty at the end."""
        if isinstance(self._source, trio.abc.ReceiveStream):
            return [data] if (data := await self.receive_some()) else []
        if self._unread:
            return [self._unread.pop()]
        if self._items is None:
            self._items = aiter(self._source)
        try:
            return [await anext(self._items)]
        except StopAsyncIteration:
            return []

    async def put_back(self, items: list[Any]) -> None:
        self._unread += items


_UNDO: dict[object, Callable[[Any, Any], Awaitable[object]]] = {
    Host.create: lambda _, sandbox: sandbox.destroy(),
    Sandbox.fork: lambda _, forks: _tasks.gather(fork.destroy for fork in forks),
    Sandbox.spawn: lambda _, process: process.kill(),
    Reads.receive_some: lambda reads, data: reads.put_back([data] if data else []),
    Reads.next: Reads.put_back,
    OpenContext.enter: lambda context, _: context.leave(),
}


def undo_like_create(method: object) -> None:
    """Have a call of `method` that is cancelled too late destroy the sandbox that it made."""
    _UNDO[method] = _UNDO[Host.create]


async def _close_if_stream(_: object, value: object) -> None:
    if isinstance(value, trio.abc.AsyncResource):
        await trio.aclose_forcefully(value)


def prepare(
    function: Callable[..., Awaitable[T]],
    args: tuple[object, ...],
    kwargs: dict[str, object],
    adapt: Callable[[object], object],
) -> Call[T]:
    """Return a call of `function` whose arguments have been through `adapt`."""
    undo = _UNDO.get(getattr(function, "__func__", None), _close_if_stream)
    adapted = {name: adapt(value) for name, value in kwargs.items()}
    return Call(
        functools.partial(function, *map(adapt, args), **adapted),
        functools.partial(undo, getattr(function, "__self__", None)),
    )

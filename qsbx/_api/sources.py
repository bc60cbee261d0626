"""What callers supply: data, which is cut into chunks, and callbacks."""

import inspect
from collections.abc import AsyncIterable, Awaitable, Callable, Iterable
from typing import IO, Any, TypeVar

import trio

from .._model.errors import InvalidOption

T = TypeVar("T")
Data = bytes | bytearray | memoryview | str
Source = (
    Data | AsyncIterable[bytes] | AsyncIterable[str] | Iterable[bytes] | Iterable[str] | IO[bytes]
)


def check_callback(option: str, callback: object) -> None:
    if callback is not None and not callable(callback):
        raise InvalidOption(f"{option}={callback!r} is not a function")


async def deliver(callback: Callable[[T], object] | None, value: T) -> None:
    """Call `callback`, if there is one, and wait for it if it is async."""
    if callback is not None and inspect.isawaitable(pending := callback(value)):
        await pending


def as_bytes(data: Any) -> memoryview:
    try:
        if isinstance(data, str):
            data = data.encode(errors="surrogateescape")
        view = memoryview(data)
    except (TypeError, UnicodeError):
        raise InvalidOption(f"expected bytes or valid text, not {type(data).__name__}") from None
    return view.cast("B") if view.c_contiguous else memoryview(view.tobytes())


class Chunks:
    """Reads bytes, text, a file, or an iterable or async iterable of bytes or text."""

    def __init__(self, source: Source) -> None:
        self._rest = memoryview(b"")
        self._pull: Callable[[], Awaitable[Any]] | None = None
        if isinstance(source, Data):
            self._rest = as_bytes(source)
        elif isinstance(source, AsyncIterable):
            items = aiter(source)
            self._pull = lambda: anext(items, None)
        elif hasattr(source, "read"):
            read = getattr(source, "read1", source.read)
            self._pull = lambda: _on_thread(lambda: read(1 << 20) or None)
        elif isinstance(source, Iterable):
            pieces = iter(source)
            self._pull = lambda: _on_thread(lambda: next(pieces, None))
        else:
            raise InvalidOption(f"cannot read data from {type(source).__name__}")

    @property
    def exhausted(self) -> bool:
        return self._pull is None and not self._rest

    def take_ready(self, size: int) -> bytes:
        chunk, self._rest = bytes(self._rest[:size]), self._rest[size:]
        return chunk

    async def some(self, size: int) -> bytes:
        """Return up to `size` bytes as soon as there are any, and b"" at the end."""
        while not self._rest and self._pull is not None:
            if (piece := await self._pull()) is None:
                self._pull = None
            else:
                self._rest = as_bytes(piece)
        return self.take_ready(size)

    async def full(self, size: int) -> bytes:
        """Return `size` bytes, or fewer only at the end."""
        parts = []
        while size and (part := await self.some(size)):
            parts.append(part)
            size -= len(part)
        return b"".join(parts)


async def _on_thread(function: Callable[[], object]) -> object:
    # A read from a terminal or pipe may never return.
    return await trio.to_thread.run_sync(function, abandon_on_cancel=True)

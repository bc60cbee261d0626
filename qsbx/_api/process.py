"""The handle on a spawned process."""

import signal as signals
from collections.abc import Awaitable, Callable
from typing import Literal

import attrs

from .._model import guest
from .._model.errors import InvalidOption, OutputLost, ProtocolError
from .._model.results import Exit, Output, ProcessInfo
from .link import Link, ProcessKey, require_range
from .streams import InputStream, OutputStream, read_output

_STREAMS = ("stdout", "stderr")


def checked_size(rows: int, columns: int) -> tuple[int, int]:
    require_range("rows", rows, 1, 65535)
    require_range("columns", columns, 1, 65535)
    return rows, columns


class Process:
    """A process in a sandbox. It goes on whatever becomes of this handle.

    Attributes:
        id: What `Sandbox.attach` takes.
        pid: Its process id in the guest, or None if its program could not be executed.
        stdout: With a terminal or `merge_stderr`, this has all its output.
    """

    def __init__(
        self, link: Link, epoch: str, info: ProcessInfo, offsets: tuple[int | None, int | None]
    ) -> None:
        self._link = link
        self._info = ProcessInfo(**{n: getattr(info, n) for n in attrs.fields_dict(ProcessInfo)})
        self._key = key = ProcessKey(sandbox=link.sandbox, epoch=epoch, id=info.id)
        self.id: str = info.id
        self.name: str | None = info.name
        self.pid: int | None = info.pid
        self.stdin: InputStream = InputStream(link, key)
        self.stdout: OutputStream = OutputStream(link, key, 0, offsets[0])
        self.stderr: OutputStream = OutputStream(link, key, 1, offsets[1])

    def __repr__(self) -> str:
        return f"<qsbx.Process {self.name or self.id}>"

    async def wait(self) -> Exit:
        """Wait for it to end, which keeps the sandbox awake. Cancelling this leaves it running."""
        return await self._link.call(guest.Wait(**self._key))

    async def read(
        self, offset: int = 0, *, stream: Literal["stdout", "stderr"] = "stdout", wait: bool = False
    ) -> Output:
        """Return up to 256 KiB of output from `offset`, without ever holding the process up.

        With `wait`, return only when there is some, or the stream has ended.
        """
        require_range("offset", offset, 0, 1 << 62)
        if stream not in _STREAMS:
            raise InvalidOption(f"stream={stream!r} is not 'stdout' or 'stderr'")
        index = _STREAMS.index(stream)
        return await read_output(self._link, self._key, index, offset, reader=None, wait=wait)

    async def _follow(self, take: Callable[[int, bytes], Awaitable[None]]) -> Exit:
        """Give `take` both streams, each by its index, and wait. They share each round trip."""
        offsets = [self.stdout.offset, self.stderr.offset]
        may_lose = [self.stdout._from_oldest, self.stderr._from_oldest]
        reader = self._link.new_resource_id()
        try:
            while True:
                asked = guest.Listen(**self._key, reader=reader, offsets=(*offsets,), wait=True)
                polled = await self._link.call(asked)
                for index, chunk in enumerate(polled.chunks):
                    if chunk is None:
                        raise ProtocolError("the agent did not send the output that was asked for")
                    if (lost := chunk.offset - offsets[index]) > 0 and not may_lose[index]:
                        raise OutputLost(f"{lost} bytes were overwritten before they were read")
                    offsets[index], may_lose[index] = chunk.offset + len(chunk.data), False
                    if chunk.data:
                        await take(index, chunk.data)
                if all(chunk and chunk.eof for chunk in polled.chunks):
                    return polled.exit or await self.wait()
        finally:
            await self._link.release(reader)

    async def send_signal(self, signal: int | str) -> None:
        """Signal its process group, if it still runs, by number or by a name such as "TERM"."""
        if isinstance(signal, str):
            name = "SIG" + signal.strip().upper().removeprefix("SIG")
            if name not in signals.Signals.__members__:
                raise InvalidOption(f"{signal!r} is not the name of a signal")
            signal = signals.Signals[name]
        number = signal.value if isinstance(signal, signals.Signals) else signal
        require_range("signal", number, 1, 64)
        await self._link.call(guest.Signal(**self._key, number=number))

    async def kill(self) -> None:
        """Kill it and every process that it started, and wait until they are gone."""
        await self._link.call(guest.Kill(**self._key, forget=False))

    async def resize(self, rows: int, columns: int) -> None:
        """Change the size of its terminal."""
        checked_size(rows, columns)
        await self._link.call(guest.Resize(**self._key, rows=rows, columns=columns))

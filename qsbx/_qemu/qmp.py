"""QMP for trio. qemu.qmp's client needs asyncio, so all clients share one asyncio thread."""

import asyncio
import contextlib
import logging
import socket
import threading
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator, Sequence
from typing import Any, TypeVar

import trio
from qemu.qmp import ExecuteError, Message, QMPClient, QMPError

T = TypeVar("T")
Command = tuple[str, Any]
QmpEvent = tuple[str, dict[str, Any]]

_MAX_QUEUED_EVENTS = 256

# The client logs an error whenever QEMU goes, which is routine here and is raised where it matters.
_client_log = logging.getLogger("qsbx.qmp")
_client_log.setLevel(logging.CRITICAL)


class QemuError(Exception):
    """QEMU refused a command, or an operation of its failed."""


class QemuGone(QemuError):
    """QEMU closed its monitor."""


class AsyncioThread:
    """The asyncio thread, which starts with its first use."""

    def __init__(self) -> None:
        self._loop: asyncio.AbstractEventLoop | None = None
        self._thread: threading.Thread | None = None

    async def run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Await `coroutine` on the thread. Cancelling this cancels it."""
        if self._loop is None:
            self._loop = asyncio.SelectorEventLoop()
            self._thread = threading.Thread(
                target=self._loop.run_forever, name="qsbx-qmp", daemon=True
            )
            self._thread.start()
        done, token = trio.Event(), trio.lowlevel.current_trio_token()
        future = asyncio.run_coroutine_threadsafe(coroutine, self._loop)
        future.add_done_callback(lambda _: _call_in_trio(token, done.set))
        try:
            await done.wait()
        finally:
            future.cancel()
        return future.result()

    async def aclose(self) -> None:
        if self._loop is not None and self._thread is not None:
            with trio.CancelScope(shield=True):
                await self.run(_end_other_tasks())
                self._loop.call_soon_threadsafe(self._loop.stop)
                await trio.to_thread.run_sync(self._thread.join)
            self._loop.close()


async def _end_other_tasks() -> None:
    others = asyncio.all_tasks() - {asyncio.current_task()}
    for task in others:
        task.cancel()
    await asyncio.gather(*others, return_exceptions=True)


def _call_in_trio(
    token: trio.lowlevel.TrioToken, function: Callable[..., None], *args: Any
) -> None:
    with contextlib.suppress(trio.RunFinishedError):
        token.run_sync_soon(function, *args)


class Monitor:
    """One QMP connection. `on_event` is called in trio with each event.

    Attributes:
        capabilities: The migration capabilities that are on, or None if that is not known.
        release: QEMU's major and minor version, once connected.
    """

    def __init__(self, qmp_thread: AsyncioThread, on_event: Callable[[QmpEvent], None]) -> None:
        self._qmp_thread = qmp_thread
        self.capabilities: set[str] | None = None
        self.release = (0, 0)
        self._on_event = on_event
        self._token = trio.lowlevel.current_trio_token()
        self._client: QMPClient | None = None
        self._socket: socket.socket | None = None
        self._subscribers: set[trio.MemorySendChannel[QmpEvent]] = set()
        self._one_at_a_time = trio.Lock()
        # The client trips over itself if it is disconnected while a failed connect clears up.
        self._connecting = asyncio.Lock()

    async def connect(self, connected: socket.socket) -> None:
        """Take over a socket and negotiate."""
        self._socket = connected
        await self._translated(self._connect(connected.dup()))

    async def execute(self, command: str, args: object = None, *, fd: int | None = None) -> Any:
        """Run a command, first passing `fd` to QEMU if there is one."""
        return (await self.execute_all([(command, args)], fd=fd))[0]

    async def execute_all(self, commands: Sequence[Command], *, fd: int | None = None) -> list[Any]:
        """Like `execute`, for each in turn, with one trip to the asyncio thread."""
        async with self._one_at_a_time:
            return await self._translated(self._execute(commands, fd))

    @contextlib.contextmanager
    def events(self) -> Iterator[AsyncIterator[QmpEvent]]:
        """Subscribe to events. Do this before the command that causes them."""
        sender, receiver = trio.open_memory_channel[QmpEvent](_MAX_QUEUED_EVENTS)
        self._subscribers.add(sender)
        try:
            yield receiver
        finally:
            self._subscribers.discard(sender)

    async def aclose(self) -> None:
        if (sock := self._socket) is not None:
            self._socket = None
            # The client would otherwise wait to flush its writes to a QEMU that is not reading.
            with sock, contextlib.suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)
            with trio.CancelScope(shield=True):
                await self._qmp_thread.run(self._disconnect())

    async def _translated(self, coroutine: Coroutine[Any, Any, T]) -> T:
        try:
            return await self._qmp_thread.run(coroutine)
        except ExecuteError as error:
            raise QemuError(str(error)) from None
        except (QMPError, OSError, EOFError) as error:
            raise QemuGone(f"QEMU closed its monitor: {error}") from None

    def _dispatch(self, event: QmpEvent) -> None:
        self._on_event(event)
        for subscriber in self._subscribers:
            with contextlib.suppress(trio.WouldBlock):
                subscriber.send_nowait(event)

    # The rest runs on the asyncio thread.

    async def _connect(self, sock: socket.socket) -> None:
        self._client = client = QMPClient()
        client.logger = _client_log
        client.events.event_filter = self._forward  # It keeps for ever whatever this accepts.
        try:
            async with self._connecting:
                await client.connect(sock)
            assert client.greeting is not None
            version = client.greeting.QMP.version["qemu"]
            assert isinstance(version, dict)
            self.release = (version["major"], version["minor"])
        except BaseException:
            await self._disconnect()
            sock.close()
            raise

    def _forward(self, message: Message) -> bool:
        _call_in_trio(self._token, self._dispatch, (message["event"], message.get("data", {})))
        return False

    async def _execute(self, commands: Sequence[Command], fd: int | None) -> list[Any]:
        if self._client is None or self._socket is None:
            raise EOFError("not connected")
        if fd is not None:
            socket.send_fds(self._socket, [b" "], [fd])
        return [await self._client.execute(*command) for command in commands]

    async def _disconnect(self) -> None:
        if self._client is not None:
            with contextlib.suppress(QMPError, OSError, EOFError):
                async with self._connecting:
                    await self._client.disconnect()

"""Keeping the board up to date, with calls that neither wake a sandbox nor count as use."""

import math
import time
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any

import trio

import qsbx

from ..._tasks import first_error
from . import formats
from .board import Board, Detail, Row, Tab

TICK = 1.0
CALL_TIMEOUT = 5.0  # Longer than a host waits for a guest, so the host itself is silent.
MAX_PER_TICK = 32  # With more awake than this, those that are out of sight take turns.
MAX_IN_FLIGHT = 64
_BACK_OFF = 10.0
_DEBOUNCE_SECONDS = 0.1  # So that holding an arrow key fetches nothing for the rows that it passes.
_PEEK_SECONDS = 1.5
_PAST_ENTRIES = 500
_MAX_LIST_PAUSE = 5.0


class Wakeup:
    """An event that clears itself when its one waiter wakes."""

    def __init__(self) -> None:
        self._event = trio.Event()

    def set(self) -> None:
        self._event.set()

    async def wait(self, seconds: float = math.inf) -> None:
        with trio.move_on_after(seconds):
            await self._event.wait()
        self._event = trio.Event()


class Feed:
    """Every call has a task of its own, so one that hangs holds up nothing else."""

    def __init__(self, host: qsbx.Host, board: Board, changed: Callable[[], None]) -> None:
        self._host = host
        self._board = board
        self._changed = changed
        self._handles: dict[str, qsbx.Sandbox] = {}
        self._measuring: set[Row] = set()
        self._relist = Wakeup()
        self._refocus = Wakeup()

    async def run(self) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._keep_listing)
            nursery.start_soon(self._keep_focus)
            while True:
                room = min(MAX_PER_TICK, MAX_IN_FLIGHT - len(self._measuring))
                due = self._board.due(trio.current_time())
                for row in [row for row in due if row not in self._measuring][:room]:
                    self._measuring.add(row)
                    nursery.start_soon(self._measure_in_turn, row)
                await trio.sleep(TICK)

    def relist(self) -> None:
        self._relist.set()

    def refocus(self) -> None:
        """Follow the board's selection and tab, if they have changed."""
        self._refocus.set()

    async def handle(self, row: Row) -> qsbx.Sandbox:
        if (sb := self._handles.get(row.info.id)) is None:
            sb = self._handles[row.info.id] = await self._host.get(row.info.id)
        return sb

    async def measure(self, row: Row) -> None:
        async def work() -> None:
            row.measure(await (await self.handle(row)).stats())

        row.due = trio.current_time()
        if row.info.state != "creating" and (error := await _attempt(work)):
            row.fail(formats.error_text(error))
            row.due = trio.current_time() + _pause(error, _BACK_OFF)

    async def _measure_in_turn(self, row: Row) -> None:
        await self.measure(row)
        self._measuring.discard(row)
        self._changed()

    async def _keep_listing(self) -> None:
        while True:
            began = trio.current_time()
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._report_slow_host)
                await self._list()
                nursery.cancel_scope.cancel()
            self._changed()
            # With very many sandboxes, listing takes a tenth of the time at most.
            pause = min(max(TICK, 10 * (trio.current_time() - began)), _MAX_LIST_PAUSE)
            await self._relist.wait(pause)

    async def _report_slow_host(self) -> None:
        await trio.sleep(CALL_TIMEOUT / 2)
        self._board.problem = self._board.problem or "the host is not answering"

    async def _list(self) -> None:
        try:
            infos = await self._host.list()
        except qsbx.PermissionDenied:  # The token was revoked or has expired, which is for good.
            raise
        except qsbx.Error as error:
            self._board.problem = formats.error_text(error)
            return
        if self._board.problem:  # The host was down, so measure every row again now.
            for row in self._board.rows.values():
                row.due = -math.inf
        self._board.update(infos, time.time())
        self._handles = {id: sb for id, sb in self._handles.items() if id in self._board.rows}
        self.refocus()

    async def _keep_focus(self) -> None:
        board = self._board
        while True:
            row, detail = board.selected, board.detail
            state = row and row.info.state
            async with trio.open_nursery() as nursery:
                if row is not None:
                    nursery.start_soon(self._watch, row, board.tab, detail)
                while board.detail is detail and state == (row and row.info.state):
                    await self._refocus.wait()
                nursery.cancel_scope.cancel()

    async def _watch(self, row: Row, tab: Tab, detail: Detail) -> None:
        async def peek() -> None:
            seen = await (await self.handle(row)).peek() if row.info.state == "running" else None
            detail.see(seen, trio.current_time(), row.info.cpus)

        async def console() -> None:
            detail.console = await (await self.handle(row)).console()

        async def poll(work: Callable[[], Awaitable[None]], seconds: float) -> None:
            while True:
                error = await _attempt(work)
                detail.problem, detail.loaded = formats.error_text(error) if error else "", True
                self._changed()
                await trio.sleep(_pause(error, seconds))

        await trio.sleep(_DEBOUNCE_SECONDS)
        async with trio.open_nursery() as nursery:
            if tab in (Tab.PROCESSES, Tab.COMMANDS):
                nursery.start_soon(poll, peek, _PEEK_SECONDS)
            elif tab is Tab.CONSOLE:
                nursery.start_soon(poll, console, _PEEK_SECONDS)
            elif tab is Tab.AUDIT:
                nursery.start_soon(self._follow, row, detail, detail.entries, {})
            elif tab is Tab.NETWORK:
                # Kept separately, so that heavy traffic cannot push the denials out.
                ended = {"types": ["ConnectionClosed", "ConnectionFailed"]}
                denied = {"types": ["ConnectionDenied", "Lookup"], "denied": True}
                nursery.start_soon(self._follow, row, detail, detail.entries, ended)
                nursery.start_soon(self._follow, row, detail, detail.denials, denied)
            while True:
                await self.measure(row)
                self._changed()
                await trio.sleep(TICK if row.due < math.inf else math.inf)

    async def _follow(
        self, row: Row, detail: Detail, kept: deque[qsbx.AuditEntry], filters: dict[str, Any]
    ) -> None:
        while True:
            error = None
            try:
                following = self._host.audit.follow(row.info.id, last=_PAST_ENTRIES, **filters)
                async with following as entries:
                    detail.problem, detail.loaded = "", True
                    self._changed()
                    seen = kept[-1].seq if kept else 0
                    async for entry in entries:
                        if entry.seq > seen:
                            kept.append(entry)
                            self._changed()
            except* qsbx.Error as group:
                detail.problem = formats.error_text(error := first_error(group))
                self._changed()
            await trio.sleep(_pause(error, TICK))


async def _attempt(work: Callable[[], Awaitable[None]]) -> qsbx.Error | None:
    with trio.move_on_after(CALL_TIMEOUT):
        try:
            await work()
        except qsbx.Error as error:
            return error
        return None
    return qsbx.Error("its owner is not answering")


def _pause(error: qsbx.Error | None, seconds: float) -> float:
    """Return the wait before the next try: for ever after a denial, since each is audited."""
    return math.inf if isinstance(error, qsbx.PermissionDenied) else seconds

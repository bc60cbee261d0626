"""The live screen: keys in, frames out."""

import signal
import time

import trio

import qsbx

from ..._tasks import first_error
from .. import attached, stdio
from ..output import complain, note
from . import actions, controls, formats, frame
from .board import Action, Board, Notice
from .feed import TICK, Feed, Wakeup
from .terminal import Terminal

_FRAME_SECONDS = 0.03  # The least between frames.
_BATCH_SECONDS = 0.15  # Changes within this time share one frame. A key is drawn at once.


class Session:
    def __init__(self, host: qsbx.Host, board: Board) -> None:
        self._board = board
        self._terminal = Terminal()
        self._redraw = Wakeup()
        self._changed = Wakeup()
        self._feed = Feed(host, board, self._changed.set)
        self._pending: set[Action] = set()
        self._has_quit = False
        self._status = 0

    async def run(self) -> int:
        """Show the screen until the user quits, then finish what they asked for."""
        async with trio.open_nursery() as acting:
            # Released first, since a destroy cannot be cancelled and may take long.
            with self._terminal.taken():
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(self._feed.run)
                    nursery.start_soon(self._batch_changes)
                    nursery.start_soon(self._keep_drawing)
                    await self._run_keys(acting)
                    nursery.cancel_scope.cancel()
            self._has_quit = True
            for action in self._pending:
                note(f"waiting to {action.verb} {action.row.info.name}")
        return self._status

    async def _run_keys(self, acting: trio.Nursery) -> None:
        while True:
            # Only while keys are read, since a shell handles resizes itself.
            async with trio.open_nursery() as nursery:
                await nursery.start(self._follow_resizes)
                outcome = await self._handle_keys(acting)
                nursery.cancel_scope.cancel()
            if outcome == "quit":
                return
            if isinstance(outcome, Action):
                await self._shell(outcome)
            else:
                self._terminal.suspend()
            self._redraw.set()

    async def _handle_keys(self, acting: trio.Nursery) -> controls.Outcome:
        """Return when a key quits, suspends or opens a shell."""
        while True:
            for key in await self._terminal.keys():
                outcome = controls.press(self._board, key)
                if outcome == "redraw":
                    self._terminal.invalidate()
                elif isinstance(outcome, Action) and outcome.verb != "shell":
                    if outcome not in self._pending:  # A key that is held down asks once.
                        self._pending.add(outcome)
                        acting.start_soon(self._act, outcome)
                elif outcome is not None:
                    return outcome
            self._feed.refocus()
            self._redraw.set()

    async def _act(self, action: Action) -> None:
        notice = await actions.perform(action, self._board, self._feed)
        self._pending.remove(action)
        self._redraw.set()
        if self._has_quit and notice.failed:
            complain("error", notice.text)
            self._status = 1

    async def _shell(self, action: Action) -> None:
        name = action.row.info.name
        with self._terminal.released():
            print(f"A shell in {formats.line(name)}. Exit it to go back to qsbx top.", flush=True)
            try:
                ended = await attached.shell(await self._feed.handle(action.row))
                self._board.notice = Notice.of(f"the shell {ended.describe()}", time.time())
            except* qsbx.Error as group:
                text = f"the shell in {name} failed: {formats.error_text(first_error(group))}"
                self._board.notice = Notice.of(text, time.time(), failed=True)
        self._feed.relist()

    async def _follow_resizes(self, task_status: trio.TaskStatus[None]) -> None:
        with trio.open_signal_receiver(signal.SIGWINCH, signal.SIGCONT) as signals:
            task_status.started()
            async for _ in signals:
                self._terminal.invalidate()
                self._redraw.set()

    async def _batch_changes(self) -> None:
        while True:
            await self._changed.wait(TICK)
            await trio.sleep(_BATCH_SECONDS)
            self._board.arrange()
            self._redraw.set()

    async def _keep_drawing(self) -> None:
        while True:
            height, width = stdio.terminal_size()
            self._terminal.draw(frame.draw(self._board, width, height, time.time()))
            await trio.sleep(_FRAME_SECONDS)
            await self._redraw.wait()

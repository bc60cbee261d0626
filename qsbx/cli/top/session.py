"""The live screen: keys in, frames out."""

import signal
import time

import trio

import qsbx

from ..._tasks import first_error
from .. import attached, stdio
from ..output import complain, note
from . import actions, controls, frame, words
from .board import Action, Board, Notice
from .feed import TICK, Bell, Feed
from .terminal import Terminal

_FRAME_SECONDS = 0.03  # The least between frames.
_GATHER_SECONDS = 0.15  # News waits so long for more news. A key does not wait.


class Session:
    def __init__(self, host: qsbx.Host, board: Board) -> None:
        self._board = board
        self._terminal = Terminal()
        self._redraw = Bell()
        self._news = Bell()
        self._feed = Feed(host, board, self._news.ring)
        self._pending: set[Action] = set()
        self._over = False
        self._status = 0

    async def run(self) -> int:
        """Show the screen until the user quits, then finish what they asked for."""
        async with trio.open_nursery() as acting:
            # Inside, since a destroy cannot be cancelled and the terminal must not wait for it.
            with self._terminal.taken():
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(self._feed.run)
                    nursery.start_soon(self._gather_news)
                    nursery.start_soon(self._keep_drawing)
                    await self._obey(acting)
                    nursery.cancel_scope.cancel()
            self._over = True
            for action in self._pending:
                note(f"waiting to {action.verb} {action.row.info.name}")
        return self._status

    async def _obey(self, acting: trio.Nursery) -> None:
        while True:
            outcome = await self._next_outcome(acting)
            if outcome == "quit":
                return
            if isinstance(outcome, Action):
                await self._shell(outcome)
            else:
                self._terminal.suspend()
            self._redraw.ring()

    async def _next_outcome(self, acting: trio.Nursery) -> controls.Outcome:
        """Handle keys until one needs the terminal. A shell then has the resizes to itself."""
        async with trio.open_nursery() as nursery:
            await nursery.start(self._follow_resizes)
            outcome = await self._handle_keys(acting)
            nursery.cancel_scope.cancel()
        return outcome

    async def _handle_keys(self, acting: trio.Nursery) -> controls.Outcome:
        while True:
            for key in await self._terminal.keys():
                outcome = controls.press(self._board, key)
                if outcome == "redraw":
                    self._terminal.forget()
                elif isinstance(outcome, Action) and outcome.verb != "shell":
                    if outcome not in self._pending:  # A key that is held down asks once.
                        self._pending.add(outcome)
                        acting.start_soon(self._act, outcome)
                elif outcome is not None:
                    return outcome
            self._feed.refocus()
            self._redraw.ring()

    async def _act(self, action: Action) -> None:
        notice = await actions.perform(action, self._board, self._feed)
        self._pending.remove(action)
        self._redraw.ring()
        if self._over and notice.failed:
            complain("error", notice.text)
            self._status = 1

    async def _shell(self, action: Action) -> None:
        name = action.row.info.name
        with self._terminal.lent():
            print(f"A shell in {words.line(name)}. Exit it to go back to qsbx top.", flush=True)
            try:
                ended = await attached.shell(await self._feed.handle(action.row))
                self._board.notice = Notice.of(f"the shell {ended.describe()}", time.time())
            except* qsbx.Error as group:
                text = f"the shell in {name} failed: {words.trouble(first_error(group))}"
                self._board.notice = Notice.of(text, time.time(), failed=True)
        self._feed.relist()

    async def _follow_resizes(self, task_status: trio.TaskStatus[None]) -> None:
        with trio.open_signal_receiver(signal.SIGWINCH, signal.SIGCONT) as signals:
            task_status.started()
            async for _ in signals:
                self._terminal.forget()
                self._redraw.ring()

    async def _gather_news(self) -> None:
        while True:
            await self._news.wait(TICK)
            await trio.sleep(_GATHER_SECONDS)
            self._board.arrange()
            self._redraw.ring()

    async def _keep_drawing(self) -> None:
        while True:
            height, width = stdio.terminal_size()
            self._terminal.draw(frame.draw(self._board, width, height, time.time()))
            await trio.sleep(_FRAME_SECONDS)
            await self._redraw.wait()

"""Retiring the tokens of a move, once there is nothing left for them to reach.

They are needed while their sandbox or a fork of it is in this home, or while clients can be sent on
to the host that it went to. Whether it has ended there is for that host to say, which may have to
ask the next. Everything is read from the home, so it does not matter which process saw the end.

A retired token is not listed, and its calls raise SandboxGone, but a source that never heard the
outcome of its move can still ask for it. Tokens stay while the next host cannot be reached, or is
too old to know the question, until `gc` removes the record of the move.
"""

import contextlib
import functools
import time
from collections import defaultdict
from collections.abc import Collection

import trio

from .. import _tasks
from .._machine.context import Context
from .._migration import arrival, next_hosts
from .._model import migration as m
from .._model.errors import Error, NotFound, PermissionDenied
from .._model.events import Event, StateChanged
from .._model.records import Leaving
from .._model.states import State
from .._model.tokens import TokenInfo
from .._store.home import Home, blocking
from . import tokens

INVITATION_SECONDS = 86400.0  # How long an unused invitation lasts.
WAIT_SECONDS = 3.0  # How long a caller waits for other hosts.
REVIEW_SECONDS = 600.0
_ASK_SECONDS = 10.0
_ASKS_AT_ONCE = 4  # Of each host.
_SHARE = 0.75  # Each host gives the next this share of its own time limit, so a loop ends.
_LEAST_SECONDS = 0.05
_BATCH_SECONDS = 1.0  # Sandboxes often end together, and one look at the tokens does for all.


class Retirement:
    def __init__(self, context: Context) -> None:
        self._home, self._spawn = context.home, context.spawn
        self._some_ended = trio.Event()

    def note(self, event: Event) -> None:
        if isinstance(event, StateChanged) and event.state is State.DESTROYED:
            self._some_ended.set()

    async def watch_ends(self) -> None:
        """Retire tokens soon after their sandbox has ended in this process, or by its sweep."""
        while True:
            await self._some_ended.wait()
            await trio.sleep(_BATCH_SECONDS)
            self._some_ended = trio.Event()
            with contextlib.suppress(Error, OSError):  # The next review tries again.
                if self._home.receipts.all():
                    await self._retire(await self._in_force(), refused=())

    async def keep_reviewing(self) -> None:
        while True:
            with contextlib.suppress(Error, OSError):  # Callers will meet the same error.
                if self._home.tokens.list_keys():
                    await self.review(float("inf"))
            await trio.sleep(REVIEW_SECONDS)

    async def review(self, seconds: float = WAIT_SECONDS) -> None:
        """Retire all that can be. A host that does not answer within `seconds` changes nothing."""
        infos = await self._in_force()
        refused = await self._ask_if_alive({info.sandbox or "" for info in infos}, seconds)
        await self._retire(infos, refused)

    async def is_alive(self, request: m.IsAlive) -> bool:
        """Tell the host that a sandbox came from whether it may still exist."""
        home, invited = self._home, tokens.invitation(self._home, request.move)
        sandbox = invited.sandbox or ""
        if sandbox in home.sandboxes:
            return True
        if not tokens.is_retired(home, invited):
            await self._retire([invited], await self._ask_if_alive([sandbox], request.seconds))
        if not tokens.is_retired(home, invited):
            return True
        if sandbox in home.departures:
            raise PermissionDenied("the host that the sandbox went to no longer answers for it")
        return False

    async def has_ended(self, sandbox: str) -> bool:
        """Whether a sandbox that has left is known to have ended, after asking."""
        if sandbox not in self._home.departures:
            return False
        await self._ask_if_alive([sandbox], WAIT_SECONDS)
        return sandbox not in self._home.departures

    async def _in_force(self) -> list[TokenInfo]:
        return [info for info in await blocking(tokens.list_all, self._home) if info.migration]

    async def _ask_if_alive(self, sandboxes: Collection[str], seconds: float) -> set[str]:
        """Close the departures of those that have ended. Return the moves that were refused."""
        refused: set[str] = set()
        each_gets = min(seconds, _ASK_SECONDS)
        if not sandboxes or each_gets < _LEAST_SECONDS:
            return refused
        turns = defaultdict[str, trio.Semaphore](lambda: trio.Semaphore(_ASKS_AT_ONCE))

        async def ask(sandbox: str, leaving: Leaving) -> None:
            request = m.IsAlive(move=leaving.move, seconds=each_gets * _SHARE)
            try:
                async with turns[leaving.to.url]:
                    alive = await next_hosts.call(leaving.to, request, self._spawn, each_gets)
            except (PermissionDenied, NotFound):
                refused.add(leaving.move)  # It may live, but no client can be sent on to it.
            except Error:
                pass
            else:
                if not alive:
                    await self._close_departure(sandbox, leaving)

        left = await blocking(lambda: {id: _last_move(self._home, id) for id in sandboxes})
        with trio.move_on_after(seconds):
            await _tasks.gather(functools.partial(ask, id, to) for id, to in left.items() if to)
        return refused

    async def _close_departure(self, sandbox: str, leaving: Leaving) -> None:
        async with self._home.lock():
            if _last_move(self._home, sandbox) == leaving:
                closed = await blocking(next_hosts.close_departure, self._home, sandbox)
                await self._home.discard(closed)

    async def _retire(self, infos: Collection[TokenInfo], refused: Collection[str]) -> None:
        home = self._home
        if not infos:
            return
        if await blocking(_unneeded, home, infos, refused):
            # Again under the lock, which keeps a sandbox from arriving or leaving during the look.
            async with home.lock():
                moves = await blocking(_unneeded, home, infos, refused)
            await tokens.retire(home, moves)


def _last_move(home: Home, sandbox: str) -> Leaving | None:
    with contextlib.suppress(Error):
        if departure := home.departures.read(sandbox):
            return departure.leaving
    return None


def _unneeded(home: Home, infos: Collection[TokenInfo], refused: Collection[str]) -> set[str]:
    """Return the moves whose tokens have nothing left to reach. This blocks."""
    moves = {i.migration for i in infos if i.migration and not _is_needed(home, i, refused)}
    if moves:
        moves -= {each.arrived_by for each in home.sandboxes.all()}
    return moves


def _is_needed(home: Home, info: TokenInfo, refused: Collection[str]) -> bool:
    move, sandbox = info.migration or "", info.sandbox or ""
    if move not in home.receipts:
        is_new = time.time() - info.created_at < INVITATION_SECONDS
        return is_new or arrival.trash_name(move) in home.trash
    if sandbox in home.sandboxes:
        return True
    if (leaving := _last_move(home, sandbox)) is not None:
        return leaving.move not in refused
    return sandbox in home.departures  # A record that cannot be read proves no end.

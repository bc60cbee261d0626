"""Making every call to a guest end, whatever the guest does.

The agent enforces a command's timeout, and knows best how the command ended. This is for a guest
that does not: the host then ends the wait itself, and has the command killed when that can be done.
"""

import contextlib
import signal
from collections import OrderedDict
from typing import Any

import attrs
import trio

from .._channel.channel import Channel
from .._model import cells, guest, syncing, traffic, trees
from .._model.errors import Error, OutcomeUnknown
from .._model.names import new_id
from .._model.results import Exit, Output

ALLOWANCE_SECONDS = 15.0  # For the agent to start a command, and to kill it in its own way.
LATE_SECONDS = 10.0  # Of waiting in all, for output that a caller reads after that.
CALL_SECONDS = 600.0  # For a request that waits for nothing but the guest's kernel.
TREE_SECONDS = 4 * 3600.0  # For one that may go through a whole disk.
MAX_TIMED = 4096  # Commands; more than a guest can have at once.
_LAST_OUTPUT_SECONDS = 2.0

_WAITS_FOR_A_PROGRAM = (
    *(guest.Run, guest.Poll, guest.Wait, guest.Listen, guest.Write),
    *(traffic.Send, traffic.Receive, traffic.WatchAttempt),
    *(syncing.ReadWatch, cells.RunCell, cells.PollCell),
)
_GOES_THROUGH_A_TREE = (
    *(guest.Copy, guest.Move, guest.Remove, guest.Sync),
    *(trees.InspectTree, syncing.DigestFiles),
)


@attrs.define
class _Timed:
    """A command's times, by the clock that runs only while its guest does."""

    began: float
    deadline: float
    late_seconds: float = LATE_SECONDS
    exit: Exit | None = None


class Timeouts:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._commands: OrderedDict[str, _Timed] = OrderedDict()

    def clear(self) -> None:
        self._commands.clear()

    def forget(self, id: str) -> None:
        self._commands.pop(id, None)

    def start(self, id: str, timeout: float) -> None:
        """Start a command's clock, unless it runs already."""
        now = self._channel.seconds_attached()
        self._commands.setdefault(id, _Timed(now, now + timeout + ALLOWANCE_SECONDS))
        if len(self._commands) > MAX_TIMED:
            self._commands.popitem(last=False)

    def remaining(self) -> dict[str, float]:
        """Return what is left of each command's timeout, for `start` at another host."""
        now = self._channel.seconds_attached() + ALLOWANCE_SECONDS
        return {id: max(0, timed.deadline - now) for id, timed in self._commands.items()}

    async def call(self, request: guest.GuestRequest[Any], args: object, epoch: str) -> Any:
        """Return the agent's reply, or else what it should have said by now."""
        if isinstance(request, guest.Run | guest.Spawn) and request.spec.timeout is not None:
            self.start(request.spec.id, request.spec.timeout)
        if isinstance(request, guest.Run | guest.Poll | guest.Wait):
            id = request.spec.id if isinstance(request, guest.Run) else request.id
            if (timed := self._commands.get(id)) is not None:
                return await self._within_timeout(request, args, epoch, id, timed)
        if isinstance(request, _WAITS_FOR_A_PROGRAM):
            return await self._channel.call(request.op, args, request.reply, id=request.call_id)
        seconds = TREE_SECONDS if isinstance(request, _GOES_THROUGH_A_TREE) else CALL_SECONDS
        with trio.move_on_after(seconds):
            return await self._channel.call(request.op, args, request.reply, id=request.call_id)
        raise OutcomeUnknown(
            f"the guest has not answered {request.op} in {seconds:g} s",
            hint="one of its filesystems may be frozen or stuck; `reboot` ends that",
        )

    async def _within_timeout(
        self,
        request: guest.Run | guest.Poll | guest.Wait,
        args: object,
        epoch: str,
        id: str,
        timed: _Timed,
    ) -> Any:
        channel, clock, call_id = self._channel, self._channel.seconds_attached, request.call_id
        asked = clock()
        limit = timed.deadline if asked < timed.deadline else asked + timed.late_seconds
        # The guest may be stopped for some of the wait. These requests can all be made again.
        while timed.exit is None and (left := limit - clock()) > 0:
            with trio.move_on_after(left):
                reply = await channel.call(request.op, args, request.reply, id=call_id)
                if asked >= timed.deadline:
                    timed.late_seconds = limit - clock()
                return reply
            call_id = new_id()
        if timed.exit is None:
            timed.exit = _timed_out(clock() - timed.began)
            channel.post("kill", {"id": id, "forget": False})
        if isinstance(request, guest.Wait):
            return timed.exit
        offsets = request.offsets if isinstance(request, guest.Poll) else (0, 0)
        return guest.Polled(
            epoch=epoch, chunks=await self._remaining_output(id, offsets), exit=timed.exit
        )

    async def _remaining_output(
        self, id: str, offsets: tuple[int | None, ...]
    ) -> tuple[Output | None, ...]:
        """Return what a command has printed from `offsets`, as the end of its output."""
        found: tuple[Output | None, ...] = (None, None)
        args = {"id": id, "reader": None, "offsets": list(offsets), "wait": False, "eager": True}
        with trio.move_on_after(_LAST_OUTPUT_SECONDS), contextlib.suppress(Error, OSError):
            found = (await self._channel.call("poll", args, guest.Polled)).chunks
        return tuple(
            attrs.evolve(chunk or Output(offset=offset or 0, data=b"", eof=True), eof=True)
            for chunk, offset in zip(found, (*offsets, None, None), strict=False)
        )


def _timed_out(duration: float) -> Exit:
    return Exit(
        exit_code=128 + signal.SIGKILL,
        signal=signal.SIGKILL.value,
        timed_out=True,
        oom_killed=False,
        process_limit_hit=False,
        duration=duration,
    )

"""What a guest's callers do not wait for in a move. Each test holds that back, and calls on."""

import contextlib

import trio

from qsbx._machine import lifecycle, teardown
from qsbx._migration.departure import Departures
from qsbx._migration.sending import Sending
from tests.support import guests
from tests.support.commands import output
from tests.support.processes import eventually


class Hold:
    """Keeps an async function from starting until `release`."""

    def __init__(self, monkeypatch, owner, name):
        self.reached, self._released = trio.Event(), trio.Event()
        real = getattr(owner, name)

        async def held(*args):
            self.reached.set()
            await self._released.wait()
            return await real(*args)

        monkeypatch.setattr(owner, name, held)

    def release(self):
        self._released.set()


@contextlib.asynccontextmanager
async def moving(sb, site, *holds):
    """Move a sandbox during the block, and release what is held at its end."""
    async with trio.open_nursery() as nursery:
        nursery.start_soon(sb.migrate, site.host)
        try:
            yield nursery
        finally:
            for hold in holds:
                hold.release()


async def queue_a_call(sb, nursery, monkeypatch):
    """Make a call that has to wait for a turn, and return the list that gets its output."""
    answers, waking = [], []

    async def wake(machine, real=lifecycle.wake):
        waking.append(machine.is_answering)
        await real(machine)

    async def call():
        answers.append(await output(sb, "echo hello"))

    monkeypatch.setattr(lifecycle, "wake", wake)
    nursery.start_soon(call)
    await eventually(lambda: waking == [False])
    return answers


async def test_a_call_that_comes_as_a_move_begins_does_not_wait_for_the_copy(a, b, monkeypatch):
    sb = await a.host.create(**guests.SMALL)
    start, copy = Hold(monkeypatch, Departures, "_move"), Hold(monkeypatch, Sending, "_offer")
    async with moving(sb, b, start, copy) as nursery:
        await start.reached.wait()
        answers = await queue_a_call(sb, nursery, monkeypatch)
        start.release()
        await eventually(lambda: answers == ["hello"])


async def test_a_waiting_call_follows_before_the_source_has_cleared_up(a, b, monkeypatch):
    sb = await a.host.create(**guests.SMALL)
    await sb.sleep()
    copy, removal = Hold(monkeypatch, Sending, "_offer"), Hold(monkeypatch, teardown, "remove_copy")
    async with moving(sb, b, copy, removal) as nursery:
        await copy.reached.wait()
        answers = await queue_a_call(sb, nursery, monkeypatch)
        copy.release()
        await eventually(lambda: answers == ["hello"])

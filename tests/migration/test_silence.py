"""What a guest's callers do not wait for in a move. Each test holds that back, and calls on."""

import contextlib
import os
import re
import threading
import types

import pytest
import trio

import qsbx
from qsbx._machine import lifecycle, teardown
from qsbx._machine.vm import Vm
from qsbx._migration.arrival import Arrivals
from qsbx._migration.departure import Departures
from qsbx._migration.sending import Sending
from qsbx._qemu import live_copy
from qsbx._store import files, folders, transfer
from qsbx._store.marks import Receipts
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


@pytest.fixture
def while_stopped(monkeypatch):
    """The syncs, commits and removals between a move's stop of a guest and its next run."""
    done, is_stopped = [], False

    async def copy_memory(*args, real=live_copy.copy_memory):
        nonlocal is_stopped
        await real(*args)
        is_stopped = True

    async def run(self, real=Vm.run):
        nonlocal is_stopped
        is_stopped = False
        await real(self)

    def note(owner, name, describe):
        real = getattr(owner, name)

        def noted(first, *args, **kwargs):
            if is_stopped:
                done.append((name, os.path.basename(describe(first))))
            return real(first, *args, **kwargs)

        monkeypatch.setattr(owner, name, noted)

    monkeypatch.setattr(live_copy, "copy_memory", copy_memory)
    monkeypatch.setattr(Vm, "run", run)
    note(os, "fsync", lambda fd: os.readlink(f"/proc/self/fd/{fd}"))
    note(folders, "remove", str)
    note(folders.Folder, "commit", lambda folder: folder.path)
    return done


async def there_and_back(sb, a, b, while_stopped):
    """Return what was done on the way back, when the first host has a departure to remove."""
    await sb.migrate(b.host)
    await sb.update(labels={})  # Which waits until the arrival is over.
    while_stopped.clear()
    await sb.migrate(a.host)
    await sb.update(labels={})
    assert list(a.home.glob("departures/*")) == list(a.home.glob("owners/*/*/record.json")) == []
    return while_stopped


async def test_a_disposable_guest_is_not_stopped_for_the_disk(a, b, while_stopped):
    sb = await a.host.create(**guests.SMALL)
    assert await there_and_back(sb, a, b, while_stopped) == []


async def test_a_persistent_guest_runs_only_once_both_records_are_synced(a, b, while_stopped):
    sb = await a.host.create(persistent=True, **guests.SMALL)
    assert await there_and_back(sb, a, b, while_stopped) == [
        ("commit", sb.id),
        *(("fsync", name) for name in ("record.json.new", sb.id, sb.id)),
        *(("fsync", name) for name in ("sandboxes", "names", "arrivals")),
    ]


async def test_a_guest_answers_while_its_receipt_is_synced_but_cannot_move_on(a, b, monkeypatch):
    sb = await a.host.create(**guests.SMALL)
    order, may_sync = [], threading.Event()

    def sync(self, real=Receipts.sync):
        may_sync.wait()
        real(self)
        order.append("synced")

    async def move(*args, real=Departures._move):
        order.append("moving on")
        return await real(*args)

    async def migrate(*args, real=Departures.migrate):
        order.append("asked")
        return await real(*args)

    monkeypatch.setattr(Receipts, "sync", sync)
    async with trio.open_nursery() as nursery:
        try:
            await sb.migrate(b.host)
            monkeypatch.setattr(Departures, "_move", move)
            monkeypatch.setattr(Departures, "migrate", migrate)
            nursery.start_soon(sb.migrate, a.host)
            await eventually(lambda: order)
            assert await output(sb, "echo hello") == "hello"
        finally:
            may_sync.set()
    assert order[:3] == ["asked", "synced", "moving on"]


async def test_only_what_the_guest_wrote_is_checked_and_it_is_corrected(a, b, monkeypatch):
    sb = await a.host.create(**guests.SMALL)
    sums, sent = [], []

    def sum_memory(ram, blocks, real=transfer.sum_memory):
        sums.append((blocks, transfer.written_blocks(ram)))
        return real(ram, blocks)

    async def lose_a_write(self, move, blocks, real=Arrivals.sum_memory):
        await real(self, move, b"")  # Which loads the guest.
        lost = int.from_bytes(blocks[-4:]) * files.BLOCK
        self._find(move)._machine.vm.ram.write(os.urandom(files.BLOCK), lost)
        sent.append(lost)
        return await real(self, move, blocks)

    def correct(ram, name, pieces, real=transfer.correct):
        sent.extend(piece.offset for piece in pieces)
        real(ram, name, pieces)

    monkeypatch.setattr(live_copy, "misses_writes", lambda *_: True)
    monkeypatch.setattr(transfer, "sum_memory", sum_memory)
    monkeypatch.setattr(transfer, "correct", correct)
    monkeypatch.setattr(Arrivals, "sum_memory", lose_a_write)
    await sb.migrate(b.host)
    (asked,) = {blocks for blocks, _ in sums if blocks}
    written_here, written_there = sorted({written for blocks, written in sums if blocks}, key=len)
    assert asked == written_here and len(asked) < len(written_there)
    assert sent[0] in sent[1:]
    assert await output(sb, "echo hello") == "hello"


@pytest.mark.parametrize("blocks", [b"\0\0\0", (2).to_bytes(4)])
def test_a_list_of_blocks_that_the_guest_does_not_have_is_refused(blocks):
    with pytest.raises(qsbx.InvalidOption):
        transfer.sum_memory(types.SimpleNamespace(size=2 * files.BLOCK), blocks)


async def test_the_source_tells_what_the_pause_consisted_of(a, b):
    sb = await a.host.create(**guests.SMALL)
    async with a.host.events() as events:
        moved = await sb.migrate(b.host)
        while not isinstance(timed := await anext(events), qsbx.Timed):
            pass
    assert (timed.sandbox, timed.operation, timed.paused) == (sb.id, "migrate", moved.downtime)
    names = list(timed.phases)
    stopped = names[names.index("copy memory") + 1 : names.index("clear up")]
    assert (stopped[0], stopped[-1]) == ("send the rest", "resume")
    assert timed.paused == pytest.approx(sum(timed.phases[name] for name in stopped))


async def test_the_base_that_a_guest_leaves_is_not_freed_on_the_event_loop(a, b, monkeypatch):
    threads = []

    def close(fd, real=os.close):
        if re.search(r"/(memory|new)-\w+ \(deleted\)$", os.readlink(f"/proc/self/fd/{fd}")):
            threads.append(threading.current_thread())
        real(fd)

    monkeypatch.setattr(os, "close", close)
    sb = await a.host.create(**guests.SMALL)
    await sb.migrate(b.host)
    await sb.sleep()  # Which gives it a base of its own, and a standby on that.
    await sb.wake()
    await sb.migrate(a.host)
    await eventually(lambda: threads)
    assert threading.current_thread() not in threads


async def test_clients_follow_before_the_source_logs_the_departure(a, b, monkeypatch):
    sb = await a.host.create(**guests.SMALL)

    def chains():
        return len(list(a.home.glob(f"audit/{sb.id}*")))

    async with moving(sb, b, Hold(monkeypatch, Vm, "run")):
        await eventually(lambda: sb._link.transport._moved.host_of(sb.id))
        assert chains() == 1
    assert chains() == 2

"""Warm pools, and the events that time an operation."""

import os
import signal

import pytest
import trio

import qsbx
from qsbx._machine.capacity import Capacity
from tests.support import guests, homes, owners, processes
from tests.support.guests import SMALL
from tests.support.processes import eventually

IDENTITY = "head -c 16 /dev/urandom | od -An -tx1; cat /etc/machine-id; hostname"


async def test_a_create_takes_a_spare_that_nothing_listed_and_gives_it_its_options(home, host):
    async with host.pool(2, **SMALL) as pool:
        await pool.wait_full()
        spares = processes.vms_in(home)
        assert len(spares) == 2
        assert await host.list() == []
        plain = await host.create(**SMALL)
        named = await host.create(**SMALL, name="own", env={"A": "b"}, user="root", workdir="/w")
        assert {(await sb.info()).pid for sb in (plain, named)} == set(spares)
        assert await guests.output(named, "echo $A $USER $PWD $(hostname)") == "b root /w own"
        assert await guests.output(plain, "echo $A $USER $(hostname)") == f"agent {plain.id}"
        first, second = [(await guests.output(sb, IDENTITY)).split("\n") for sb in (plain, named)]
        assert not set(first) & set(second)
        await pool.wait_full()
        assert len(processes.vms_in(home)) == 4
    await eventually(lambda: sorted(processes.vms_in(home)) == sorted(spares))
    await named.files.write("kept", "yes")
    await named.sleep()
    (child,) = await named.fork()
    assert await child.files.read_text("kept") == "yes"


async def test_a_create_that_differs_leaves_the_spare_alone(home, host):
    await host.volumes.create("data", size="16M")
    async with host.pool(1, **SMALL) as pool:
        await pool.wait_full()
        (spare,) = processes.vms_in(home)
        for options in ({}, {**SMALL, "persistent": True}, {**SMALL, "volumes": {"/d": "data"}}):
            async with await host.create(**options) as sb:
                assert (await sb.info()).pid != spare
        assert processes.vms_in(home) == [spare]


async def test_a_spare_that_dies_or_whose_create_fails_is_replaced(home, host):
    async with host.pool(1, **SMALL) as pool:
        await pool.wait_full()
        (first,) = processes.vms_in(home)
        os.kill(first, signal.SIGKILL)
        await eventually(lambda: set(processes.vms_in(home)) - {first})
        await pool.wait_full()
        (second,) = processes.vms_in(home)
        with pytest.raises(qsbx.InvalidOption, match="no user named"):
            await host.create(**SMALL, user="nobody-here")
        await pool.wait_full()
        assert second not in processes.vms_in(home)
        assert await host.list() == []


async def test_spares_give_way_to_sandboxes(home):
    async with qsbx.open_host(home, max_running=1) as host, host.pool(1, **SMALL) as pool:
        await pool.wait_full()
        async with await host.create() as sb:
            pid = (await sb.info()).pid
            await eventually(lambda: processes.vms_in(home) == [pid])
        await pool.wait_full()
    assert homes.leftovers(home) == []


async def test_only_a_persistent_sandbox_outlives_an_owner_that_had_a_pool(home):
    body = """
opening = host.pool(2, memory="256M", persistent=True)
await (await opening.__aenter__()).wait_full()
sb = await host.create(memory="256M", persistent=True, name="kept")
await sb.files.write("/dev/shm/mark", "here")
"""
    async with owners.running(body) as owner:
        await owners.kill(owner)
    await eventually(lambda: not processes.vms_in(home / "owners"))
    assert len(processes.vms_in(home)) == 1
    async with qsbx.open_host(home) as host, await host.get("kept") as sb:
        assert await sb.files.read_text("/dev/shm/mark") == "here"
    assert homes.leftovers(home) == []


@pytest.mark.parametrize(
    ("count", "options", "error", "message"),
    [
        (0, {}, qsbx.InvalidOption, "count=0"),
        (257, {}, qsbx.InvalidOption, "from 1 to 256"),
        (1, {"name": "x"}, qsbx.InvalidOption, "name is not an option here"),
        (1, {"image": "nothing"}, qsbx.NotFound, "nothing"),
        (3, {}, qsbx.CapacityError, "max_running=2"),
    ],
)
async def test_a_pool_that_cannot_be_is_refused_at_once(home, count, options, error, message):
    async with qsbx.open_host(home, max_running=2) as host:
        with pytest.raises(error, match=message):
            async with host.pool(count, **options):
                pass


async def test_waiting_for_a_pool_raises_what_keeps_it_empty(host):
    async with host.pool(1, cpu_model="no-such-cpu") as pool:
        with pytest.raises(qsbx.InvalidOption, match="no-such-cpu"):
            await pool.wait_full()


async def test_room_evicts_only_as_many_spares_as_it_must():
    room, evicted = Capacity(None, 4), []
    async with (
        room.for_spare(1, lambda: evicted.append("small")) as small,
        room.for_spare(2, lambda: evicted.append("large")),
    ):
        (first,) = await room.take(1, 1)
        assert evicted == []
        room.take_now(1)
        assert evicted == ["large"]
        room.promote(small)
        with trio.move_on_after(0.01) as waiting:
            async with room.for_spare(2, lambda: None):
                pass
        assert waiting.cancelled_caught
        first.give_back()
        async with room.for_spare(2, lambda: None):
            assert evicted == ["large"]


async def test_operations_tell_their_phases_to_subscribers_and_not_to_the_audit_log(host):
    timed = []
    async with host.events() as events:
        sb = await host.create(**SMALL)
        await sb.checkpoint()
        await sb.sleep()
        async for event in events:
            if isinstance(event, qsbx.Timed):
                timed.append(event)
                if event.operation == "sleep":
                    break
    assert [event.operation for event in timed] == ["wake", "create", "checkpoint", "sleep"]
    wake, create, checkpoint, _ = (sum(event.phases.values()) for event in timed)
    assert 0 < wake < create
    assert 0 < timed[2].paused < checkpoint
    assert "Timed" not in {entry.type for entry in await host.audit.read(sb.id)}

import time

import pytest
import trio

import qsbx
from tests.support import processes
from tests.support.guests import is_gone, is_in, output, state
from tests.support.processes import eventually


async def rests_during(host, sb, work):
    """Return the states that the sandbox entered while `work` ran."""
    async with host.events(sandbox=sb.id) as events:
        await work()
        await sb.update(labels={})
        states = []
        async for event in events:
            if isinstance(event, qsbx.StateChanged):
                states.append(event.state)
            elif isinstance(event, qsbx.Requested) and event.operation == "update":
                return states
    raise AssertionError


async def test_the_defaults(host):
    ephemeral, persistent = await host.create(), await host.create(persistent=True)
    info = await ephemeral.info()
    assert (info.idle, info.pause_after) == (300, None)
    assert info.expires_at - info.created_at == pytest.approx(24 * 3600, abs=60)
    assert (await persistent.info()).expires_at is None


async def test_an_unused_sandbox_pauses_then_sleeps_and_looking_does_not_count(home, host):
    sb = await host.create(pause_after=1, idle=4)
    await eventually(is_in(sb, "paused"))
    await eventually(is_in(sb, "asleep"))
    assert (await sb.info()).reason == "idle"
    await eventually(lambda: not processes.vms_in(home))
    assert await output(sb, "echo awake") == "awake"


async def test_a_silent_command_counts_as_use(host):
    sb = await host.create(idle=2)
    assert await rests_during(host, sb, lambda: sb.run("sleep 6")) == []


@pytest.mark.slow
async def test_a_busy_cpu_counts_as_use_until_it_is_done(host):
    sb = await host.create(idle=2)
    build = await sb.spawn("while :; do :; done")
    assert await rests_during(host, sb, lambda: trio.sleep(6)) == []
    await build.kill()
    await eventually(is_in(sb, "asleep"))


async def test_a_quiet_server_with_a_reader_and_an_open_shell_do_not_count(host):
    sb = await host.create(idle=1)
    server, heard = await sb.spawn("cat"), []

    async def listen():
        heard.append(await server.stdout.receive_some())

    async with sb.shell() as sh, trio.open_nursery() as nursery:
        await sh.run("x=kept")
        nursery.start_soon(listen)
        await eventually(is_in(sb, "asleep"))
        await trio.sleep(0.5)
        assert await state(sb) == "asleep"
        await server.stdin.send_all(b"hello")
        assert (await sh.run("echo $x")).stdout == "kept\n"
    assert heard == [b"hello"]


async def test_keep_awake_holds_until_the_process_ends(host):
    sb = await host.create(idle=1)
    server = await sb.spawn("sleep 1000", keep_awake=True)
    assert await rests_during(host, sb, lambda: trio.sleep(4)) == []
    await server.kill()
    await eventually(is_in(sb, "asleep"))


async def test_idle_can_be_turned_off_and_on(host):
    sb = await host.create(idle=1)
    await sb.update(idle=None)
    await sb.wake()
    assert await rests_during(host, sb, lambda: trio.sleep(3)) == []
    await sb.update(idle=1)
    await eventually(is_in(sb, "asleep"))


async def test_expiry_destroys_a_sleeping_sandbox_and_a_busy_one(home, host):
    asleep, busy = await host.create(), await host.create()
    await asleep.sleep()
    await asleep.update(ttl=1)
    await busy.update(ttl=2)
    with pytest.raises(qsbx.SandboxGone, match="time to live"):
        await busy.run("sleep 1000")
    await eventually(is_gone(asleep))
    await eventually(is_gone(busy))
    assert processes.vms_in(home) == []


async def test_a_ttl_can_be_extended_and_use_does_not_move_it(host):
    sb = await host.create()
    await sb.update(ttl=2)
    await sb.update(ttl="1h")
    deadline = (await sb.info()).expires_at
    await trio.sleep(5)  # Past the first deadline, and its watchdog's grace.
    await sb.run("true", check=True)
    assert (await (await host.get(sb.id)).info()).expires_at == deadline > time.time() + 3000


async def test_callers_queue_for_room(home):
    async with qsbx.open_host(max_running=1) as host, trio.open_nursery() as nursery:
        first, made = await host.create(), []

        async def create():
            made.append(await host.create())

        nursery.start_soon(create)
        await trio.sleep(1)
        assert (made, len(processes.vms_in(home))) == ([], 1)
        await first.sleep()
        await eventually(lambda: made)

        with trio.move_on_after(1) as queued:
            await first.wake()
        assert queued.cancelled_caught
        nursery.start_soon(first.wake)
        await made[0].destroy()
        await eventually(is_in(first, "running"))


async def test_a_queued_sandbox_can_be_destroyed_and_one_too_large_is_refused(home):
    async with qsbx.open_host(max_memory="1G") as host, trio.open_nursery() as nursery:
        with pytest.raises(qsbx.CapacityError, match="max_memory"):
            await host.create(memory="2G")
        queued = await host.create()
        await queued.sleep()
        await host.create()

        async def wake():
            with pytest.raises(qsbx.SandboxGone):
                await queued.wake()

        nursery.start_soon(wake)
        await trio.sleep(0.2)
        await queued.destroy()


async def test_callers_that_queue_hold_up_neither_a_fork_nor_an_update(home):
    async with qsbx.open_host(max_running=1) as host:
        first = await host.create(idle=1)
        with pytest.raises(qsbx.CapacityError, match="parent counts too"):
            await first.fork()
        await first.sleep()
        second = await host.create()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(first.fork)
            for _ in range(3):
                nursery.start_soon(first.run, "true")
            await trio.sleep(0.5)
            await first.update(labels={"while": "queued"})
            await second.sleep()
        assert len(await host.list()) == 3

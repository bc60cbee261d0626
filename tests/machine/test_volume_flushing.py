"""Whatever ends a sandbox, its volumes have its writes, or say that they may not."""

import os
import signal

import pytest

import qsbx
from qsbx._machine import vm
from tests.support import guests, owners, processes
from tests.support.guests import output
from tests.support.processes import eventually

WRITE = "for n in 1 2 3 4 5 6 7 8; do seq 20000 >/data/file$n; done"
WRITER = f"""
sb = await host.create(volumes={{"/data": "data"}}, **{{}})
await sb.run({WRITE!r}, check=True)
"""


@pytest.fixture
async def host(host):
    await host.volumes.create("data", size="64M")
    return host


async def whole_files(host):
    async with await host.create(volumes={"/v": qsbx.Mount("data", read_only=True)}) as reader:
        return int(
            await output(reader, "for f in /v/*; do seq 20000 | cmp -s - $f && echo; done | wc -l")
        )


async def is_marked(host):
    (volume,) = await host.volumes.list()
    return volume.unflushed


async def writer(host):
    sb = await host.create(volumes={"/data": "data"})
    await sb.run(WRITE, check=True)
    return sb


@pytest.mark.parametrize("rest", ["wake", "pause", "sleep"])
async def test_a_volume_is_flushed_when_its_owner_is_killed(home, host, rest):
    async with owners.running(f"{WRITER}await sb.{rest}()") as owner:
        await owners.kill(owner)
    await eventually(lambda: not processes.vms_in(home), 90)  # With no other owner's help.
    assert await whole_files(host) == 8
    assert not await is_marked(host)


@pytest.mark.parametrize("ending", ["by its watchdog", "by a sweep"])
@pytest.mark.slow
async def test_a_volume_is_flushed_when_its_sandbox_expires_with_no_owner(home, host, ending):
    body = WRITER.replace("**{}", "persistent=True") + "await sb.update(ttl=3)"
    if ending == "by its watchdog":
        body = f"qsbx._machine.power._WATCHDOG_GRACE_WITH_VOLUMES = 0\n{body}"
    async with owners.running(body) as owner:
        await owners.kill(owner)
    if ending == "by its watchdog":
        await eventually(lambda: not processes.vms_in(home), 90)

    async def has_expired():
        return not await host.list()

    await eventually(has_expired)
    assert await whole_files(host) == 8
    assert not await is_marked(host)


async def test_what_is_written_up_to_the_moment_of_a_sleep_is_kept(host):
    sb = await host.create(volumes={"/data": "data"})
    job = await sb.spawn("for ((n = 1; ; n++)); do echo $n >>/data/count; echo $n; done")
    await job.stdout.receive_some()
    await sb.sleep()
    (fork,) = await sb.fork()
    await sb.destroy()
    assert not await is_marked(host)
    async with await host.create(volumes={"/v": "data"}) as reader:
        kept = list(map(int, (await reader.files.read_text("/v/count")).split()))
    assert kept and kept == list(range(1, len(kept) + 1))
    await fork.run("echo thawed >/data/more", timeout=60, check=True)


@pytest.mark.slow
async def test_a_sleeper_whose_sync_was_stuck_is_woken_to_flush_as_it_goes(host, monkeypatch):
    sb = await writer(host)
    with monkeypatch.context() as patch:
        patch.setattr(vm, "SYNC_SECONDS", 1)
        await guests.stop_agent(sb, seconds=6)
        await sb.sleep()
    await sb.destroy()
    assert await whole_files(host) == 8
    assert not await is_marked(host)


@pytest.mark.slow
async def test_a_volume_that_could_not_be_flushed_says_so_until_one_is(host, monkeypatch):
    sb = await writer(host)
    await guests.stop_agent(sb)
    with monkeypatch.context() as patch:
        patch.setattr(vm, "SYNC_SECONDS", 1)
        patch.setattr("qsbx._machine.power.GREETING_SECONDS", 1, raising=False)
        await sb.sleep()
        removal = await sb.destroy()
    assert "unsynced writes to volume data" in removal.removed
    assert await is_marked(host)
    with pytest.warns(qsbx.UnflushedVolumeWarning, match="volume data"):
        again = await writer(host)
    await again.destroy()
    assert not await is_marked(host)


@pytest.mark.parametrize("then", ["info", "stop"])
async def test_a_volume_whose_vm_was_killed_is_marked(host, then):
    sb = await writer(host)
    os.kill((await sb.info()).pid, signal.SIGKILL)
    await eventually(guests.is_in(sb, "failed"))
    await getattr(sb, then)()
    await sb.destroy()
    assert await is_marked(host)


async def test_a_restored_sleeper_is_not_taken_for_flushed(home, host):
    sb = await writer(host)
    checkpoint = await sb.checkpoint()
    await sb.run("rm /data/*", check=True)
    await sb.sleep()
    await sb.restore(checkpoint)
    await sb.update(ttl=1)
    await eventually(guests.is_gone(sb))
    await eventually(lambda: not list(home.glob("trash/*")))
    assert await whole_files(host) == 8

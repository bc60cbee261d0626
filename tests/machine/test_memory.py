"""Copy-on-write memory: what guests share, what they own, and what that costs the host."""

import os
import time

import pytest
import trio

import qsbx
from qsbx._machine import capacity, vm
from qsbx._qemu import probe, ram
from qsbx._store import files, memory
from tests.support import guests, network, owners, processes
from tests.support.guests import is_in, output, state
from tests.support.processes import eventually

MiB = 1 << 20


async def fill(sb, word, mib=48, name="large"):
    await sb.run(f"yes {word} | head -c {mib}M >/dev/shm/{name}", check=True)
    return await digest(sb, name)


async def digest(sb, name="large"):
    return await output(sb, f"cksum </dev/shm/{name}")


def base_of(home, sb):
    return guests.folder(home, sb) / guests.manifest(home, sb)["memory"]


async def owned(sb):
    return probe.owned_memory((await sb.info()).pid)


async def test_clones_share_one_base_and_a_sleeper_stores_only_its_changes(home, host):
    first, second = await host.create(), await host.create()
    assert base_of(home, first).samefile(base_of(home, second))
    await first.sleep()
    assert (await first.stats()).stored < 15 * 10**6


@pytest.mark.parametrize("persistent", [False, pytest.param(True, marks=pytest.mark.slow)])
async def test_a_guest_that_passes_the_limit_as_it_goes_to_sleep_is_saved_whole(
    host, monkeypatch, persistent
):
    sb = await host.create(persistent=persistent, **guests.SMALL)
    with monkeypatch.context() as patch:
        patch.setattr(memory, "should_merge", lambda *_, **__: True)
        await sb.sleep()  # Now its base is its own.
    expected, answers = await fill(sb, "kept", mib=1), iter([False, True])
    with monkeypatch.context() as patch:
        patch.setattr(memory, "should_merge", lambda *_, **__: next(answers))
        await sb.sleep()
    assert list(answers) == []
    assert await digest(sb) == expected


@pytest.mark.slow
async def test_freed_memory_goes_back_to_the_host_and_leaves_the_base_whole(home, host):
    sb = await host.create()
    expected = await fill(sb, "shared")
    (sibling,) = await sb.fork()
    base = base_of(home, sibling)
    assert base.samefile(base_of(home, sb))
    before, idle = files.digest(base), await owned(sb)

    await fill(sb, "own", 200, "more")
    assert await owned(sb) > idle + 150 * MiB
    await sb.run("rm /dev/shm/large /dev/shm/more", check=True)

    async def has_given_back():
        return await owned(sb) < idle + 100 * MiB

    await eventually(has_given_back)
    assert (files.digest(base), await digest(sibling)) == (before, expected)


@pytest.mark.slow
async def test_only_the_first_checkpoint_of_much_memory_writes_it(home, host):
    sb = await host.create(**guests.SMALL)
    await guests.start_counter(sb)
    expected = await fill(sb, "first")
    async with network.recording(host) as seen:
        first, second = await sb.checkpoint(), await sb.checkpoint()
        await eventually(lambda: len(seen.of(qsbx.Timed)) == 2)
    assert [event.operation for event in seen.of(qsbx.Timed)] == ["checkpoint"] * 2
    assert not seen.of(qsbx.StateChanged)
    kept = guests.folder(home, sb) / "checkpoints"
    assert len({path.stat().st_ino for path in kept.glob("*/memory-*")}) == 1
    assert sum(path.stat().st_size for path in kept.glob("*/pages-*")) < memory.OWN_LIMIT

    await fill(sb, "second")
    await sb.sleep()  # Which must not merge into the base that the checkpoints have.
    for checkpoint in (first, second):
        await sb.restore(checkpoint)
        assert await digest(sb) == expected and await guests.count(sb)


async def test_a_guest_that_cannot_run_after_a_merge_is_asleep_and_its_calls_are_told(
    host, monkeypatch
):
    def refuse(*_):
        raise qsbx.CapacityError("no room")

    async def wait(task_status):
        with pytest.raises(qsbx.CapacityError, match="no room"):
            await sb.run("echo; sleep 1000", on_stdout=task_status.started)

    sb = await host.create(**guests.SMALL)
    expected = await fill(sb, "kept")
    with monkeypatch.context() as patch:
        async with trio.open_nursery() as nursery:
            await nursery.start(wait)
            patch.setattr(vm.Vm, "assign", refuse)
            with pytest.raises(qsbx.CapacityError, match="no room"):
                await sb.checkpoint()
        assert await state(sb) == "asleep"
    assert await digest(sb) == expected


async def test_a_base_goes_with_its_last_user(home, host):
    sb = await host.create(**guests.SMALL)
    await fill(sb, "first")
    await sb.checkpoint("kept")
    with open(base_of(home, sb), "rb") as base:
        await sb.destroy()
        assert os.fstat(base.fileno()).st_nlink == 1
        await host.checkpoints.remove("kept")
        inode = os.fstat(base.fileno()).st_ino
        assert os.fstat(base.fileno()).st_nlink == 0
        await eventually(lambda: inode not in map(processes.base_of, processes.standbys_in(home)))


@pytest.mark.slow
@pytest.mark.timeout(1800)
async def test_a_thousand_checkpoints_leave_one_base_and_no_descriptors(home, host):
    sb = await host.create(**guests.SMALL)
    for number in range(1000):
        await sb.files.write("/dev/shm/number", str(number))
        if number % 100 == 50:
            await fill(sb, number)
        checkpoint = await sb.checkpoint()
        if number < 999:
            await host.checkpoints.remove(checkpoint.id)
    assert len(os.listdir(f"/proc/{(await sb.info()).pid}/fd")) < 100
    assert len({path.stat().st_ino for path in guests.folder(home, sb).rglob("memory-*")}) == 1
    assert len(list(guests.folder(home, sb).rglob("pages-*"))) <= 1
    await sb.restore(checkpoint)
    assert await sb.files.read_text("/dev/shm/number") == "999"


@pytest.mark.parametrize("in_place", [False, True], ids=["into-a-copy", "in-place"])
async def test_a_call_ends_a_sleep_that_is_under_way(home, host, monkeypatch, in_place):
    def endless(ram, runs, folder, base, check, is_blank):
        merge(ram, runs[: len(runs) // 2], folder, base, check, is_blank)
        merging.append(base)
        while True:
            check()
            time.sleep(0.01)

    sb, merge, merging = await host.create(**guests.SMALL), memory.merge, []
    if in_place:
        await fill(sb, "earlier")
        await sb.sleep()
    expected, pid = await fill(sb, "later"), (await sb.info()).pid
    inode = base_of(home, sb).stat().st_ino
    with monkeypatch.context() as patch:
        patch.setattr(memory, "merge", endless)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(sb.sleep)
            await eventually(lambda: merging)
            assert ((guests.folder(home, sb) / merging[0]).stat().st_ino == inode) == in_place
            assert await digest(sb) == expected
    assert (await sb.info()).pid == pid
    assert list(guests.folder(home, sb).glob("memory-*")) == [base_of(home, sb)]
    await sb.sleep()
    assert (await state(sb), await digest(sb)) == ("asleep", expected)


async def test_a_new_disk_size_needs_no_boot(home, host):
    await (await host.create()).destroy()
    async with network.recording(host) as seen:
        for gib in (2, 37):
            async with await host.create(disk=f"{gib}G") as sb:
                size = int(await output(sb, "df --output=size -BM / | tail -1 | tr -dc 0-9"))
                assert 0.9 * gib < size / 1024 <= gib
    assert [each.step for each in seen.of(qsbx.Progress) if not each.done] == [
        "growing its disk"
    ] * 2
    for record in home.glob("templates/*/record.json"):  # So that the next run makes them too.
        if any(f'"size": {gib << 30},' in record.read_text() for gib in (2, 37)):
            record.parent.rename(home / record.parent.name)


@pytest.fixture
def spare_memory(monkeypatch):
    """Sets how much memory the host has above its floor."""
    return lambda size: monkeypatch.setattr(
        probe, "memory", lambda: (0, capacity.MEMORY_FLOOR + size)
    )


async def test_a_host_that_is_short_of_memory_refuses_and_loses_nothing(host, spare_memory):
    sb = await host.create()
    await sb.files.write("/dev/shm/file", "kept")
    await sb.sleep()
    spare_memory(512 * MiB)
    for refused in (host.create, sb.wake, sb.fork):
        with pytest.raises(qsbx.CapacityError, match=r"has 512 MiB .* own 1 GiB"):
            await refused()
    await host.create(**guests.SMALL)
    spare_memory(1024 * MiB)
    assert await sb.files.read_text("/dev/shm/file") == "kept"


@pytest.mark.slow
async def test_the_largest_guest_sleeps_while_the_host_is_short_of_memory(host, spare_memory):
    large, small = await host.create(), await host.create()
    expected = await fill(large, "large", 160)
    spare_memory(-1)
    await eventually(is_in(large, "asleep"))
    assert (await large.info()).reason == "the host is short of memory"
    await trio.sleep(1.1)  # Two more checks.
    assert await state(small) == "running"
    spare_memory(1024 * MiB)
    await eventually(is_in(large, "running"))
    assert await digest(large) == expected


async def test_an_adopter_that_may_not_open_the_ram_gets_it_from_the_watchdog(home, monkeypatch):
    def denied(pid):
        assert pid != adopted
        return open_both(pid)

    body = """
        sb = await host.create(name="kept", persistent=True)
        await sb.files.write("/dev/shm/file", "remembered")
    """
    async with owners.running(body) as owner:
        await owners.kill(owner)
    (adopted,), open_both = processes.vms_in(home), ram._open_both
    monkeypatch.setattr(ram, "_open_both", denied)
    async with qsbx.open_host(home) as host, await host.get("kept") as sb:
        assert (await sb.info()).pid == adopted
        await sb.sleep()
        assert await sb.files.read_text("/dev/shm/file") == "remembered"


async def test_root_in_a_container_saves_a_guest_without_the_right_to_trace(home):
    body = """
        sb = await host.create()
        await sb.files.write("/dev/shm/file", "remembered")
        await sb.sleep()
        print(await sb.files.read_text("/dev/shm/file"))
    """
    as_in_docker = ["setpriv", "--bounding-set=-sys_ptrace"] * (os.geteuid() == 0)
    done = await trio.run_process([*as_in_docker, *owners.argv(body)], capture_stdout=True)
    assert done.stdout == b"remembered\n"


async def test_a_host_whose_yama_allows_no_tracing_is_told_so(scratch, monkeypatch):
    (scope := scratch / "ptrace_scope").write_text("3\n")
    monkeypatch.setattr(ram, "YAMA", scope)
    (check,) = [each for each in await qsbx.diagnose(scratch) if each.name == "Confinement"]
    assert check.status == "error" and "ptrace_scope is 3" in check.detail

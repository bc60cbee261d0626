"""What a command can use up, and that the agent answers afterwards."""

import errno

import pytest
import trio

import qsbx
from tests.support.commands import MiB, agent_peak_memory, living, noise, output, read_until
from tests.support.processes import eventually

HOG = "import sys, time; data = b'x' * (int(sys.argv[1]) << 20); time.sleep(float(sys.argv[2]))"


@pytest.fixture
async def small(host):
    return await host.create(memory="256M")


async def assert_works(sb):
    await sb.files.write("/dev/shm/probe", "fine")
    assert await output(sb, "cat /dev/shm/probe | cat") == "fine"


async def test_one_huge_allocation_dies_and_says_why(small):
    bystander = await small.spawn(["sleep", "300"])
    with pytest.raises(qsbx.CommandFailed, match="out of memory") as failed:
        await small.run(["python3", "-c", HOG, "180", "0"], check=True)
    assert (failed.value.result.oom_killed, failed.value.result.signal) == (True, 9)
    assert not (await small.run("kill -9 $$")).oom_killed
    assert await living(small, [bystander.pid]) == [bystander.pid]
    await assert_works(small)


@pytest.mark.slow
async def test_100_small_allocations_die_and_say_why(small):
    # Each dd fills its buffer, and then waits for ever to write it.
    hog = "dd if=/dev/zero of=fifo bs=4M count=1"
    script = f"mkfifo fifo; exec 3<>fifo; for i in {{1..100}}; do {hog} & done; wait -n"
    result = await small.run(f"{script}; status=$?; kill -9 $(jobs -p); wait; exit $status")
    assert (result.oom_killed, result.exit_code) == (True, 137)
    await assert_works(small)


async def test_a_shell_reports_memory_running_out_for_that_command_alone(small):
    async with small.shell() as shell:
        assert (await shell.run("A=1; tail /dev/zero")).oom_killed
        after = await shell.run("echo $A")
        assert (after.stdout, after.oom_killed) == ("1\n", False)


@pytest.mark.slow
async def test_1000_processes_meet_the_limit_and_say_why(small):
    result = await small.run(["sh", "-c", "for i in $(seq 1000); do sleep 300 & done"])
    assert (result.ok, result.process_limit_hit) == (False, True)
    assert "limit on processes" in result.describe()
    await assert_works(small)


async def test_a_fork_bomb_leaves_room_for_other_commands_and_can_be_killed(small):
    bomb = await small.spawn("f() { f | f & }; f; read -r")

    async def at_the_limit():
        return b"fork" in (await bomb.read(stream="stderr")).data

    await eventually(at_the_limit)
    await assert_works(small)
    await bomb.kill()
    assert (await bomb.wait()).process_limit_hit
    assert (await small.run(["pgrep", "bash"])).stdout == ""


async def test_memory_that_no_process_holds_can_be_freed(small):
    await small.run("cat /dev/zero >/dev/shm/a; cat /dev/zero >/run/lock/a")
    await small.files.remove("/dev/shm/a")
    await assert_works(small)


async def test_files_larger_than_memory_pass_through_the_agent(small):
    bystander = await small.spawn(["sleep", "300"])
    await small.run("truncate -s 200M large", check=True)
    await small.files.copy("large", "copy")
    assert (await small.files.stat("copy")).size == 200 * MiB
    assert not (await small.run(["python3", "-c", HOG, "60", "0"])).oom_killed
    assert await living(small, [bystander.pid]) == [bystander.pid]


async def test_a_shell_works_when_run_is_full(small):
    async with small.shell() as shell:
        assert "No space" in (await shell.run("A=1; cat /dev/zero >/run/lock/a")).stderr
        assert (await shell.run("echo $A; exit")).stdout == "1\n"
        assert (await shell.run("echo $A; rm /run/lock/a", check=True)).stdout == "1\n"


async def test_unread_output_of_many_processes_shares_one_budget(small):
    floods = [await small.spawn("head -c 5M /dev/zero") for _ in range(12)]
    for flood in floods:
        assert (await flood.wait()).ok
    kept = [5 * MiB - (await flood.read()).offset for flood in floods]
    assert min(kept) > 0
    assert sum(kept) <= 256 * MiB // 32


async def test_a_full_disk_fails_writes_and_nothing_else(sb):
    await sb.files.write("file", "old")
    fill = "fallocate -l 20G big; cat /dev/zero >rest; sync; cat /dev/zero >>rest"
    assert "No space" in (await sb.run(fill, user="root")).stderr
    with pytest.raises(OSError) as failure:
        await sb.files.write("file", bytes(32 * MiB))
    assert failure.value.errno == errno.ENOSPC
    assert await sb.files.read_text("file") == "old"
    async with sb.shell() as shell:
        assert (await shell.run("ls -A")).stdout.split() == ["big", "file", "rest"]
    await sb.files.remove("big")
    await sb.files.write("file", bytes(MiB))


@pytest.mark.slow
async def test_the_agent_answers_after_everything_is_removed(sb):
    cat = await sb.spawn(["cat"])
    await sb.run("cp -L /bin/echo /lib*/ld-linux* /lib/*/libc.so.6 .")
    kept = {e.name: await sb.files.read_bytes(e.name) for e in await sb.files.list()}
    await sb.run("sudo rm -rf --no-preserve-root / 2>/dev/null")
    assert not await sb.files.exists("/usr/bin")
    assert (await sb.run(["ls"], cwd="/")).exit_code == 127
    with pytest.raises(qsbx.InvalidOption, match="/workspace"):
        await sb.run("true")
    await cat.stdin.send_all(b"still here\n")
    await read_until(cat.stdout, b"still here\n")
    await sb.sleep()
    for name, data in kept.items():
        await sb.files.write(name, data, mode=0o755, user="root")
    (loader,) = (name for name in kept if name.startswith("ld-"))
    assert await output(sb, [f"./{loader}", "--library-path", ".", "./echo", "back"]) == "back"


async def test_killing_every_process_of_the_user_spares_the_agent(sb):
    await sb.run("kill -9 -1")
    await assert_works(sb)


@pytest.mark.slow
async def test_streams_that_nobody_reads_hold_little_of_the_agents_memory(sb):
    """Each takes large chunks for a while, and then no more."""
    before = await agent_peak_memory(sb)

    async def stall():
        process = await sb.spawn("head -c 400000 >/dev/null; echo; exec sleep 1000")
        nursery.start_soon(process.stdin.send_all, bytes(4 * MiB))
        await process.stdout.receive_some()

    async with trio.open_nursery() as nursery:
        for _ in range(40):
            await stall()
        await sb.files.write("file", data := noise(3 * MiB))
        assert await sb.files.read_bytes("file") == data
        assert await agent_peak_memory(sb) < before + 40 * MiB
        nursery.cancel_scope.cancel()

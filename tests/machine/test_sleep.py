import os
import random
import time

import pytest
import trio

import qsbx
from qsbx._qemu import command
from tests.support import guests, processes
from tests.support.guests import output, state


async def test_a_command_runs_in_a_real_vm_as_the_default_user(sb):
    kernel, user, cwd, root = (await output(sb, "uname -r; id -un; pwd; sudo id -u")).split()
    assert "cloud" in kernel
    assert (user, cwd, root) == ("agent", "/workspace", "0")


async def test_the_base_image_has_its_tools(sb):
    tools = "bash apt sudo python3 pip git curl sshd"
    await sb.run(f"for t in {tools}; do command -v $t || exit; done", check=True)
    assert await output(sb, ". /etc/os-release; echo $VERSION_ID") == "13"
    await sb.run(["python3", "-c", "import ensurepip, venv"], check=True)
    assert (await sb.files.stat("/etc/ssl/certs/ca-certificates.crt")).size > 100_000


@pytest.mark.slow
async def test_the_options_shape_the_guest(host):
    sb = await host.create(
        name="Box_1.a",
        cpus=2,
        memory="512M",
        disk="3G",
        user="root",
        workdir="/new/dir",
        env={"A": "é"},
    )
    found = await output(
        sb, "hostname; nproc; id -un; pwd; echo $A; df -BG --output=size / | tail -1"
    )
    assert found.split() == ["Box_1.a", "2", "root", "/new/dir", "é", "3G"]
    assert 400 < int(await output(sb, "free -m | awk '/Mem/ { print $2 }'")) < 512
    info = await sb.info()
    assert (info.name, info.cpus, info.memory, info.disk) == ("Box_1.a", 2, 512 << 20, 3 << 30)


async def test_qemu_is_confined_and_has_no_network_card_or_environment(sb):
    pid = (await sb.info()).pid
    with open(f"/proc/{pid}/status") as status, open(f"/proc/{pid}/environ") as environ:
        assert "Seccomp:\t2" in status.read()
        names = {entry.partition("=")[0] for entry in environ.read().split("\0")}
        assert names <= {"", "PWD", "QEMU_MODULE_DIR"}  # bubblewrap's, and a wrapper's.
    classes = (await output(sb, "cat /sys/bus/pci/devices/*/class")).split()
    assert not [each for each in classes if each.startswith("0x02")]


async def test_sleep_leaves_no_process_and_any_use_wakes_it_intact(home, no_standbys, host):
    sb = await host.create()
    await sb.sleep()
    asleep = processes.descriptors()
    await guests.start_counter(sb)
    await sb.run("echo unsynced >file")
    before = await guests.count(sb)

    await sb.sleep()
    assert ((await sb.info()).pid, await state(sb)) == (None, "asleep")
    assert [info.state for info in await host.list()] == ["asleep"]
    assert processes.vms_in(home) == processes.watchdogs_in(home) == []
    assert processes.descriptors() == asleep

    assert await sb.files.read_text("file") == "unsynced\n"
    assert await state(sb) == "running"
    await sb.run("sleep 0.5")
    assert await guests.count(sb) > before


@pytest.mark.parametrize("seconds", [3, pytest.param(20, marks=pytest.mark.slow)])
@pytest.mark.parametrize("verb", ["sleep", "pause"])
async def test_the_clock_is_right_first_thing_after_a_rest(sb, verb, seconds):
    await getattr(sb, verb)()
    await trio.sleep(seconds)
    earliest = time.time()
    assert earliest - 1 < float(await output(sb, ["date", "+%s.%N"])) < time.time() + 1


async def test_each_clone_has_its_own_randomness_and_identity(host):
    clones = [await host.create() for _ in range(3)]
    clones += await clones[0].fork(2)
    facts = "head -c 16 /dev/urandom | od -An -tx8 | tr -d ' '; hostname; cat /etc/machine-id"
    seen = [word for sb in clones for word in (await output(sb, facts)).split()]
    assert len(set(seen)) == len(seen) == 15


async def test_fifty_callers_cause_one_wake(home, host, sb):
    await sb.sleep()
    async with host.events() as events:
        async with trio.open_nursery() as nursery:
            for _ in range(50):
                nursery.start_soon(sb.files.stat, "/")
        await sb.sleep()
        states = []
        while "asleep" not in states:
            if isinstance(event := await anext(events), qsbx.StateChanged):
                states.append(event.state)
    assert states == ["running", "asleep"]


async def test_cancelling_one_caller_does_not_cancel_the_shared_wake(sb):
    await sb.sleep()
    async with trio.open_nursery() as nursery:
        nursery.start_soon(sb.run, "touch woken")
        with trio.move_on_after(0.01) as impatient:
            await sb.wake()
    assert impatient.cancelled_caught
    assert await sb.files.exists("woken")


async def test_pause_keeps_the_process_and_stops_its_cpu(sb):
    def ticks():
        with open(f"/proc/{pid}/stat") as stat:
            return sum(map(int, stat.read().split()[13:15]))

    pid = (await sb.info()).pid
    await sb.spawn("while :; do :; done")
    await sb.pause()
    before = ticks()
    await trio.sleep(1)
    assert ticks() - before <= 5
    assert await state(sb) == "paused"
    await sb.run("true", check=True)
    assert (await sb.info()).pid == pid


async def test_a_paused_sandbox_can_sleep(sb):
    await guests.start_counter(sb)
    await sb.pause()
    await sb.sleep()
    assert await state(sb) == "asleep"
    assert await guests.count(sb)


async def test_saves_in_the_midst_of_traffic_lose_and_repeat_nothing(sb):
    data, results = os.urandom(12 << 20), {}

    async def chatter():
        results["run"] = await sb.run("echo once >>runs; seq 400000")

    async def upload():
        await sb.files.write("upload", data)
        results["file"] = await sb.files.read_bytes("upload")

    chance, rests = random.Random(1), 0
    async with trio.open_nursery() as nursery:
        nursery.start_soon(chatter)
        nursery.start_soon(upload)
        while len(results) < 2 and rests < 20:
            await trio.sleep(chance.uniform(0.02, 0.3))
            await chance.choice([sb.sleep, sb.sleep, sb.pause])()
            rests += 1
    assert rests > 3
    assert results["file"] == data
    assert results["run"].stdout.split() == [str(n) for n in range(1, 400001)]
    assert await sb.files.read_text("runs") == "once\n"


@pytest.mark.parametrize("cycles", [15, 100])
@pytest.mark.slow
async def test_many_sleeps_keep_a_counter_and_unsynced_writes(sb, cycles):
    await guests.start_counter(sb)
    writer = await sb.spawn("while read -r line; do echo $line >>log; echo; done")
    for cycle in range(cycles):
        await writer.stdin.send_all(b"%d\n" % cycle)
        assert await writer.stdout.receive_some() == b"\n"
        await sb.sleep()
        assert (await sb.info()).pid is None
    assert (await sb.files.read_text("log")).split() == [str(n) for n in range(cycles)]
    assert await guests.count(sb) > 1


async def test_stop_keeps_only_the_disk_with_its_unsynced_writes(home, sb):
    await sb.run("echo kept >file; echo lost >/dev/shm/file")
    process = await sb.spawn("sleep 1000")
    await sb.sleep()
    await sb.stop()
    assert (await sb.info()).reason == ""
    assert not list(guests.folder(home, sb).glob("memory-*"))
    with pytest.raises(qsbx.NotRunning, match="is stopped"):
        await sb.run("true")
    with pytest.raises(qsbx.StaleHandle):
        await process.wait()

    await sb.start()
    assert await output(sb, "cat file; ls /dev/shm; hostname") == f"kept\n{sb.name}"
    with pytest.raises(qsbx.StaleHandle):
        await process.wait()


async def test_a_sandbox_wakes_with_its_recorded_devices(sb, monkeypatch):
    await sb.sleep()
    monkeypatch.setattr(command, "DEFAULT_DEVICES", command.DEFAULT_DEVICES[:-1])
    assert "virtio" in await output(sb, "ls /sys/bus/virtio/drivers/virtio_balloon")


@pytest.mark.parametrize("seed", range(3))
async def test_racing_calls_never_give_two_qemus_and_destroy_is_final(home, sb, seed):
    chance, most = random.Random(seed), 0

    async def meddle(verb):
        with pytest.raises(qsbx.SandboxGone):
            while True:
                await trio.sleep(chance.uniform(0, 0.2))
                await verb()

    async with trio.open_nursery() as nursery:
        for verb in (sb.wake, sb.wake, sb.sleep, sb.pause, lambda: sb.files.stat("/")):
            nursery.start_soon(meddle, verb)
        with trio.move_on_after(chance.uniform(1, 2)):
            while True:
                most = max(most, len(processes.vms_in(home)))
                await trio.sleep(0.01)
        await sb.destroy()
    assert most == 1
    assert processes.vms_in(home) == []
    assert await sb.destroy() == qsbx.Removal()

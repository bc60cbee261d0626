import os
import subprocess

import pytest
import trio

import qsbx
from qsbx._machine import configuring, layers
from tests.support import guests, homes, processes
from tests.support.guests import output, state

WRITE = "echo {0} >disk; sync; echo {0} >unsynced; echo {0} >/dev/shm/memory"
READ = "echo $(cat disk unsynced /dev/shm/memory)"


@pytest.mark.parametrize(
    "rest", ["wake", *(pytest.param(x, marks=pytest.mark.slow) for x in ("pause", "sleep"))]
)
async def test_restore_rolls_back_memory_and_disk_together_as_often_as_asked(sb, rest):
    await guests.start_counter(sb)
    await sb.run(WRITE.format("old"))
    await getattr(sb, rest)()
    before = await state(sb)
    checkpoint = await sb.checkpoint()
    assert await state(sb) == before
    for _ in range(2):
        await sb.run(WRITE.format("new"))
        await sb.restore(checkpoint)
        assert await output(sb, f"sudo sysctl -q vm.drop_caches=3; {READ}") == "old old old"
        assert await guests.count(sb)


async def test_restore_fails_open_handles_and_calls_in_flight(sb):
    process = await sb.spawn("sleep 1000", name="old")
    async with sb.shell() as sh, trio.open_nursery() as nursery:
        checkpoint = await sb.checkpoint()

        async def in_flight():
            with pytest.raises(qsbx.StaleHandle, match="restored"):
                await sb.run("touch began; sleep 1000")

        nursery.start_soon(in_flight)
        await processes.eventually(lambda: sb.files.exists("began"))
        await sb.restore(checkpoint)
        for use in (process.wait, process.stdout.receive_some, lambda: sh.run("true")):
            with pytest.raises(qsbx.StaleHandle, match="restored"):
                await use()
    await (await sb.attach("old")).kill()
    assert not await sb.files.exists("began")


async def test_restore_revives_a_stopped_sandbox(sb):
    await sb.run(WRITE.format("old"))
    checkpoint = await sb.checkpoint()
    await sb.stop()
    with pytest.raises(qsbx.NotRunning):
        await sb.checkpoint()
    await sb.restore(checkpoint.id)
    assert await output(sb, READ) == "old old old"


async def test_a_named_checkpoint_outlives_its_sandbox_and_an_unnamed_one_does_not(host, sb):
    await sb.run(WRITE.format("old"))
    unnamed, named = await sb.checkpoint(), await sb.checkpoint("ready")
    assert await host.checkpoints.list() == [unnamed, named]
    with pytest.raises(qsbx.AlreadyExists):
        await sb.checkpoint("ready")
    child = await host.create(checkpoint=unnamed)

    report = await sb.destroy()
    assert report.removed == ("process", "memory", "disk", f"checkpoint {unnamed.id}")
    assert report.kept == ("checkpoint ready",)
    assert await host.checkpoints.list() == [named]
    with pytest.raises(qsbx.NotFound):
        await host.create(checkpoint=unnamed)
    with pytest.raises(qsbx.InvalidOption, match="memory is fixed by the checkpoint"):
        await host.create(checkpoint="ready", memory="2G")

    other = await host.create(checkpoint="ready")
    await host.checkpoints.remove("ready")
    await host.images.remove("base")
    await host.gc(template_limit="0B")
    for descendant in (child, other):
        await descendant.sleep()
        assert await output(descendant, f"sudo sysctl -q vm.drop_caches=3; {READ}") == "old old old"


async def test_forks_are_independent_with_processes_running_and_identities_of_their_own(sb):
    await guests.start_counter(sb)
    await sb.run(WRITE.format("parent"))
    one, two = await sb.fork(2, name="try", env={"WHO": "fork"}, labels={"role": "fork"})
    await one.run(WRITE.format("one"))
    await sb.run(WRITE.format("later"))
    await sb.destroy()

    assert await output(one, READ + " $(hostname) $WHO") == "one one one try-1 fork"
    assert await output(two, READ + " $(hostname) $WHO") == "parent parent parent try-2 fork"
    assert await guests.count(two)
    assert (await two.info()).labels == {"role": "fork"}


@pytest.mark.slow
async def test_a_forks_running_sshd_serves_a_host_key_of_its_own(sb):
    start = (
        "ssh-keygen -qt ed25519 -N '' -f /etc/ssh/ssh_host_ed25519_key; mkdir /run/sshd; /sbin/sshd"
    )
    await sb.run(start, user="root", check=True)
    scan = "until ssh-keyscan -qt ed25519 localhost; do sleep 0.2; done"
    parents = await output(sb, scan)
    (fork,) = await sb.fork()
    own = (await fork.files.read_text("/etc/ssh/ssh_host_ed25519_key.pub")).split()[1]
    assert own not in parents
    await fork.run(f"until ({scan}) | grep -F '{own}'; do sleep 0.2; done", timeout=60, check=True)


async def test_a_command_in_flight_is_answered_by_the_parent_alone(sb):
    async def run():
        results.append(
            await output(sb, "touch began; until [ -e go ]; do sleep 0.1; done; hostname")
        )

    results = []
    async with trio.open_nursery() as nursery:
        nursery.start_soon(run)
        await processes.eventually(lambda: sb.files.exists("began"))
        (fork,) = await sb.fork()
        await fork.run("touch go; sleep 0.5")
        assert results == []
        await sb.run("touch go")
    assert results == [sb.name]


async def test_a_fork_that_fails_for_one_leaves_none(home, host, sb, monkeypatch):
    async def fail_the_third(machine, *args):
        if machine.manifest.name == "try-3":
            raise qsbx.BootError("made to fail")
        return await configure(machine, *args)

    configure = configuring.configure
    monkeypatch.setattr(configuring, "configure", fail_the_third)
    with pytest.raises(qsbx.BootError, match="made to fail"):
        await sb.fork(3, name="try")
    assert [info.id for info in await host.list()] == [sb.id]
    assert len(processes.vms_in(home)) == 1


async def test_a_checkpoint_cancelled_half_way_is_not_listed_and_the_source_runs_on(home, host, sb):
    await guests.start_counter(sb)
    cancelled = 0
    for delay in (0, 0.005, 0.02, 0.05):
        listed = await host.checkpoints.list()
        with trio.move_on_after(delay) as scope:
            await sb.checkpoint()
        cancelled += scope.cancelled_caught
        assert len(await host.checkpoints.list()) == len(listed) + (not scope.cancelled_caught)
        assert await guests.count(sb)
    assert cancelled >= 2
    await processes.eventually(lambda: not homes.staged(home))


async def test_a_checkpoint_copies_no_disk_data(home, host, sb):
    await sb.run("head -c 20M /dev/zero | tr '\\0' x >large; sync", check=True)
    top = guests.folder(home, sb) / guests.manifest(home, sb)["disks"][0]["layers"][-1]
    await sb.checkpoint("large")
    assert top.stat().st_size > 20 << 20
    assert top.samefile(home / "checkpoints/large" / top.name)


@pytest.mark.timeout(1200)
@pytest.mark.parametrize("count", [26, 200])
@pytest.mark.slow
async def test_chains_stay_short_and_every_checkpoint_stays_usable(home, host, count):
    sb, kept = await host.create(**guests.SMALL), {}
    for number in range(1, count + 1):
        await sb.files.write(f"files/{number}", str(number))
        if number % 11 == 0:
            await sb.sleep()
        checkpoint = await sb.checkpoint()
        assert len(guests.manifest(home, sb)["disks"][0]["layers"]) <= layers.LONG_CHAIN
        if number in (1, count // 2, count):
            kept[number] = checkpoint
        else:
            await host.checkpoints.remove(checkpoint)
    assert len(os.listdir(f"/proc/{(await sb.info()).pid}/fd")) < 80
    for number, checkpoint in kept.items():
        await sb.restore(checkpoint)
        found = await output(sb, "sudo sysctl -q vm.drop_caches=3; grep -h '' files/* | sort -n")
        assert found.split() == [str(n) for n in range(1, number + 1)]
    await sb.sleep()
    for layer in guests.folder(home, sb).glob("layer-*"):
        options = f"driver=qcow2,backing=,file.filename={layer.name}"
        check = ["qemu-img", "check", "--image-opts", options]
        subprocess.run(check, cwd=layer.parent, check=True, capture_output=True)


@pytest.mark.slow
async def test_an_exported_checkpoint_runs_in_an_empty_home(host, sb, scratch):
    await guests.start_counter(sb)
    await sb.run(WRITE.format("old"))
    await host.checkpoints.export(await sb.checkpoint(), scratch / "saved.tar.gz")
    async with qsbx.open_host(scratch / "elsewhere") as elsewhere:
        imported = await elsewhere.checkpoints.import_(scratch / "saved.tar.gz", name="moved")
        assert (imported.name, imported.sandbox) == ("moved", None)
        copy = await elsewhere.create(checkpoint="moved")
        assert await output(copy, READ) == "old old old"
        assert await guests.count(copy)
    assert homes.leftovers(scratch / "elsewhere") == []


@pytest.mark.parametrize("fault", ["missing", "other bytes"])
async def test_a_base_that_is_missing_or_changed_is_refused_by_digest(home, host, sb, fault):
    await sb.checkpoint("saved")
    (image,) = await host.images.list()
    base = home / "checkpoints/saved" / f"raw-{image.digest}"
    base.unlink()
    if fault == "other bytes":
        base.write_bytes(b"another image")
    with pytest.raises(qsbx.StorageError, match=image.digest):
        await sb.restore("saved")
    with pytest.raises(qsbx.StorageError, match=image.digest):
        await host.create(checkpoint="saved")
    await sb.run("true", check=True)

"""Several processes in one home, and what outlives them."""

import json
import os
import signal
import subprocess

import pytest
import trio

import qsbx
from qsbx import _linux
from qsbx._host import registry
from qsbx._qemu import launcher
from qsbx._qemu.command import DEFAULT_DEVICES
from tests.support import guests, homes, owners, processes
from tests.support.guests import output, state
from tests.support.processes import eventually

PERSISTENT = """
    sb = await host.create(name="kept", persistent=True)
    await guests.start_counter(sb)
    await sb.run("echo unsynced >file")
"""


async def test_a_sandbox_dies_with_its_killed_owner_and_its_files_go_at_the_next_start(home):
    body = "await (await host.create()).run('head -c 11M /dev/zero >file; sync file')"
    async with owners.running(body) as owner:
        assert len(processes.vms_in(home)) == 1
        await owners.kill(owner)
    await eventually(lambda: not processes.all_in(home))
    assert homes.leftovers(home)
    async with qsbx.open_host() as host:
        assert await host.list() == []
        assert list(home.glob("sandboxes/*")) == []
        removal = await host.gc()
    assert removal.removed[0].startswith("sandbox ")
    assert removal.freed > 10 << 20
    assert homes.leftovers(home) == []


async def test_a_sleeping_sandbox_with_no_owner_expires_while_any_host_is_open(home, monkeypatch):
    monkeypatch.setattr(registry, "SWEEP_SECONDS", 0.2)
    async with qsbx.open_host():
        await trio.run_process(owners.argv(PERSISTENT + "    await sb.update(ttl=4)\n"))
        await eventually(lambda: not list(home.glob("sandboxes/*")))


async def test_a_forked_child_of_the_owner_does_not_keep_its_sandboxes_alive(home):
    body = """
        await host.create()
        if os.fork() == 0:
            os.read(0, 1)
            os._exit(0)
    """
    async with owners.running(body) as owner:
        await owners.kill(owner)
        await eventually(lambda: not processes.vms_in(home))


async def test_another_process_uses_a_sandbox_through_its_owner(home, host):
    async with owners.running("await host.create(name='theirs')"):
        assert [info.name for info in await host.list()] == ["theirs"]
        sb = await host.get("theirs")
        await sb.files.write("file", data := os.urandom(1 << 20))
        await sb.sleep()
        async with trio.open_nursery() as nursery:
            for verb in (sb.wake, sb.wake, sb.sleep, lambda: sb.run("true", check=True)):
                nursery.start_soon(verb)
        assert await sb.files.read_bytes("file") == data
        assert len(processes.vms_in(home)) == 1
        with pytest.raises(FileNotFoundError) as missing:
            await sb.files.read_bytes("nothing")
        assert missing.value.filename == "/workspace/nothing"
        with pytest.raises(qsbx.InvalidOption, match="not shrink"):
            await sb.update(disk="1G")
    with pytest.raises(qsbx.SandboxGone):
        await sb.run("true")


async def test_a_persistent_sandbox_sleeps_when_its_host_closes_and_goes_on_in_another(home, host):
    await trio.run_process(owners.argv(PERSISTENT))
    assert processes.vms_in(home) == []
    sb = await host.get("kept")
    assert await state(sb) == "asleep"
    assert await guests.count(sb)
    assert await sb.files.read_text("file") == "unsynced\n"


@pytest.mark.parametrize("ending", ["killed", "closed"])
async def test_a_command_outlives_the_owner_that_started_it(home, host, ending):
    async with owners.running(PERSISTENT) as owner:
        sb, (pid,) = await host.get("kept"), processes.vms_in(home)

        async def end_owner(_):
            if owner.returncode is None:
                await (owners.kill(owner) if ending == "killed" else owner.stdin.aclose())
                await owner.wait()
                await sb.files.write("go", "")

        command = "echo once >>runs; echo a; until [ -e go ]; do sleep 0.1; done; echo b"
        assert (await sb.run(command, on_stdout=end_owner)).stdout == "a\nb\n"
    assert ((await sb.info()).pid == pid) == (ending == "killed")
    assert await sb.files.read_text("runs") == "once\n"
    assert await guests.count(sb)


async def test_a_running_sandbox_stops_at_its_deadline_with_no_owner(home):
    body = PERSISTENT + "    await sb.update(ttl=3)\n"
    async with owners.running(body) as owner:
        await owners.kill(owner)
    await eventually(lambda: not processes.vms_in(home))
    async with qsbx.open_host() as host:
        assert await host.list() == []
    assert homes.leftovers(home) == []


@pytest.mark.slow
async def test_after_a_power_loss_the_error_says_so_and_reboot_boots_the_disk(home, host):
    async with owners.running(PERSISTENT + "    await sb.files.write('synced', 'kept')\n") as owner:
        await owners.kill(owner)
    (pid,) = processes.vms_in(home)
    pidfd = _linux.pidfd_open(pid)
    os.killpg(os.getpgid(pid), signal.SIGKILL)
    await trio.lowlevel.wait_readable(pidfd)
    os.close(pidfd)
    # No pid is stored, and a process that merely sits in the sandbox's folder is not its QEMU.
    (folder,) = home.glob("sandboxes/*")
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, cwd=folder) as bystander:
        assert [info.state for info in await host.list()] == ["failed"]
        sb = await host.get("kept")
        with pytest.raises(qsbx.NotRunning, match="power loss"):
            await sb.run("true")
        await sb.reboot()
        assert await sb.files.read_text("synced") == "kept"
        await sb.destroy()
        assert bystander.poll() is None


def overwrite(folder, kind):
    (path,) = folder.glob(f"{kind}-*")
    subprocess.run(["cp", path, folder / "copy"], check=True)  # The cache's template may share it.
    (folder / "copy").replace(path)
    path.chmod(0o600)
    with open(path, "r+b") as file:
        file.seek(4096)
        file.write(b"garbage")


def edit_hardware(folder, **changes):
    record = json.loads((folder / "record.json").read_text())
    record["hardware"].update(changes)
    (folder / "record.json").write_text(json.dumps(record))


@pytest.mark.parametrize(
    ("damage", "cause", "reboots"),
    [
        (lambda folder: overwrite(folder, "memory"), "memory-.* has changed", True),
        (lambda folder: overwrite(folder, "pages"), "pages-.* has changed", False),
        (lambda folder: overwrite(folder, "state"), "state-.* has changed", False),
        (lambda folder: edit_hardware(folder, host_cpu="other"), "another model of CPU", False),
        (
            lambda folder: edit_hardware(folder, machine_type="pc-99"),
            "lacks its machine type",
            False,
        ),
        (
            lambda folder: edit_hardware(folder, devices=DEFAULT_DEVICES[:-1]),
            "cannot load it",
            False,
        ),
    ],
    ids=["memory", "pages", "state", "cpu", "machine-type", "refused-by-qemu"],
)
async def test_unusable_memory_is_explained_and_nothing_is_deleted(
    home, host, damage, cause, reboots
):
    await trio.run_process(owners.argv(PERSISTENT))
    (folder,) = home.glob("sandboxes/*")
    damage(folder)
    before = sorted(folder.glob("*-*"))
    sb = await host.get("kept")
    with pytest.raises(qsbx.BootError, match=f"saved memory of kept(.|\n)*{cause}(.|\n)*reboot"):
        await sb.run("true")
    assert (await state(sb), sorted(folder.glob("*-*"))) == ("asleep", before)
    if reboots:
        await sb.reboot()
        assert await output(sb, "cat file") == "unsynced"


async def test_a_newer_format_is_refused_and_left_alone(home):
    (folder := home / "sandboxes/future").mkdir(parents=True)
    (folder / "record.json").write_text('{"format": 3}')
    async with qsbx.open_host() as host:
        with pytest.raises(qsbx.StorageError, match="has format 3"):
            await host.get("future")
        await host.gc()
    assert (folder / "record.json").exists()


@pytest.mark.parametrize("count", [3, 20])
@pytest.mark.slow
async def test_saves_during_traffic_are_restored_by_new_processes(host, count):
    chatty = (
        'await sb.spawn("echo once >>runs; while :; do seq 1000; sleep 0.05; done", name="chatty")'
    )
    await trio.run_process(owners.argv(f"{PERSISTENT}    {chatty}\n"))
    body = """
        sb = await host.get("kept")
        chatty = await sb.attach("chatty")
        await sb.files.write("upload", b"old")
        with trio.move_on_after(0.5):
            async with trio.open_nursery() as nursery:
                nursery.start_soon(sb.files.write, "upload", iter(lambda: bytes(1 << 20), None))
                while True:
                    await chatty.stdout.receive_some()
                    await sb.sleep()
    """
    for _ in range(count):
        await trio.run_process(owners.argv(body))
    sb = await host.get("kept")
    assert await output(sb, "cat runs upload") == "once\nold"
    assert await guests.count(sb)


async def test_a_record_that_a_power_loss_emptied_is_swept_unless_it_was_persistent(home):
    async with owners.running(
        PERSISTENT + "    await sb.sleep()\n    await host.create(name='lost')\n"
    ) as owner:
        await owners.kill(owner)
    await eventually(lambda: not any(map(launcher.is_running, home.glob("sandboxes/*"))))
    for record in home.glob("sandboxes/*/record.json"):
        record.write_text("")
    async with qsbx.open_host() as host:
        assert len(list(home.glob("sandboxes/*"))) == 1
        await host.create(name="lost")
        with pytest.raises(qsbx.StorageError, match="is damaged"):
            await host.get("kept")


async def test_an_adoption_that_fails_can_be_tried_again(host, monkeypatch):
    async def out_of_reach(folder):
        raise qsbx.StorageError("made to fail")

    async with owners.running(PERSISTENT) as owner:
        await owners.kill(owner)
    with monkeypatch.context() as patch, pytest.raises(qsbx.StorageError, match="made to fail"):
        patch.setattr(launcher, "find", out_of_reach)
        await host.get("kept")
    assert await guests.count(await host.get("kept"))


async def test_a_qemu_that_is_slow_to_accept_is_still_adopted(home):
    async with owners.running('await host.create(name="kept", persistent=True)') as owner:
        await owners.kill(owner)
    (pid,), (folder,) = processes.vms_in(home), home.glob("sandboxes/*")

    async def let_go():
        await trio.sleep(1)
        os.kill(pid, signal.SIGCONT)

    os.kill(pid, signal.SIGSTOP)
    assert all(launcher.is_running(folder) for _ in range(5))  # Each leaves a connection queued.
    async with qsbx.open_host(home) as host, trio.open_nursery() as nursery:
        nursery.start_soon(let_go)
        async with await host.get("kept") as sb:
            assert (await sb.info()).pid == pid
            await sb.run("true", check=True)

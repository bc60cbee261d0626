import contextlib
import os
import shutil
import signal
import subprocess

import attrs
import pytest
import trio

import qsbx
from qsbx import _sockets
from qsbx._machine import capacity, hardware, power, supervision, vm
from qsbx._qemu import device_state, probe, qmp
from tests.support import disks, guests, homes, processes
from tests.support.guests import is_in, output, state
from tests.support.processes import eventually


async def test_no_qemu_is_an_error_with_the_fix(host, monkeypatch):
    monkeypatch.setenv("PATH", "/nowhere")
    monkeypatch.delenv("QSBX_QEMU", raising=False)
    with pytest.raises(qsbx.BootError, match=r"not installed(.|\n)*apt-get install qemu-system"):
        await host.create()


async def test_required_kvm_does_not_fall_back(host, monkeypatch, scratch):
    monkeypatch.setattr(probe, "KVM_DEVICE", str(scratch / "no-kvm"))
    with pytest.raises(qsbx.BootError, match="KVM is required"):
        await host.create(accel="kvm")


@pytest.mark.parametrize(
    ("change", "evidence"),
    [
        (lambda h: attrs.evolve(h, kernel=h.initrd), r"QEMU exited with status 1\nstderr:\n.*qemu"),
        (
            lambda h: attrs.evolve(h, cmdline=h.cmdline + " rdinit=/no"),
            r"panicked\nconsole:(.|\n)*VFS",
        ),
    ],
    ids=["not-a-kernel", "panic"],
)
async def test_a_guest_that_cannot_boot_says_why(host, monkeypatch, change, evidence):
    async def changed(**options):
        return change(await for_boot(**options))

    for_boot = hardware.for_boot
    monkeypatch.setattr(hardware, "for_boot", changed)
    with pytest.raises(qsbx.BootError, match=evidence):
        await host.create()


async def test_the_firmware_starts_no_device_whose_queue_the_initrd_could_cover(host, monkeypatch):
    async def without_drivers(**options):
        usual = await for_boot(**options)
        return attrs.evolve(usual, cmdline=usual.cmdline + " pci=off rdinit=/no panic=0")

    async def boot_and_look(guest):
        await guest.monitor.execute("cont")
        await eventually(lambda: "Kernel panic" in guest.evidence()["console"], vm.BOOT_SECONDS)
        for device in await guest.monitor.execute("x-query-virtio"):
            status = await guest.monitor.execute("x-query-virtio-status", {"path": device["path"]})
            started.append(status["started"])
        raise qsbx.BootError("seen enough")

    for_boot, started = hardware.for_boot, []
    monkeypatch.setattr(hardware, "for_boot", without_drivers)
    monkeypatch.setattr(vm.Vm, "run_until_blank", boot_and_look)
    with pytest.raises(qsbx.BootError):
        await host.create()
    assert set(started) == {False}


@pytest.mark.parametrize(
    ("command", "reason", "ends"),
    [
        ("echo o >/proc/sysrq-trigger", "powered off", "stopped"),
        ("echo b >/proc/sysrq-trigger", "rebooted", "stopped"),
        ("echo c >/proc/sysrq-trigger", "kernel panicked", "failed"),
        ("kill -9 $PPID", "agent was killed", "failed"),
    ],
)
async def test_a_guest_that_ends_during_a_command_fails_it_with_the_reason(
    sb, command, reason, ends
):
    with pytest.raises(qsbx.OutcomeUnknown, match=reason):
        await sb.run(f"{command}; sleep 1000", user="root")
    assert await state(sb) == ends
    with pytest.raises(qsbx.NotRunning, match=reason):
        await sb.run("true")


async def test_a_killed_qemu_fails_its_calls_and_keeps_its_disk(host, sb):
    other = await host.create()
    await sb.files.write("file", "acknowledged")
    pid = (await sb.info()).pid
    with pytest.raises(qsbx.OutcomeUnknown, match="killed by signal 9"):
        await sb.run("echo; sleep 1000", on_stdout=lambda _: os.kill(pid, signal.SIGKILL))
    assert [info.state for info in await host.list()] == ["failed", "running"]
    await other.run("true", check=True)
    await sb.start()
    assert await sb.files.read_text("file") == "acknowledged"


async def test_a_save_survives_qemu_writing_the_state_before_it_replies(sb, monkeypatch):
    async def reply_last(monitor, command, *args, **options):
        reply = await execute(monitor, command, *args, **options)
        if command == "migrate":
            while (await execute(monitor, "query-migrate"))["status"] != "completed":
                await trio.sleep(0.01)
        return reply

    execute = qmp.Monitor.execute
    monkeypatch.setattr(qmp.Monitor, "execute", reply_last)
    await guests.start_counter(sb)
    await sb.checkpoint()
    await sb.sleep()
    assert await guests.count(sb)


@pytest.mark.parametrize("paused", [False, True], ids=["running", "paused"])
async def test_a_guest_goes_on_after_a_save_that_is_given_up_midway(sb, monkeypatch, paused):
    await guests.start_counter(sb)
    with monkeypatch.context() as patch:
        patch.setattr(device_state, "MAX_STATE", 1)
        for _ in range(20):
            if paused:
                await sb.pause()
            with pytest.raises(qsbx.BootError, match="state is too large"):
                await sb.sleep()
    await sb.sleep()
    assert await guests.count(sb)


async def test_a_stop_says_so_if_the_guest_did_not_sync(sb, monkeypatch):
    monkeypatch.setattr(vm, "SYNC_SECONDS", 0.5)
    await guests.stop_agent(sb)
    await sb.stop()
    assert "did not write out its caches" in (await sb.info()).reason


@pytest.mark.slow
async def test_a_stopped_qemu_fails_its_calls_in_time_and_can_recover(host, monkeypatch):
    sb, other = await host.create(), await host.create()
    pid = (await sb.info()).pid

    def freeze(_):
        monkeypatch.setattr(supervision, "SILENCE_SECONDS", 2)
        os.kill(pid, signal.SIGSTOP)

    with pytest.raises(qsbx.OutcomeUnknown, match="has not answered"):
        await sb.run("echo; sleep 1000", on_stdout=freeze)
    monkeypatch.setattr(supervision, "SILENCE_SECONDS", 30)
    assert len(await host.list()) == 2
    await other.run("true", check=True)

    os.kill(pid, signal.SIGCONT)
    assert await output(sb, "echo back") == "back"
    os.kill(pid, signal.SIGSTOP)
    async with trio.open_nursery() as nursery:

        async def stuck():
            with pytest.raises(qsbx.SandboxGone):
                await sb.sleep()

        nursery.start_soon(stuck)
        await trio.sleep(0.2)
        await sb.destroy()
    assert not processes.is_alive(pid)


async def test_a_flooded_console_takes_bounded_room(home, sb):
    await sb.run("head -c 400K /dev/zero | tr '\\0' x >/dev/console", user="root", check=True)
    assert 0 < (guests.folder(home, sb) / "console.log").stat().st_size <= 128 << 10


async def test_a_nearly_full_disk_pauses_guests_until_there_is_room(host, sb, monkeypatch):
    doomed = await host.create()
    await guests.start_counter(sb)
    with pytest.raises(qsbx.OutcomeUnknown, match="disk is full"):
        fill = lambda _: monkeypatch.setattr(capacity, "DISK_FLOOR", 1 << 60)  # noqa: E731
        await sb.run("echo; sleep 1000", on_stdout=fill)
    info = await sb.info()
    assert (info.state, info.reason) == ("paused", "the host's disk is full")
    for refused in (lambda: sb.run("true"), host.create):
        with pytest.raises(qsbx.CapacityError, match="host's disk"):
            await refused()
    await doomed.destroy()

    monkeypatch.setattr(capacity, "DISK_FLOOR", 1 << 20)
    await eventually(is_in(sb, "running"))
    assert await guests.count(sb)


@pytest.fixture
def small_disk(cached_home, scratch):
    """A real filesystem of 1.5 GiB."""
    with disks.mounted(scratch, "1536m"):
        yield scratch


def fill_holes_of_base(home, sb):
    """On tmpfs, unlike a disk, reading a hole takes room."""
    with open(guests.folder(home, sb) / guests.manifest(home, sb)["memory"], "r+b") as base:
        os.posix_fallocate(base.fileno(), 0, os.fstat(base.fileno()).st_size)


@pytest.mark.slow
async def test_a_disk_that_really_fills_loses_nothing_acknowledged(small_disk):
    home = small_disk / "home"
    async with qsbx.open_host(home) as host:
        sb, doomed = await host.create(**guests.SMALL), await host.create(**guests.SMALL)
        await sb.files.write("file", "acknowledged")
        fill_holes_of_base(home, sb)
        with open(small_disk / "filler", "wb") as filler:
            os.posix_fallocate(filler.fileno(), 0, shutil.disk_usage(small_disk).free - (4 << 20))
        with pytest.raises((qsbx.OutcomeUnknown, qsbx.CapacityError), match="host's disk"):
            await sb.run("cat /dev/zero >large")
        assert "host's disk is full" in (await sb.info()).reason
        subprocess.run(["sh", "-c", "cat /dev/zero >>filler"], cwd=small_disk, capture_output=True)
        await doomed.destroy()

        (small_disk / "filler").unlink()
        await sb.start()
        assert await sb.files.read_text("file") == "acknowledged"
    assert homes.leftovers(home) == []


@pytest.mark.slow
async def test_a_transition_that_meets_a_full_disk_goes_on_once_there_is_room(
    small_disk, monkeypatch
):
    async def noted(*args):
        synced.append(await flush(*args))
        return synced[-1]

    home, flush, synced = small_disk / "home", power.flush, []
    monkeypatch.setattr(power, "flush", noted)
    async with qsbx.open_host(home) as host:
        sb = await host.create(persistent=True, **guests.SMALL)
        await sb.run("echo 90 | tee /proc/sys/vm/dirty_{,background_}ratio", user="root")
        fill_holes_of_base(home, sb)
        await sb.run("head -c 40M /dev/zero | tr '\\0' x >large", check=True)
        await sb.pause()
        disks.leave_free(small_disk, capacity.DISK_RESERVE + (1 << 20))
        async with trio.open_nursery() as nursery:
            nursery.start_soon(sb.stop)
            await eventually(lambda: shutil.disk_usage(small_disk).free == 0)
            await trio.sleep(1)  # For QEMU to find that out.
            disks.resize(small_disk, "1536m")
        assert synced == [True]
        await sb.start()
        assert await output(sb, "tr -cd x <large | wc -c") == str(40 << 20)
        await sb.destroy()


@pytest.mark.slow
async def test_a_write_that_finds_the_disk_full_is_repeated_and_not_failed(small_disk, monkeypatch):
    async def cut_short(call):
        with contextlib.suppress(qsbx.OutcomeUnknown):
            await call()

    async def connect_late(path):
        await trio.sleep(3)
        return await connect(path)

    monkeypatch.setattr(capacity, "DISK_FLOOR", 0)  # Or it would be paused before it wrote.
    home, connect = small_disk / "home", _sockets.connect_in_turn
    async with qsbx.open_host(home) as host:
        sb = await host.create(**guests.SMALL)
        write = "yes | dd of=file bs=1M count=1 iflag=fullblock conv=fsync"
        writer = await sb.spawn(f"sync; echo; cat; {write}")
        await writer.stdout.receive_some()
        fill_holes_of_base(home, sb)
        disks.leave_free(small_disk, 0)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(cut_short, writer.wait)
            await sb.files.stat("/")
            await cut_short(writer.stdin.aclose)
        await eventually(is_in(sb, "paused"))
        # The agent answers the `wait` before the host is back, which QEMU never saw leave.
        monkeypatch.setattr(_sockets, "connect_in_turn", connect_late)
        disks.resize(small_disk, "1536m")
        await eventually(is_in(sb, "running"))
        assert (await writer.wait()).ok
        assert await output(sb, "dd if=file bs=1M iflag=direct | grep -c y") == str(1 << 19)


async def test_a_guest_is_not_run_to_put_it_to_sleep_on_a_disk_with_no_room(sb, monkeypatch):
    await sb.pause()
    monkeypatch.setattr(capacity, "DISK_RESERVE", 1 << 60)
    with pytest.raises(qsbx.CapacityError, match="host's disk"):
        await sb.sleep()
    assert await state(sb) == "paused"


@pytest.mark.slow
async def test_a_disk_is_still_reachable_when_a_command_has_removed_the_user(sb):
    await sb.run("echo kept >/file; sed -i /^agent:/d /etc/passwd", user="root", check=True)
    await sb.reboot()
    assert await sb.files.read_text("/file", user="root") == "kept\n"

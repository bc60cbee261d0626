"""QEMUs that are started ahead."""

import gc
import os
import re
import shutil
import signal
from pathlib import Path

import qsbx
from qsbx._machine import standbys, vm
from qsbx._qemu import confinement, qmp
from tests.support import guests, owners, processes
from tests.support.guests import output
from tests.support.processes import eventually


async def the_standby(home, sb=None):
    def found():
        pids = processes.standbys_in(home)
        return [pid for pid in pids if sb is None or processes.base_of(pid) == base.stat().st_ino]

    base = sb and guests.folder(home, sb) / guests.manifest(home, sb)["memory"]
    (pid,) = await eventually(found)
    return pid


def has_copies(pid):
    rows = Path(f"/proc/{pid}/smaps").read_text().partition("/memory-")[2]
    return int(re.search(r"Anonymous: +(\d+)", rows)[1]) > 1024 if rows else False


async def test_one_becomes_the_next_guest_and_is_unlisted_until_then(home, host):
    first = await host.create()
    pid = await the_standby(home)
    await eventually(lambda: "seccomp" in confinement.in_force(pid))
    assert {*confinement.in_force(pid), "disk-throttle"} >= set((await first.info()).confinement)
    assert len(await host.list()) == len(list(home.glob("reserved/*"))) == 1

    second = await host.create()
    info = await second.info()
    assert (info.pid, info.confinement) == (pid, (await first.info()).confinement)
    await second.run("echo said >/dev/console", user="root", check=True)
    await eventually(lambda: b"said" in (guests.folder(home, second) / "console.log").read_bytes())

    await first.sleep()
    pid = await the_standby(home)
    assert await output(first, "echo fine") == "fine"
    assert (await first.info()).pid == pid


async def test_a_call_does_without_one_that_has_died(home, host):
    await host.create()
    os.kill(pid := await the_standby(home), signal.SIGKILL)
    await eventually(lambda: not processes.is_alive(pid))
    assert await output(await host.create(), "echo fine") == "fine"


async def test_they_are_few_and_go_with_their_host(home, monkeypatch):
    monkeypatch.setattr(standbys, "MAX_STANDBYS", 1)
    async with qsbx.open_host(home) as host:
        await host.create()
        first = await the_standby(home)
        await host.create(**guests.SMALL)
        await eventually(
            lambda: len(found := processes.standbys_in(home)) == 1 and found != [first]
        )
    assert processes.all_in(home) == []


async def test_one_goes_when_its_owner_dies_unless_a_persistent_sandbox_took_it(home):
    body = """
        from tests.support import processes
        from pathlib import Path
        def standbys():
            return processes.standbys_in(Path(os.environ["QSBX_HOME"]))
        await host.create()
        taken = await processes.eventually(standbys)
        sb = await host.create(name="kept", persistent=True)
        assert [(await sb.info()).pid] == taken
        await processes.eventually(standbys)
    """
    async with owners.running(body) as owner:
        await owners.kill(owner)
    await eventually(lambda: len(processes.all_in(home)) == 2)
    (pid,) = processes.vms_in(home)
    async with qsbx.open_host(home) as host, await host.get("kept") as sb:
        assert (await output(sb, "echo fine"), (await sb.info()).pid) == ("fine", pid)


async def test_one_is_not_given_to_a_guest_whose_layer_only_has_the_same_name(home, host):
    sb = await host.create()
    await sb.sleep()
    pid = await the_standby(home)
    layer = guests.folder(home, sb) / guests.manifest(home, sb)["disks"][0]["layers"][-2]
    shutil.move(shutil.copy(layer, home / "copy"), layer)
    await sb.wake()
    assert (await sb.info()).pid != pid


async def test_one_with_copies_of_pages_is_not_used_once_its_base_is_written_to(home, host):
    sb = await host.create(**guests.SMALL)
    await sb.run("yes first | head -c 40M >/dev/shm/large", check=True)
    await sb.sleep()  # Which gives it a base of its own.
    await sb.run("yes second | head -c 1M | dd of=/dev/shm/large conv=notrunc", check=True)
    await sb.sleep()
    await sb.run("yes third | head -c 20M | dd of=/dev/shm/large conv=notrunc", check=True)
    pid, expected = await the_standby(home, sb), await output(sb, "cksum </dev/shm/large")
    await eventually(lambda: has_copies(pid))
    await sb.sleep()
    assert await output(sb, "cksum </dev/shm/large") == expected
    assert (await sb.info()).pid != pid


async def test_one_leaves_no_socket_even_if_its_monitor_fails_to_close(home, monkeypatch):
    async def fail(self, real=qmp.Monitor.aclose):
        await real(self)
        raise AttributeError("made to fail")

    before = processes.descriptors()
    async with qsbx.open_host(home) as host:
        await host.create()
        pid = await the_standby(home)
        await eventually(lambda: has_copies(pid))
        held = [each for each in gc.get_objects() if type(each) is vm.Vm]  # Or Python closes it.
        monkeypatch.setattr(qmp.Monitor, "aclose", fail)
    assert held and processes.descriptors() == before

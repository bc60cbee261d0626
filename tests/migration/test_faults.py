"""Servers in two network namespaces: a whole move, and each end or the link lost in each phase."""

import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import trio

import qsbx
from qsbx import _tasks
from tests.support import guests, homes, namespaces, processes, sites, workload
from tests.support.commands import output
from tests.support.processes import eventually

pytestmark = pytest.mark.slow

IMPATIENT = """
import qsbx._migration.departure, qsbx._migration.sending, qsbx._migration.arrival
qsbx._migration.departure.SETTLE_SECONDS = 3
qsbx._migration.sending.SILENCE_SECONDS = 6
"""
HOOK = """
import os, pkgutil, subprocess
owner = pkgutil.resolve_name("qsbx." + {owner!r})
def hooked(*args, real=getattr(owner, {name!r}), **kwargs):
    setattr(owner, {name!r}, real)
    for argv in {commands!r}:
        subprocess.run(argv, check=True)
    if {dies!r}:
        os.kill(os.getpid(), 9)
    return real(*args, **kwargs)
setattr(owner, {name!r}, hooked)
"""

# The step before which the fault comes, and which host must then have the sandbox.
AT_SOURCE = {
    "files": ("_migration.sending:Sending._send_log", 0),
    "disks-ready": ("_qemu.live_copy:copy_memory", 0),
    "stopped": ("_qemu.live_copy:send_rest", 0),
    "sent": ("_net.gate:Gate.connection_ids", 0),
    "handed-over": ("_migration.departure:Departures._conclude", 1),
    "clearing-up": ("_machine.teardown:remove_copy", 1),
}
AT_DESTINATION = {
    "preparing": ("_qemu.live_copy:receive", 0),
    "memory": (None, 0),
    "loaded": ("_migration.arrival:Arrival._publish", 0),
    "taken": ("_migration.arrival:Arrival._own", 1),
    "resuming": ("_migration.arrival:Arrival._resume", 1),
}
FAULTS = [
    *(("source", phase) for phase in [*AT_SOURCE, "memory"]),
    *(("destination", phase) for phase in AT_DESTINATION),
    *(("link", phase) for phase in ("files", "memory", "stopped", "sent", "taken")),
]


def hook(step, *, commands=(), dies):
    owner, name = step.rsplit("." if "." in step.partition(":")[2] else ":", 1)
    return HOOK.format(owner=owner, name=name, commands=commands, dies=dies)


async def running_copies(*places):
    """Count the VMs whose CPU gets time. The guest in these tests is never idle."""

    def ticks():
        found = {}
        for pid in (pid for place in places for pid in processes.vms_in(place.home)):
            with contextlib.suppress(OSError):
                fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
                found[pid] = int(fields[11])
        return found

    before = ticks()
    await trio.sleep(1.5)
    return sum(now - before.get(pid, now) > 5 for pid, now in ticks().items())


async def test_a_busy_guest_crosses_tls_there_and_back(home, other_home, tmp_path):
    async with sites.pair(home, other_home, tmp_path) as (_, a, b):
        await a.start()
        await b.start()
        async with a.connect() as first, b.connect() as second, a.connect() as onlooker:
            pins = {"allow": ["mirror.test"], "extra_hosts": {"mirror.test": "127.0.0.1"}}
            sb = await first.create(name="job", **pins, **guests.SMALL)
            with contextlib.ExitStack() as stack:
                with a.place.entered():  # Only the first host can reach this server.
                    download = stack.enter_context(workload.endless_download())
                async with workload.running(await onlooker.get("job"), download=download) as work:
                    await sb.migrate(second)
                    await work.goes_on()
                    anew = await sb.run(f"curl -sf mirror.test:{download.port}")
                    assert (anew.exit_code, download.connections) == (7, 1)  # Refused.
                    await sb.migrate(first)
                    await work.goes_on()
    assert homes.leftovers(home) == homes.leftovers(other_home) == []


async def test_the_commands_move_and_drain_and_ssh_carries_on(home, other_home, tmp_path):
    async with sites.pair(home, other_home, tmp_path) as (hub, a, b):
        await a.start()
        await b.start()
        (user := tmp_path / "user").mkdir()
        env = {**os.environ, "HOME": str(user), "QSBX_CA_CERTS": str(tmp_path / "ca.pem")}
        env |= {"QSBX_HOST": a.url, "QSBX_TOKEN": a.token, "QSBX_TO_TOKEN": b.token}

        async def cli(*args, **more):
            argv = [*hub.prefix, sys.executable, "-m", "qsbx", *args]
            return (
                await trio.run_process(
                    argv, env=env | more, capture_stdout=True, capture_stderr=True
                )
            ).stdout

        with pytest.raises(subprocess.CalledProcessError) as caught:
            await cli("drain", "--to", b.url, QSBX_TO_TOKEN=a.token)
        assert f"{b.url}: the token is not valid".encode() in caught.value.stderr
        await cli("create", "--name", "job", "--memory", "256M")
        await cli("create", "--name", "idle", "--memory", "256M")
        await cli("sleep", "idle")
        await cli("ssh-config")
        argv = [
            *hub.prefix,
            "ssh",
            "-F",
            user / ".ssh/config",
            "agent@job.qsbx",
            "cat; exit 5",
        ]
        ssh = await trio.lowlevel.open_process(argv, env=env, stdin=-1, stdout=-1)
        async with ssh.stdio:
            await ssh.stdin.send_all(b"a")
            assert await ssh.stdout.receive_some() == b"a"
            assert json.loads(await cli("migrate", "job", b.url, "--json"))["live"]
            said = (await cli("drain", "--to", b.url)).decode()
            assert f"idle is on {b.url}" in said and "can be switched off" in said
            await a.server.stop()
            await ssh.stdin.send_all(b"b")
            assert await ssh.stdout.receive_some() == b"b"
            await ssh.stdin.aclose()
            assert await ssh.wait() == 5
        await cli("rm", "job", "idle", QSBX_HOST=b.url, QSBX_TOKEN=b.token)


@pytest.mark.parametrize(("lost", "phase"), FAULTS)
async def test_one_copy_runs_whatever_is_lost(home, other_home, tmp_path, lost, phase):
    async with sites.pair(home, other_home, tmp_path) as (hub, *both):
        end, (step, winner) = (
            (0, AT_SOURCE[phase]) if phase in AT_SOURCE else (1, AT_DESTINATION[phase])
        )
        victim = {"source": both[0], "destination": both[1], "link": None}[lost]
        cut = [[*hub.prefix, *line.split()] for line in namespaces.parting("on")]
        fault = step and hook(step, commands=[] if victim else cut, dies=bool(victim))
        for index, site in enumerate(both):
            await site.start(IMPATIENT + (fault if fault and index == end else ""))
        async with both[0].connect(reconnect=1) as first, both[1].connect() as second:
            await first.volumes.create("data", size="16M")
            options = {"persistent": True, "volumes": {"/data": "data"}, **guests.SMALL}
            sb = await first.create(name="job", **options)
            await guests.start_counter(sb)
            await sb.files.write("/data/file", "kept", user="root")

            async def strike_during_memory(task_status):
                async with first.events() as events:
                    task_status.started()
                    while "memory" not in getattr(await anext(events), "step", ""):
                        pass
                await victim.server.kill() if victim else hub.run(*namespaces.parting("on"))

            async with _tasks.open_nursery() as nursery:
                if step is None:
                    await nursery.start(strike_during_memory)
                with pytest.raises((qsbx.MigrationFailed, qsbx.OutcomeUnknown)) as caught:
                    await sb.migrate(second)
            copies = await running_copies(*both)
            assert copies <= 1
            if lost != "source" and phase in ("sent", "loaded", "taken", "resuming"):
                assert caught.type is qsbx.OutcomeUnknown
                assert "may have been handed over" in (await sb.info()).reason
                with pytest.raises(qsbx.OutcomeUnknown, match="held still"):
                    await sb.run("true")
                assert await running_copies(both[0]) == 0
            elif lost != "source" and caught.type is qsbx.MigrationFailed:
                assert copies == 1 and await guests.count(sb) > 0
        if (lost, winner) == ("link", 0):  # Or TCP might yet deliver the handover, as below.
            await eventually(lambda: not list(both[1].home.glob("trash/*")))
        await victim.start() if victim else hub.run(*namespaces.parting("off"))
        async with both[0].connect() as first, both[1].connect() as second:
            hosts = (first, second)

            async def is_settled():
                states = [[info.state for info in await host.list()] for host in hosts]
                return states[winner] == ["running"] and states[1 - winner] == []

            await eventually(is_settled)
            loser = both[1 - winner].home
            await eventually(
                lambda: not processes.vms_in(loser) and not list(loser.glob("trash/*"))
            )
            assert await running_copies(*both) == 1
            async with await hosts[winner].get("job") as found:
                assert await guests.count(found) > 0
                assert await output(found, "cat /data/file") == "kept"
                await found.checkpoint()
            assert [len(await host.volumes.list()) for host in hosts] == [1 - winner, winner]


async def test_a_handover_that_tcp_delivers_late_still_leaves_one_copy(home, other_home, tmp_path):
    arrived = f"any(pathlib.Path({str(other_home)!r}).glob('sandboxes/*'))"
    asks_last = f"""
import pathlib
async def ask(*args, real=qsbx._migration.departure._ask):
    return await real(*args) if {arrived} else None
qsbx._migration.departure._ask = ask
"""
    # TCP backs off while the link is cut, and the connection has to outlast its next try.
    listens_on = "qsbx._migration.arrival.SILENCE_SECONDS = qsbx._remote.wire.PING_SECONDS = 200\n"
    async with sites.pair(home, other_home, tmp_path) as (hub, a, b):
        cut = [[*hub.prefix, *line.split()] for line in namespaces.parting("on")]
        await a.start(IMPATIENT + asks_last + hook(AT_SOURCE["sent"][0], commands=cut, dies=False))
        await b.start(IMPATIENT + listens_on)
        async with a.connect() as first, b.connect() as second:
            sb = await first.create(name="job", persistent=True, **guests.SMALL)
            await guests.start_counter(sb)
            with pytest.raises(qsbx.OutcomeUnknown):
                await sb.migrate(second)
            hub.run(*namespaces.parting("off"))
            await eventually(lambda: not processes.vms_in(home))
            assert await running_copies(a, b) == 1
            async with await second.get("job") as found:
                assert await guests.count(found) > 0


async def test_a_held_sandbox_outlasts_a_restart_and_can_be_reclaimed(home, other_home, tmp_path):
    async with sites.pair(home, other_home, tmp_path) as (_, a, b):
        await a.start(IMPATIENT)
        await b.start(hook(AT_DESTINATION["loaded"][0], dies=True))
        async with a.connect() as first, b.connect() as second:
            sb = await first.create(persistent=True, **guests.SMALL)
            await guests.start_counter(sb)
            with pytest.raises(qsbx.OutcomeUnknown, match="reclaim"):
                await sb.migrate(second)
            await a.server.stop()
            await a.start()
            for refused in (sb.reboot, sb.destroy):
                with pytest.raises(qsbx.OutcomeUnknown, match="held still"):
                    await refused()
            assert await running_copies(a, b) == 0
            await sb.reclaim()
            assert await guests.count(sb) > 0
            await sb.destroy()
        await b.start()  # Which sweeps up the copy that never arrived.

"""What QEMU itself can see and do, as the kernel reports it."""

import os
import shutil
import stat
import subprocess
import sys
from pathlib import Path

import pytest
import trio

import qsbx
from qsbx._qemu import cgroups, confinement, jail, landlock, launcher
from qsbx._qemu.settings import read_settings
from tests.support import bubblewrap, owners, processes, users
from tests.support.guests import output

USUAL = {"seccomp", "no-new-privileges", "unprivileged", "namespaces", "disk-throttle"}
LANDLOCKED = USUAL - {"namespaces"} | {"landlock"}
BWRAP = shutil.which("bwrap")


@pytest.fixture(autouse=True)
def _no_cgroup(monkeypatch):
    monkeypatch.delenv("QSBX_CGROUP", raising=False)
    monkeypatch.setattr(cgroups, "delegated", lambda: None)


def status(pid):
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return {name: value.split() for name, _, value in (line.partition(":") for line in lines)}


def writable_mounts(pid):
    rows = [line.split() for line in Path(f"/proc/{pid}/mountinfo").read_text().splitlines()]
    return {row[4] for row in rows if "rw" in row[5].split(",")}


def writable_files(pid):
    fds = [fd for fd in Path(f"/proc/{pid}/fd").iterdir() if fd.is_file()]
    return {fd.readlink() for fd in fds if fd.lstat().st_mode & stat.S_IWUSR}


async def test_qemu_sees_only_its_own_files_and_no_network(home, host):
    sb, other = await host.create(), await host.create()
    info = await sb.info()
    assert set(info.confinement) >= USUAL
    found = status(info.pid)
    assert "0" not in found["Uid"] + found["Gid"] + found["Groups"]
    assert (int(found["CapEff"][0], 16), found["NSpid"][-1]) == (0, "1")
    if os.geteuid() == 0:
        assert found["Uid"] != status((await other.info()).pid)["Uid"]

    cards = Path(f"/proc/{info.pid}/net/dev").read_text().splitlines()[2:]
    assert [line.split(":")[0].strip() for line in cards] == ["lo"]
    root = Path(f"/proc/{info.pid}/root")
    assert set(os.listdir(root)) <= {"bin", "dev", "etc", "lib", "lib64", "usr", "vm"} | {
        Path(os.environ.get("QSBX_QEMU", "/usr")).parts[1]
    }
    assert not (root / home.relative_to("/")).exists()
    kinds = {name.partition("-")[0] for name in os.listdir(root / "vm")}
    assert kinds == {"kernel", "initrd", "raw", "tunnels"}

    assert [place for place in writable_mounts(info.pid) if "/dev/" not in place] == []
    (top,) = writable_files(info.pid)
    assert top.name.startswith("layer-") and top.stat().st_nlink == 1  # So nothing else has it.

    await sb.sleep()
    assert (await sb.info()).confinement == ()


async def test_a_merged_layer_is_closed(sb):
    pid = (await sb.info()).pid
    for _ in range(13):
        await sb.checkpoint()
    links = [os.readlink(fd) for fd in Path(f"/proc/{pid}/fd").iterdir()]
    assert 3 <= len({link for link in links if "/layer-" in link}) < 10


async def test_the_disk_is_held_to_its_limit_across_a_checkpoint_and_a_wake(home):
    write = "dd if=/dev/zero of=file bs=4k count=60 oflag=direct status=none"
    async with qsbx.open_host(home, disk_iops=40) as host:
        sb = await host.create()
        for change in (sb.checkpoint, sb.sleep):
            await change()
            # A bound from below: no machine is so fast or so busy as to break it.
            assert (await sb.run(write, check=True)).duration > 1.2


async def test_a_vm_that_was_less_confined_is_started_again_when_adopted(home, monkeypatch):
    monkeypatch.setenv("QSBX_CONFINEMENT", " Off")
    body = """
        sb = await host.create(name="kept", persistent=True)
        assert "namespaces" not in (await sb.info()).confinement
        await sb.run("echo remembered >/dev/shm/file", check=True)
    """
    async with owners.running(body) as owner:
        await owners.kill(owner)
    (before,) = processes.vms_in(home)
    async with qsbx.open_host(home, confinement="auto") as host, await host.get("kept") as sb:
        assert await output(sb, "cat /dev/shm/file") == "remembered"
        assert set((await sb.info()).confinement) >= USUAL
        assert not processes.is_alive(before)


async def test_without_namespaces_landlock_takes_their_place(home, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", bubblewrap.path_with_broken(tmp_path / "bin"))
    async with qsbx.open_sandbox(home=home) as sb:
        info = await sb.info()
        assert set(info.confinement) == LANDLOCKED
        assert "0" not in status(info.pid)["Uid"]
    held, *gaps = [c.detail for c in await qsbx.diagnose(home) if c.name == "Confinement"]
    assert "landlock" in held and "No permissions" in gaps[0]
    assert [gap.partition(":")[0] for gap in gaps] == ["no namespaces", "no cgroup"]


async def test_a_host_with_no_jail_is_refused_until_it_is_mended(home, monkeypatch, tmp_path):
    monkeypatch.setattr(landlock, "version", lambda: 0)
    monkeypatch.setenv("PATH", bubblewrap.path_without(tmp_path / "missing"))
    with pytest.raises(qsbx.BootError, match=r"cannot be jailed.*\nhint: sudo apt-get install bub"):
        async with qsbx.open_sandbox(home=home):
            pass
    assert ("Confinement", "error") in [(c.name, c.status) for c in await qsbx.diagnose(home)]
    async with qsbx.open_host(home, confinement="off") as host:
        assert not {"landlock", "namespaces"} & set(
            (await (await host.create()).info()).confinement
        )

    monkeypatch.setenv("PATH", bubblewrap.path_with_broken(tmp_path / "broken"))
    async with qsbx.open_host(home) as host:
        with pytest.raises(qsbx.BootError, match=r"No permissions.*\nhint: .*sysctl"):
            await host.create()
        (tmp_path / "broken/bwrap").write_text(f'#!/bin/sh\nexec {BWRAP} "$@"\n')
        assert "namespaces" in (await (await host.create()).info()).confinement


async def test_a_vm_under_landlock_is_adopted_as_it_runs(home, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", bubblewrap.path_without(tmp_path / "bin"))
    async with owners.running("await host.create(name='kept', persistent=True)") as owner:
        await owners.kill(owner)
    (before,) = processes.vms_in(home)
    async with qsbx.open_host(home) as host, await host.get("kept") as sb:
        assert await output(sb, "echo fine") == "fine"
        assert ((info := await sb.info()).pid, set(info.confinement)) == (before, LANDLOCKED)


async def test_an_owner_that_dies_as_bubblewrap_starts_leaves_a_vm_that_can_be_adopted(home):
    body = """
        from qsbx._qemu import launcher
        sb = await host.create(name="kept", persistent=True)
        await sb.sleep()
        launcher.Process = lambda folder, children, info_fd: (os.close(info_fd), os._exit(0))
        await sb.wake()
    """
    await trio.run_process(owners.argv(body))
    async with qsbx.open_host(home) as host, await host.get("kept") as sb:
        assert await output(sb, "echo fine") == "fine"


async def test_a_vm_is_found_by_its_watchdog_where_it_cannot_be_looked_into(home, sb, monkeypatch):
    pid, same = (await sb.info()).pid, os.path.samefile

    def guarded(first, second):
        if first.startswith(f"/proc/{pid}/"):
            raise PermissionError
        return same(first, second)

    monkeypatch.setattr(os.path, "samefile", guarded)
    found = await launcher.find(home / "sandboxes" / sb.id)
    found.let_go()
    assert found.pid == pid


LIFE = """
import sys, trio, qsbx

async def main(home, other):
    async with (
        qsbx.open_host(home) as host,
        qsbx.open_server(other),
        qsbx.connect(qsbx.local_url(other)) as there,
    ):
        async def check(sb):
            assert (await sb.run("cat file /dev/shm/file /data/file")).stdout == "a\\n" * 3
            print(*sorted((await sb.info()).confinement))

        await host.volumes.create("data", size="64M")
        sb = await host.create(memory="256M", volumes={"/data": "data"})
        await sb.run("echo a | tee file /dev/shm/file /data/file", check=True)
        saved = await sb.checkpoint()
        await sb.run("rm file /dev/shm/file")
        await sb.restore(saved)
        await check(sb)
        await sb.update(disk="11G")
        await sb.sleep()
        await check(sb)
        async with (await sb.fork())[0] as fork:
            await check(fork)
        assert (await sb.migrate(there)).live
        await check(sb)

trio.run(main, *sys.argv[1:])
"""


@pytest.mark.parametrize(
    ("ordinary", "layers"),
    [
        *(pytest.param(True, x, marks=pytest.mark.slow) for x in (USUAL, LANDLOCKED)),
        (False, LANDLOCKED),
    ],
    ids=["ordinary-bwrap", "ordinary-landlock", "own-landlock"],
)
def test_it_is_jailed_through_a_restore_a_sleep_a_fork_and_a_move(
    cached_home, scratch, ordinary, layers
):
    path = os.environ["PATH"] if layers is USUAL else bubblewrap.path_without(scratch / "bin")
    places = [users.stock(scratch / name) for name in ("home", "other")]
    prefix = users.ordinary(scratch) if ordinary else []
    argv = [*prefix, "env", f"PATH={path}", sys.executable, "-Wignore", "-c", LIFE, *places]
    done = subprocess.run(argv, capture_output=True, text=True)
    found = [set(line.split()) - {"cgroup"} for line in done.stdout.splitlines()]
    assert found == [layers] * 4, done.stderr


async def test_strict_refuses_a_host_that_lacks_a_layer(scratch, monkeypatch):
    with pytest.raises(qsbx.BootError, match="lacks cgroup: no cgroup is delegated"):
        async with qsbx.open_host(scratch, confinement="strict"):
            pass
    monkeypatch.setenv("QSBX_CONFINEMENT", "strict")
    assert ("Confinement", "error") in [(c.name, c.status) for c in await qsbx.diagnose(scratch)]


async def test_a_named_cgroup_must_work(scratch):
    with pytest.raises(qsbx.BootError, match="is not a cgroup of version 2"):
        async with qsbx.open_server(scratch, cgroup=scratch):
            pass


async def test_root_that_cannot_be_given_up_is_refused(scratch, monkeypatch):
    monkeypatch.setattr(confinement, "_is_root", lambda: True)
    monkeypatch.setattr(confinement, "_uid_map", lambda: "0 0 1000")
    with pytest.raises(qsbx.BootError, match="never runs as root"):
        async with qsbx.open_sandbox(home=scratch):
            pass


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"confinement": "on"}, "confinement cannot be 'on'"),
        ({"confinement": True}, "confinement must be"),
        ({"cgroup": 3}, "cgroup must be"),
        ({"disk_bandwidth": 100}, "not a size"),
        ({"disk_bandwidth": "1K"}, "disk_bandwidth cannot be"),
        ({"disk_iops": 0}, "out of range"),
        ({"confinement": "off", "disk_iops": 100}, "with confinement off"),
    ],
)
def test_a_bad_setting_is_named(options, cause):
    with pytest.raises(qsbx.InvalidOption, match=cause):
        read_settings(**options)


@pytest.mark.parametrize(
    ("uid_map", "first"),
    [("0 0 4294967295", 0x7000_0000), ("0 1000 1\n1 100000 65536\n", 65534), ("0 1000 1", None)],
)
def test_qemus_get_users_that_the_namespace_has(uid_map, first):
    assert getattr(jail.spare_ids(uid_map), "start", None) == first


@pytest.mark.parametrize("bwrap", [BWRAP, None], ids=["bwrap", "landlock"])
def test_a_home_beside_qemu_is_hidden_from_it(tmp_path, bwrap):
    (home := tmp_path / "home").mkdir()
    (home / "record").write_text("private")
    (tmp_path / "firmware").write_text("public")
    system = jail.system_files(tmp_path / "qemu")
    jailed = jail.Jail(bwrap=bwrap, uses_landlock=not bwrap, system=system, home=home)
    view = jail.View(folder=home)
    argv = ["/bin/cat", str(home / "record"), str(tmp_path / "firmware")]
    with jailed.start(view, argv, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        assert process.stdout.read() == b"public"

import os
import signal

import pytest

import qsbx
from qsbx._machine import capacity, layers
from qsbx._store import files
from tests.support import guests, owners, processes
from tests.support.guests import output
from tests.support.processes import eventually


@pytest.fixture
async def data(host):
    return await host.volumes.create("data", size="64M")


async def contents(host, name="data"):
    async with await host.create(volumes={"/v": qsbx.Mount(name, read_only=True)}) as reader:
        return await reader.files.read_text("/v/file")


@pytest.mark.parametrize("rest", ["wake", "pause", "sleep", "stop"])
async def test_a_volume_keeps_unsynced_writes_when_its_sandbox_goes(host, data, rest):
    writer = await host.create(volumes={"/mnt/data": "data"})
    await writer.run("echo kept >/mnt/data/file", check=True)
    await getattr(writer, rest)()
    assert (await writer.destroy()).kept == ("volume data",)
    assert await contents(host) == "kept\n"


async def test_a_volume_has_one_writer_even_while_that_sleeps(host, data, scratch):
    writer = await host.create(volumes={"/data": "data"})
    await writer.sleep()
    assert [(volume.name, volume.sandbox) for volume in await host.volumes.list()] == [
        ("data", writer.id)
    ]
    for refused in (
        lambda: host.create(volumes={"/data": "data"}),
        lambda: host.volumes.remove("data"),
        lambda: host.volumes.export("data", scratch / "out"),
    ):
        with pytest.raises(qsbx.InUse, match=writer.id):
            await refused()
    await writer.destroy()
    await host.volumes.remove("data")
    assert await host.volumes.list() == []


async def test_readers_share_a_volume_and_never_see_it_change_under_them(host, data):
    async with await host.create(volumes={"/data": "data"}) as writer:
        await writer.files.write("/data/file", "first")
    readers = [await host.create(volumes={"/ro": qsbx.Mount("data", read_only=True)}) for _ in "ab"]
    with pytest.raises(OSError, match="Read-only"):
        await readers[0].files.write("/ro/file", "x")
    await readers[0].run(
        "mount -o remount,rw /ro; echo forced >/ro/file; sync", user="root", check=True
    )
    await readers[0].destroy()
    await readers[1].sleep()
    async with await host.create(volumes={"/data": "data"}) as writer:
        assert await writer.files.read_text("/data/file") == "first"
        await writer.files.write("/data/file", "second")
    assert await readers[1].files.read_text("/ro/file") == "first"
    assert await contents(host) == "second"


async def test_a_volume_can_go_with_its_sandbox(host, data):
    sb = await host.create(volumes={"/data": qsbx.Mount("data", keep=False)})
    assert "volume data" in (await sb.destroy()).removed
    assert await host.volumes.list() == []


async def test_a_create_that_fails_leaves_its_volumes_alone(host, data):
    with pytest.raises(qsbx.NotFound, match="no volume named 'other'"):
        await host.create(volumes={"/data": "other"})
    with pytest.raises(qsbx.InvalidOption, match="cannot attach a volume at /etc/passwd"):
        await host.create(volumes={"/etc/passwd": qsbx.Mount("data", keep=False)})
    assert [(volume.name, volume.sandbox) for volume in await host.volumes.list()] == [
        ("data", None)
    ]


async def test_checkpoints_include_a_volume_and_forks_get_their_own_copy(host, data):
    sb = await host.create(volumes={"/data": "data"})
    await sb.run("echo old >/data/file")
    checkpoint = await sb.checkpoint()
    (fork,) = await sb.fork()
    await fork.run("echo fork >>/data/file; sync")
    await sb.run("echo new >/data/file; sync")
    await sb.restore(checkpoint)
    await sb.destroy()
    assert await fork.files.read_text("/data/file") == "old\nfork\n"
    assert [mount.volume for mount in (await fork.info()).volumes] == [None]
    await fork.destroy()
    assert await contents(host) == "old\n"


@pytest.mark.slow
async def test_a_volume_is_there_after_a_reboot_and_in_an_export(host, data, scratch):
    async with await host.create(volumes={"/workspace": "data"}) as sb:
        await sb.run("echo kept >file", check=True)
        await sb.reboot()
        assert await output(sb, "ls") == "file"
    await host.volumes.export("data", scratch / "data.tar.gz")
    with pytest.raises(qsbx.AlreadyExists):
        await host.volumes.import_(scratch / "data.tar.gz")
    await host.volumes.import_(scratch / "data.tar.gz", name="copy")
    assert await contents(host, "copy") == "kept\n"


@pytest.mark.slow
async def test_a_volume_that_is_attached_again_and_again_keeps_a_short_chain(home, host, data):
    for number in range(14):
        async with await host.create(volumes={"/data": "data"}) as sb:
            await sb.files.write(f"/data/{number}", "x")
            assert len(await sb.files.list("/data")) == number + 1
    assert len(list((home / "volumes/data").glob("layer-*"))) < 8


async def test_a_killed_writers_synced_data_comes_back_to_the_volume(host, data):
    body = """
        sb = await host.create(volumes={"/data": "data"})
        await sb.files.write("/data/file", "acknowledged")
    """
    async with owners.running(body) as owner:
        await owners.kill(owner)
    assert await contents(host) == "acknowledged"


@pytest.mark.parametrize("rest", ["wake", "sleep"])
async def test_a_disk_grows_but_does_not_shrink(sb, rest):
    await getattr(sb, rest)()
    await sb.update(disk="12G")
    assert await output(sb, "df -BG --output=size / | tail -1") == "12G"
    with pytest.raises(qsbx.InvalidOption, match="not shrink"):
        await sb.update(disk="11G")
    (fork,) = await sb.fork(disk="15G")
    assert await output(fork, "df -BG --output=size / | tail -1") == "15G"


@pytest.mark.parametrize("mib", [128, pytest.param(512, marks=pytest.mark.slow)])
async def test_freed_disk_and_memory_go_back_to_the_host(home, sb, mib):
    def used(kind):
        if kind == "memory":
            return processes.changed_ram(pid) >> 20
        return files.allocated(guests.folder(home, sb).glob(f"{kind}-*")) >> 20

    pid = (await sb.info()).pid
    disk, memory = used("layer"), used("memory")
    await sb.run(f"dd if=/dev/zero of=large bs=1M count={mib} conv=fsync", check=True)
    assert used("layer") >= disk + mib
    assert used("memory") >= memory + mib * 3 // 4
    await sb.run("rm large; sync", check=True)
    await eventually(lambda: used("layer") < disk + mib // 4)
    # The guest's kernel reports a sixteenth of its free pages every two seconds.
    await eventually(lambda: used("memory") < memory + mib // 3, seconds=150)


async def test_layers_that_were_just_merged_survive_a_killed_qemu(home, host, data, monkeypatch):
    for name in ("file", "other"):
        async with await host.create(volumes={"/data": "data"}) as sb:
            await sb.files.write(f"/data/{name}", "old")
    monkeypatch.setattr(layers, "LONG_CHAIN", 4)
    sb = await host.create(volumes={"/data": "data"})
    assert len(guests.manifest(home, sb)["disks"][1]["layers"]) < 4
    os.kill((await sb.info()).pid, signal.SIGKILL)
    await sb.destroy()
    with pytest.warns(qsbx.UnflushedVolumeWarning):
        assert await contents(host) == "old"


async def test_a_writer_that_is_paused_for_a_full_disk_still_syncs_as_it_goes(
    host, data, monkeypatch
):
    sb = await host.create(volumes={"/data": "data"})
    await sb.run("echo kept >/data/file")
    with monkeypatch.context() as patch:
        patch.setattr(capacity, "DISK_FLOOR", 1 << 60)
        await eventually(guests.is_in(sb, "paused"))
        await sb.destroy()
    assert await contents(host) == "kept\n"

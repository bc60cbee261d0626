"""Guests for aarch64, whatever the host. QEMU emulates the guest, and the runtime's build steps."""

import platform
import shutil
import subprocess

import pytest
import trio

import qsbx
from qsbx._images import debian, tools
from qsbx._qemu import architectures, probe
from tests.support import homes, network, oci
from tests.support.guests import output

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]

_PACKAGES = ["base-files", "bash", "coreutils", "dash", "grep", "procps", "python3-minimal"]
_COUNTER = "n=0; while read -r _; do echo $((n += 1)); done"


@pytest.fixture(scope="module")
def arm_home():
    """A home with the image `arm`, in a process that takes its host for an aarch64 one."""
    run = tools.run

    async def run_emulated(argv, *args, **options):
        is_foreign = "ld-linux-aarch64" in str(argv[0]) and platform.machine() != "aarch64"
        await run(["qemu-aarch64", *argv] if is_foreign else argv, *args, **options)

    async def prepare():
        async with qsbx.open_host(home) as host:
            if "arm" not in [image.name for image in await host.images.list()]:
                await debian.extract(_PACKAGES, work / "tree", lambda line: None)
                layer = subprocess.check_output(["tar", "-C", work / "tree", "-c", "."])
                (work / "arm.tar").write_bytes(oci.docker_archive([layer], architecture="arm64"))
                await host.images.import_(work / "arm.tar", name="arm")

    home, work = homes.CACHE / "aarch64", homes.scratch()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(architectures, "native", lambda: architectures.ARCHITECTURES["aarch64"])
        patch.setattr(probe, "choose_accel", lambda _: "tcg")
        patch.setattr(tools, "run", run_emulated)
        patch.delenv("QSBX_QEMU", raising=False)
        try:
            trio.run(prepare)
        finally:
            shutil.rmtree(work)
        yield home


@pytest.fixture
async def host(arm_home):
    async with qsbx.open_host(arm_home) as host:
        yield host
    assert homes.leftovers(arm_home) == []


@pytest.fixture
async def sb(host):
    return await host.create(image="arm", memory="256M")


async def count(process):
    await process.stdin.send_all(b"\n")
    return int(await process.stdout.receive_some())


async def attached(sb, process, read_so_far):
    twin = await sb.attach(process.id)
    assert await twin.stdout.receive_some() == read_so_far
    return twin


async def test_a_guest_boots_sleeps_wakes_and_forks_with_its_processes(sb):
    assert await output(sb, "uname -m") == "aarch64"
    counter = await sb.spawn(_COUNTER)
    await sb.files.write("/dev/shm/note", "in memory")
    for expected in (1, 2):
        assert await count(counter) == expected
        await sb.sleep()
        assert (await sb.info()).pid is None
    children = await sb.fork(2)
    for child in children:
        assert await count(await attached(child, counter, b"1\n2\n")) == 3
        assert await child.files.read_text("/dev/shm/note") == "in memory"
    draw = "od -An -N16 -tx /dev/urandom"
    assert len({await output(each, draw) for each in (sb, *children)}) == 3
    assert await count(counter) == 3


async def test_a_checkpoint_of_much_memory_is_restored_and_a_reboot_keeps_the_disk(sb):
    digests = "md5sum /dev/shm/noise /noise"
    before = await output(sb, f"head -c 60M /dev/urandom | tee /dev/shm/noise >/noise; {digests}")
    saved = await sb.checkpoint()
    await output(sb, "rm /dev/shm/noise /noise")
    await sb.restore(saved)
    assert await output(sb, digests) == before
    await sb.reboot()
    assert await output(sb, "md5sum /noise") == before.splitlines()[1]


async def test_a_guest_with_two_cpus_uses_the_network_and_idles_only_when_nothing_is_due(host):
    async def greet(stream):
        await stream.send_all(b"hello")

    async with trio.open_nursery() as nursery:
        (listener,) = await nursery.start(
            lambda task_status: trio.serve_tcp(greet, 0, host="127.0.0.1", task_status=task_status)
        )
        port = listener.socket.getsockname()[1]
        shape = {"memory": "256M", "cpus": 2, "idle": "3s"}
        sb = await host.create(image="arm", **network.pinned("a.test"), **shape)
        assert await output(sb, "nproc") == "2"
        assert await output(sb, f"cat </dev/tcp/a.test/{port}") == "hello"
        nursery.cancel_scope.cancel()
    await output(sb, "(sleep 12; touch /done) >/dev/null 2>&1 &")
    with trio.fail_after(120):
        while (await sb.info()).state != "asleep":
            await trio.sleep(0.5)
    assert await sb.files.exists("/done")

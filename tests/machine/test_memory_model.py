"""Random lives of guests, whose memory and disk must always hold what a model says."""

import contextlib
import copy
import hashlib
import os
import random
import re
import signal
import struct
import subprocess
from pathlib import Path

import attrs
import pytest
import trio

import qsbx
from qsbx import _linux
from tests.support import guests, homes, owners
from tests.support.guests import is_in, output
from tests.support.processes import eventually

KiB, MiB = 1 << 10, 1 << 20
PATHS = [f"{folder}/model-{n}" for folder in ("/dev/shm", "/workspace") for n in range(2)]
SIZES = [8 * KiB, 700 * KiB, 12 * MiB, 40 * MiB]  # Around both limits on changed pages.
SURVEY = "shopt -s nullglob; md5sum /dev/null /dev/shm/model-* /workspace/model-*"
STEPS = ["write"] * 4 + ["patch", "free", "fork", "checkpoint", "restore", "sleep", "migrate"]
MOST_GUESTS = 3
_PROCESS_MADVISE, _MADV_PAGEOUT = 440, 21


@attrs.define
class Guest:
    """`files` has each path's writes, as (offset, size, word). `checkpoints` has those by id."""

    id: str
    place: int
    files: dict = attrs.Factory(dict)
    checkpoints: dict = attrs.Factory(dict)

    def digests(self):
        found = {}
        for path, writes in self.files.items():
            data = bytearray()
            for offset, size, word in writes:
                data[offset : offset + size] = (f"{word}\n".encode() * (size // len(word)))[:size]
            found[path] = hashlib.md5(data).hexdigest()
        return found


class World:
    def __init__(self, places, seed):
        self.places, self.chance, self.guests, self.hosts = places, random.Random(seed), [], []

    @contextlib.asynccontextmanager
    async def open(self):
        async with contextlib.AsyncExitStack() as stack:
            self.hosts = []
            for place in self.places:
                await stack.enter_async_context(qsbx.open_server(place))
                self.hosts.append(
                    await stack.enter_async_context(qsbx.connect(qsbx.local_url(place)))
                )
            yield

    async def get(self, guest):
        return await self.hosts[guest.place].get(guest.id)

    async def check(self, *some):
        for guest in some or self.guests:
            rows = map(str.split, (await output(await self.get(guest), SURVEY)).splitlines()[1:])
            assert {path: digest for digest, path in rows} == guest.digests()

    async def check_checkpoints(self):
        for guest in self.guests:
            for id, files in guest.checkpoints.items():
                await (await self.get(guest)).restore(id)
                guest.files = files
                await self.check(guest)

    async def do(self, step, guest):
        print(step, guest.id)  # noqa: T201 - a failure's report shows the steps
        await getattr(self, step)(guest, await self.get(guest))

    def script_to_write(self, guest, size=None):
        path, word = self.chance.choice(PATHS), f"{self.chance.getrandbits(40):012}"
        guest.files[path] = [(0, size := size or self.chance.choice(SIZES), word)]
        return f"yes {word} | head -c {size} >{path}"

    async def write(self, guest, sb, size=None):
        await sb.run(self.script_to_write(guest, size), check=True)

    async def patch(self, guest, sb):
        """Change part of a file in place, and so pages that a base may have."""
        for path, writes in guest.files.items():
            offset, word = self.chance.randrange(writes[0][1]), f"{self.chance.getrandbits(40):012}"
            writes.append((offset, size := self.chance.randrange(100, MiB), word))
            into = f"dd of={path} bs=64K seek={offset} oflag=seek_bytes conv=notrunc status=none"
            await sb.run(f"yes {word} | head -c {size} | {into}", check=True)

    async def free(self, guest, sb):
        guest.files.pop(path := self.chance.choice(list(guest.files) or PATHS), None)
        # The guest reports free pages two seconds after it gets them.
        await sb.run(f"rm -f {path}; sleep 2.5", check=True)

    async def fork(self, guest, sb):
        (child,) = await sb.fork()
        if len(self.guests) == MOST_GUESTS:
            self.guests.remove(
                old := self.chance.choice([g for g in self.guests if g is not guest])
            )
            await (await self.get(old)).destroy()
        self.guests.append(Guest(child.id, guest.place, copy.deepcopy(guest.files)))

    async def checkpoint(self, guest, sb):
        guest.checkpoints[(await sb.checkpoint()).id] = copy.deepcopy(guest.files)

    async def restore(self, guest, sb):
        if guest.checkpoints:
            await sb.restore(id := self.chance.choice(list(guest.checkpoints)))
            guest.files = copy.deepcopy(guest.checkpoints[id])

    async def sleep(self, guest, sb):
        await sb.sleep()

    async def migrate(self, guest, sb):
        guest.place = 1 - guest.place
        await sb.migrate(self.hosts[guest.place])

    async def swap_out(self, guest, sb):
        await self.write(guest, sb, self.chance.choice(SIZES[2:]))
        pid = (await sb.info()).pid
        mappings = re.findall(r"^(\w+)-(\w+) rw-p", Path(f"/proc/{pid}/maps").read_text(), re.M)
        spans = [(int(start, 16), int(end, 16) - int(start, 16)) for start, end in mappings]
        (ram,) = [struct.pack("QQ", *span) for span in spans if span[1] == 256 * MiB]
        with _linux.closing(_linux.pidfd_open(pid)) as pidfd:
            _linux.syscall(_PROCESS_MADVISE, pidfd, ram, 1, _MADV_PAGEOUT, 0)
        swapped = re.search(r"VmSwap:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())
        assert int(swapped[1]) * KiB > 8 * MiB

    async def kill_qemu(self, guest, sb):
        await sb.run("sync", check=True)
        os.kill((await sb.info()).pid, signal.SIGKILL)
        await eventually(is_in(sb, "failed"))
        await sb.start()
        guest.files = {path: each for path, each in guest.files.items() if "shm" not in path}

    async def kill_owner(self, guest):
        """Have another process write, and die at some step of saving that."""
        script, verb = self.script_to_write(guest), self.chance.choice(["sleep", "checkpoint"])
        body = f"""
            from tests.support import crashing
            sb = await host.get({guest.id!r})
            await sb.run({script!r}, check=True)
            crashing.arm({self.chance.randrange(30)})
            await sb.{verb}()
            os.kill(os.getpid(), signal.SIGKILL)
        """
        env = {**os.environ, "QSBX_HOME": str(self.places[guest.place])}
        owner = await trio.run_process(owners.argv(body), env=env, check=False)
        assert owner.returncode == -signal.SIGKILL


@pytest.fixture
def swap(scratch):
    (file := scratch / "swap").touch(0o600)
    with open(file, "r+b") as opened:
        os.posix_fallocate(opened.fileno(), 0, 512 * MiB)
    subprocess.run(["/sbin/mkswap", "--quiet", file], check=True)
    subprocess.run(["/sbin/swapon", file], check=True)
    yield
    subprocess.run(["/sbin/swapoff", file], check=True)


@contextlib.asynccontextmanager
async def one_guest(home, seed):
    world = World([home, homes.stock(home.with_name("other"))], seed)
    async with world.open():
        first = await world.hosts[0].create(persistent=True, **guests.SMALL)
        world.guests.append(Guest(first.id, 0))
    try:
        yield world
    finally:
        async with world.open():
            for host in world.hosts:
                for info in await host.list():
                    await (await host.get(info.id)).destroy()
    assert [homes.leftovers(place) for place in world.places] == [[], []]


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("seed", range(3))
async def test_memory_and_disk_always_match_the_model(home, seed):
    async with one_guest(home, seed) as world:
        for number in range(4):
            steps = world.chance.sample(STEPS, len(STEPS))
            if number == 2:
                steps.insert(world.chance.randrange(len(steps)), "kill_qemu")
            async with world.open():
                await world.check()
                for step in steps:
                    await world.do(step, world.chance.choice(world.guests))
                    # Not always, since a check wakes the guests. Siblings are checked too.
                    if world.chance.random() < 0.4:
                        await world.check()
            await world.kill_owner(world.chance.choice(world.guests))
        async with world.open():
            await world.check()
            await world.check_checkpoints()


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.skipif(os.geteuid() != 0, reason="only root can add swap, and push pages to it")
async def test_pages_that_the_host_has_swapped_out_match_the_model(home, swap):
    async with one_guest(home, 0) as world, world.open():
        (guest,) = world.guests
        for step in ["sleep", "sleep", "checkpoint", "fork", "migrate", "sleep", "checkpoint"]:
            await world.do("swap_out", guest)
            await world.do(step, guest)
            await world.check()
        await world.check_checkpoints()

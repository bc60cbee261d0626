"""Large files, streams and trees, into the guest and out again."""

import os
import tempfile
from collections.abc import Sequence
from pathlib import Path

import trio

import qsbx

from .. import steps, system
from ..bench import Bench, MiB, true
from ..floor import Floor

_WARM_UP_MIB = 2


async def sample_floor(bench: Bench, floor: Floor | None, directions: Sequence[str]) -> None:
    """Move one transfer's worth "in" or "out" through the floor's port: bare, and by `dd`."""
    if floor is not None:
        mib = bench.settings.transfer_mib
        speeds = dict(zip(("in", "out"), await floor.through_disk(mib * MiB), strict=True))
        for direction in directions:
            seconds = await (floor.send if direction == "in" else floor.receive)(mib * MiB)
            bench.add(f"floor: channel {direction}", mib / seconds, "MiB/s")
            bench.add(f"floor: dd {direction}", mib / speeds[direction], "MiB/s")


async def transfer(bench: Bench) -> None:
    """`files.write`, which syncs the file, and `files.read_stream`. SHA-256 checks the round trip.

    The floor is the image's `dd`, with blocks of 1 MiB, between the port and a file that it syncs
    or has cached.
    """
    await bench.open_baseline()
    mib, sb = bench.settings.transfer_mib, await bench.create()
    await steps.large_file(sb, _WARM_UP_MIB)
    async with bench.floor(awake=True) as floor:
        for _ in range(bench.settings.few_samples):
            await sample_floor(bench, floor, ["in", "out"])
            resident = [system.own_resident()]
            note = lambda seen=resident: seen.append(system.own_resident())  # noqa: E731
            bench.add_all(await steps.large_file(sb, mib, note), "MiB/s")
            bench.add("growth of the host's memory", (max(resident) - resident[0]) / MiB, "MiB")
            await bench.take_baseline("large_file", "MiB/s", mib=mib)
    bench.add("the agent's peak memory", await _agent_peak(sb), "MiB")


async def streams(bench: Bench) -> None:
    """A command's stdin into `dd`, and its stdout out of one."""
    await bench.open_baseline()
    mib, sb = bench.settings.transfer_mib, await bench.create()
    await steps.streams(sb, _WARM_UP_MIB)
    for _ in range(bench.settings.few_samples):
        bench.add_all(await steps.streams(sb, mib), "MiB/s")
        await bench.take_baseline("streams", "MiB/s", mib=mib)


async def busy(bench: Bench) -> None:
    """Commands 50 ms apart: alone, and while a file goes in or out."""
    sb, data = await bench.create(), os.urandom(MiB) * min(bench.settings.transfer_mib, 256)

    async def sample(name: str) -> None:
        await bench.timed(name, true, sb)
        await trio.sleep(0.05)

    async def move(direction: str, done: trio.Event) -> None:
        await (sb.files.write("large", data) if direction == "in" else sb.files.read_bytes("large"))
        done.set()

    await true(sb)
    for _ in range(bench.settings.few_samples):
        for direction in ("in", "out"):
            for _ in range(5):
                await sample("warm command")
            async with trio.open_nursery() as nursery:
                nursery.start_soon(move, direction, done := trio.Event())
                while not done.is_set():
                    await sample(f"warm command, while a file goes {direction}")


async def tree(bench: Bench) -> None:
    """`upload` and `download` of --tree-files small files; then both again, with one changed.

    The floor is the same guest's GNU tar to and from its memory, and a `find` that stats each file.
    """
    await bench.open_baseline()
    sb = await bench.create()
    with tempfile.TemporaryDirectory(prefix="qsbx-bench-", dir="/var/tmp") as folder:
        small, top = Path(folder, "small"), Path(folder, "tree")
        steps.make_tree(small, 20)
        await steps.tree(sb, str(small), again=True)
        await trio.to_thread.run_sync(steps.make_tree, top, bench.settings.tree_files)
        for number in range(bench.settings.few_samples):
            resident = system.own_resident()
            bench.add_all(await steps.tree(sb, str(top), again=True), "ms")
            bench.add(
                "growth of the host's memory", (system.own_resident() - resident) / MiB, "MiB"
            )
            for name, script in _GUESTS_OWN.items():
                await bench.timed(f"floor: {name}", lambda s=script: sb.run(s, check=True))
            await sb.run("rm -r copy /dev/shm/tree.tar", check=True)
            if number < bench.settings.boots:
                await bench.take_baseline("tree", "ms", top=str(top))
    bench.add("the agent's peak memory", await _agent_peak(sb), "MiB")


_GUESTS_OWN = {
    "tar out": "tar cf /dev/shm/tree.tar tree",
    "tar in": "mkdir copy; tar xf /dev/shm/tree.tar -C copy; sync",
    "find": "find tree -cnewer /dev/shm/tree.tar",
}


async def _agent_peak(sb: qsbx.Sandbox) -> float:
    script = "grep VmHWM /proc/$PPID/status"
    return int((await sb.run(script, check=True)).stdout.split()[1]) / 1024

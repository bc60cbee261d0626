"""What a sandbox costs while nobody uses it. MB and kB are decimal."""

import gc
import time
import tracemalloc
from pathlib import Path

import trio

import qsbx

from .. import system
from ..bench import Bench, for_all, require_state, true

MB, KB = 10**6, 10**3
_WINDOW_SECONDS = 5  # A host asks each guest how it is this often.
_SETTLE_SECONDS = 3


async def idle(bench: Bench) -> None:
    bench.require_local()
    clones = []
    for _ in range(bench.settings.clones):
        clones.append(await bench.create(idle="12h"))  # So the host watches it as it would any.
        await true(clones[-1])
    await trio.sleep(_SETTLE_SECONDS)
    for _ in range(bench.settings.few_samples):
        await _sample_cpu(bench, clones)
    await _sample_memory(bench, clones)


async def _sample_cpu(bench: Bench, clones: list[qsbx.Sandbox]) -> None:
    def read() -> dict[str, float]:
        return {
            "QEMU": system.cpu_seconds(qemus),
            "watchdog": system.cpu_seconds(watchdogs),
            "host": time.process_time(),
        }

    qemus = {await system.pid_of(sb) for sb in clones}
    watchdogs = await system.processes_of(clones) - qemus
    began, before = time.perf_counter(), read()
    await trio.sleep(_WINDOW_SECONDS)
    after, scale = read(), 100 / (time.perf_counter() - began) / len(clones)
    shares = {part: (after[part] - before[part]) * scale for part in after}
    bench.add("CPU of each clone", sum(shares.values()), "% of a core")
    for part, share in shares.items():
        bench.add(f"CPU of each clone: {part}", share, "% of a core")
    await for_all(clones, lambda sb: require_state(sb, "running"))


async def _sample_memory(bench: Bench, clones: list[qsbx.Sandbox]) -> None:
    """Take the clones away one by one: what the total falls by is what each added."""
    total = system.pss(await system.processes_of(clones))
    while clones:
        sb = clones.pop()
        memory = system.memory_file(await system.folder_of(sb))
        size = system.allocated(memory)
        await true(sb)
        await bench.destroy(sb)
        before, total = total, system.pss(await system.processes_of(clones))
        name = "PSS of each further clone" if clones else "PSS of the first clone"
        bench.add(name, (before - total) / MB, "MB")
        bench.add("memory file of each clone", size / MB, "MB")


def _heap() -> int:
    gc.collect()
    return tracemalloc.get_traced_memory()[0]


async def asleep(bench: Bench) -> None:
    """The heap is traced, since one sandbox is far below the noise in a process's resident size."""
    bench.require_local()
    sleepers: list[qsbx.Sandbox] = []
    folders: set[Path] = set()

    async def add_one() -> None:
        sleepers.append(sb := await bench.create(idle="12h"))
        await true(sb)
        folders.add(await system.folder_of(sb))
        await sb.sleep()
        await trio.sleep(0.1)  # For the tasks that watched it to end.

    tracemalloc.start()
    try:
        await add_one()  # The first also pays for what is made once.
        for _ in range(bench.settings.clones - 1):
            before = _heap()
            await add_one()
            bench.add("host's heap for each", (_heap() - before) / KB, "kB")
    finally:
        tracemalloc.stop()
    bench.add("processes in all", len(system.processes_using(folders)), "processes")
    for sb in sleepers:
        await require_state(sb, "asleep")
        bench.add("disk for each", (await sb.stats()).stored / MB, "MB")
        await true(sb)
        await bench.destroy(sb)

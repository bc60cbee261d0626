"""What a sandbox costs while nobody uses it. MB and kB are decimal."""

import gc
import time
import tracemalloc
from pathlib import Path

import trio

import qsbx

from .. import system
from ..bench import Bench, for_all, require, require_state, true
from ..settings import FORK_MEMORY

MB, KB = 10**6, 10**3
_WINDOW_SECONDS = 5  # A host asks each guest how it is this often.
_SETTLE_SECONDS = 3


async def idle(bench: Bench) -> None:
    """The CPU time and memory of clones that have run one command.

    The time is that of QEMUs, watchdogs and the host over 5 seconds, divided among the clones. The
    memory is how far their total PSS falls when one is destroyed. Standbys have rows of their own.
    """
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
        await true(sb)
        await bench.destroy(sb)
        before, total = total, system.pss(await system.processes_of(clones))
        name = "PSS of each further clone" if clones else "PSS of the first clone"
        bench.add(name, (before - total) / MB, "MB")


async def density(bench: Bench) -> None:
    """The PSS of 100 forks of 512 MiB, which have each run a command. They reserve 50 GiB of disk.

    The parent goes before the count, so that the forks alone bear all that they share.
    """
    bench.require_local()
    count = bench.settings.forks
    parent = await bench.create(memory=FORK_MEMORY, idle="12h")
    home = await system.home_of(parent)
    await parent.files.write("mark", parent.id)
    await true(parent)

    async def use(sb: qsbx.Sandbox) -> None:
        await true(sb)
        require(await sb.files.read_text("mark") == parent.id, "a fork lost a file")

    forks = await bench.timed(f"{count} forks", bench.fork, parent, count)
    await bench.destroy(parent)
    await for_all(forks, use, bench.setup.host_cpus)
    await trio.sleep(_SETTLE_SECONDS)
    processes = await system.processes_of(forks)
    each = system.pss(processes) / count
    bench.add(f"PSS of each of {count} forks of {FORK_MEMORY}", each / MB, "MB")
    _add_standbys(bench, system.standbys(home) - system.groups_of(processes))
    await for_all(forks, lambda sb: require_state(sb, "running"))


def _add_standbys(bench: Bench, groups: set[int]) -> None:
    """Record what a host keeps whether it has one sandbox or thousands."""
    processes = system.members_of(groups)
    bench.add("standbys", len(groups), "QEMUs")
    bench.add("standbys: processes in all", len(processes), "processes")
    bench.add("standbys: PSS in all", system.pss(processes) / MB, "MB")


def _heap() -> int:
    gc.collect()
    return tracemalloc.get_traced_memory()[0]


async def asleep(bench: Bench) -> None:
    """The processes, disk and host's heap of sandboxes that have run one command and sleep.

    The disk leaves out files that something else has a link to. The heap is traced, since one
    sandbox is far below the noise in a process's resident size.
    """
    bench.require_local()
    sleepers: list[qsbx.Sandbox] = []
    folders: list[Path] = []
    groups: set[int] = set()

    async def add_one() -> None:
        sleepers.append(sb := await bench.create(idle="12h"))
        await true(sb)
        folders.append(await system.folder_of(sb))
        groups.update(system.groups_of([await system.pid_of(sb)]))
        await sb.sleep()
        await bench.settle()  # For the tasks that watched it to end, and standbys to start.

    tracemalloc.start()
    try:
        await add_one()  # The first also pays for what is made once.
        for _ in range(bench.settings.clones - 1):
            before = _heap()
            await add_one()
            bench.add("host's heap for each", (_heap() - before) / KB, "kB")
    finally:
        tracemalloc.stop()
    standbys = system.standbys(folders[0].parents[1]) - groups
    left = system.members_of(groups) | system.processes_using(set(folders))
    bench.add("processes of the sleepers", len(left - system.members_of(standbys)), "processes")
    _add_standbys(bench, standbys)
    for folder in folders:
        bench.add("disk for each", system.disk_added(folder) / MB, "MB")
    for sb in sleepers:
        await require_state(sb, "asleep")
        await true(sb)
        await bench.destroy(sb)

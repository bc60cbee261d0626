"""Many sandboxes: concurrent operations, and the cost of a host that has many."""

import gc
import shutil
import time
from collections.abc import Awaitable, Callable

import qsbx
from qsbx.cli.output import note

from .. import system
from ..bench import Bench, for_all, require, require_state, true
from ..settings import Crowd
from .footprint import KB

_MARGIN = 1.2


async def concurrency(bench: Bench) -> None:
    """1, 2, 4 and 8 creates, commands and wakes at once: each one's time, and the rate of all."""
    for _ in range(bench.settings.few_samples):
        for count in bench.settings.concurrency:
            await _sample_at_once(bench, count)
    bench.rows = dict(sorted(bench.rows.items(), key=lambda item: item[0].partition(",")[0]))


async def _sample_at_once(bench: Bench, count: int) -> None:
    async def create(_: int) -> None:
        made.append(sb := await bench.create())
        await true(sb)

    async def sweep(name: str, act: Callable[[int], Awaitable[None]]) -> None:
        await bench.settle()
        began, name = time.perf_counter(), f"{name}, {count} at once"
        await for_all(range(count), lambda number: bench.timed(name, act, number))
        bench.add(f"{name}: rate", count / (time.perf_counter() - began), "1/s")

    made: list[qsbx.Sandbox] = []
    await sweep("create + first command", create)
    await sweep("warm command", lambda number: true(made[number]))
    await for_all(made, qsbx.Sandbox.sleep)
    await for_all(made, lambda sb: require_state(sb, "asleep"))
    await sweep("wake + first command", lambda number: true(made[number]))
    await bench.destroy(*made)


class _Population:
    def __init__(self, bench: Bench) -> None:
        self._bench = bench
        self.running: list[qsbx.Sandbox] = []
        self.asleep: list[qsbx.Sandbox] = []

    async def become(self, crowd: Crowd) -> None:
        note(f"making it {crowd}")
        for group, wanted in ((self.asleep, crowd.asleep), (self.running, crowd.running)):
            await self._bench.destroy(*group[wanted:])
            del group[wanted:]
            missing = [group] * (wanted - len(group))
            await for_all(missing, self._add, self._bench.setup.host_cpus)

    async def _add(self, group: list[qsbx.Sandbox]) -> None:
        group.append(sb := await self._bench.create(idle="12h"))
        if group is self.asleep:
            await sb.sleep()


async def scale(bench: Bench) -> None:
    """`list`, `create` and `wake` with 10 running and 100 asleep, and with ten times as many.

    One host is small, then large, then small again, so that drift affects both sizes. If the guests
    would not fit the disk and memory, it fails and names a --scale that would.
    """
    bench.require_local()
    (small, large), samples = bench.settings.crowds, bench.settings.samples
    await _require_room(bench, large)
    population = _Population(bench)
    await population.become(small)
    await _sample_crowd(bench, population, small, samples - samples // 2)
    before = _resident()
    await population.become(Crowd(small.running, large.asleep))
    growth = (_resident() - before) / (large.asleep - small.asleep)
    await population.become(large)
    await _sample_crowd(bench, population, large, samples)
    await population.become(small)
    await _sample_crowd(bench, population, small, samples // 2)
    bench.add("host's resident memory for each asleep", growth / KB, "kB")


def _resident() -> int:
    gc.collect()
    return system.own_resident()


async def _sample_crowd(bench: Bench, population: _Population, crowd: Crowd, samples: int) -> None:
    wanted = {sb.id: "running" for sb in population.running}
    wanted |= {sb.id: "asleep" for sb in population.asleep}
    for _ in range(samples):
        began, listed = time.perf_counter(), await bench.host.list()
        bench.add(f"list per sandbox, {crowd}", (time.perf_counter() - began) * 1000 / len(listed))
        states = {info.id: str(info.state) for info in listed}
        require(wanted.items() <= states.items(), "a sandbox is unlisted, or in the wrong state")

        await bench.settle()
        sb = await bench.timed(f"create, {crowd}", bench.create)
        await true(sb)
        await sb.sleep()
        await bench.settle()
        await bench.timed(f"wake, {crowd}", sb.wake)
        await true(sb)
        await bench.destroy(sb)

        population.asleep.append(oldest := population.asleep.pop(0))
        await bench.settle()
        await bench.timed(f"wake of the longest asleep, {crowd}", oldest.wake)
        await true(oldest)
        await oldest.sleep()


async def _require_room(bench: Bench, crowd: Crowd) -> None:
    """Raise CapacityError unless the crowd fits, to judge by one sandbox."""
    sb = await bench.create()
    folder, memory = await system.folder_of(sb), system.pss(await system.processes_of([sb]))
    await sb.sleep()
    disk = system.disk_added(folder)
    await bench.destroy(sb)
    free_disk = max(0, shutil.disk_usage(folder.parent).free - 2 * bench.setup.memory)
    check_room(
        crowd,
        disk=(disk, free_disk),
        memory=(memory, system.memory("MemAvailable")),
        reserved=bench.setup.memory,
    )


def check_room(
    crowd: Crowd, *, disk: tuple[int, int], memory: tuple[int, int], reserved: int = 0
) -> None:
    """`disk` and `memory` are each what one sandbox takes, and what the host has to spare.

    A guest runs only with room on the disk for all of its memory, which is `reserved`.
    """
    stored = (crowd.running + crowd.asleep) * disk[0] * _MARGIN
    needs = {
        "disk": (stored + crowd.running * reserved, disk[1]),
        "memory": (crowd.running * memory[0] * _MARGIN, memory[1]),
    }
    what, (needed, free) = min(needs.items(), key=lambda item: item[1][1] / item[1][0])
    if needed > free:
        fits = int(crowd.running * free / needed)
        raise qsbx.CapacityError(
            f"{crowd} need about {qsbx.format_size(needed)} of {what}, "
            f"and the host can spare {qsbx.format_size(free)}",
            hint=f"--scale {fits} would fit" if fits >= 2 else f"free some {what}",
        )

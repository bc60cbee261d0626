"""Checkpoints, clones, restores and forks."""

import qsbx

from .. import system
from ..bench import Bench, for_all, require, true
from . import hog
from .footprint import MB

_MANY_FORKS = 10


async def checkpoint(bench: Bench) -> None:
    """`checkpoint`, a clone of it and `restore`, of an idle guest and one with 600 MiB in use.

    Each keeps its first checkpoint, which has its own row, and writes a small file before each
    later one. The guest's pause is as the host reports it.
    """
    mib = bench.settings.checkpoint_mib
    full = (await hog.start(bench, mib)).sandbox
    await true(idle := await bench.create(memory=hog.memory_for(bench, mib)))
    guests = {"": idle, f", {mib} MiB in use": full}
    for suffix, sb in guests.items():
        await bench.settle()
        await bench.timed_in_phases(f"first checkpoint{suffix}", sb, sb.checkpoint, "checkpoint")
    for number in range(bench.settings.samples):
        for suffix, sb in guests.items():
            await _sample_checkpoint(bench, sb, str(number), suffix)
        await bench.ask_peer("checkpoint", "checkpoint")


async def _sample_checkpoint(bench: Bench, sb: qsbx.Sandbox, mark: str, suffix: str) -> None:
    async def check(guest: qsbx.Sandbox, what: str) -> None:
        require(await guest.files.read_text("mark") == mark, f"a {what} lost a file")
        require(await _running_in(guest) == running, f"a {what} lost a process")

    running = await _running_in(sb)
    await sb.files.write("mark", mark)
    await bench.settle()
    async with bench.events() as phases:
        taken = await bench.timed(f"checkpoint{suffix}", sb.checkpoint)
        if timed := await phases.add(f"checkpoint{suffix}", sb, "checkpoint"):
            bench.add(f"guest's pause{suffix}", timed.paused * 1000)
    await sb.files.remove("mark")

    await bench.settle()
    async with bench.events() as phases:
        clone = await bench.timed(f"clone{suffix}", bench.clone, taken)
        await phases.add(f"clone{suffix}", clone, "create")
    await check(clone, "clone")
    await true(clone)
    if not bench.setup.remote:
        folder = await system.folder_of(clone)
        await clone.sleep()
        bench.add(f"disk of a sleeping clone{suffix}", system.disk_added(folder) / MB, "MB")
    await bench.destroy(clone)

    await bench.settle()
    await bench.timed_in_phases(f"restore{suffix}", sb, lambda: sb.restore(taken), "wake")
    await check(sb, "restore")
    await bench.host.checkpoints.remove(taken)


async def _running_in(sb: qsbx.Sandbox) -> int:
    return sum(process.exit is None for process in await sb.processes())


async def fork(bench: Bench) -> None:
    """One fork to its first result, and ten forks to the last of their results."""

    async def one() -> list[qsbx.Sandbox]:
        children = await bench.timed("fork", bench.fork, parent, 1)
        await true(children[0])
        return children

    async def many() -> list[qsbx.Sandbox]:
        await for_all(children := await bench.fork(parent, _MANY_FORKS), true)
        return children

    async def check(children: list[qsbx.Sandbox]) -> None:
        for child in children:
            require(await child.files.read_text("mark") == parent.id, "a fork lost a file")
        await bench.destroy(*children)

    parent = await bench.create()
    await parent.files.write("mark", parent.id)
    await true(parent)
    for number in range(bench.settings.samples):
        await bench.settle()
        async with bench.events() as phases:
            children = await bench.timed("fork + first command", one)
            await phases.add("fork", parent, "checkpoint")
            await phases.add("fork", children[0], "create")
        await check(children)
        if number % 3 == 0:
            await bench.settle()
            await check(await bench.timed(f"{_MANY_FORKS} forks + last command", many))

"""What a guest's memory costs: out of the page cache, when large, and while the host syncs."""

from pathlib import Path

import trio

from .. import system
from ..bench import Bench, Unavailable, require_state, true
from . import hog
from .lifecycle import sample_wake

_MAX_STILL_CACHED = 0.05
_BETWEEN_SYNCS_SECONDS = 0.02  # With nothing to write, a loop with no gap would only take a CPU.


async def cold(bench: Bench) -> None:
    """Wakes of two sandboxes, of which one has its own files evicted from the page cache first.

    `mincore` confirms that. The image and QEMU stay cached. Each has its own sandbox, since a cold
    wake brings back only the pages that it touches.
    """
    bench.require_local()
    warm, evicted = await bench.create(), await bench.create()
    folder = await system.folder_of(evicted)
    for sb in (warm, evicted):
        await true(sb)
        await sb.sleep()
    for _ in range(bench.settings.samples):
        await sample_wake(bench, warm, ", warm cache")
        await warm.sleep()
        await trio.to_thread.run_sync(_evict, folder)
        await sample_wake(bench, evicted, ", cold cache")
        await evicted.sleep()


def _evict(folder: Path) -> None:
    evicted = system.evict(folder)
    if sum(map(system.cached, evicted)) > _MAX_STILL_CACHED * sum(map(system.allocated, evicted)):
        raise Unavailable(f"{system.filesystem(folder)} keeps a sandbox's files in memory")


async def heavy(bench: Bench) -> None:
    """A guest writes --heavy-mib of data and sleeps, in turn with a plain write of as much.

    Neither is synced, and the filesystem is synced before each. Then that guest wakes and sleeps,
    in turn with an idle one of its size.
    """
    mib = bench.settings.heavy_mib
    full = await hog.start(bench, mib)
    await _sample_large_sleeps(bench, full)
    await true(idle := await bench.create(memory=hog.memory_for(bench, mib)))
    await idle.sleep()
    for _ in range(bench.settings.samples):
        for suffix, sb in {", idle": idle, f", {mib} MiB in use": full.sandbox}.items():
            await sample_wake(bench, sb, suffix)
            if sb is full.sandbox:
                await full.check()
            await bench.timed_in_phases(f"sleep{suffix}", sb, sb.sleep, "sleep")
            await require_state(sb, "asleep")


async def _sample_large_sleeps(bench: Bench, full: hog.Hog) -> None:
    """Each side starts with no dirty pages, since Linux slows a writer down for those of others."""
    mib, sb = bench.settings.heavy_mib, full.sandbox
    home = None if bench.setup.remote else await system.home_of(sb)

    async def sync() -> None:
        if home is not None:
            await trio.to_thread.run_sync(system.sync_filesystem, home)

    for number in range(bench.settings.boots):
        if number:
            await full.rewrite()
        await sync()
        await bench.timed_in_phases(f"sleep, {mib} MiB changed", sb, sb.sleep, "sleep")
        await require_state(sb, "asleep")
        await sync()
        if home is not None:
            await bench.settle()
            seconds = await trio.to_thread.run_sync(system.time_plain_write, home, mib)
            bench.add(f"plain write of {mib} MiB", seconds * 1000)


async def writeback(bench: Bench) -> None:
    """A guest rewrites 256 MiB: undisturbed, after a `syncfs`, and with one every 20 ms.

    If a file holds a guest's memory, a sync makes the guest's next write to each page fault.
    """
    bench.require_local()
    full = await hog.start(bench, bench.settings.rewrite_mib)
    home, name = await system.home_of(full.sandbox), f"rewrite {bench.settings.rewrite_mib} MiB"

    async def sync() -> None:
        await trio.to_thread.run_sync(system.sync_filesystem, home)

    async def keep_syncing() -> None:
        while True:
            await sync()
            await trio.sleep(_BETWEEN_SYNCS_SECONDS)

    for _ in range(bench.settings.samples):
        await full.rewrite()
        await bench.timed(name, full.rewrite)
        await bench.timed("sync of the home's filesystem", sync)
        await bench.timed(f"{name}, just after a sync", full.rewrite)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(keep_syncing)
            await full.rewrite()  # By its end the host is writing the pages that come first.
            await bench.timed(f"{name}, while the host syncs", full.rewrite)
            nursery.cancel_scope.cancel()
    await full.check()

"""Whether a host's calls slow down with the number of its sleeping sandboxes."""

import contextlib
import functools
import random
import time
from collections.abc import AsyncIterator
from pathlib import Path

import attrs
import trio

import qsbx
from qsbx.cli.output import note

from .. import store, system
from ..bench import Bench, require, require_state, true
from ..settings import FEW_SLEEPERS

_WATCH_SECONDS = 2  # Several of the host's periodic checks of its sandboxes.
_TICK_SECONDS = 0.001


async def sleepers(bench: Bench) -> None:
    """`get`, `list` of one, `create` and `wake`, in homes with 10 sleepers and with 10,000.

    Each has one real sleeper, and the rest are copies of its folder, since creating them would take
    an hour. Half of the small home's samples come before the large one's, and half after. The two
    hosts are never open together: one's periodic work would slow the other's calls.
    """
    bench.require_local()
    many, samples = bench.settings.sleepers, bench.settings.samples
    measured = await system.home_of(sb := await bench.create())
    await bench.destroy(sb)
    async with (
        _home_with(bench, measured, FEW_SLEEPERS) as small,
        _home_with(bench, measured, many) as large,
    ):
        await _sample_home(bench, small, FEW_SLEEPERS, samples - samples // 2)
        await _sample_home(bench, large, many, samples)
        await _sample_home(bench, small, FEW_SLEEPERS, samples // 2)


@contextlib.asynccontextmanager
async def _home_with(bench: Bench, measured: Path, count: int) -> AsyncIterator[Path]:
    """Yield a home with one real sleeper, and copies of it. One more is woken, as a check."""
    note(f"making {count:,} sleepers")
    async with store.temporary_home(measured) as home:
        store.lend(measured, home, "images", "runtimes", "templates")
        async with qsbx.open_host(home) as host:
            model = await host.create(
                **bench.shape, persistent=True, ttl="12h", name="s0", labels={"name": "s0"}
            )
            await model.files.write("mark", model.id)
        copy = functools.partial(store.copy_sleeper, home, model.id)
        await trio.to_thread.run_sync(lambda: copy(["check"], to_wake=True))
        async with qsbx.open_host(home) as host, await host.get("check") as check:
            require(await check.files.read_text("mark") == model.id, "a copy lost a file")
        names = [f"s{number}" for number in range(1, count)]
        await trio.to_thread.run_sync(lambda: copy(names, to_wake=False))
        yield home


async def _sample_home(bench: Bench, home: Path, count: int, samples: int) -> None:
    suffix, began = f", {count:,} asleep", time.perf_counter()
    async with (
        qsbx.open_host(home) as host,
        contextlib.aclosing(attrs.evolve(bench, host=host)) as there,
    ):
        bench.add(f"open the host{suffix}", (time.perf_counter() - began) * 1000)
        for number in range(count):  # From now on the host holds each, as if it had made it.
            await host.get(f"s{number}")
        require(len(await host.list(state="asleep")) == count, "a sleeper is unlisted")
        await there.destroy(await there.create())
        await trio.to_thread.run_sync(system.sync_filesystem, home)
        for _ in range(samples):
            await _sample_calls(there, count, suffix)
        await bench.settle()
        bench.add(f"longest stall of the event loop{suffix}", await _longest_stall() * 1000)


async def _sample_calls(bench: Bench, count: int, suffix: str) -> None:
    names = [f"s{random.randrange(count)}" for _ in range(3)]
    await bench.settle()
    # All gets come first: one that followed a list of many would find the CPU's caches cold.
    for name in names:
        found = await bench.timed(f"get one{suffix}", bench.host.get, name)
        require(found.name == name, "a get gave another sandbox")
    for name in names:
        by_label = functools.partial(bench.host.list, labels={"name": name})
        listed = await bench.timed(f"list one{suffix}", by_label)
        require([info.name for info in listed] == [name], "a list gave other sandboxes")
    await bench.settle()
    sb = await bench.timed(f"create{suffix}", bench.create)
    await true(sb)
    await sb.sleep()
    await require_state(sb, "asleep")
    await bench.settle()
    await bench.timed(f"wake{suffix}", sb.wake)
    await true(sb)
    await bench.destroy(sb)


async def _longest_stall() -> float:
    longest = 0.0
    with trio.move_on_after(_WATCH_SECONDS):
        while True:
            due = time.perf_counter() + _TICK_SECONDS
            await trio.sleep(_TICK_SECONDS)
            longest = max(longest, time.perf_counter() - due)
    return longest

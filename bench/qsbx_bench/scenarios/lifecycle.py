"""Booting, creating, waking and resuming one sandbox, and running a command in it."""

import functools

import qsbx

from .. import system
from ..bench import Bench, Unavailable, require_state, true


async def boot(bench: Bench) -> None:
    sb = await bench.create()
    for _ in range(bench.settings.boots):
        await sb.stop()
        await bench.timed("cold boot", sb.start)
        await true(sb)


async def _sample_create(bench: Bench) -> None:
    async def to_first_result() -> qsbx.Sandbox:
        sb = await bench.timed("create", bench.create)
        await true(sb)
        return sb

    async with bench.events() as phases:
        sb = await bench.timed("create + first command", to_first_result)
        await phases.add("create", sb, "create")
    await bench.timed("destroy", bench.destroy, sb)


async def create(bench: Bench) -> None:
    for number in range(bench.settings.samples):
        if number % 5 == 0:
            await bench.ask_peer("create + first command", "create")
        await _sample_create(bench)


async def pool(bench: Bench) -> None:
    try:
        open_pool = bench.host.pool
    except qsbx.InvalidOption as error:  # A fleet has none.
        raise Unavailable(error.message) from None
    warm = await bench.create()
    await true(warm)
    async with open_pool(1, **bench.shape) as spares:
        for _ in range(bench.settings.samples):
            await spares.wait_full()
            await bench.timed("warm command", true, warm)
            await _sample_create(bench)


async def command(bench: Bench) -> None:
    sb, name = await bench.create(), "warm command through a shell"
    in_shell = functools.partial(sb.run, "true", check=True)
    await true(sb)
    await in_shell()
    if bench.peer is not None:
        await bench.peer.take("command")
    for _ in range(3 * bench.settings.samples):
        await bench.timed("warm command", true, sb)
        await bench.timed(name, in_shell)
        await bench.ask_peer(name, "command")


async def sample_wake(bench: Bench, sb: qsbx.Sandbox, suffix: str = "") -> None:
    """Time the wake of a sandbox that is asleep, alone and with its first command."""

    async def to_first_result() -> None:
        await bench.timed(f"wake{suffix}", sb.wake)
        await true(sb)

    await require_state(sb, "asleep")
    async with bench.events() as phases:
        await bench.timed(f"wake + first command{suffix}", to_first_result)
        await phases.add(f"wake{suffix}", sb, "wake")


async def wake(bench: Bench) -> None:
    sb = await bench.create()
    await true(sb)
    await sb.sleep()
    async with bench.floor(awake=False) as floor:
        for _ in range(bench.settings.samples):
            await sample_wake(bench, sb)
            await bench.timed_in_phases("sleep", sb, sb.sleep, "sleep")
            if floor is not None:
                bench.add("floor: wake", await floor.wake() * 1000)
                await floor.sleep()
            await bench.ask_peer("revert + first command", "revert")
    await require_state(sb, "asleep")


async def confinement(bench: Bench) -> None:
    bench.require_local()
    confined = await bench.create()
    home = (await system.folder_of(confined)).parents[1]
    async with qsbx.open_host(home, confinement="off") as other:
        guests = {", confined": confined, ", unconfined": await other.create(**bench.shape)}
        for _ in range(3 * bench.settings.samples):
            for suffix, sb in guests.items():
                await true(sb)
                await sb.sleep()
                await require_state(sb, "asleep")
                await bench.timed(f"wake{suffix}", sb.wake)


async def pause(bench: Bench) -> None:
    sb = await bench.create()
    await true(sb)
    for _ in range(bench.settings.samples):
        await bench.timed("warm command", true, sb)
        await bench.timed("pause", sb.pause)
        await require_state(sb, "paused")
        await bench.timed("resume + first command", true, sb)

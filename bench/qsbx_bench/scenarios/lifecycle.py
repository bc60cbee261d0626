"""Booting, creating, waking and resuming one sandbox, and running a command in it."""

import functools

import qsbx

from .. import steps, store, system
from ..bench import Bench, Unavailable, require_state, true
from ..floor import Floor


async def boot(bench: Bench) -> None:
    """`start` on a stopped sandbox."""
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

    await bench.settle()
    async with bench.events() as phases:
        sb = await bench.timed("create + first command", to_first_result)
        await phases.add("create", sb, "create")
        phases.add_hosts_share("create", sb)
    await bench.timed("destroy", bench.destroy, sb)


async def create(bench: Bench) -> None:
    """`create`, on to the first command's result, then `destroy`. Then creates back to back."""
    await bench.open_baseline()
    for number in range(bench.settings.samples):
        if number % 5 == 0:
            await bench.ask_peer("create + first command", "create")
        await _sample_create(bench)
        await bench.ask_baseline("create")
    for _ in range(bench.settings.samples):
        sb = await bench.timed("create, back to back", bench.create)
        await require_state(sb, "running")
        await bench.destroy(sb)


async def pool(bench: Bench) -> None:
    """The same from a full pool of one, in turn with a command in a warm sandbox."""
    try:
        open_pool = bench.host.pool
    except qsbx.InvalidOption as error:  # A fleet has none.
        raise Unavailable(error.message) from None
    warm = await bench.create()
    await true(warm)
    async with open_pool(1, **bench.shape) as spares:
        for _ in range(bench.settings.samples):
            await spares.wait_full()
            await bench.settle()  # As the create does, since a CPU that has idled is slower.
            await bench.timed("warm command", true, warm)
            await _sample_create(bench)


async def command(bench: Bench) -> None:
    """Commands in a warm sandbox, with and without a shell."""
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


async def cli(bench: Bench) -> None:
    """A whole process of `python -m qsbx exec NAME true`, against a server that has the sandbox.

    Each side has a server in the measuring process, in a temporary home.
    """
    bench.require_local()
    await bench.open_baseline(as_server=True)
    measured = await system.home_of(await bench.create())
    async with store.temporary_home(measured) as home:
        store.lend(measured, home, "images", "runtimes", "templates")
        async with qsbx.open_server(home) as server, await server.host.create(**bench.shape) as sb:
            await steps.command_line(str(home), sb)
            for _ in range(bench.settings.samples):
                await bench.timed("warm command", true, sb)
                bench.add_all(await steps.command_line(str(home), sb), "ms")
                await bench.take_baseline("command_line", "ms")


async def sample_wake(bench: Bench, sb: qsbx.Sandbox, suffix: str = "") -> None:
    """Time the wake of a sandbox that is asleep, alone and with its first command."""

    async def to_first_result() -> None:
        await bench.timed(f"wake{suffix}", sb.wake)
        await true(sb)

    await require_state(sb, "asleep")
    await bench.settle()
    async with bench.events() as phases:
        await bench.timed(f"wake + first command{suffix}", to_first_result)
        await phases.add(f"wake{suffix}", sb, "wake")
        phases.add_hosts_share(f"wake{suffix}", sb)


async def _sample_floor(bench: Bench, floor: Floor | None) -> None:
    if floor is not None:
        await bench.settle()
        seconds = await floor.wake()
        bench.add("floor: start and load", seconds.resumed * 1000)
        bench.add("floor: wake", seconds.answered * 1000)
        await floor.sleep()


async def _new_sleeper(bench: Bench) -> qsbx.Sandbox:
    await true(sb := await bench.create())
    await sb.sleep()
    return sb


async def wake(bench: Bench) -> None:
    """From no process to the agent's answer, on to the first result, then `sleep`.

    The floor's wake is sampled in turn, from `Popen` to its echo's reply.
    """
    sb = await _new_sleeper(bench)
    await bench.open_baseline()
    async with bench.floor(awake=False) as floor:
        for _ in range(bench.settings.samples):
            await sample_wake(bench, sb)
            await bench.timed_in_phases("sleep", sb, sb.sleep, "sleep")
            await bench.ask_baseline("wake")
            await _sample_floor(bench, floor)
            await bench.ask_peer("revert + first command", "revert")
    for _ in range(bench.settings.samples):
        await require_state(sb, "asleep")
        await bench.timed("wake, back to back", sb.wake)
        await require_state(sb, "running")
        await sb.sleep()
    await true(sb)


async def share(bench: Bench) -> None:
    """Creates and wakes, less the phases from the guest's first instruction on.

    The floor's start and load is sampled in turn, from `Popen` to QEMU's RESUME event.
    """
    sb = await _new_sleeper(bench)
    async with bench.floor(awake=False) as floor:
        for _ in range(bench.settings.samples):
            await _sample_create(bench)
            await sample_wake(bench, sb)
            await sb.sleep()
            await _sample_floor(bench, floor)


async def confinement(bench: Bench) -> None:
    """Wakes of two sandboxes, one of them in a second host that has `confinement="off"`."""
    bench.require_local()
    confined = await bench.create()
    home = await system.home_of(confined)
    async with qsbx.open_host(home, confinement="off") as other:
        guests = {", confined": confined, ", unconfined": await other.create(**bench.shape)}
        for _ in range(3 * bench.settings.samples):
            for suffix, sb in guests.items():
                await true(sb)
                await sb.sleep()
                await require_state(sb, "asleep")
                await bench.settle()
                await bench.timed(f"wake{suffix}", sb.wake)


async def pause(bench: Bench) -> None:
    """`pause`, then the command that resumes the guest, in turn with a warm command."""
    sb = await bench.create()
    await true(sb)
    for _ in range(bench.settings.samples):
        await bench.timed("warm command", true, sb)
        await bench.timed("pause", sb.pause)
        await require_state(sb, "paused")
        await bench.timed("resume + first command", true, sb)

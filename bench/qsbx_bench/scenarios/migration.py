"""The scenario for live migration, to a second server on this host's loopback."""

import contextlib
import itertools
import sys
import tempfile
import time
from collections.abc import AsyncIterator
from pathlib import Path

import trio

import qsbx

from ..bench import Bench, require

_PAUSE_SECONDS = 0.005


@contextlib.asynccontextmanager
async def _second_server() -> AsyncIterator[qsbx.Host]:
    # Not in /tmp, which may be memory, unlike a home.
    with tempfile.TemporaryDirectory(prefix="qsbx-bench-", dir="/var/tmp") as home:
        argv = [sys.executable, "-m", "qsbx", "--home", home, "serve"]
        async with trio.open_nursery() as nursery, contextlib.AsyncExitStack() as stack:
            nursery.start_soon(
                lambda: trio.run_process(argv, capture_stderr=True, capture_stdout=True)
            )
            stack.callback(nursery.cancel_scope.cancel)
            while not Path(qsbx.local_url(home).removeprefix("unix://")).exists():
                await trio.sleep(0.05)
            yield await stack.enter_async_context(qsbx.connect(qsbx.local_url(home)))


async def migrate(bench: Bench) -> None:
    """Moves to and from a second server over a Unix socket, with the image at both ends.

    A client trades numbered lines with `cat` throughout, and notes its longest wait.
    """
    bench.require_this_machine()
    numbers = itertools.count()

    async def echo() -> None:
        await cat.stdin.send_all(line := b"%d\n" % next(numbers))
        require(await cat.stdout.receive_some() == line, "a line was lost or repeated")

    async def move(source: qsbx.Host, target: qsbx.Host) -> None:
        async with bench.events(source) as phases:
            moved = await bench.timed("migration", lambda: sb.migrate(target))
            await trio.sleep(0.2)
            done.set()
            await phases.add("migration", sb, "migrate")
        bench.add("migration's pause", moved.downtime * 1000)

    # These two must be destroyed before the second server ends.
    async with (
        _second_server() as other,
        await bench.host.create(**bench.shape, idle=None) as sb,
        await bench.host.create(**bench.shape, idle=None) as parked,
    ):
        await parked.sleep()
        await parked.migrate(other)  # It takes the image across, and keeps it there.
        cat = await sb.spawn(["cat"])
        await sb.migrate(other)
        ways = itertools.cycle([(other, bench.host), (bench.host, other)])
        for source, target in itertools.islice(ways, bench.settings.samples):
            await sb.sleep()
            await bench.settle()
            await bench.timed("wake + echo", echo)
            done, longest = trio.Event(), 0.0
            async with trio.open_nursery() as nursery:
                nursery.start_soon(move, source, target)
                due = time.perf_counter()
                while not done.is_set():
                    await echo()
                    longest = max(longest, time.perf_counter() - due)
                    # A host that holds up this process's event loop can make the next line late.
                    due = time.perf_counter() + _PAUSE_SECONDS
                    await trio.sleep(_PAUSE_SECONDS)
            bench.add("migration's longest silence", longest * 1000)

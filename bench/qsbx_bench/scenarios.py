"""What is measured. Each scenario yields samples, and checks the result behind every one."""

import hashlib
import os
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, TypeVar

import attrs

import qsbx

T = TypeVar("T")
MiB = 1 << 20

# Holds memory that is neither zero nor shared, until its stdin closes.
_HOG = (
    "import os, sys; x = os.urandom(1 << 20) * int(sys.argv[1]); print('ok', flush=True); input()"
)
HEAVY_MIB = 600


class WrongResult(qsbx.Error):
    """A sample's operation did not do what it should."""


@attrs.define
class Bench:
    """One run: its host and settings, and the samples so far by name and unit."""

    host: qsbx.Host
    shape: dict[str, Any]
    samples: int
    transfer_mib: int
    results: dict[tuple[str, str], list[float]] = attrs.Factory(dict)

    def add(self, name: str, value: float, unit: str = "ms") -> None:
        self.results.setdefault((name, unit), []).append(value)

    async def timed(self, name: str, operation: Callable[[], Awaitable[T]]) -> T:
        began = time.perf_counter()
        result = await operation()
        self.add(name, (time.perf_counter() - began) * 1000)
        return result

    async def create(self) -> qsbx.Sandbox:
        return await self.host.create(**self.shape, idle=None)


def _require(condition: bool, what: str) -> None:
    if not condition:
        raise WrongResult(f"the benchmark got a wrong result: {what}")


async def _true(sb: qsbx.Sandbox) -> None:
    await sb.run(["true"], check=True)


async def _require_state(sb: qsbx.Sandbox, state: str) -> None:
    _require((found := (await sb.info()).state) == state, f"{found}, not {state}")


async def boot(bench: Bench) -> None:
    async with await bench.create() as sb:
        for _ in range(max(1, bench.samples // 5)):
            await sb.stop()
            await bench.timed("cold boot", sb.start)
            await _true(sb)


async def create(bench: Bench) -> None:
    async def to_first_result() -> qsbx.Sandbox:
        sb = await bench.timed("create", bench.create)
        await _true(sb)
        return sb

    for _ in range(bench.samples):
        await (await bench.timed("create + first command", to_first_result)).destroy()


async def command(bench: Bench) -> None:
    async with await bench.create() as sb:
        await _true(sb)
        await sb.run("true")
        for _ in range(3 * bench.samples):
            await bench.timed("warm command", lambda: _true(sb))
            await bench.timed("warm command through bash", lambda: sb.run("true", check=True))


async def wake(bench: Bench) -> None:
    """An idle guest and a full one take turns, so that noise falls on both alike."""

    async def to_first_result() -> None:
        await bench.timed("wake", idle.wake)
        await _true(idle)

    async with await bench.create() as idle, await bench.create() as heavy:
        hog = await heavy.spawn(["python3", "-c", _HOG, str(HEAVY_MIB)])
        _require(await hog.stdout.receive_some() == b"ok\n", f"no room for {HEAVY_MIB} MiB")
        await heavy.sleep()
        for _ in range(bench.samples):
            await bench.timed("sleep", idle.sleep)
            await _require_state(idle, "asleep")
            await bench.timed(f"wake, {HEAVY_MIB} MiB in use", heavy.wake)
            _require((await heavy.processes())[0].exit is None, "a process died in its sleep")
            await bench.timed(f"sleep, {HEAVY_MIB} MiB in use", heavy.sleep)
            await bench.timed("wake + first command", to_first_result)


async def pause(bench: Bench) -> None:
    async with await bench.create() as sb:
        await _true(sb)
        for _ in range(bench.samples):
            await bench.timed("pause", sb.pause)
            await _require_state(sb, "paused")
            await bench.timed("resume + first command", lambda: _true(sb))


async def checkpoint(bench: Bench) -> None:
    async with await bench.create() as sb:
        for number in range(bench.samples):
            await sb.files.write("mark", str(number))
            taken = await bench.timed("checkpoint", sb.checkpoint)
            await sb.files.remove("mark")
            await bench.timed("restore", lambda: sb.restore(taken))  # noqa: B023
            _require(await sb.files.read_text("mark") == str(number), "a restore lost a file")
            await bench.host.checkpoints.remove(taken)


async def fork(bench: Bench) -> None:
    async with await bench.create() as sb:
        await sb.files.write("mark", sb.id)
        for _ in range(bench.samples):
            (child,) = await bench.timed("fork", sb.fork)
            async with child:
                _require(await child.files.read_text("mark") == sb.id, "a fork lost a file")


def _resident_mib() -> float:
    with open("/proc/self/statm", "rb") as file:
        return int(file.read().split()[1]) * os.sysconf("SC_PAGESIZE") / MiB


async def transfer(bench: Bench) -> None:
    block, sent, received = os.urandom(MiB), hashlib.sha256(), hashlib.sha256()
    resident: list[float] = []

    async def blocks() -> AsyncIterator[bytes]:
        for number in range(bench.transfer_mib):
            sent.update(data := number.to_bytes(8) + block[8:])
            resident.append(_resident_mib())
            yield data

    async def read_back() -> None:
        async with sb.files.read_stream("large") as stream:
            async for data in stream:
                received.update(data)
                resident.append(_resident_mib())

    async with await bench.create() as sb:
        moves = {"in": lambda: sb.files.write("large", blocks()), "out": read_back}
        for direction, move in moves.items():
            resident[:] = [_resident_mib()]
            began, name = time.perf_counter(), f"{bench.transfer_mib} MiB file {direction}"
            await move()
            bench.add(name, bench.transfer_mib / (time.perf_counter() - began), "MiB/s")
            bench.add(f"{name}, growth of host memory", max(resident) - resident[0], "MiB")
    _require(sent.digest() == received.digest(), "a file came back changed")


SCENARIOS: dict[str, Callable[[Bench], Awaitable[None]]] = {
    scenario.__name__: scenario
    for scenario in (boot, create, command, wake, pause, checkpoint, fork, transfer)
}

"""Scenarios for the network, against a server on this host's loopback."""

from .. import steps
from ..bench import Bench, require
from .transfers import sample_floor

_GREETER = """
import socket
with socket.create_server(("127.0.0.1", 8000)) as server:
    print(flush=True)
    while True:
        with server.accept()[0] as sock:
            sock.sendall(b".")
"""


async def connect(bench: Bench) -> None:
    """A lookup, connection and reply from the guest to the host's loopback, and a connection in."""

    async def inward() -> None:
        async with await sb.open_connection(8000) as stream:
            require(await stream.receive_some() == b".", "no greeting from the guest")

    bench.require_this_machine()
    await bench.open_baseline()
    sb, name = await bench.create(), "lookup + connect + reply"
    async with steps.network_server(sb) as port:
        bench.add(f"first {name}", (await steps.network_figures(sb, "connect", port, 1))[0])
        for _ in range(bench.settings.samples):
            bench.add(name, (await steps.network_figures(sb, "connect", port, 5))[-1])
            await bench.take_baseline("network", "ms", program="connect", number=5, name=name)
        await (await sb.spawn(["python3", "-c", _GREETER])).stdout.receive_some()
        for _ in range(3 * bench.settings.samples):
            await bench.timed("connect into the guest + reply", inward)


async def download(bench: Bench) -> None:
    """One TCP connection from a server on the host's loopback, timed in the guest."""
    await _transfer(bench, "download", "in")


async def upload(bench: Bench) -> None:
    """The same, to that server."""
    await _transfer(bench, "upload", "out")


async def _transfer(bench: Bench, program: str, direction: str) -> None:
    bench.require_this_machine()
    await bench.open_baseline()
    sb, mib = await bench.create(), bench.settings.transfer_mib
    name = f"{mib} MiB {program}"
    async with steps.network_server(sb) as port, bench.floor(awake=True) as floor:
        await steps.network_figures(sb, program, port, 1)  # The first is a row of `connect`.
        for _ in range(bench.settings.few_samples):
            await sample_floor(bench, floor, [direction])
            bench.add(name, (await steps.network_figures(sb, program, port, mib))[0], "MiB/s")
            await bench.take_baseline("network", "MiB/s", program=program, number=mib, name=name)

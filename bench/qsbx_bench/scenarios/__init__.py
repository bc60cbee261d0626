"""What is measured. Each scenario interleaves its rows' samples, and checks each result."""

from collections.abc import Awaitable, Callable

from ..bench import Bench
from . import (
    crowds,
    footprint,
    images,
    lifecycle,
    memory,
    migration,
    network,
    replication,
    sleepers,
    snapshots,
    transfers,
    web,
    workspace,
)

SCENARIOS: dict[str, Callable[[Bench], Awaitable[None]]] = {
    scenario.__name__: scenario
    for scenario in (
        *(lifecycle.boot, lifecycle.create, lifecycle.pool, lifecycle.command, lifecycle.cli),
        *(lifecycle.wake, lifecycle.share, lifecycle.confinement, lifecycle.pause),
        *(memory.cold, memory.heavy, memory.writeback),
        *(snapshots.checkpoint, snapshots.fork),
        *(transfers.transfer, transfers.streams, transfers.tree, transfers.busy),
        *(images.imports, workspace.sync, workspace.cell, web.web),
        *(network.connect, network.download, network.upload),
        *(footprint.idle, footprint.asleep, crowds.concurrency, migration.migrate),
        replication.replicate,
        *(footprint.density, sleepers.sleepers, crowds.scale),
    )
}
LARGE = ["density", "sleepers", "scale"]  # These need much disk or memory.
DEFAULT = [name for name in SCENARIOS if name not in LARGE]

"""QEMU's side of a live move: a mirror of each disk's top layer over NBD, and pre-copy of memory.

Both ends are given descriptors, since a jailed QEMU can make no socket. Carrying the bytes between
is the caller's job.
"""

import contextlib
import os
import socket
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Any

import trio

from .._model.migration import TUNNELS
from .._model.names import new_id
from .._model.records import Disk
from . import command, control
from .qmp import Monitor, QemuError, QmpEvent

RAM_SOCKET, DISKS_SOCKET = TUNNELS
_MIRROR = "mirror-"
_POLL_SECONDS = 0.25

# QEMU stops the guest when the rest should cross in this many milliseconds. For a guest that keeps
# ahead even though it is throttled, the limit doubles every few passes.
_FIRST_DOWNTIME, _LONGEST_DOWNTIME = 20, 1000
_PASSES_PER_STEP = 3

_PLACEHOLDERS = 64
Report = Callable[[str, int, int], None]
Connect = Callable[[str], socket.socket]
"""Returns a new socket that leads to the far QEMU's `RAM_SOCKET` or `DISKS_SOCKET`."""


async def receive(monitor: Monitor, disks: Sequence[Disk], listener: int, memory: int) -> None:
    """Have a QEMU that awaits a guest serve its disks at `listener`, and read from `memory`."""
    # The exports write to the disks until the guest runs, so QEMU must not claim them sooner.
    await control.set_capabilities(monitor, "late-block-activate")
    await monitor.execute("getfd", {"fdname": "disks"}, fd=listener)
    await monitor.execute("nbd-server-start", {"addr": {"type": "fd", "data": {"str": "disks"}}})
    for disk in disks:
        node, name = command.node_name(disk.slot, disk.layers[-1]), _export(disk)
        export = {"type": "nbd", "id": name, "name": name, "node-name": node, "writable": True}
        await monitor.execute("block-export-add", export)
    await monitor.execute("getfd", {"fdname": "memory"}, fd=memory)
    await monitor.execute("migrate-incoming", {"uri": "fd:memory"})


async def finish_receiving(monitor: Monitor) -> None:
    """Wait until the whole guest is loaded and only it has its disks. It stays stopped."""
    while (status := (await monitor.execute("query-status"))["status"]) == "inmigrate":
        await trio.sleep(0.001)
    if status != "paused":
        raise QemuError(f"the guest that arrived is in the state {status}")
    await monitor.execute("nbd-server-stop")


def misses_writes(monitor: Monitor, accel: str) -> bool:
    """Return whether the memory that this QEMU sends must be checked and corrected.

    Before 9.0, an emulated CPU's write to a page that it has just used can escape the dirty log.
    """
    return accel == "tcg" and monitor.release < (9, 0)


async def mirror_disks(
    monitor: Monitor, disks: Sequence[Disk], connect: Connect, report: Report
) -> None:
    """Return once the far disks match. From then on a write ends only when both ends have it."""
    await _pass_disk_sockets(monitor, disks, connect)
    with monitor.events() as events:
        for disk in disks:
            name = f"{_MIRROR}{new_id()}"
            server = {"type": "fd", "str": _export(disk)}
            target = {"driver": "nbd", "node-name": name, "server": server, "export": _export(disk)}
            await monitor.execute("blockdev-add", {**target, "discard": "unmap"})
            job = {"job-id": name, "target": name, "sync": "top", "copy-mode": "write-blocking"}
            source = command.node_name(disk.slot, disk.layers[-1])
            await monitor.execute("blockdev-mirror", {**job, "device": source})
        while True:
            jobs = await _mirrors(monitor, len(disks))
            if all(job["ready"] for job in jobs):
                return
            report("disks", sum(job["offset"] for job in jobs), sum(job["len"] for job in jobs))
            await _next_event(events)


async def _pass_disk_sockets(monitor: Monitor, disks: Sequence[Disk], connect: Connect) -> None:
    """After a break, QEMU's NBD client takes whatever descriptor then has its socket's number.

    So placeholders first use up the low numbers, which are the ones that get used again.
    """
    placeholders = [f"placeholder{n}" for n in range(_PLACEHOLDERS)]
    with open(os.devnull) as nothing:
        for name in placeholders:
            await monitor.execute("getfd", {"fdname": name}, fd=nothing.fileno())
    for disk in disks:
        with connect(DISKS_SOCKET) as sock:
            await monitor.execute("getfd", {"fdname": _export(disk)}, fd=sock.fileno())
    for name in placeholders:
        await monitor.execute("closefd", {"fdname": name})


async def copy_memory(monitor: Monitor, disks: int, connect: Connect, report: Report) -> None:
    """Send memory until little is left. QEMU then stops the guest, and waits for `send_rest`."""
    await control.set_capabilities(monitor, "pause-before-switchover", "auto-converge")
    limits = {"max-bandwidth": 1 << 40, "downtime-limit": (downtime := _FIRST_DOWNTIME)}
    throttle = {"cpu-throttle-initial": 30, "cpu-throttle-increment": 20}
    await monitor.execute("migrate-set-parameters", limits | throttle)
    with connect(RAM_SOCKET) as sock:
        await monitor.execute("getfd", {"fdname": "memory"}, fd=sock.fileno())
    with monitor.events() as events:
        await monitor.execute("migrate", {"uri": "fd:memory"})
        while (progress := await _progress(monitor))["status"] != "pre-switchover":
            await _mirrors(monitor, disks)
            if ram := progress.get("ram"):
                passes = ram["dirty-sync-count"]
                what = "memory" if passes < 2 else f"memory, pass {passes}"
                if slowed := progress.get("cpu-throttle-percentage"):
                    what += f", guest slowed by {slowed}%"
                report(what, ram["total"] - ram["remaining"], ram["total"])
                steps = min(10, max(0, passes // _PASSES_PER_STEP - 1))
                if downtime < (wider := min(_LONGEST_DOWNTIME, _FIRST_DOWNTIME << steps)):
                    downtime = wider
                    await monitor.execute("migrate-set-parameters", {"downtime-limit": wider})
            await _next_event(events)


async def send_rest(monitor: Monitor, disks: int) -> None:
    """Finish the mirrors and the memory of a guest that `copy_memory` has stopped."""
    with monitor.events() as events:
        unfinished = {job["device"] for job in await _mirrors(monitor, disks)}
        for name in unfinished:
            await monitor.execute("block-job-cancel", {"device": name})  # A ready mirror completes.
        async for name, data in events:
            if name == "BLOCK_JOB_CANCELLED" or (name == "BLOCK_JOB_COMPLETED" and "error" in data):
                raise QemuError(f"a disk's mirror failed: {data.get('error', 'it was cancelled')}")
            if name == "BLOCK_JOB_COMPLETED":
                unfinished.discard(data["device"])
                if not unfinished:
                    break
        await monitor.execute("migrate-continue", {"state": "pre-switchover"})
        async for name, data in events:
            if name == "MIGRATION" and data["status"] in ("completed", "failed", "cancelled"):
                break
    if data["status"] != "completed":
        await _progress(monitor)


async def has_sent(monitor: Monitor) -> bool:
    return bool((await monitor.execute("query-migrate")).get("status") == "completed")


async def undo(monitor: Monitor) -> None:
    """End whatever is left of a move out of this QEMU, whose sockets have been closed."""
    await control.end_migration(monitor)
    while jobs := [j for j in await monitor.execute("query-block-jobs") if _is_mirror(j["device"])]:
        for job in jobs:
            with contextlib.suppress(QemuError):  # It may have failed by itself just now.
                await monitor.execute("block-job-cancel", {"device": job["device"], "force": True})
        await trio.sleep(0.005)
    for node in await monitor.execute("query-named-block-nodes", {"flat": True}):
        if _is_mirror(node["node-name"]):
            await monitor.execute("blockdev-del", {"node-name": node["node-name"]})


def _export(disk: Disk) -> str:
    return f"export{disk.slot}"


def _is_mirror(name: str) -> bool:
    return name.startswith(_MIRROR)


async def _mirrors(monitor: Monitor, count: int) -> list[dict[str, Any]]:
    jobs = [job for job in await monitor.execute("query-block-jobs") if _is_mirror(job["device"])]
    if len(jobs) < count:
        raise QemuError("a disk's mirror failed")
    return jobs


async def _progress(monitor: Monitor) -> dict[str, Any]:
    progress: dict[str, Any] = await monitor.execute("query-migrate")
    if progress["status"] in ("failed", "cancelling", "cancelled"):
        raise QemuError(progress.get("error-desc", "the copy of memory failed"))
    return progress


async def _next_event(events: AsyncIterator[QmpEvent]) -> None:
    with trio.move_on_after(_POLL_SECONDS):
        async for name, _ in events:
            if name in ("MIGRATION", "MIGRATION_PASS", "BLOCK_JOB_READY", "BLOCK_JOB_COMPLETED"):
                return

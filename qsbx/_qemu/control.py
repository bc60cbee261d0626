"""What qsbx asks of a running QEMU, each as a short exchange of QMP commands."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import trio

from .._model.records import MAX_LAYERS, Disk
from . import command
from .qmp import Monitor, QemuError

_ATTACHED_SETS = 1 << 30  # Other sets have a descriptor's number, or the lowest that is free.
_CAPABILITIES = {
    *("events", "x-ignore-shared"),
    *("pause-before-switchover", "auto-converge", "late-block-activate"),
}


async def set_capabilities(monitor: Monitor, *wanted: str) -> None:
    """Turn off all others too, since QEMU keeps them from one migration to the next."""
    on, known = {"events", *wanted}, monitor.capabilities
    # Send only what changes: QEMU runs its main loop once for each byte of a command.
    if changes := sorted(_CAPABILITIES if known is None else on ^ known):
        monitor.capabilities = None
        listed = [{"capability": name, "state": name in on} for name in changes]
        await monitor.execute("migrate-set-capabilities", {"capabilities": listed})
        monitor.capabilities = on


async def wait_channel_closed(monitor: Monitor) -> None:
    """Wait until QEMU has seen the host leave the channel.

    Until then it may move channel data through the guest's memory, even with the guest stopped,
    and memory that changes after the device state is saved makes that state unloadable.
    """
    while not all(
        device["filename"].startswith("disconnected:")
        for device in await monitor.execute("query-chardev")
        if device["label"] in (command.CHANNEL, command.BULK)
    ):
        await trio.sleep(0.001)  # QEMU has no event for this.


async def throttle(monitor: Monitor, slots: Iterable[int], bandwidth: int, iops: int) -> None:
    """Limit the bytes and the requests in each second, of all the disks together."""
    unused = dict.fromkeys(("bps_rd", "bps_wr", "iops_rd", "iops_wr"), 0)
    for slot in slots:
        limits = {"group": "disks", "bps": bandwidth, "iops": iops, **unused}
        device = f"disk{slot}/virtio-backend"
        await monitor.execute("block_set_io_throttle", {"id": device, **limits})


async def attach(monitor: Monitor, folder: Path, disk: Disk, opened: int, *, durable: bool) -> None:
    """Put a disk in its empty drive. QEMU has its first `opened` layers already."""
    drive = {"path": f"/machine/peripheral/disk{disk.slot}", "property": "drive"}
    for index in range(opened, len(disk.layers)):
        layer, backing = disk.layers[index], disk.layers[index - 1] if index else None
        fdset = _ATTACHED_SETS + disk.slot * MAX_LAYERS + index
        top, name = index == len(disk.layers) - 1, command.node_name(disk.slot, layer)
        syncs = top and (durable or disk.leased)
        node = command.layer_node(disk.slot, layer, backing, fdset, top=top, durable=syncs)
        commands = [("add-fd", {"fdset-id": fdset, "opaque": name}), ("blockdev-add", node)]
        commands += [("qom-set", {**drive, "value": name})] * top
        with open(folder / layer, "r+b" if top else "rb") as file:
            await monitor.execute_all(commands, fd=file.fileno())


async def add_layers(
    monitor: Monitor, folder: Path, disks: Sequence[Disk], *, durable: bool
) -> None:
    """Open each disk's last layer, which is new, and make ready to freeze the one beneath."""
    sets = await _sets_by_node(monitor)
    for disk in disks:
        old, new = disk.layers[-2:]
        # QEMU reopens a layer to freeze it, and looks in its set for a read-only descriptor.
        with open(folder / old, "rb") as file:
            fdset = sets[command.node_name(disk.slot, old)]
            await monitor.execute("add-fd", {"fdset-id": fdset}, fd=file.fileno())
        with open(folder / new, "r+b") as file:
            args = {"opaque": command.node_name(disk.slot, new)}
            fdset = (await monitor.execute("add-fd", args, fd=file.fileno()))["fdset-id"]
        syncs = durable or disk.leased
        node = command.layer_node(disk.slot, new, None, fdset, top=True, durable=syncs)
        await monitor.execute("blockdev-add", node)


async def _sets_by_node(monitor: Monitor) -> dict[str, int]:
    sets = await monitor.execute("query-fdsets")
    return {fd["opaque"]: each["fdset-id"] for each in sets for fd in each["fds"] if "opaque" in fd}


async def switch_to_new_layers(monitor: Monitor, disks: Sequence[Disk]) -> None:
    """Have writes go to the layers that `add_layers` opened, from the same instant."""
    actions = []
    for disk in disks:
        old, new = (command.node_name(disk.slot, layer) for layer in disk.layers[-2:])
        actions.append({"type": "blockdev-snapshot", "data": {"node": old, "overlay": new}})
    await monitor.execute("transaction", {"actions": actions})


async def merge_into_top(monitor: Monitor, disk: Disk, keep: int) -> None:
    """Copy all layers but the first `keep` into the last, as the guest runs, and close them."""
    nodes = [command.node_name(disk.slot, layer) for layer in disk.layers]
    with monitor.events() as events:
        await monitor.execute(
            "block-stream", {"job-id": "merge", "device": nodes[-1], "base-node": nodes[keep - 1]}
        )
        async for name, data in events:
            if name == "BLOCK_JOB_COMPLETED" and "error" in data:
                raise QemuError(f"merging disk layers failed: {data['error']}")
            if name == "JOB_STATUS_CHANGE" and data["status"] == "null":
                break
    for node in reversed(nodes[keep:-1]):
        await monitor.execute("blockdev-del", {"node-name": node})
    for node, fdset in (await _sets_by_node(monitor)).items():
        if node in nodes[keep:-1]:
            await monitor.execute("remove-fd", {"fdset-id": fdset})


async def announce_size(monitor: Monitor, disk: Disk) -> None:
    """Grow a disk to its recorded size if need be, and tell the guest that size."""
    node = command.node_name(disk.slot, disk.layers[-1])
    await monitor.execute("block_resize", {"node-name": node, "size": disk.size})


async def open_chains(monitor: Monitor) -> dict[str, int]:
    """Return the top node of each disk that is in use, with the length of its chain."""
    inserted = (device.get("inserted") for device in await monitor.execute("query-block"))
    return {each["node-name"]: each["backing_file_depth"] + 1 for each in inserted if each}


async def end_migration(monitor: Monitor) -> None:
    """Cancel a move, if there is one, and wait until the guest can run again."""
    await monitor.execute("migrate_cancel")
    over = (None, "none", "completed", "failed", "cancelled")
    while (await monitor.execute("query-migrate")).get("status") not in over:
        await trio.sleep(0.005)
    # That status changes a moment before the guest's, and in between QEMU refuses `cont`.
    while (await monitor.execute("query-status"))["status"] == "finish-migrate":
        await trio.sleep(0.005)

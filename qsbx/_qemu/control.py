"""What qsbx asks of a running QEMU, each as a short exchange of QMP commands."""

import contextlib
import socket
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path

import trio

from .. import _tasks
from .._model.records import Disk
from . import command
from .qmp import Monitor, QemuError

MAX_STATE = 64 << 20  # Device state, with the firmware, is about 600 KB, and grows with vCPUs.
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


async def load_state(monitor: Monitor, state: bytes) -> None:
    """Load device state into a QEMU that is waiting for it. The guest stays stopped."""

    async def send(stream: trio.SocketStream) -> None:
        with contextlib.suppress(trio.BrokenResourceError):
            await stream.send_all(state)
            await stream.send_eof()

    await _migrate(monitor, "migrate-incoming", send)


async def save_state(monitor: Monitor) -> bytes:
    """Return all of a stopped guest but its memory, and flush its disks.

    If this does not return, call `end_migration` before the guest runs again.
    """
    state = bytearray()

    async def receive(stream: trio.SocketStream) -> None:
        async for data in stream:
            state.extend(data)
            if len(state) > MAX_STATE:
                raise QemuError("the saved device state is too large")

    await monitor.execute("migrate-set-parameters", {"max-bandwidth": 1 << 40})
    await _migrate(monitor, "migrate", receive)
    return bytes(state)


async def _migrate(
    monitor: Monitor, verb: str, carry: Callable[[trio.SocketStream], Awaitable[None]]
) -> None:
    # A socket, since QEMU 7.2 has no `file:` and later ones deprecate `fd:` for files.
    ours, theirs = socket.socketpair()
    with ours, monitor.events() as events:
        with theirs:
            await set_capabilities(monitor, "x-ignore-shared")
            await monitor.execute("getfd", {"fdname": "state"}, fd=theirs.fileno())
        with trio.socket.from_stdlib_socket(ours) as sock:
            # Both at once: QEMU may fill the socket first, under the lock that its reply needs.
            async with _tasks.open_nursery() as nursery:
                nursery.start_soon(carry, trio.SocketStream(sock))
                await monitor.execute(verb, {"uri": "fd:state"})
            async for name, data in events:
                if name == "MIGRATION" and data["status"] == "completed":
                    return
                if name == "MIGRATION" and data["status"] in ("failed", "cancelled"):
                    details = await monitor.execute("query-migrate")
                    raise QemuError(details.get("error-desc", "the migration failed"))


async def wait_channel_closed(monitor: Monitor) -> None:
    """Wait until QEMU has seen the host leave the channel.

    Until then it may move channel data through the guest's memory, even with the guest stopped,
    and memory that changes after the device state is saved makes that state unloadable.
    """
    while not any(
        device["label"] == command.CHANNEL and device["filename"].startswith("disconnected:")
        for device in await monitor.execute("query-chardev")
    ):
        await trio.sleep(0.001)  # QEMU has no event for this.


async def throttle(monitor: Monitor, disks: Sequence[Disk], bandwidth: int, iops: int) -> None:
    """Limit the bytes and the requests in each second, of all the disks together."""
    unused = dict.fromkeys(("bps_rd", "bps_wr", "iops_rd", "iops_wr"), 0)
    for disk in disks:
        limits = {"group": "disks", "bps": bandwidth, "iops": iops, **unused}
        device = f"disk{disk.slot}/virtio-backend"
        await monitor.execute("block_set_io_throttle", {"id": device, **limits})


async def add_layers(
    monitor: Monitor, folder: Path, disks: Sequence[Disk], *, durable: bool
) -> None:
    """Open each disk's last layer, which is new. A confined QEMU can get it only as descriptors."""
    for disk in disks:
        layer = disk.layers[-1]
        fdset: dict[str, int] = {}
        for mode in ("r+b", "rb"):  # The second is for when the layer is frozen in its turn.
            with open(folder / layer, mode) as file:
                args = {"opaque": command.node_name(disk.slot, layer), **fdset}
                added = await monitor.execute("add-fd", args, fd=file.fileno())
            fdset = {"fdset-id": added["fdset-id"]}
        node = command.layer_node(disk.slot, layer, None, top=True, durable=durable or disk.leased)
        # The set would keep a writer's lock after the layer is frozen, and forks could not open it.
        node["file"] |= {"filename": f"/dev/fdset/{fdset['fdset-id']}", "locking": "off"}
        await monitor.execute("blockdev-add", node)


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
    for fdset in await monitor.execute("query-fdsets"):
        if any(fd.get("opaque") in nodes[keep:-1] for fd in fdset["fds"]):
            await monitor.execute("remove-fd", {"fdset-id": fdset["fdset-id"]})


async def announce_size(monitor: Monitor, disk: Disk) -> None:
    """Grow a disk to its recorded size if need be, and tell the guest that size."""
    node = command.node_name(disk.slot, disk.layers[-1])
    await monitor.execute("block_resize", {"node-name": node, "size": disk.size})


async def open_chains(monitor: Monitor) -> dict[str, int]:
    """Return the top node of each disk that is in use, with the length of its chain."""
    inserted = (device.get("inserted") for device in await monitor.execute("query-block"))
    return {each["node-name"]: each["backing_file_depth"] + 1 for each in inserted if each}


async def end_migration(monitor: Monitor) -> None:
    """Cancel a save or a move, if there is one, and wait until the guest can run again."""
    await monitor.execute("migrate_cancel")
    over = (None, "none", "completed", "failed", "cancelled")
    while (await monitor.execute("query-migrate")).get("status") not in over:
        await trio.sleep(0.005)
    # That status changes a moment before the guest's, and in between QEMU refuses `cont`.
    while (await monitor.execute("query-status"))["status"] == "finish-migrate":
        await trio.sleep(0.005)

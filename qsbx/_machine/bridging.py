"""Putting a guest that has a network card on its bridge."""

import contextlib
import hashlib
import os
from collections.abc import AsyncIterator

from .._model.errors import InvalidOption
from .._model.network import Network
from .._model.records import Hardware, Manifest
from .._net.host_network import HostNetwork
from .._qemu import command, tap
from .._store.home import blocking
from .vm import Vm

_ANNOUNCEMENTS = {"initial": 20, "max": 550, "rounds": 5, "step": 100}


def require_card(network: Network, hardware: Hardware) -> None:
    if network.bridge is not None and command.CARD not in hardware.devices:
        raise InvalidOption("a bridge needs a network card, which that guest was made without")


def require_bridge(network: Network, host_network: HostNetwork) -> None:
    if network.bridge is not None:
        host_network.require_permitted(network.bridge.name)
        tap.require_bridge(network.bridge.name)


@contextlib.asynccontextmanager
async def open_tap(network: Network, host_network: HostNetwork) -> AsyncIterator[int | None]:
    """Yield the descriptor to launch QEMU with, if the sandbox is on a bridge."""
    if network.bridge is None:
        yield None
        return
    require_bridge(network, host_network)
    fd = await blocking(tap.open_tap, network.bridge.name)
    try:
        yield fd
    finally:
        os.close(fd)


async def unplug(vm: Vm, manifest: Manifest) -> None:
    """Keep a guest off the bridge until `plug`: a clone wakes with its original's addresses."""
    if manifest.network.bridge is not None:
        await vm.monitor.execute("set_link", {"name": command.NETDEV, "up": False})


async def plug(vm: Vm, manifest: Manifest) -> None:
    """Give a running guest's card its settings, and tell the switches where it is."""
    if command.CARD not in manifest.hardware.devices:
        return
    bridge = manifest.network.bridge
    mac = b"\x02" + hashlib.sha256(manifest.id.encode()).digest()[:5]
    settings = {
        "mac": mac.hex(":") if bridge else "",
        "address": (bridge and bridge.address) or "",
        "gateway": (bridge and bridge.gateway) or "",
        "nameservers": " ".join(bridge.nameservers if bridge else ()),
    }
    await vm.ask("plug", {"hostname": manifest.name, **settings})
    if bridge is not None:
        await vm.monitor.execute("set_link", {"name": command.NETDEV, "up": True})
        try:
            await vm.ask("announce", {})
        except InvalidOption:  # The first release's agent cannot, so QEMU asks the kernel to.
            await vm.monitor.execute("announce-self", _ANNOUNCEMENTS)
        await vm.ask("wait_for_lease", {})

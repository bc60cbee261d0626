"""QEMU's command line, as a pure function of a record.

QEMU runs just inside its folder, and is given descriptors and the names of files there. So no path
or other text from a user ever becomes part of an option.
"""

import json
from collections.abc import Mapping
from typing import Any

import attrs

from .._model.errors import BootError
from .._model.options import MAX_VOLUMES
from .._model.records import Hardware
from .architectures import ARCHITECTURES, Architecture

PROCESS_NAME = "qsbx-vm"
CHANNEL, BULK = "agent", "bulk"
# No file has this path. The seccomp filter answers QEMU's `open` of it with its standard input.
_BASE = "/dev/null/base"

_PCI = "disable-legacy=on"
# A guest waits out a full disk on the host. What QEMU does at an error is no part of a saved guest.
_BLOCK = f"virtio-blk-pci,{_PCI},num-queues=1,rerror=stop,werror=stop"

# Saved guests depend on these to the letter. To change one, add another under a new name.
DEVICES = {
    "serial-2": [
        f"virtio-serial-pci,{_PCI},addr=2,max_ports=3",
        f"virtserialport,chardev={CHANNEL},name=qsbx.agent",
        f"virtserialport,chardev={BULK},name=qsbx.bulk",
    ],
    "runtime-1": [f"{_BLOCK},addr=3,drive=runtime"],
    **{
        f"disk{slot}-1": [f"{_BLOCK},addr={4 + slot},drive=empty{slot},id=disk{slot}"]
        for slot in range(MAX_VOLUMES + 1)
    },
    "balloon-1": [f"virtio-balloon-pci,{_PCI},addr=10,free-page-reporting=on"],
}
DEFAULT_DEVICES = tuple(DEVICES)
DEVICES["serial-1"] = [
    f"virtio-serial-pci,{_PCI},addr=2,max_ports=2",
    f"virtserialport,chardev={CHANNEL},name=qsbx.agent",
]
SUCCESSORS = {"serial-1": "serial-2"}  # What a guest gets at its next boot, for today's agent.
CARD, NETDEV = "net-1", "lan"
DEVICES[CARD] = [f"virtio-net-pci,{_PCI},addr=11,romfile={{netdev}}"]


def kernel_options(arch: Architecture, accel: str, qemu: tuple[int, int]) -> str:
    return " ".join(
        [
            *(f"console={arch.console}", "quiet", "panic=-1"),
            # One tenant has the guest, so these only cost time. Their absence exposes no host.
            *("mitigations=off", "init_on_alloc=0", "audit=0", "lsm=landlock,yama"),
            # Keeps the changed pages few, and so sleep, fork and checkpoint quick.
            "transparent_hugepage=madvise",
            "page_reporting.page_reporting_order=5",
            # Makes moving a process between cgroups take microseconds.
            "cgroup_favordynmods=true",
            # Timing checks fail at random on a busy or emulated host.
            *("no_timer_check", "nowatchdog", "rcupdate.rcu_cpu_stall_suppress=1"),
            *(["tsc=reliable"] if accel == "tcg" else []),
            # Before 8.0, an emulated cmpxchg16b can fill the flags with an operand, and the kernel
            # dies if it is interrupted just then. Its allocator uses that at every call.
            *(
                ["clearcpuid=cx16"]
                if (arch.name, accel) == ("x86_64", "tcg") and qemu[0] < 8
                else []
            ),
            # An older emulator translates a program again for each address that it is loaded at.
            *(["norandmaps"] if accel == "tcg" and qemu < (10, 0) else []),
        ]
    )


def accelerator(accel: str, qemu: tuple[int, int]) -> str:
    if accel == "kvm":
        return accel
    # With a thread each, an older emulator's CPU can go on running code that another has changed.
    # A kernel patches itself through a breakpoint, and dies if it meets one that is gone.
    return "tcg,tb-size=256" + ",thread=single" * (qemu < (8, 1))


def cpu(arch: Architecture, model: str, *, nested: bool = False) -> str:
    own = {"host": "host", **arch.emulated_cpus}
    base = own.get(model, model + arch.named_cpu_options)
    if not nested:
        return base + arch.without_nesting
    return base + (arch.emulated_nesting or "") if model in arch.emulated_cpus else base


def node_name(slot: int, layer: str) -> str:
    return f"d{slot}-{layer[-16:]}"


def layer_node(
    slot: int, layer: str, backing: str | None, file: int | str, *, top: bool, durable: bool = False
) -> dict[str, Any]:
    """Describe one layer to QEMU, which has it as a set of descriptors or by a path.

    Unless `durable`, a guest's flush does not wait for the host.
    """
    node: dict[str, Any] = {
        "node-name": node_name(slot, layer),
        "driver": "raw" if layer.startswith("raw-") else "qcow2",
        **({"discard": "unmap"} if top else {"read-only": True}),
        "cache": {"no-flush": not durable},
        "file": {
            "driver": "file",
            "filename": f"/dev/fdset/{file}" if isinstance(file, int) else file,
            # By default, loading a saved guest would empty the host's cache of every layer.
            "drop-cache": False,
            # A set would keep a writer's lock once the layer is frozen, and shut out the forks.
            "locking": "off",
        },
    }
    if node["driver"] == "qcow2":
        node["backing"] = backing and node_name(slot, backing)
    return node


@attrs.frozen(kw_only=True)
class Descriptors:
    """What QEMU inherits. `layers` has the first layers of some disks, by slot and name."""

    qmp: int
    channel: int
    bulk: int
    console: int
    layers: Mapping[int, Mapping[str, int]] = attrs.Factory(dict)
    tap: int | None = None


def arguments(
    hardware: Hardware, fds: Descriptors, *, qemu: tuple[int, int], incoming: bool
) -> list[str]:
    """Return the arguments for a QEMU that waits, stopped and with empty drives, for QMP."""
    arch = ARCHITECTURES[hardware.arch]
    machine = f"{hardware.machine_type},{arch.machine_options[hardware.accel]}"
    netdev = "" if fds.tap is None else f",netdev={NETDEV}"
    # Merging equal pages would let one guest detect another's.
    ram = f"id=ram,size={hardware.memory},mem-path={_BASE},share=off,merge=off,dump=off"
    options: list[tuple[str, ...]] = [
        ("-name", PROCESS_NAME),
        ("-nodefaults",),
        ("-no-user-config",),
        ("-no-reboot",),
        ("-S",),
        ("-display", "none"),
        # By default QEMU asks a loaded guest to announce its network card, and Linux 6.12
        # deadlocks if the card is taken down just then. The agent announces it instead.
        ("-global", "migration.announce-rounds=0"),
        ("-sandbox", "on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny"),
        ("-machine", f"{machine},memory-backend=ram"),
        ("-accel", accelerator(hardware.accel, qemu)),
        ("-cpu", cpu(arch, hardware.cpu_model, nested=hardware.nested)),
        ("-smp", str(hardware.cpus)),
        ("-m", f"{hardware.memory}B"),
        ("-object", f"memory-backend-file,{ram}"),
        # Or SeaBIOS starts every disk, with queues where the initrd is then loaded, and QEMU may
        # write to a queue.
        ("-boot", "strict=on"),
        ("-kernel", f"../{hardware.kernel}"),
        ("-initrd", f"../{hardware.initrd}"),
        ("-append", hardware.cmdline),
        ("-add-fd", f"fd={fds.console},set={fds.console}"),
        ("-chardev", f"file,id=console,path=/dev/fdset/{fds.console},append=on"),
        ("-serial", "chardev:console"),
        ("-chardev", f"socket,id=qmp,fd={fds.qmp},server=on,wait=off"),
        ("-mon", "chardev=qmp,mode=control"),
        ("-chardev", f"socket,id={CHANNEL},fd={fds.channel},server=on,wait=off"),
        ("-chardev", f"socket,id={BULK},fd={fds.bulk},server=on,wait=off"),
        *_block_options(hardware, fds),
        *([("-netdev", f"tap,id={NETDEV},fd={fds.tap}")] if netdev else []),
        *(("-device", device.format(netdev=netdev)) for device in devices_of(hardware)),
        *([("-incoming", "defer")] if incoming else []),
    ]
    return [word for option in options for word in option]


def devices_of(hardware: Hardware) -> list[str]:
    if unknown := [name for name in hardware.devices if name not in DEVICES]:
        raise BootError(f"this qsbx does not know the device {unknown[0]}", hint="upgrade qsbx")
    return [device for name in hardware.devices for device in DEVICES[name]]


def _block_options(hardware: Hardware, fds: Descriptors) -> list[tuple[str, str]]:
    runtime = layer_node(0, hardware.runtime, None, f"../{hardware.runtime}", top=False)
    nodes, sets = [{**runtime, "node-name": "runtime"}], []
    for slot in range(MAX_VOLUMES + 1):
        nodes.append({"node-name": f"empty{slot}", "driver": "null-co", "size": 0})
        backing = None
        for layer, fd in fds.layers.get(slot, {}).items():
            sets.append(("-add-fd", f"fd={fd},set={fd},opaque={node_name(slot, layer)}"))
            nodes.append(layer_node(slot, layer, backing, fd, top=False))
            backing = layer
    return [*sets, *(("-blockdev", json.dumps(node)) for node in nodes)]

"""Fitting a guest's recorded hardware to this host."""

import attrs

from .._images import initrd
from .._model.errors import BootError, InvalidOption
from .._model.records import EMULATED_CPU, UNNAMED_CPUS, Hardware, Manifest
from .._qemu import architectures, command, probe
from .._store.folders import Folder


async def for_boot(
    *,
    accel: str,
    cpus: int,
    memory: int,
    files: list[str],
    cpu_model: str | None = None,
    nested: bool = False,
    card: bool = False,
) -> Hardware:
    """Return today's hardware for a new guest. `files` are its kernel, initrd and runtime."""
    arch, binary = architectures.native(), await probe.find()
    accel = probe.choose_accel(accel)
    if cpu_model in UNNAMED_CPUS:
        raise InvalidOption(f"cpu_model={cpu_model!r} is not a named model", hint="leave it out")
    if cpu_model is not None and (problem := await probe.cpu_problem(cpu_model, accel)):
        raise InvalidOption(problem, hint=f"`qemu-system-{arch.name} -cpu help` lists the models")
    if nested and (obstacle := probe.nesting_problem(accel)):
        raise BootError(f"nesting was asked for, but {obstacle[0]}", hint=obstacle[1])
    kernel, initrd, runtime = files
    return Hardware(
        arch=arch.name,
        machine_type=binary.machine_type,
        accel=accel,
        cpu_model=cpu_model or ("host" if accel == "kvm" else EMULATED_CPU),
        host_cpu=probe.host_cpu() if accel == "kvm" and cpu_model is None else None,
        nested=nested,
        cpus=cpus,
        memory=memory,
        devices=(*command.DEFAULT_DEVICES, *[command.CARD] * card),
        cmdline=command.kernel_options(arch, accel, binary.release),
        kernel=kernel,
        initrd=initrd,
        runtime=runtime,
    )


async def for_reboot(old: Hardware, accel: str) -> Hardware:
    """Return hardware on which an existing disk can boot here, with the same kinds of device."""
    require_native(old.arch)
    new = await for_boot(
        accel=accel,
        cpus=old.cpus,
        memory=old.memory,
        files=old.files(),
        cpu_model=old.named_cpu,
        nested=old.nested,
    )
    return attrs.evolve(new, devices=tuple(command.SUCCESSORS.get(d, d) for d in old.devices))


def with_current_agent(hardware: Hardware, folder: Folder) -> Hardware:
    """Return hardware that boots this release's agent. Its files are in `folder`. This blocks."""
    return attrs.evolve(hardware, initrd=initrd.with_agent(folder.path, hardware.initrd))


def as_resumed(hardware: Hardware) -> Hardware:
    """Return the hardware of a guest that runs here now, and so may use all that this CPU has."""
    return attrs.evolve(hardware, host_cpu=hardware.host_cpu and probe.host_cpu())


def require_native(arch: str) -> None:
    if arch != (native := architectures.native().name):
        raise BootError(f"the guest is for {arch}, and this host is {native}")


async def require_runnable(manifest: Manifest) -> None:
    """Raise BootError unless a sandbox from another host could run here as it is."""
    require_native(manifest.hardware.arch)
    command.devices_of(manifest.hardware)
    if not manifest.state.has_memory:
        await for_reboot(manifest.hardware, manifest.accel)
    elif problem := await why_not_resumable(manifest.hardware):
        raise BootError(f"it cannot run on the destination: {problem}")


async def why_not_resumable(hardware: Hardware) -> str | None:
    """Return why memory that was saved on `hardware` cannot run here, or None if it can."""
    require_native(hardware.arch)
    binary = await probe.find()
    if hardware.machine_type not in binary.machine_types:
        return f"QEMU {binary.version} lacks its machine type, {hardware.machine_type}"
    if hardware.accel == "kvm" and (problem := probe.kvm_problem()):
        return f"it was saved under KVM, and {problem[0]}"
    if hardware.host_cpu is not None and (difference := probe.cpu_difference(hardware.host_cpu)):
        return difference
    if hardware.nested and (problem := probe.nesting_problem(hardware.accel)):
        return f"it was saved with nesting, and {problem[0]}"
    if hardware.named_cpu is not None:
        return await probe.cpu_problem(hardware.named_cpu, hardware.accel)
    return None

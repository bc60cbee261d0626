"""Taking over a sandbox whose owner has died."""

import attrs

from .._model.errors import BootError
from .._model.states import State
from .._qemu import command, control, launcher, live_copy
from .._store.home import blocking
from . import power
from .machine import Transition
from .vm import Vm

UNSAVED = "its VM ended unsaved while it had no owner, as in a power loss, so its memory is lost"


async def adopt(t: Transition) -> None:
    """Take over whatever a dead owner left: a running QEMU, a stray one, or none."""
    machine = t.machine
    if launcher.is_running(machine.folder.path):
        plan = await machine.context.confiner.plan()
        if (process := await launcher.find(machine.folder.path)) is not None:
            vm = t.set_vm(Vm(machine.context, plan, process, machine.manifest.hardware))
            vm.assign(machine.channel)
    if not machine.state.has_process:
        await t.drop_vm()
    elif machine.vm is None:
        await power.fail(t, UNSAVED)
    else:
        t.take_reservation(machine.context.capacity.count_in(machine.manifest.hardware.memory))
        machine.vm.process.set_deadline(power.watchdog_deadline(machine.manifest))
        await _reconcile(t)
    if machine.manifest.leaving is not None:
        await power.hold(t)
    await blocking(machine.folder.prune, machine.manifest)


async def _reconcile(t: Transition) -> None:
    """Undo or finish what the dead owner was doing in QEMU."""
    machine, vm = t.machine, t.vm
    try:
        async with vm.step("take over the VM"):
            await vm.connect()
            await vm.throttle(disk.slot for disk in machine.manifest.disks[1:])
            # Only a guest that QEMU has sent whole can have been handed over.
            if machine.manifest.leaving is not None and await live_copy.has_sent(vm.monitor):
                return
            await live_copy.undo(vm.monitor)
            chains = await control.open_chains(vm.monitor)
            merging = await vm.monitor.execute("query-block-jobs")
    except BootError as error:
        await power.fail(t, error.message)
        return
    # The manifest names a new, empty layer just before QEMU starts to use it.
    disks = tuple(
        disk
        if command.node_name(disk.slot, disk.layers[-1]) in chains
        else attrs.evolve(disk, layers=disk.layers[:-1])
        for disk in machine.manifest.disks
    )
    await t.commit(state=State.RUNNING, disks=disks, leaving=None)
    await power.thaw(t)
    lengths = [chains.get(command.node_name(disk.slot, disk.layers[-1])) for disk in disks]
    is_usual = vm.is_as_planned and not vm.writes_its_base
    if merging or lengths != [len(disk.layers) for disk in disks] or not is_usual:
        await power.save(t)  # The next wake starts a QEMU as this host and the record say.

"""Stopping guests while the host is short of disk or memory, and resuming them afterwards."""

import functools
from collections.abc import Sequence

from .._machine import capacity, lifecycle
from .._machine.machine import Machine
from .._model.states import State
from .._model.units import MiB
from .._qemu import probe
from .._store.home import Home

WORTH_SLEEPING = 128 * MiB  # A guest whose QEMU owns less is left to run.


def relieve_disk(home: Home, machines: Sequence[Machine]) -> None:
    """Pause every guest below the floor."""
    machines = [each for each in machines if each.state.has_process and each.is_settled]
    free = home.free_space() if machines else 0
    for machine in machines:
        if machine.state is State.RUNNING and free < capacity.DISK_FLOOR:
            lifecycle.pause_for_disk(machine)
        elif machine.manifest.reason == lifecycle.DISK_FULL and free > 2 * capacity.DISK_FLOOR:
            machine.spawn(functools.partial(lifecycle.wake, machine))


def relieve_memory(machines: Sequence[Machine]) -> None:
    """Put the largest guest to sleep below the floor, or wake one that there is room for again."""
    awake = [each for each in machines if each.state.has_process]
    waiting = [each for each in machines if each.manifest.reason == lifecycle.LOW_MEMORY]
    if not (awake or waiting):
        return
    if (spare := capacity.spare_memory()) < 0:
        # One at a time: while the largest is still going to sleep, the others run on.
        largest = max(awake, key=_owned, default=None)
        if largest is not None and largest.is_settled and _owned(largest) >= WORTH_SLEEPING:
            largest.spawn(functools.partial(lifecycle.sleep, largest, lifecycle.LOW_MEMORY))
    elif waiting and not any(each.activity.is_waking for each in waiting):
        smallest = min(waiting, key=lambda each: each.manifest.hardware.memory)
        if spare >= smallest.manifest.hardware.memory:
            smallest.spawn(functools.partial(lifecycle.wake, smallest))


def _owned(machine: Machine) -> int:
    pid = machine.vm and machine.vm.process.pid
    return probe.owned_memory(pid) if pid else 0

"""Watching a running guest: whether it is idle, and whether it still answers."""

import contextlib
import math
from collections.abc import Awaitable, Callable

import trio

from .._model.errors import Error, OutcomeUnknown
from .._model.guest import Status
from .._model.states import State
from .machine import Machine
from .vm import Vm

SILENCE_SECONDS = 30.0  # After this long without a word from the agent, waiting calls fail.
BUSY_SHARE = 0.15  # Of one core, averaged between two looks at the guest.
_LONGEST_TICK, _SHORTEST_TICK = 5.0, 0.25

Rest = Callable[[State, Callable[[], bool]], Awaitable[None]]


async def watch(machine: Machine, vm: Vm, rest: Rest) -> None:
    """Call `rest(state, still_due)` whenever the guest has been unused for long enough."""
    previous: tuple[float, Status] | None = None
    while True:
        limits = _limits(machine)
        tick = min(_LONGEST_TICK, max(_SHORTEST_TICK, min(limits.values()) / 4))
        machine.settings_changed = trio.Event()
        with trio.move_on_after(tick):
            await machine.settings_changed.wait()
        if machine.state is State.RUNNING and machine.settled:
            status = await _ask(machine, vm)
            now = trio.current_time()
            if status is not None and _in_use(previous, now, status):
                machine.last_use = now
            measured, previous = previous is not None, None if status is None else (now, status)
            if not measured:
                continue
        for state in (State.ASLEEP, State.PAUSED):

            def due(state: State = state) -> bool:
                unused = trio.current_time() - machine.last_use
                return machine.vm is vm and not machine.users and unused >= _limits(machine)[state]

            if machine.state is not state and due():
                previous = None
                try:
                    await rest(state, due)
                except Error:
                    machine.last_use = trio.current_time()  # It goes on, and is tried again later.
                break


def _limits(machine: Machine) -> dict[State, float]:
    manifest = machine.manifest
    return {State.ASLEEP: manifest.idle or math.inf, State.PAUSED: manifest.pause_after or math.inf}


def _in_use(previous: tuple[float, Status] | None, now: float, status: Status) -> bool:
    if previous is None:
        return status.keep_awake
    used = status.cpu_seconds - previous[1].cpu_seconds
    return status.keep_awake or used > BUSY_SHARE * max(now - previous[0], _SHORTEST_TICK)


async def _ask(machine: Machine, vm: Vm) -> Status | None:
    asked = trio.current_time()
    with trio.move_on_after(SILENCE_SECONDS), contextlib.suppress(Error, OSError):
        return await machine.channel.call("status", {}, Status, own=True)
    silent = trio.current_time() - max(asked, machine.channel.last_heard) >= SILENCE_SECONDS
    if silent and machine.state is State.RUNNING and machine.settled:
        machine.channel.fail_all(
            OutcomeUnknown(
                f"the sandbox has not answered for {SILENCE_SECONDS:g} s",
                hint="it may yet recover; `reboot` or `destroy` ends it",
                **vm.evidence(),
            )
        )
    return None

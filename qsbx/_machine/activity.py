"""Watching a running guest: whether it is idle, and whether it still answers."""

import contextlib
import math
from collections.abc import Awaitable, Callable

import trio

from .._model.errors import Error, OutcomeUnknown
from .._model.guest import Status, Work
from .._model.states import State
from . import configuring
from .machine import Machine
from .vm import Vm

SILENCE_SECONDS = 30.0  # After this long without a word from the agent, waiting calls fail.
BUSY_SHARE = 0.15  # Of one core, averaged between two looks at the guest.
MAX_REASONS, _MAX_REASON = 8, 200
_LONGEST_TICK, _SHORTEST_TICK = 5.0, 0.25
_WORK_UNKNOWN = ("the guest has not said what its processes wait for",)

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
        if machine.state is State.RUNNING:
            if not machine.settled:
                continue
            status = await _ask(machine, vm)
            now = trio.current_time()
            machine.awake_for = () if status is None else _uses(previous, now, status)
            if machine.awake_for:
                machine.last_use = now
            measured, previous = previous is not None, None if status is None else (now, status)
            if not measured or status is None:
                continue
        for state in (State.ASLEEP, State.PAUSED):

            def due(state: State = state) -> bool:
                unused = trio.current_time() - machine.last_use
                return machine.vm is vm and not machine.users and unused >= _limits(machine)[state]

            if machine.state is not state and due():
                if machine.state is State.RUNNING and await work(machine, SILENCE_SECONDS):
                    machine.last_use = trio.current_time()
                    break
                previous = None
                try:
                    await rest(state, due)
                except Error:
                    machine.last_use = trio.current_time()  # It goes on, and is tried again later.
                break


async def work(machine: Machine, seconds: float) -> tuple[str, ...]:
    """Ask a running guest what a sleep would hold up, though it uses no CPU now."""
    if machine.channel.agent.version < 2:
        return ()
    with trio.move_on_after(seconds), contextlib.suppress(Error, OSError):
        found = await machine.channel.call("work", {}, Work, own=True)
        return tuple(reason[:_MAX_REASON] for reason in found.reasons[:MAX_REASONS])
    return _WORK_UNKNOWN


async def kept_awake_by(machine: Machine, seconds: float) -> tuple[str, ...]:
    """Say what keeps a running guest from being idle. It is asked at most once in a tick."""
    if machine.work is None or trio.current_time() - machine.work[0] > _LONGEST_TICK:
        machine.work = trio.current_time(), await work(machine, seconds)
    calls = "a call is waiting for it" if machine.users == 1 else "calls are waiting for it"
    return (*[calls] * bool(machine.users), *machine.awake_for, *machine.work[1])


def _limits(machine: Machine) -> dict[State, float]:
    manifest = machine.manifest
    return {State.ASLEEP: manifest.idle or math.inf, State.PAUSED: manifest.pause_after or math.inf}


def _uses(previous: tuple[float, Status] | None, now: float, status: Status) -> tuple[str, ...]:
    then, before = previous or (now, status)
    used = status.cpu_seconds - before.cpu_seconds
    found = {
        "a process was spawned with keep_awake": status.keep_awake,
        "it is using CPU": used > BUSY_SHARE * max(now - then, _SHORTEST_TICK),
        "a command is printing": status.output != before.output,
    }
    return tuple(use for use, holds in found.items() if holds)


async def _ask(machine: Machine, vm: Vm) -> Status | None:
    asked, status = trio.current_time(), None
    with trio.move_on_after(SILENCE_SECONDS), contextlib.suppress(Error, OSError):
        status = await machine.channel.call("status", {}, Status, own=True)
    if machine.state is not State.RUNNING or not machine.settled:
        return status
    silent = trio.current_time() - max(asked, machine.channel.last_heard) >= SILENCE_SECONDS
    if silent != machine.is_silent and (silent or status is not None):
        await _tell_of_silence(machine, vm, silent)
    if silent:
        machine.channel.fail_all(
            OutcomeUnknown(
                f"the sandbox has not answered for {SILENCE_SECONDS:g} s",
                hint="it may yet recover; `reboot` or `destroy` ends it",
                **vm.evidence(),
            )
        )
    return status


async def _tell_of_silence(machine: Machine, vm: Vm, silent: bool) -> None:
    async def tell() -> None:
        if machine.vm is vm and machine.state is State.RUNNING:
            await (machine.report(silent=True) if silent else configuring.catch_up(machine))
            machine.last_use = trio.current_time()

    with contextlib.suppress(Error):
        await machine.transition(tell)

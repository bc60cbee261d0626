"""The tasks that a sandbox has for as long as it has one VM.

They pause an idle guest or put it to sleep, notice one that stops answering, serve its network,
and record the VM's end.
"""

import contextlib
import functools
import math

import attrs
import trio

from .. import _tasks
from .._model.errors import Error, OutcomeUnknown
from .._model.guest import Status
from .._model.states import State
from . import configuring, egress, lifecycle, power
from .activity import pending_work
from .machine import Machine, Transition
from .vm import Vm

SILENCE_SECONDS = 30.0  # After this long without a word from the agent, waiting calls fail.


async def supervise(machine: Machine, vm: Vm) -> None:
    async def record_loss(t: Transition) -> None:
        if machine.vm is vm:
            why = vm.ending()
            await power.fail(t, why, State.STOPPED if vm.powered_off else State.FAILED)

    vm.on_disk_full = functools.partial(lifecycle.pause_for_disk, machine)
    try:
        async with _tasks.open_nursery() as nursery:
            nursery.start_soon(watch, machine, vm)
            nursery.start_soon(egress.listen, machine)
            await vm.ended.wait()
            nursery.cancel_scope.cancel()
    except Exception as error:  # Even a qsbx error: unwatched, it would leave callers waiting.
        await machine.abort_for(error)
    await vm.ended.wait()
    if machine.vm is vm:
        with contextlib.suppress(Error):
            await machine.transition(record_loss)


async def watch(machine: Machine, vm: Vm) -> None:
    """Pause the guest or put it to sleep, whenever it has been unused for long enough."""
    use = machine.activity

    def limit(state: State) -> float:
        manifest = machine.manifest
        return (manifest.idle if state is State.ASLEEP else manifest.pause_after) or math.inf

    def is_due(state: State) -> bool:
        is_unused = use.unused_seconds >= limit(state)
        return is_unused and machine.vm is vm and machine.state is not state

    use.observe(None)
    while True:
        await use.wait_for_next_check(min(limit(State.ASLEEP), limit(State.PAUSED)))
        runs = machine.state is State.RUNNING
        if runs and not (machine.is_settled and use.observe(await _ask(machine, vm))):
            continue
        if (state := next(filter(is_due, (State.ASLEEP, State.PAUSED)), None)) is None:
            continue
        if machine.state is State.RUNNING and await pending_work(machine.channel, SILENCE_SECONDS):
            use.touch()
            continue
        use.observe(None)
        rest = lifecycle.pause if state is State.PAUSED else lifecycle.sleep
        try:
            await rest(machine, "idle", functools.partial(is_due, state))
        except Error:
            use.touch()  # It goes on, and is tried again later.


async def _ask(machine: Machine, vm: Vm) -> Status | None:
    asked, status = trio.current_time(), None
    with trio.move_on_after(SILENCE_SECONDS), contextlib.suppress(Error, OSError):
        status = await machine.channel.call("status", {}, Status, own=True)
    if machine.state is not State.RUNNING or not machine.is_settled:
        return status
    silent = trio.current_time() - max(asked, machine.channel.last_heard) >= SILENCE_SECONDS

    async def tell(t: Transition) -> None:
        if machine.vm is vm and machine.state is State.RUNNING:
            if silent:
                await t.report(attrs.evolve(machine.health, is_silent=True))
            else:
                await configuring.catch_up(t)
            machine.activity.touch()

    if silent != machine.health.is_silent and (silent or status is not None):
        with contextlib.suppress(Error):
            await machine.transition(tell)
    if silent:
        machine.channel.fail_all(
            OutcomeUnknown(
                f"the sandbox has not answered for {SILENCE_SECONDS:g} s",
                hint="it may yet recover; `reboot` or `destroy` ends it",
                **vm.evidence(),
            )
        )
    return status

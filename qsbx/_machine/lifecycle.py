"""What callers ask of a sandbox: changes of state, and calls to its guest, which wake it."""

import contextlib
from collections.abc import AsyncIterator, Callable
from typing import Any, cast

import attrs
import trio

from .._model.errors import InvalidOption, OutcomeUnknown, StaleHandle
from .._model.guest import Abandon, FileRequest, Forget, GuestRequest, Polled, Run, Spawn, Spawned
from .._model.options import Options
from .._model.records import Disk
from .._model.states import State
from .._model.traffic import Disconnect
from .._model.transport import Done, R, Use
from .._model.units import format_size
from .._net import settings as network_settings
from . import configuring, power
from .machine import Machine, Transition
from .vm import MemoryUnusable

DISK_FULL = "the host's disk is full"
LOW_MEMORY = "the host is short of memory"


def _is_asleep(machine: Machine) -> Callable[[], bool]:
    return lambda: machine.state is State.ASLEEP


async def wake(machine: Machine) -> None:
    """Make the guest run. Of many callers, the first does it and the rest find it done.

    A sleep that is under way, or ahead in the queue, is given up.
    """
    machine.activity.touch()
    if not machine.is_answering:
        with machine.activity.waking(), machine.unless_let_through():
            await machine.transition(power.resume, launches=_is_asleep(machine))


@contextlib.asynccontextmanager
async def in_use(machine: Machine) -> AsyncIterator[None]:
    """Wake the guest, and keep it from idling during the block."""
    with machine.activity.in_call():
        await wake(machine)
        # The next transition may have run before this task did. If one is only under way, it
        # will see that this call is waiting.
        while machine.state is not State.RUNNING or machine.is_ending:
            await wake(machine)
        yield


async def call(machine: Machine, request: GuestRequest[Any]) -> Any:
    """Like `send`, for a caller. The end of a command that it starts goes in the audit log."""
    if not isinstance(request, Run | Spawn):
        return await send(machine, request)
    id, command = request.spec.id, str(request.spec)[:200]
    try:
        reply: Polled | Spawned = await send(machine, cast(GuestRequest[Any], request))
    except trio.Cancelled:
        machine.clients.follow_command(id, command)
        raise
    machine.clients.follow_command(id, command, reply.exit)
    return reply


async def send(machine: Machine, request: GuestRequest[R]) -> R:
    """Pass a request to the agent. It stays pending through any sleep, pause or checkpoint."""
    args = request.arguments()
    if request.use is Use.POSTED:
        if isinstance(request, Disconnect):
            machine.clients.forget_relayed(request.id)
        elif isinstance(request, Forget | Abandon):
            machine.timeouts.forget(request.id)
        if machine.state.has_memory and request.epoch in (None, machine.manifest.epoch):
            machine.channel.post(request.op, args)
        return Done()  # type: ignore[return-value]
    _require_epoch(machine, request)
    async with contextlib.AsyncExitStack() as stack:
        still_waiting = request.resumed and request.use is Use.PASSIVE
        if not (still_waiting and machine.state.has_memory and not machine.is_ending):
            await stack.enter_async_context(in_use(machine))
        _require_epoch(machine, request)
        if request.use is Use.PASSIVE:
            await stack.aclose()
        try:
            return await machine.timeouts.call(request, args, machine.manifest.epoch)  # type: ignore[no-any-return]
        except OSError as error:
            if isinstance(request, FileRequest):
                raise
            raise InvalidOption(f"the guest could not {request.op}: {error}") from None


def _require_epoch(machine: Machine, request: GuestRequest[Any]) -> None:
    if request.epoch not in (None, machine.manifest.epoch):
        raise StaleHandle(
            f"this handle dates from before {machine.manifest.name} was restored or stopped",
            hint="make a new one; `processes` lists what is running now",
        )


def wake_for_waiting_calls(machine: Machine) -> None:
    if machine.activity.has_calls and not machine.is_ending:

        async def wake_if_still_needed() -> None:
            if machine.activity.has_calls:
                await wake(machine)

        machine.spawn(wake_if_still_needed)


async def pause(machine: Machine, reason: str = "", due: Callable[[], bool] = lambda: True) -> None:
    async def work(t: Transition) -> None:
        if not machine.state.has_memory:
            raise power.not_running(machine.manifest)
        if machine.state is State.RUNNING and due():
            await power.pause(t, reason)
            if reason != DISK_FULL:
                wake_for_waiting_calls(machine)

    await machine.transition(work, needs_files=False)


def pause_for_disk(machine: Machine) -> None:
    """Pause a guest because the host's disk is full, and tell the calls that wait for it."""

    async def work() -> None:
        await pause(machine, DISK_FULL)
        message = f"the sandbox was paused during the call: {DISK_FULL}"
        machine.channel.fail_all(OutcomeUnknown(message, hint="it resumes once there is room"))

    machine.spawn(work)


async def sleep(machine: Machine, reason: str = "", due: Callable[[], bool] = lambda: True) -> None:
    async def work(t: Transition) -> None:
        if not machine.state.has_memory:
            raise power.not_running(machine.manifest)
        if machine.state.has_process and due():
            await power.save(t, reason, gives_way=reason != LOW_MEMORY)
            wake_for_waiting_calls(machine)

    await machine.transition(work, needs_files=False)


async def stop(machine: Machine) -> None:
    async def work(t: Transition) -> None:
        if machine.state is State.ASLEEP:
            await power.resume(t)  # Its memory may hold writes that the disk lacks.
        await power.halt(t)

    await machine.transition(work, launches=_is_asleep(machine))


async def start(machine: Machine) -> None:
    async def work(t: Transition) -> None:
        await (power.resume if machine.state.has_memory else power.boot)(t)

    await machine.transition(work, launches=lambda: True)


async def reboot(machine: Machine) -> None:
    async def work(t: Transition) -> None:
        if machine.state is State.ASLEEP:
            with contextlib.suppress(MemoryUnusable):
                await power.resume(t)
        if machine.state.has_process:
            await power.halt(t)
        await power.boot(t)

    await machine.transition(work, launches=lambda: True)


def grown(disks: tuple[Disk, ...], size: int | None) -> tuple[Disk, ...]:
    """Return `disks` with the root disk at `size`, which cannot be smaller."""
    if size is not None and size < disks[0].size:
        raise InvalidOption(f"a disk of {format_size(disks[0].size)} can grow, but not shrink")
    return (attrs.evolve(disks[0], size=size or disks[0].size), *disks[1:])


async def update(machine: Machine, options: Options) -> None:
    async def work(t: Transition) -> None:
        before = machine.manifest.disks
        disks = grown(before, options.disk)
        network = network_settings.changed(
            machine.manifest.network, options, machine.gate.host_network
        )
        running = machine.vm is not None and machine.state is State.RUNNING
        if running:
            wanted = attrs.evolve(machine.manifest, disks=disks, network=network)
            await configuring.check_update(t, wanted)
        if network != machine.manifest.network or options.secrets:
            machine.clients.reset_relayed()  # The host that carries them knows only the old policy.
        index, old = machine.context.home.sandboxes.labels, t.manifest.labels.items()
        index.add(machine.id, (updated := t.manifest.keeping(options)).labels.items())
        await t.commit(updated, disks=disks, network=network)
        index.remove(machine.id, old - updated.labels.items())
        await machine.gate.change(network, options.secrets)
        machine.activity.note_new_limits()
        if machine.vm is not None:
            machine.vm.process.set_deadline(power.watchdog_deadline(machine.manifest))
        new_trust = options.secrets is not None or options.ca_certs is not None
        if running and (new_trust or disks != before):
            await configuring.catch_up(t)
        if running and disks != before and (why := machine.health.refused.get("disk")):
            raise InvalidOption(why, hint="the disk has grown; its filesystem follows when it can")

    await machine.transition(work, needs_files=False)

"""The transitions that callers ask for, and the use of a guest that wakes it."""

import contextlib
import functools
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

import attrs
import trio

from .. import _tasks
from .._model.errors import Error, InvalidOption, OutcomeUnknown, StaleHandle
from .._model.guest import Abandon, FileRequest, Forget, GuestRequest
from .._model.options import NEVER, Options
from .._model.records import Disk
from .._model.states import State
from .._model.traffic import Disconnect
from .._model.transport import Done, R, Use
from .._model.units import format_size
from .._net import settings as network_settings
from . import activity, capacity, clients, configuring, egress, power, waking
from .machine import Machine
from .vm import Vm

DISK_FULL = "the host's disk is full"

_log = logging.getLogger("qsbx")


async def run_transition(machine: Machine, work: Callable[[], Awaitable[R]], **options: Any) -> R:
    """Run a transition, and have any VM that it launched watched."""

    async def watched() -> R:
        before = machine.vm
        try:
            return await work()
        finally:
            if machine.vm is not None and machine.vm is not before:
                machine.last_use = trio.current_time()
                machine.vm.on_disk_full = lambda: pause_for_disk(machine)
                machine.context.spawn(functools.partial(_supervise, machine, machine.vm))

    return await machine.transition(watched, **options)


async def _supervise(machine: Machine, vm: Vm) -> None:
    try:
        async with _tasks.open_nursery() as nursery:
            nursery.start_soon(activity.watch, machine, vm, functools.partial(_rest, machine))
            nursery.start_soon(egress.listen, machine, in_use)
            await vm.ended.wait()
            nursery.cancel_scope.cancel()
    except Exception as error:  # Unwatched, it would leave its callers waiting for ever.
        _log.exception("cannot watch over the sandbox %s", machine.manifest.name)
        await vm.flush()
        vm.abort(f"qsbx failed in watching over it, with {error!r}")
        await vm.ended.wait()

    async def record_loss() -> None:
        if machine.vm is vm:
            why = vm.ending()
            await power.fail(machine, why, State.STOPPED if vm.powered_off else State.FAILED)

    if machine.vm is vm:
        with contextlib.suppress(Error):
            await machine.transition(record_loss)


def _has_no_process(machine: Machine) -> Callable[[], bool]:
    return lambda: machine.state in (State.ASLEEP, State.CREATING)


async def wake(machine: Machine) -> None:
    """Make the guest run. Of many callers, the first does it and the rest find it done."""
    machine.last_use = trio.current_time()
    if not machine.answering:
        resume = functools.partial(waking.resume, machine)
        await run_transition(machine, resume, needs_room=_has_no_process(machine))


@contextlib.asynccontextmanager
async def in_use(machine: Machine) -> AsyncIterator[None]:
    """Wake the guest, and keep it from idling during the block."""
    async with machine.counted_as_use():
        await wake(machine)
        # The next transition may have run before this task did. If one is only under way, it
        # will see that this call is waiting.
        while machine.state is not State.RUNNING or machine.ending is not None:
            await wake(machine)
        yield


async def call(machine: Machine, request: GuestRequest[R]) -> R:
    """Pass a request to the agent. It stays pending through any sleep, pause or checkpoint."""
    args = request.arguments()
    if request.use is Use.POSTED:
        if isinstance(request, Disconnect):
            machine.relayed.pop(request.id, None)
        elif isinstance(request, Forget | Abandon):
            machine.timeouts.forget(request.id)
        if machine.state.has_memory and request.epoch in (None, machine.manifest.epoch):
            machine.channel.post(request.op, args)
        return Done()  # type: ignore[return-value]
    _require_epoch(machine, request)
    async with contextlib.AsyncExitStack() as stack:
        still_waiting = request.resumed and request.use is Use.PASSIVE
        if not (still_waiting and machine.state.has_memory and machine.ending is None):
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


def _wake_for_waiting_calls(machine: Machine) -> None:
    if machine.users and machine.ending is None:

        async def wake_if_still_needed() -> None:
            if machine.users:
                await wake(machine)

        machine.in_background(wake_if_still_needed)


async def _rest(machine: Machine, state: State, still_due: Callable[[], bool]) -> None:
    await (pause if state is State.PAUSED else sleep)(machine, "idle", still_due)


async def pause(machine: Machine, reason: str = "", due: Callable[[], bool] = lambda: True) -> None:
    async def work() -> None:
        if not machine.state.has_memory:
            raise power.not_running(machine.manifest)
        if machine.state is State.RUNNING and due():
            await power.pause(machine, reason)
            if reason != DISK_FULL:
                _wake_for_waiting_calls(machine)

    await run_transition(machine, work)


def pause_for_disk(machine: Machine) -> None:
    """Pause a guest because the host's disk is full, and tell the calls that wait for it."""

    async def work() -> None:
        await pause(machine, DISK_FULL)
        message = f"the sandbox was paused during the call: {DISK_FULL}"
        machine.channel.fail_all(OutcomeUnknown(message, hint="it resumes once there is room"))

    machine.in_background(work)


async def sleep(machine: Machine, reason: str = "", due: Callable[[], bool] = lambda: True) -> None:
    async def work() -> None:
        if not machine.state.has_memory:
            raise power.not_running(machine.manifest)
        if machine.state.has_process and due():
            capacity.require_reserve(machine.context.home)
            await power.save(machine, reason)
            _wake_for_waiting_calls(machine)

    await run_transition(machine, work)


async def stop(machine: Machine) -> None:
    async def work() -> None:
        if machine.state is State.ASLEEP:
            await waking.resume(machine)  # Its memory may hold writes that the disk lacks.
        await power.halt(machine)

    await run_transition(machine, work, needs_room=_has_no_process(machine))


async def start(machine: Machine) -> None:
    async def work() -> None:
        await (waking.resume if machine.state.has_memory else power.boot)(machine)

    await run_transition(machine, work, needs_room=lambda: True)


async def reboot(machine: Machine) -> None:
    async def work() -> None:
        if machine.state is State.ASLEEP:
            with contextlib.suppress(waking.MemoryUnusable):
                await waking.resume(machine)
        if machine.state.has_process:
            await power.halt(machine)
        await power.boot(machine)

    await run_transition(machine, work, needs_room=lambda: True)


def settings(options: Options) -> dict[str, Any]:
    """Return the manifest fields that the options which can change later stand for."""
    changes: dict[str, Any] = {}
    if options.ttl is not None:
        changes["expires_at"] = None if options.ttl == NEVER else time.time() + options.ttl
    for name in ("idle", "pause_after"):
        if (seconds := getattr(options, name)) is not None:
            changes[name] = None if seconds == NEVER else seconds
    for name in ("labels", "ssh_keys"):
        if (value := getattr(options, name)) is not None:
            changes[name] = value
    return changes


def grown(disks: tuple[Disk, ...], size: int | None) -> tuple[Disk, ...]:
    """Return `disks` with the root disk at `size`, which cannot be smaller."""
    if size is not None and size < disks[0].size:
        raise InvalidOption(f"a disk of {format_size(disks[0].size)} can grow, but not shrink")
    return (attrs.evolve(disks[0], size=size or disks[0].size), *disks[1:])


async def update(machine: Machine, options: Options) -> None:
    async def work() -> None:
        before = machine.manifest.disks
        disks = grown(before, options.disk)
        network = network_settings.changed(
            machine.manifest.network, options, machine.gate.host_network
        )
        running = machine.vm is not None and machine.state is State.RUNNING
        if running:
            wanted = attrs.evolve(machine.manifest, disks=disks, network=network)
            await configuring.try_out(machine, wanted)
        if network != machine.manifest.network or options.secrets:
            clients.cut_relayed(machine)  # The host that carries them knows only the old policy.
        await machine.commit(disks=disks, network=network, **settings(options))
        await machine.gate.change(network, options.secrets)
        machine.last_use = trio.current_time()
        machine.settings_changed.set()
        if machine.vm is not None:
            machine.vm.process.set_deadline(power.watchdog_deadline(machine.manifest))
        new_trust = options.secrets is not None or options.ca_certs is not None
        if running and (new_trust or disks != before):
            await configuring.catch_up(machine)
        if running and disks != before and (why := machine.refused.get("disk")):
            raise InvalidOption(why, hint="the disk has grown; its filesystem follows when it can")

    await run_transition(machine, work)

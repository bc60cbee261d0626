"""The source's side of a move: the handover, and what follows from each way that it can end.

From just before the handover until its outcome is known, the manifest says `leaving`, and the guest
does not run here. Only the destination knows that outcome, so only its answer clears the mark.

Both hosts sync their records if the sandbox is persistent or has writable volumes. Any other ends
with its host, so the source's record is only in memory, and the destination syncs its own just
after the guest runs. If that loses power in between, unheard, the guest goes on at the source.

The downtime is the sum of the phases "send the rest", "check memory" (an emulator before 9.0 can
miss a write), "record", "hand over" and "resume".
"""

import contextlib
import functools
import logging
import time

import trio

from .._machine import power, teardown
from .._machine.machine import Machine, Transition
from .._machine.stopwatch import Stopwatch
from .._model import migration as m
from .._model.errors import Error
from .._model.events import Departed
from .._model.names import check_name, new_id
from .._model.records import Leaving, Route
from .._model.requests import Wake
from .._model.states import State
from .._model.transport import MigratedMeanwhile
from .._qemu import live_copy
from .._remote.remote import Remote, visit
from .._remote.wire import Dialler
from . import next_hosts
from .forwarding import Forwarding
from .registry import Registry
from .sending import Sending

SETTLE_SECONDS = 30.0  # How long a caller waits for an unknown outcome. Asking goes on after that.
_ASK_SECONDS = 10.0
_FIRST_RETRY, _LONGEST_RETRY = 0.1, 5.0

_log = logging.getLogger("qsbx")


class Departures:
    def __init__(self, registry: Registry, forwarding: Forwarding) -> None:
        self._registry = registry
        self._forwarding = forwarding
        # For each unsettled move, the client that the destination expects to carry connections.
        self._relays: dict[str, str] = {}

    async def migrate(self, machine: Machine, request: m.Migrate) -> m.Migration:
        """Cancelling this gives the move up, unless the handover has begun."""
        route = Route(url=request.url, token=request.token, ca_certs=request.ca_certs)
        leaving = Leaving(move=check_name(request.move, "move"), to=route)
        Dialler.of(route)
        scope = trio.CancelScope()
        work = functools.partial(self._move, leaving, request.timeout, scope)
        try:
            return await machine.transition(work)
        finally:
            scope.cancel()

    async def reclaim(self, machine: Machine) -> None:
        """Settle an unclear move. If its destination still does not answer, take it as failed."""
        if (leaving := machine.manifest.leaving) is not None:
            await self._conclude_later(machine, leaving, await _ask(machine, leaving) or False)
        if machine.is_ending:
            raise machine.refusal()

    async def keep_asking(self, machine: Machine) -> None:
        """Settle the move of a sandbox that is `leaving`, however long that takes."""
        delay = _FIRST_RETRY
        while (leaving := machine.manifest.leaving) is not None and not machine.is_ending:
            if (taken := await _ask(machine, leaving)) is not None:
                with contextlib.suppress(Error):
                    await self._conclude_later(machine, leaving, taken)
            await trio.sleep(delay := min(2 * delay, _LONGEST_RETRY))

    async def _move(
        self, leaving: Leaving, timeout: float, scope: trio.CancelScope, t: Transition
    ) -> m.Migration:
        machine, began, manifest, url = t.machine, time.monotonic(), t.manifest, leaving.to.url
        watch = Stopwatch()
        if machine.state is State.PAUSED or (machine.vm and machine.vm.writes_its_base):
            await power.save(t, manifest.reason)
            watch.lap("sleep")
        live = machine.vm is not None
        self._relays[leaving.move] = relay = new_id()
        remote = Remote(Dialler.of(leaving.to), new_id(), reconnect_timeout=0)
        sending = Sending(t, leaving, remote, relay, watch)
        try:
            scope.relative_deadline = timeout
            await sending.run(scope, functools.partial(self._forwarding.announce, machine, leaving))
            if (taken := sending.taken) is None:
                taken = await self._wait_for_outcome(t, leaving)
            await self._conclude(t, leaving, taken)
            if not taken:
                late = time.monotonic() - began >= timeout
                raise sending.failure(
                    f"it was not done in {timeout:g} s" if late else "it was given up"
                )
            watch.lap("hand over")
            if sending.stopped_at is not None:
                with contextlib.suppress(Error):  # The sandbox's next use tells of any failure.
                    await remote.call(Wake(sandbox=manifest.id))
                watch.lap("resume")
                watch.paused = watch.seconds - sending.stopped_at
        finally:
            await remote.aclose(1.0)
        await self._clear_up(t, leaving)
        watch.lap("clear up")
        machine.context.emit(watch.event(manifest.id, "migrate"))
        return m.Migration(
            sandbox=manifest.id,
            name=manifest.name,
            url=url,
            live=live,
            sent=sending.sent,
            duration=time.monotonic() - began,
            downtime=watch.paused,
        )

    async def _wait_for_outcome(self, t: Transition, leaving: Leaving) -> bool:
        machine = t.machine
        with machine.until_end(trio.move_on_after(SETTLE_SECONDS)):
            while not machine.is_ending:
                if (taken := await _ask(machine, leaving)) is not None:
                    return taken
                await trio.sleep(_FIRST_RETRY)
        await power.hold(t)
        machine.context.spawn(functools.partial(self.keep_asking, machine))
        raise machine.refusal()

    async def _conclude_later(self, machine: Machine, leaving: Leaving, taken: bool) -> None:
        async def work(t: Transition) -> None:
            if machine.manifest.leaving == leaving and not machine.is_ending:
                await self._conclude(t, leaving, taken)
                if taken:
                    await self._clear_up(t, leaving)

        await machine.transition(work, final=True)

    async def _conclude(self, t: Transition, leaving: Leaving, taken: bool) -> None:
        """If it was `taken`, redirect the waiting calls. If not, let the guest run here again."""
        machine, manifest = t.machine, t.manifest
        relay = self._relays.pop(leaving.move, None) or new_id()
        if taken:
            self._forwarding.begin(t, leaving, relay)
            machine.channel.fail_all(MigratedMeanwhile(machine.refusal().message))
            return
        machine.context.audit.divert(manifest.id, None)
        if manifest.leaving is not None:
            await t.note(leaving=None, reason="")
        await self._forwarding.call_off(machine, leaving)
        if (vm := machine.vm) is not None:
            try:
                async with vm.step("end the move"):
                    await live_copy.undo(vm.monitor)
            except Error as error:
                await power.fail(t, error.message)
            else:
                await power.unpause(t)

    async def _clear_up(self, t: Transition, leaving: Leaving) -> None:
        """Remove this host's copy. After a crash in here, the next owner asks and does it again."""
        machine = t.machine
        # Its entry starts a chain in the audit log, which clients that follow must not wait for.
        machine.context.emit(Departed(sandbox=machine.id, url=leaving.to.url, move=leaving.move))
        await t.drop_vm()
        try:
            await self._forwarding.record(machine.manifest, leaving)
            await teardown.remove_copy(t, f"left-{leaving.move}")
        except (Error, OSError) as error:
            _log.warning("cannot remove what is left of %s: %s", machine.manifest.name, error)
        else:
            self._registry.forget(machine)


async def _ask(machine: Machine, leaving: Leaving) -> bool | None:
    """Return whether the destination has the sandbox, or None if it does not say."""
    for route in next_hosts.ways_to(leaving.to):
        with trio.move_on_after(_ASK_SECONDS), contextlib.suppress(Error):
            async with visit(route, machine.context.spawn) as remote:
                return await remote.call(m.Settle(move=leaving.move))
    return None

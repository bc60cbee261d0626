"""The source's side of a move: the handover, and what follows from each way that it can end.

From just before the handover until its outcome is known, the manifest says `leaving`, and the guest
does not run here. Only the destination knows that outcome, so only its answer clears the mark.
"""

import contextlib
import functools
import logging
import time

import trio

from .. import _tasks
from .._machine import lifecycle, power, teardown
from .._machine.machine import Machine
from .._model import migration as m
from .._model.errors import Error, MigrationFailed, OutcomeUnknown
from .._model.events import Departed
from .._model.names import check_name, new_id
from .._model.records import Leaving, Route
from .._model.requests import Wake
from .._model.states import State
from .._model.transport import MigratedMeanwhile
from .._qemu import live_copy
from .._remote.remote import Remote, visit
from .._remote.wire import Dialler
from .._store.home import storage_errors
from . import next_hosts
from .forwarding import Forwarding
from .registry import Registry
from .sending import Handover, Sending

SETTLE_SECONDS = 30.0  # That a caller waits for an unclear outcome. Asking goes on after that.
_ASK_SECONDS = 10.0
_FIRST_RETRY, _LONGEST_RETRY = 0.1, 5.0

_log = logging.getLogger("qsbx")


class Departures:
    def __init__(self, registry: Registry, forwarding: Forwarding) -> None:
        self._registry = registry
        self._forwarding = forwarding

    async def migrate(self, machine: Machine, request: m.Migrate) -> m.Migration:
        """Cancelling this gives the move up, unless the handover has begun."""
        route = Route(url=request.url, token=request.token, ca_certs=request.ca_certs)
        leaving = Leaving(move=check_name(request.move, "move"), to=route)
        Dialler.of(route)
        scope = trio.CancelScope()
        work = functools.partial(self._move, machine, leaving, request.timeout, scope)
        try:
            return await lifecycle.run_transition(machine, work)
        finally:
            scope.cancel()

    async def reclaim(self, machine: Machine) -> None:
        """Settle an unclear move. If its destination still does not answer, take it as failed."""
        if (leaving := machine.manifest.leaving) is not None:
            await self._conclude_later(machine, leaving, await _ask(machine, leaving) or False)
        if machine.ending is not None:
            raise machine.gone()

    async def keep_asking(self, machine: Machine) -> None:
        """Settle the move of a sandbox that is `leaving`, however long that takes."""
        delay = _FIRST_RETRY
        while (leaving := machine.manifest.leaving) is not None and machine.ending is None:
            if (taken := await _ask(machine, leaving)) is not None:
                with contextlib.suppress(Error):
                    await self._conclude_later(machine, leaving, taken)
            await trio.sleep(delay := min(2 * delay, _LONGEST_RETRY))

    async def _move(
        self, machine: Machine, leaving: Leaving, timeout: float, scope: trio.CancelScope
    ) -> m.Migration:
        began, manifest, url = time.monotonic(), machine.manifest, leaving.to.url
        if machine.state is State.PAUSED:
            await power.save(machine, manifest.reason)
        live = machine.answers_meanwhile = machine.vm is not None
        machine.relay_client = new_id()
        relay = Remote(Dialler.of(leaving.to), new_id(), reconnect_timeout=0)
        sending = Sending(machine, leaving.move, relay)
        attempt = _Attempt(machine, leaving, sending, relay, self._forwarding)
        try:
            scope.relative_deadline, machine.interruptible = timeout, scope
            await attempt.run(scope)
            if (taken := attempt.taken) is None:
                taken = await self._wait_for_outcome(machine, leaving)
            await self._conclude(machine, leaving, taken)
            if not taken:
                late = time.monotonic() - began >= timeout
                raise attempt.failure(
                    f"it was not done in {timeout:g} s" if late else "it was given up"
                )
            downtime = 0.0
            if sending.stopped_at is not None:
                with contextlib.suppress(Error):  # The sandbox's next use tells of any failure.
                    await relay.call(Wake(sandbox=manifest.id))
                downtime = time.monotonic() - sending.stopped_at
        finally:
            machine.answers_meanwhile = False
            await relay.aclose(1.0)
        await self._clear_up(machine, leaving)
        return m.Migration(
            sandbox=manifest.id,
            name=manifest.name,
            url=url,
            live=live,
            sent=sending.sent,
            duration=time.monotonic() - began,
            downtime=downtime,
        )

    async def _wait_for_outcome(self, machine: Machine, leaving: Leaving) -> bool:
        with trio.move_on_after(SETTLE_SECONDS) as machine.interruptible:
            while machine.ending is None:
                if (taken := await _ask(machine, leaving)) is not None:
                    return taken
                await trio.sleep(_FIRST_RETRY)
        await power.hold(machine)
        machine.context.spawn(functools.partial(self.keep_asking, machine))
        raise machine.unsettled()

    async def _conclude_later(self, machine: Machine, leaving: Leaving, taken: bool) -> None:
        async def work() -> None:
            if machine.manifest.leaving == leaving and machine.ending is None:
                await self._conclude(machine, leaving, taken)
                if taken:
                    await self._clear_up(machine, leaving)

        await lifecycle.run_transition(machine, work, final=True)

    async def _conclude(self, machine: Machine, leaving: Leaving, taken: bool) -> None:
        """Let the guest run here again, or send all that wait for it after it."""
        manifest = machine.manifest
        if taken:
            self._forwarding.begin(machine, leaving)
            machine.end(f"it has moved to {leaving.to.url}")
            machine.channel.fail_all(MigratedMeanwhile(machine.gone().message))
            machine.context.emit(
                Departed(sandbox=manifest.id, url=leaving.to.url, move=leaving.move)
            )
            return None
        machine.context.audit.divert(manifest.id, None)
        if manifest.leaving is not None:
            await machine.note(leaving=None, reason="")
        await self._forwarding.call_off(machine, leaving)
        if (vm := machine.vm) is not None:
            try:
                async with vm.step("end the move"):
                    await live_copy.undo(vm.monitor)
            except Error as error:
                return await power.fail(machine, error.message)
            await power.thaw(machine)
            await machine.note(state=State.RUNNING)
        return None

    async def _clear_up(self, machine: Machine, leaving: Leaving) -> None:
        """Remove this host's copy. After a crash in here, the next owner asks and does it again."""
        await power.drop_vm(machine)
        try:
            await self._forwarding.record(machine.manifest, leaving)
            await teardown.leave(machine, f"left-{leaving.move}")
        except (Error, OSError) as error:
            _log.warning("cannot remove what is left of %s: %s", machine.manifest.name, error)
        else:
            self._registry.forget(machine)


class _Attempt:
    """One try at copying and handing over. `taken` is None if the outcome is unclear."""

    def __init__(
        self,
        machine: Machine,
        leaving: Leaving,
        sending: Sending,
        remote: Remote,
        forwarding: Forwarding,
    ) -> None:
        self._machine = machine
        self._leaving = leaving
        self._sending = sending
        self._remote = remote
        self._forwarding = forwarding
        self._error: Exception | None = None
        self.taken: bool | None = False

    async def run(self, scope: trio.CancelScope) -> None:
        accepted = functools.partial(self._forwarding.announce, self._machine, self._leaving)
        try:
            with scope, storage_errors():
                await self._remote.connect(self._machine.context.spawn)
                await self._sending.run(accepted, functools.partial(self._hand_over, scope))
        except Exception as error:
            self._error = error

    def failure(self, otherwise: str) -> Exception:
        error = self._error or MigrationFailed(otherwise)
        if not isinstance(error, Error):
            return error
        refused = not (self._sending.accepted or isinstance(error, OutcomeUnknown))
        kind: type[Error] = type(error) if refused else MigrationFailed
        name, url = self._machine.manifest.name, self._leaving.to.url
        message = f"{name} was not moved to {url}: {error.message}"
        return kind(message, hint="it is still here, as it was", stderr=error.stderr)

    async def _hand_over(self, scope: trio.CancelScope, finish: Handover) -> None:
        machine, leaving = self._machine, self._leaving
        scope.deadline = float("inf")
        async with _tasks.open_nursery() as nursery:
            nursery.start_soon(finish)
            await _tasks.shielded(machine.commit, leaving=leaving)
        await trio.lowlevel.checkpoint_if_cancelled()
        # From here on the log is the destination's, so this host's entries go to a chain beside it.
        machine.context.audit.divert(machine.manifest.id, leaving.side_chain(machine.manifest.id))
        while not (rest := self._sending.log.more())[1]:
            await self._remote.call(m.Put(move=leaving.move, pieces=rest[0], audit=True))
        carried = m.Carried(
            secrets=machine.gate.values,
            owner=machine.channel.owner,
            last_wish=machine.last_wish,
            clients=tuple({each.client for each in machine.clients} | machine.expected),
            tied_to=machine.tied_to,
            relayed=machine.relayed
            | dict.fromkeys(machine.gate.connection_ids(), machine.relay_client),
            commands=machine.commands,
            timeouts=machine.timeouts.remaining() or None,
        )
        request = m.TakeOver(
            move=leaving.move, carried=carried, audit=rest[0], audit_files=self._sending.log.files
        )
        self.taken = None
        await self._remote.call(request)
        self.taken = True


async def _ask(machine: Machine, leaving: Leaving) -> bool | None:
    """Return whether the destination has the sandbox, or None if it does not say."""
    for route in next_hosts.ways_to(leaving.to):
        with trio.move_on_after(_ASK_SECONDS), contextlib.suppress(Error):
            async with visit(route, machine.context.spawn) as remote:
                return await remote.call(m.Settle(move=leaving.move))
    return None

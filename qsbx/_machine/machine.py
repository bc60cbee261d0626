"""One sandbox in the process that owns it: its state, and the only way to change that.

Anyone may read a `Machine`. Only the `Transition` that `Machine.transition` hands out can change
it, and there is one of those at a time. The other modules here are the steps that they take.
"""

import contextlib
import copy
import functools
import logging
import time
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, Final, TypeVar

import attrs
import outcome
import trio

from .._channel.channel import Channel
from .._model import states
from .._model.errors import Error, OutcomeUnknown, SandboxGone
from .._model.events import StateChanged
from .._model.info import SandboxInfo, sandbox_info
from .._model.migration import Carried
from .._model.records import Leaving, Manifest
from .._model.states import Phase, State
from .._model.transport import Migrated, Transport
from .._net.gate import Gate
from .._store.folders import Folder
from .._store.home import blocking, storage_errors
from .activity import Activity
from .capacity import Reservation
from .clients import Clients
from .context import Context
from .stopwatch import Stopwatch
from .timeouts import Timeouts
from .vm import Vm

T = TypeVar("T")

SILENT = "the guest does not answer"

_log = logging.getLogger("qsbx")


@attrs.frozen
class Health:
    """What is wrong with a running guest. `refused` says why, for each option it could not take."""

    is_silent: bool = False
    refused: dict[str, str] = attrs.Factory(dict)

    def __str__(self) -> str:
        refusals = (f"the guest refused its {name}: {why}" for name, why in self.refused.items())
        return "; ".join([*[SILENT] * self.is_silent, *refusals])


class Machine:
    """Asleep or stopped, it holds no task and no descriptor.

    `supervise` is started for each VM that it gets. A spare or an arriving sandbox is `unlisted`:
    it has its own phase and folder, and is not supervised.
    """

    def __init__(
        self,
        context: Context,
        manifest: Manifest,
        supervise: Callable[["Machine", Vm], Awaitable[None]],
        unlisted: tuple[Phase, Folder] | None = None,
    ) -> None:
        self.context: Final = context
        self.id: Final = manifest.id
        self.gate: Final = Gate(
            self.id, manifest.network, context.host_network, self.spawn, context.emit
        )
        self.activity: Final = Activity()
        self.clients: Final = Clients(self, context.emit)
        self._manifest = manifest
        phase = Phase.OWNED if manifest.leaving is None else Phase.HELD
        self._phase, self._folder = unlisted or (phase, context.home.sandboxes.folder(self.id))
        self._ending: str | None = None
        self._is_superseded = False
        self._onward: Transport | None = None
        self._channel = Channel(context.spawn, context.home.owner, self._on_violation)
        self._timeouts = Timeouts(self._channel)
        self._vm: Vm | None = None
        self._reservation: Reservation | None = None
        self._health = Health()
        self._last_wake: tuple[float, float] | None = None
        self._supervise = supervise
        self._supervised: Vm | None = None
        self._turn = trio.Semaphore(1)
        self._first_in_queue = trio.Lock()
        self._cancel_on_end: set[trio.CancelScope] = set()
        self._queued_calls: set[trio.CancelScope] = set()

    @property
    def manifest(self) -> Manifest:
        return self._manifest

    @property
    def state(self) -> State:
        return self._manifest.state

    @property
    def phase(self) -> Phase:
        return self._phase

    @property
    def folder(self) -> Folder:
        return self._folder

    @property
    def channel(self) -> Channel:
        return self._channel

    @property
    def timeouts(self) -> Timeouts:
        return self._timeouts

    @property
    def vm(self) -> Vm | None:
        return self._vm

    @property
    def health(self) -> Health:
        return self._health

    @property
    def last_wake(self) -> tuple[float, float] | None:
        """When it last woke in this process, and how many seconds that took."""
        return self._last_wake

    @property
    def onward(self) -> Transport | None:
        """The transport to its next host, in the phase MOVED."""
        return self._onward

    @property
    def is_ending(self) -> bool:
        return self._phase in (Phase.ENDING, Phase.MOVED)

    @property
    def is_settled(self) -> bool:
        """Whether no transition is under way."""
        return self._turn.value == 1

    @property
    def is_answering(self) -> bool:
        """Whether a call can go straight to the guest."""
        is_free = self._phase is Phase.ANSWERING or (self.is_settled and not self.is_ending)
        return is_free and self.state is State.RUNNING

    def info(self) -> SandboxInfo:
        problem = self.context.replicas.current.problem_of(self._manifest)
        if self._vm is None:
            return sandbox_info(self._manifest, None, (), problem)
        return sandbox_info(self._manifest, self._vm.process.pid, self._vm.confinement, problem)

    def refusal(self) -> Error:
        """Return the error for a call that comes while it is HELD, ENDING or MOVED."""
        name = self._manifest.name
        if self.is_ending:
            kind = Migrated if self._phase is Phase.MOVED else SandboxGone
            return kind(f"the sandbox {name} is gone: {self._ending}")
        return OutcomeUnknown(
            f"the sandbox {name} is held still: {self._manifest.reason}",
            hint="this is settled once that host answers; if it never will, `reclaim` the sandbox",
        )

    @property
    def is_superseded(self) -> bool:
        """Whether it is ending because another host has it. Its files may hold work to be kept."""
        return self._is_superseded

    def end(self, why: str, *, superseded: bool = False) -> None:
        """Refuse all further use. This takes effect at once, and cancels each `until_end`."""
        if not self.is_ending:
            self._ending, self._is_superseded = why, superseded
            self._enter(Phase.ENDING)
        for scope in self._cancel_on_end:
            scope.cancel()

    @contextlib.contextmanager
    def until_end(self, scope: trio.CancelScope) -> Iterator[None]:
        """Run the block in `scope`, which `end` cancels."""
        self._cancel_on_end.add(scope)
        try:
            with scope:
                yield
        finally:
            self._cancel_on_end.remove(scope)

    @contextlib.contextmanager
    def unless_let_through(self) -> Iterator[None]:
        """Cut short a call's wait for a turn, once the move that has the turn has no need of that.

        Raises Migrated if that is because the sandbox has been handed over.
        """
        self._queued_calls.add(scope := trio.CancelScope())
        if self._phase is Phase.MOVED:
            scope.cancel()
        try:
            with scope:
                yield
        finally:
            self._queued_calls.remove(scope)
        if self._phase is Phase.MOVED:
            raise self.refusal()

    def spawn(self, job: Callable[[], Awaitable[object]]) -> None:
        """Start a task that is this sandbox's. If it fails, the sandbox does, and the host goes on.

        A qsbx error is no such failure. If the guest is not running, waiting calls get the error.
        """

        async def run() -> None:
            try:
                await job()
            except Error as error:
                if self.state is not State.RUNNING:
                    self._channel.fail_all(copy.copy(error))
            except Exception as error:
                await self.abort_for(error)

        self.context.spawn(run)

    async def abort_for(self, error: Exception) -> None:
        """Log the failure of one of its tasks, and end its VM, flushed if that can be done."""
        _log.error("a task of the sandbox %s failed", self._manifest.name, exc_info=error)
        if (vm := self._vm) is not None:
            if self.is_answering:
                await vm.flush()
            vm.abort(f"one of qsbx's tasks for it failed with {error!r}")

    async def transition(
        self,
        work: Callable[["Transition"], Awaitable[T]],
        *,
        launches: Callable[[], bool] = lambda: False,
        final: bool = False,
        wait_out: bool = False,
        needs_files: bool = True,
    ) -> T:
        """Run `work` when no other transition is running.

        Once begun, it runs to its end in a task of the host's, whatever becomes of the caller.

        Args:
            launches: Says, when its turn has come, whether `work` needs capacity for a VM.
            final: Whether it may run in the phases HELD, ENDING and MOVED.
            wait_out: Whether a cancelled caller still waits for work that has begun.
            needs_files: Whether an evicted sandbox is fetched first. It is not for `final` work.
        """
        await self._take_turn(launches)
        if self._refuses and not final:
            self._release_turn()
            raise self.refusal()
        done, transition = trio.Event(), Transition(self, final)
        result: outcome.Outcome[T] | None = None

        async def run() -> None:
            nonlocal result
            try:
                with storage_errors():
                    if self._manifest.evicted and needs_files and not final:
                        await self._fetch(transition)
                    result = outcome.Value(await work(transition))
            except Exception as error:
                result = outcome.Error(error)
            finally:
                del transition._machine  # So that it cannot be used out of turn.
                self._supervise_new_vm()
                self._release_turn()
                done.set()

        self.context.spawn(run)
        with trio.CancelScope(shield=wait_out):
            await done.wait()
        failed = isinstance(result, outcome.Error) and isinstance(result.error, Error)
        if result is None or (failed and self.is_ending and not final):
            self.end("its host has closed")
            raise self.refusal()
        return result.unwrap()

    async def wait_for_turn(self, *, final: bool = False) -> None:
        """Wait until the transitions before this have ended, and raise as another would."""
        await self.transition(lambda _: trio.lowlevel.checkpoint(), final=final, needs_files=False)

    async def _fetch(self, t: "Transition") -> None:
        with self.until_end(trio.CancelScope()):
            await self.context.replicas.current.fetch(self._manifest, self._folder)
            await t.commit(evicted=None)
        if self._manifest.evicted:
            raise self.refusal()

    @property
    def _refuses(self) -> bool:
        return self.is_ending or self._manifest.leaving is not None

    def _enter(self, phase: Phase) -> None:
        if not states.can_enter(self._phase, phase):
            raise AssertionError(f"a sandbox cannot go from {self._phase} to {phase}")
        self._phase = phase
        if phase in (Phase.ANSWERING, Phase.MOVED):
            for scope in self._queued_calls:
                scope.cancel()

    def _supervise_new_vm(self) -> None:
        is_listed = self._phase not in (Phase.SPARE, Phase.ARRIVING)
        if self._vm is not self._supervised and is_listed:
            self._supervised = vm = self._vm
            if vm is not None:
                self.activity.touch()
                self.spawn(functools.partial(self._supervise, self, vm))

    async def _take_turn(self, launches: Callable[[], bool]) -> None:
        """Wait for a turn, and for capacity if needed. Other transitions run while that queues."""

        def lacks_capacity() -> bool:
            return not self._refuses and self._reservation is None and launches()

        try:
            await self._turn.acquire()
            while lacks_capacity():
                self._turn.release()
                async with self._first_in_queue:
                    if lacks_capacity():
                        with self.until_end(trio.CancelScope()):
                            memory = self._manifest.hardware.memory
                            (self._reservation,) = await self.context.capacity.take(1, memory)
                await self._turn.acquire()
        except BaseException:
            if self.is_settled:
                self._give_back_unused()
            raise

    def _release_turn(self) -> None:
        self._give_back_unused()
        self._turn.release()

    def _give_back_unused(self) -> None:
        if self._vm is None and self._reservation is not None:
            self._reservation.give_back()
            self._reservation = None

    def _on_violation(self, why: str) -> None:
        if self._vm is not None:
            self._vm.abort(f"the guest's agent broke the protocol: {why}")


class Transition:
    """The right to change one machine, for as long as the work that was given it runs."""

    def __init__(self, machine: Machine, is_final: bool) -> None:
        self._machine = machine
        self.is_final: Final = is_final
        self._announces = True

    @property
    def machine(self) -> Machine:
        return self._machine

    @property
    def manifest(self) -> Manifest:
        return self._machine._manifest

    @property
    def vm(self) -> Vm:
        """The VM of a sandbox that is known to have one."""
        assert self._machine._vm is not None
        return self._machine._vm

    async def commit(self, base: Manifest | None = None, /, **changes: Any) -> None:
        """Store the manifest, or `base`, with some changes. Then remove the files it dropped."""
        old = self.manifest
        await self.store(base, **changes)
        await self.remove_files_of(old)

    async def store(self, base: Manifest | None = None, /, **changes: Any) -> None:
        """Like `commit`, but keep the files.

        A base must stay linked for as long as a QEMU runs on it. Otherwise another sandbox could
        find itself its only holder, and write to it.
        """
        folder, new = self._machine._folder, self._changed(changes, base)
        if new.durable:
            await blocking(lambda: folder.commit(new, durable=True))
        else:
            folder.commit(new, durable=False)
        self._set_manifest(new)

    async def remove_files_of(self, old: Manifest) -> None:
        """Remove those of an earlier manifest that the present one does not name.

        No other is touched, since the work may have made files that no manifest names yet.
        """
        folder = self._machine._folder
        dropped = set(old.files()).difference(self.manifest.files())
        if dropped <= {old.saved, old.changes}:  # Which are small.
            for name in dropped:
                folder.remove(name)
        else:
            await blocking(lambda: [folder.remove(name) for name in dropped])

    async def note(self, base: Manifest | None = None, /, **changes: Any) -> None:
        """Commit what has already happened. It holds in memory even if the disk is full."""
        try:
            await self.commit(base, **changes)
        except OSError:
            self._set_manifest(self._changed(changes, base))

    async def mark_leaving(self, leaving: Leaving) -> None:
        """Record that it may be handed over. One that ends with this process needs no file."""
        if self.manifest.durable:
            await self.commit(leaving=leaving)
        else:
            self._set_manifest(self._changed({"leaving": leaving}))

    async def report(self, health: Health) -> None:
        """Record what is wrong with the guest. That is the sandbox's `reason` while it runs."""
        self._machine._health = health
        if self.manifest.state is State.RUNNING and self.manifest.reason != str(health):
            await self.note(state=State.RUNNING)

    @contextlib.contextmanager
    def unannounced(self) -> Iterator[None]:
        """Emit no change of state in the block, but only any that is left at its end."""
        before, self._announces = self.manifest, False
        try:
            yield
        finally:
            self._announces = True
            self._announce(before)

    def note_wake(self, watch: Stopwatch) -> None:
        self._machine._last_wake = (time.time(), watch.seconds)
        self._machine.context.emit(watch.event(self.manifest.id, "wake"))

    def mark_destroyed(self) -> None:
        self._set_manifest(
            self._changed({"state": State.DESTROYED, "reason": self._machine._ending})
        )

    def take_reservation(self, reservation: Reservation) -> None:
        """Take over capacity, which is given back once there is no VM."""
        self._machine._reservation = reservation

    def set_vm(self, vm: Vm) -> Vm:
        self._machine._vm = vm
        return vm

    async def drop_vm(self) -> None:
        """Kill the VM, if there is one, and wait until it has gone."""
        machine = self._machine
        if machine._vm is not None:
            await machine._vm.kill()
        machine._vm, machine._health = None, Health()

    def take_guest(self, spare: Machine) -> None:
        """Take over the VM of a spare whose folder has become this sandbox's."""
        machine = self._machine
        machine._channel, machine._timeouts = spare._channel, spare._timeouts
        machine._vm, spare._vm = spare._vm, None
        machine._channel.on_violation = machine._on_violation
        self.vm.process.folder = machine._folder.path

    @contextlib.contextmanager
    def answering(self) -> Iterator[None]:
        """Let calls reach a running guest during the block, though this transition goes on."""
        machine = self._machine
        if machine._phase is Phase.OWNED and machine._vm is not None:
            machine._enter(Phase.ANSWERING)
            machine._supervise_new_vm()
        try:
            yield
        finally:
            if machine._phase is Phase.ANSWERING:
                machine._enter(Phase.OWNED if self.manifest.leaving is None else Phase.HELD)

    def export(self, relay: str) -> Carried:
        """Return what only this process knows of it. `relay` is to carry its open connections."""
        machine, gate = self._machine, self._machine.gate
        relayed = dict.fromkeys(gate.connection_ids(), relay)
        return machine.clients.export(gate.values, machine._timeouts.remaining() or None, relayed)

    def arrive(self, carried: Carried) -> None:
        """Become a sandbox of this home, whose folder is in place, with what its last host knew."""
        machine = self._machine
        machine._folder = machine.context.home.sandboxes.folder(machine.id)
        if machine._phase is Phase.ARRIVING:
            machine._enter(Phase.OWNED)
        if machine._vm is not None:
            machine._vm.process.folder = machine._folder.path
        machine.gate.values = dict(carried.secrets)
        machine._channel.owner = carried.owner
        machine.clients.take_over(carried)
        for id, seconds in (carried.timeouts or {}).items():
            machine._timeouts.start(id, seconds)

    def hand_over(self, url: str, onward: Transport) -> None:
        """Record that it is another host's now, and reached through `onward`."""
        machine = self._machine
        machine.end(f"it has moved to {url}")
        machine._enter(Phase.MOVED)
        machine._onward = onward

    def _changed(self, changes: dict[str, Any], base: Manifest | None = None) -> Manifest:
        if (state := changes.get("state")) is not None:
            if not states.can_become(self.manifest.state, state):
                raise AssertionError(f"a sandbox cannot go from {self.manifest.state} to {state}")
            reason = str(self._machine._health) if state is State.RUNNING else ""
            changes = {"reason": reason, "flushed": None, **changes}
        return attrs.evolve(base or self.manifest, **changes)

    def _set_manifest(self, new: Manifest) -> None:
        machine = self._machine
        old, machine._manifest = machine._manifest, new
        if machine._phase in (Phase.OWNED, Phase.HELD):
            machine._enter(Phase.OWNED if new.leaving is None else Phase.HELD)
        if old.epoch != new.epoch or not new.state.has_memory:
            machine.gate.close_all("the sandbox was restored, stopped or destroyed")
            machine.clients.note_outbound(0)
            machine._timeouts.clear()
        if self._announces:
            self._announce(old)

    def _announce(self, old: Manifest) -> None:
        if (old.state, old.reason) != ((new := self.manifest).state, new.reason):
            self._machine.context.emit(
                StateChanged(sandbox=new.id, state=new.state, reason=new.reason, name=new.name)
            )

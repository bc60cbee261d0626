"""One sandbox in its owner: the manifest, the order of transitions, and calls to the guest.

What each transition does is in `lifecycle`, `snapshots` and `teardown`.
"""

import contextlib
import copy
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path
from typing import Any, TypeVar

import attrs
import trio

from .._channel.channel import Channel
from .._model import states
from .._model.errors import Error, OutcomeUnknown, SandboxGone
from .._model.events import StateChanged
from .._model.info import SandboxInfo, sandbox_info
from .._model.names import new_id
from .._model.records import Manifest
from .._model.states import State
from .._model.transport import Migrated, Principal, Transport
from .._net.gate import Gate
from .._store import folders
from .._store.home import blocking, storage_errors
from .capacity import Reservation
from .context import Context
from .stopwatch import Stopwatch
from .timeouts import Timeouts
from .vm import Vm

T = TypeVar("T")

SILENT = "the guest does not answer"

_log = logging.getLogger("qsbx")


class Machine:
    """A sandbox that this process owns. Asleep or stopped, it holds no task and no descriptor.

    Attributes:
        is_spare: Whether it is in a draft, unlisted, waiting to become a sandbox.
        first_wake: How a new one gets its running guest.
        users: How many calls are keeping it awake.
        clients: Those that may hold something open in the guest.
        tied_to: The id of a server's client with which it is to end.
        last_use: When it was last in use, by trio's clock.
        last_wish: The number of the guest's newest lookup or connection that the gate has had.
        ending: Why it is being destroyed or given up, from the moment that is decided.
        commands: The text of each command whose end is still to be told, by id.
        answers_meanwhile: Whether the transition that is under way leaves the guest running.
        interruptible: The part of that transition which `end` cancels.
        expected: Clients of its last host that have yet to follow it here.
        relayed: For each connection that an earlier host carries, that host's client id.
        relay_client: The id under which this host would do so, after the move it last began.
        onward: The way to it, once it has migrated.
        is_silent: Whether its guest runs and does not answer.
        refused: Why, for each option that its guest could not take.
        awake_for: What the last look at its guest found that counts as use.
        flushing: Whether it is being woken, after `end`, to write out its volumes.
    """

    def __init__(self, context: Context, manifest: Manifest, draft: Path | None = None) -> None:
        self.context = context
        self.manifest = manifest
        self.folder = draft or context.home.sandboxes / manifest.id
        self.is_spare = draft is not None
        self.first_wake: Callable[[Machine, Stopwatch], Awaitable[None]] | None = None
        self.channel = Channel(context.spawn, context.home.owner, self._on_violation)
        self.gate = Gate(
            manifest.id, manifest.network, context.host_network, context.spawn, context.emit
        )
        self.last_wish = 0
        self.vm: Vm | None = None
        self.ticket: Reservation | None = None
        self.users = 0
        self.clients: set[Principal] = set()
        self.tied_to: str | None = None
        self.last_use = trio.current_time()
        self.woke_at: float | None = None
        self.wake_seconds: float | None = None
        self.ending: str | None = None
        self.commands: dict[str, str] = {}
        self.answers_meanwhile = False
        self.interruptible = trio.CancelScope()
        self.expected: set[str] = set()
        self.relayed: dict[str, str] = {}
        self.relay_client = new_id()
        self.onward: Transport | None = None
        self.is_silent = self.flushing = False
        self.refused: dict[str, str] = {}
        self.awake_for: tuple[str, ...] = ()
        self.work: tuple[float, tuple[str, ...]] | None = None  # When it was asked, and its answer.
        self.timeouts = Timeouts(self.channel)
        self.settings_changed = trio.Event()
        self._turn = trio.Semaphore(1)
        self._first_in_queue = trio.Lock()
        self._queueing = trio.CancelScope()

    @property
    def state(self) -> State:
        return self.manifest.state

    @property
    def settled(self) -> bool:
        """Whether no transition is under way."""
        return self._turn.value == 1

    @property
    def answering(self) -> bool:
        """Whether a call can go straight to the guest."""
        free = self.settled or self.answers_meanwhile
        return free and self.state is State.RUNNING and self.ending is None

    def take_guest(self, spare: "Machine") -> None:
        """Take over the VM of a spare whose folder has become this one's."""
        assert spare.vm is not None
        self.channel, self.vm, spare.vm = spare.channel, spare.vm, None
        self.channel.on_violation, self.timeouts = self._on_violation, spare.timeouts
        self.vm.process.folder = self.folder

    def info(self) -> SandboxInfo:
        if self.vm is None:
            return sandbox_info(self.manifest, None)
        return sandbox_info(self.manifest, self.vm.process.pid, self.vm.confinement)

    def gone(self) -> SandboxGone:
        kind = SandboxGone if self.onward is None else Migrated
        return kind(f"the sandbox {self.manifest.name} is gone: {self.ending}")

    def unsettled(self) -> OutcomeUnknown:
        return OutcomeUnknown(
            f"the sandbox {self.manifest.name} is held still: {self.manifest.reason}",
            hint="this is settled once that host answers; if it never will, `reclaim` the sandbox",
        )

    def end(self, why: str) -> None:
        """Refuse all further use."""
        self.ending = self.ending or why
        self._queueing.cancel()
        self.interruptible.cancel()

    async def transition(
        self,
        work: Callable[[], Awaitable[T]],
        *,
        needs_room: Callable[[], bool] = lambda: False,
        final: bool = False,
        wait_out: bool = False,
    ) -> T:
        """Run `work` when no other transition is running.

        Once begun, it runs to its end in a task of the host's, whatever becomes of the caller.

        Args:
            needs_room: Says, when its turn has come, whether `work` will launch a VM.
            final: Whether it may run after `end`, and while a move is unsettled.
            wait_out: Whether a cancelled caller still waits for work that has begun.
        """
        await self._take_turn(needs_room)
        if (self.ending is not None or self.manifest.leaving is not None) and not final:
            self._release()
            raise self.unsettled() if self.ending is None else self.gone()
        done = trio.Event()
        outcome: list[Any] = []

        async def run() -> None:
            try:
                with storage_errors():
                    outcome.append(await work())
            except Exception as error:
                outcome.append(error)
            finally:
                self._release()
                done.set()

        self.context.spawn(run)
        with trio.CancelScope(shield=wait_out):
            await done.wait()
        if not outcome or (isinstance(outcome[0], Error) and self.ending and not final):
            raise self.gone()
        if isinstance(outcome[0], Exception):
            raise outcome[0]
        return outcome[0]  # type: ignore[no-any-return]

    def in_background(self, work: Callable[[], Awaitable[object]]) -> None:
        """Start work that no caller asked for. If it fails, the calls that are waiting hear why."""

        async def run() -> None:
            try:
                await work()
            except Error as error:
                if self.state is not State.RUNNING:
                    self.channel.fail_all(copy.copy(error))
            except Exception:  # One sandbox's fault must not end its host, and all the others.
                _log.exception("background work for the sandbox %s failed", self.manifest.name)

        self.context.spawn(run)

    @contextlib.asynccontextmanager
    async def counted_as_use(self) -> AsyncIterator[None]:
        self.users += 1
        try:
            yield
        finally:
            self.users -= 1
            self.last_use = trio.current_time()

    async def commit(self, **changes: Any) -> None:
        """Change the manifest in one step, then remove the files that it no longer names."""
        old, new = self.manifest, self._changed(changes)
        if new.durable:
            await blocking(lambda: folders.commit(self.folder, new, durable=True))
        else:
            folders.commit(self.folder, new, durable=False)
        self._adopt(new)
        if set(old.files()) - set(new.files()) - {old.saved}:
            await blocking(folders.prune, self.folder, new)
        elif old.saved and old.saved != new.saved:
            (self.folder / old.saved).unlink(missing_ok=True)

    async def note(self, **changes: Any) -> None:
        """Commit what has already happened. It holds in memory even if the disk is full."""
        try:
            await self.commit(**changes)
        except OSError:
            self._adopt(self._changed(changes))

    async def report(self, *, silent: bool, refused: dict[str, str] | None = None) -> None:
        """Record what is wrong with a guest. That is the sandbox's `reason` while it runs."""
        self.is_silent, self.refused = silent, self.refused if refused is None else refused
        if self.state is State.RUNNING and self.manifest.reason != self._troubles():
            await self.note(state=State.RUNNING)

    def _troubles(self) -> str:
        refusals = (
            f"the guest refused its {option}: {why}" for option, why in self.refused.items()
        )
        return "; ".join([*[SILENT] * self.is_silent, *refusals])

    def mark_destroyed(self) -> None:
        self._adopt(self._changed({"state": State.DESTROYED, "reason": self.ending}))

    def _changed(self, changes: dict[str, Any]) -> Manifest:
        if "state" in changes:
            reason = self._troubles() if changes["state"] is State.RUNNING else ""
            changes = {"reason": reason, "flushed": None, **changes}
            if not states.can_become(self.state, changes["state"]):
                raise AssertionError(f"a sandbox cannot go from {self.state} to {changes['state']}")
        return attrs.evolve(self.manifest, **changes)

    def _adopt(self, new: Manifest) -> None:
        old, self.manifest = self.manifest, new
        if old.epoch != new.epoch or not new.state.has_memory:
            self.gate.close_all("the sandbox was restored, stopped or destroyed")
            self.last_wish = 0
            self.timeouts.clear()
        if (old.state, old.reason) != (new.state, new.reason):
            self.context.emit(
                StateChanged(sandbox=new.id, state=new.state, reason=new.reason, name=new.name)
            )

    async def _take_turn(self, needs_room: Callable[[], bool]) -> None:
        """Wait for a turn, with a ticket if one is needed. Queueing for it blocks no one."""

        def lacks_room() -> bool:
            refused = self.ending is not None or self.manifest.leaving is not None
            return not refused and self.ticket is None and needs_room()

        try:
            await self._turn.acquire()
            while lacks_room():
                self._turn.release()
                async with self._first_in_queue:
                    if lacks_room():
                        with trio.CancelScope() as self._queueing:
                            memory = self.manifest.hardware.memory
                            (self.ticket,) = await self.context.capacity.take(1, memory)
                await self._turn.acquire()
        except BaseException:
            if self.settled:
                self._return_unused_ticket()
            raise

    def _release(self) -> None:
        self._return_unused_ticket()
        self._turn.release()

    def _return_unused_ticket(self) -> None:
        if self.vm is None and self.ticket is not None:
            self.ticket.give_back()
            self.ticket = None

    def _on_violation(self, why: str) -> None:
        if self.vm is not None:
            self.vm.abort(f"the guest's agent broke the protocol: {why}")

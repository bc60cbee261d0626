"""Pools of spare VMs, started ahead of the creates that will take them.

A spare lives in a staging folder, so nothing lists it and it goes with its owner. It runs nothing
but qsbx's own warm-up, and serves one sandbox only.
"""

import contextlib
import copy
import logging
from collections.abc import AsyncIterator, Iterator

import attrs
import trio

from .._machine import capacity, power, snapshots
from .._machine.context import Context
from .._machine.machine import Machine, Transition
from .._machine.supervision import supervise
from .._machine.templates import Shape, Templates
from .._machine.vm import MemoryUnusable
from .._model.errors import AlreadyExists, NotFound
from .._model.names import new_id
from .._model.options import Options
from .._model.records import Inherited, Manifest, Snapshot
from .._model.states import Phase
from .._store.folders import Folder
from .._store.home import storage_errors

_REFILL_SECONDS = 0.1  # Leaves the CPUs to the first command of the sandbox that took a spare.
_RETRY_SECONDS = 5.0

_log = logging.getLogger("qsbx")


@attrs.define(eq=False)
class Spare:
    """A ready VM. Cancelling `retire` ends it, once no create holds `lent`."""

    machine: Machine
    shape: Shape
    snapshot: Snapshot
    reservation: capacity.Reservation
    retire: trio.CancelScope
    lent: trio.Lock = attrs.Factory(trio.Lock)


class Pools:
    """`starting` bounds how many VMs start at once."""

    def __init__(self, context: Context, templates: Templates, starting: trio.Semaphore) -> None:
        self._context = attrs.evolve(context, emit=lambda _: None)  # A spare has no events.
        self._templates = templates
        self._starting = starting
        self._open: dict[str, _Pool] = {}

    @contextlib.asynccontextmanager
    async def keep(self, id: str, count: int, options: Options) -> AsyncIterator[None]:
        """Keep `count` spares ready during the block."""
        with storage_errors():
            shape = await self._templates.shape_of(options)
        self._context.capacity.require_possible(count, shape.memory)
        if id in self._open:
            raise AlreadyExists(f"there is a pool with the id {id} already")
        pool = _Pool(self._context, self._templates, self._starting, count, options)
        self._open[id] = pool
        self._context.spawn(pool.run)
        try:
            yield
        finally:
            del self._open[id]
            await pool.aclose()

    async def wait_full(self, id: str) -> None:
        if id not in self._open:
            raise _closed()
        await self._open[id].wait_full()

    @contextlib.contextmanager
    def lend(self, shape: Shape, persistent: bool) -> Iterator[Spare | None]:
        """Yield a spare, if one fits and nobody is queueing for capacity.

        Whatever the block has not taken from the spare is then cleared away.
        """
        if (spare := self._take(shape, persistent)) is None:
            yield None
            return
        spare.lent.acquire_nowait()
        try:
            yield spare
        finally:
            spare.lent.release()
            spare.retire.cancel()

    def _take(self, shape: Shape, persistent: bool) -> Spare | None:
        if self._context.capacity.has_queue:
            return None
        for pool in self._open.values():
            for spare in list(pool.ready):
                vm, image = spare.machine.vm, spare.shape.image
                if (
                    shape.image.tenant is None
                    and image.name == shape.image.name
                    and image != shape.image
                ):
                    pool.ready.remove(spare)
                    spare.retire.cancel()
                elif (spare.shape, spare.machine.manifest.persistent) == (shape, persistent) and (
                    vm is not None and not vm.ended.is_set() and not spare.retire.cancel_called
                ):
                    pool.ready.remove(spare)
                    return spare
        return None

    async def aclose(self) -> None:
        for pool in list(self._open.values()):
            await pool.aclose()


def _closed() -> NotFound:
    return NotFound("the pool has closed, as it does when its server restarts")


@attrs.define(eq=False)
class _Pool:
    _context: Context
    _templates: Templates
    _starting: trio.Semaphore
    _count: int
    _options: Options
    _failure: Exception | None = None
    _changed: trio.Event = attrs.Factory(trio.Event)
    _ended: trio.Event = attrs.Factory(trio.Event)
    _running: trio.CancelScope = attrs.Factory(trio.CancelScope)
    ready: list[Spare] = attrs.Factory(list)

    async def run(self) -> None:
        try:
            with self._running:
                async with trio.open_nursery() as nursery:
                    for _ in range(self._count):
                        nursery.start_soon(self._keep_one)
        finally:
            self._ended.set()
            self._notify(_closed())

    async def wait_full(self) -> None:
        while len(self.ready) < self._count:
            if self._failure is not None:
                raise copy.copy(self._failure)
            await self._changed.wait()

    async def aclose(self) -> None:
        self._running.cancel()
        with trio.CancelScope(shield=True):
            await self._ended.wait()

    def _notify(self, failure: Exception | None) -> None:
        self._failure = failure
        self._changed.set()
        self._changed = trio.Event()

    async def _keep_one(self) -> None:
        while True:
            try:
                with storage_errors(), trio.CancelScope() as retire:
                    try:
                        await self._make_and_hold(retire)
                    except MemoryUnusable:  # Its template has been removed.
                        await self._make_and_hold(retire)
            except Exception as error:
                if self._failure is None:
                    _log.warning("a pool cannot start a spare: %s", error)
                self._notify(error)
                await trio.sleep(_RETRY_SECONDS)
            await trio.sleep(_REFILL_SECONDS)

    async def _make_and_hold(self, retire: trio.CancelScope) -> None:
        home, shape = self._context.home, await self._templates.shape_of(self._options)
        async with contextlib.AsyncExitStack() as stack:
            waiting = self._context.capacity.for_spare(shape.memory, retire.cancel)
            reservation = await stack.enter_async_context(waiting)
            capacity.require_not_draining(home)
            folder = await stack.enter_async_context(home.staging())
            async with self._starting, home.staging() as source:
                snapshot = await self._templates.link(shape, source)
                machine = self._new_machine(snapshot, source, folder)
                spare = Spare(machine, shape, snapshot, reservation, retire)
                stack.push_async_callback(_end, spare)
                try:
                    await machine.transition(power.from_saved)
                except MemoryUnusable:
                    await self._templates.discard(snapshot)
                    raise
                vm = machine.vm
                assert vm is not None
                async with vm.step("warm up a spare"):
                    await vm.warm_up()
            self.ready.append(spare)
            self._notify(None)
            try:
                await vm.ended.wait()
            finally:
                if spare in self.ready:
                    self.ready.remove(spare)

    def _new_machine(self, snapshot: Snapshot, source: Folder, folder: Folder) -> Machine:
        inherited = Inherited(
            persistent=bool(self._options.persistent),
            expires_at=None,
            idle=None,
            accel=snapshot.hardware.accel,
        )
        manifest = Manifest.new(id := new_id(), id, self._context.home.owner, inherited, snapshot)
        manifest = snapshots.instantiate(manifest, snapshot, source, folder)
        return Machine(self._context, manifest, supervise, (Phase.SPARE, folder))


async def _end(spare: Spare) -> None:
    with trio.CancelScope(shield=True):
        async with spare.lent:
            spare.machine.end("its pool no longer needs it")
            if spare.machine.vm is not None:
                spare.machine.vm.abort()  # Which also ends a start that is under way.
            await spare.machine.transition(Transition.drop_vm, final=True)

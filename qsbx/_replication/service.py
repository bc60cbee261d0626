"""A host's replication: the calls that it answers, and what it does in the background."""

import contextlib
import functools
import logging
import time
import weakref
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

import trio

from .. import _tasks
from .._bucket import collection, entries, hosts
from .._machine.context import Context, Replicas
from .._machine.machine import Machine
from .._model.errors import Error, SandboxGone, StorageError, StoreUnavailable
from .._model.events import Arrived, Departed, Event, Persisted, Recovered, StateChanged
from .._model.imaging import InspectImage
from .._model.info import Removal
from .._model.records import Manifest, Release
from .._model.states import State
from .._model.storing import StoreInfo
from .._model.transport import Moved, Request, Scope
from .._store.folders import Folder
from .._store.home import blocking, storage_errors
from . import eviction, leases, listing, mirroring, naming, persisting
from .link import Link
from .recovering import Recovery
from .registry import Registry

OPEN_SECONDS, CLOSE_SECONDS = 5, 120  # How long a host waits for its store.
RETRY_SECONDS, MIRROR_SECONDS = 30, 60
_TICK_SECONDS, _EVICT_SECONDS = 1.0, 10
_UPLOADS = 2  # In the background, at once.
_NOTICE_SECONDS = 3600  # A notice whose lease has not been taken by then is dropped.

_FOR_TENANTS = "the store cannot be used"  # Its address and its own words are the operator's.

_log = logging.getLogger("qsbx")


class Replication(Replicas):
    def __init__(self, context: Context, registry: Registry, url: str, interval: float) -> None:
        self._link, self._registry, self._interval = Link(context, url), registry, interval
        self._context, self._home = context, context.home
        self.recovery, self._names = Recovery(self._link, registry), naming.Names(self._link)
        self._turns = weakref.WeakValueDictionary[str, trio.Lock]()
        self._due: dict[str, float] = {}  # When each sandbox is next to be stored.
        self._storing: set[str] = set()
        self._failures: dict[str, str] = {}
        self._unstored: dict[str, str] = {}
        self._mirror_at, self._searched, self._owned = 0.0, "", set[str]()
        self._background = contextlib.AsyncExitStack()

    async def open(self) -> None:
        """Raise if the store is unfit. One that is down is tried again in the background."""
        with contextlib.suppress(StoreUnavailable):
            await self._link.reach(OPEN_SECONDS)
            # Before any call can wake a sandbox that another host has now.
            with self._reported("replicated"):
                await self._read_notices()
        self._context.replicas.current = self
        for job in (
            functools.partial(self._every, _TICK_SECONDS, self._find_unstored),
            functools.partial(self._every, hosts.RENEW_SECONDS, self._link.renew, always=True),
            functools.partial(self._every, hosts.RENEW_SECONDS, self._read_notices),
            functools.partial(self._every, _TICK_SECONDS, self._mirror_if_due),
            functools.partial(self._every, _TICK_SECONDS, functools.partial(self.make_room, 0)),
            functools.partial(self._every, collection.INTERVAL_SECONDS / 24, self._collect_if_due),
            self._keep_storing,
        ):
            await self._background.enter_async_context(_tasks.running(self._context.spawn, job))

    async def stop(self) -> None:
        await self._background.aclose()

    async def close(self) -> None:
        """Store what the closed host has left, and say that it has gone."""
        with trio.move_on_after(CLOSE_SECONDS), self._reported("stored at the close"):
            await self._link.reach(OPEN_SECONDS)
            async with _tasks.open_nursery() as nursery:
                nursery.start_soon(self._every, hosts.RENEW_SECONDS, self._link.renew)
                for machine in list(self._registry.owned.values()):
                    if machine.manifest.guest_key and self._needs_storing(machine.manifest):
                        await self._store(machine)
                await self._mirror()
                nursery.cancel_scope.cancel()
            await self._link.leave()
            return
        _log.warning("the store may lack this host's last changes; the home's next host sends them")

    def problem_of(self, manifest: Manifest) -> str:
        if not manifest.persistent:
            return ""
        problem = self._link.problem or self._failures.get(manifest.id, "")
        return _FOR_TENANTS if problem and manifest.tenant else problem

    async def persist(self, machine: Machine) -> Persisted:
        async with self._turns.setdefault(machine.id, trio.Lock()):
            try:
                with storage_errors():
                    done = await persisting.persist(self._link, self._registry, machine)
            finally:
                if machine.state is State.RUNNING:
                    self._plan(machine.id, at_once=False)
        self._failures.pop(machine.id, None)
        return done

    async def describe(self, tenant: str | None) -> StoreInfo:
        link = self._link
        problem = link.problem
        try:
            found = () if problem else await listing.items(link, tenant)
        except StorageError as error:
            problem, found = error.message, ()
        if tenant is not None:
            problem = problem and _FOR_TENANTS
            return StoreInfo(url="", host=link.host, problem=problem, unstored={}, items=found)
        failed = ((self._registry.owned.get(id), why) for id, why in self._failures.items())
        unstored = {f"sandbox {each.info().full_name}": why for each, why in failed if each}
        return StoreInfo(
            url=link.bucket.url,
            host=link.host,
            problem=problem,
            unstored=unstored | self._unstored,
            items=found,
        )

    async def bring_named(self, request: Request[Any], tenant: str | None) -> None:
        """Fetch what a request names and only the store has."""
        try:
            for kind, key in naming.named_by(request):
                await self._names.bring(kind, key, tenant)
        except StoreUnavailable:
            # Imports and builds look for images that they can do without.
            if not isinstance(request, InspectImage):
                raise

    async def collect(self) -> Removal:
        link = self._link
        await link.renew()
        await self._mirror()
        await blocking(self._home.page_digests.trim)
        check = trio.from_thread.check_cancelled
        return await link.run(collection.collect, link.directory, check)

    async def make_room(self, size: int) -> None:
        if self._link.problem or not eviction.is_short(self._link, size):
            return
        sleepers = filter(eviction.may_evict, list(self._registry.owned.values()))
        # A create may be waiting for this, so the store gets one failure, and little time.
        with trio.move_on_after(_EVICT_SECONDS), contextlib.suppress(StoreUnavailable):
            for machine in sorted(sleepers, key=lambda each: each.info().stored_at or 0):
                if eviction.is_short(self._link, size) and machine.id not in self._failures:
                    with self._failing_for(machine, unless=StoreUnavailable):
                        await eviction.evict(self._link, machine)

    async def fetch(self, manifest: Manifest, into: Folder) -> None:
        await eviction.fetch(self._link, manifest, into)

    def note(self, event: Event) -> None:
        machine = self._registry.owned.get(event.sandbox or "")
        if isinstance(event, Departed) and machine and (stored := machine.manifest.stored):
            left = Release(
                store=stored.store, sandbox=machine.id, leases=stored.leases, moved_to=event.url
            )
            self._context.spawn(functools.partial(self._release, left))
        elif event.sandbox in self._link.capturing:
            pass
        elif isinstance(event, StateChanged | Arrived | Recovered):
            if machine is not None and machine.manifest.stored is not None:
                eviction.keep_chains_short(machine)
            self._plan(event.sandbox, at_once=not isinstance(event, StateChanged))
            if not isinstance(event, StateChanged) or event.state is State.DESTROYED:
                self._mirror_at = 0

    def note_change(self, sandbox: str) -> None:
        self._plan(sandbox, at_once=False)

    def note_answered(self, request: Request[Any]) -> None:
        if request.scope in (Scope.MANAGE, Scope.ADMIN) and request.op not in ("persist", "put"):
            self._plan(getattr(request, "sandbox", None), at_once=False)
            self._mirror_at = 0

    def _needs_storing(self, manifest: Manifest) -> bool:
        is_here = manifest.stored is not None and manifest.stored.store == self._link.id
        return manifest.persistent and not (manifest.is_stored and (is_here or not self._link.id))

    def _plan(self, id: str | None, *, at_once: bool) -> None:
        """One that runs is stored after the interval, and any other now."""
        if id is not None:
            machine = self._registry.owned.get(id)
            runs = machine is not None and machine.state in (State.RUNNING, State.CREATING)
            at = trio.current_time() + (self._interval if runs and not at_once else 0)
            # One that this process does not own is looked at when its turn comes.
            is_wanted = machine.manifest.persistent if machine else id in self._home.sandboxes
            if is_wanted:
                self._due[id] = min(at, self._due.get(id, at))
            else:
                self._due.pop(id, None)

    async def _find_unstored(self) -> None:
        """Plan for those that no event tells of: the adopted, and all when the store is new."""
        if self._searched != self._link.id:
            self._searched, self._owned = self._link.id, set()
            for _, manifest in self._home.sandboxes.items():
                if self._needs_storing(manifest) and manifest.guest_key:
                    self._plan(manifest.id, at_once=True)
                await trio.lowlevel.checkpoint()
            self._mirror_at = 0
        for id in self._registry.owned.keys() - self._owned:
            self._plan(id, at_once=False)
        self._owned = set(self._registry.owned)

    async def _keep_storing(self) -> None:
        slots = trio.Semaphore(_UPLOADS)

        async def store(id: str) -> None:
            try:
                with contextlib.suppress(Moved, SandboxGone), self._reported("adopted"):
                    machine = await self._registry.machine(id)
                    if self._needs_storing(machine.manifest) and not machine.is_ending:
                        await self._store(machine)
            finally:
                self._storing.remove(id)
                slots.release()

        async with trio.open_nursery() as nursery:
            while True:
                await trio.sleep(_TICK_SECONDS)
                now = trio.current_time()
                for id in sorted(
                    (id for id, at in self._due.items() if at <= now), key=self._due.__getitem__
                ):
                    if self._link.id and not self._link.problem and id not in self._storing:
                        await slots.acquire()
                        self._due.pop(id, None)
                        self._storing.add(id)
                        nursery.start_soon(store, id)
                self._failures = {
                    k: v for k, v in self._failures.items() if k in self._registry.owned
                }

    async def _store(self, machine: Machine) -> None:
        if machine.state is not State.CREATING:
            with self._failing_for(machine):
                await self.persist(machine)
        if machine.id in self._failures:
            self._due[machine.id] = trio.current_time() + min(RETRY_SECONDS, self._interval)
        elif machine.state is not State.PAUSED and self._needs_storing(machine.manifest):
            self._plan(machine.id, at_once=False)

    @contextlib.contextmanager
    def _failing_for(
        self, machine: Machine, unless: type[Error] | tuple[()] = ()
    ) -> Iterator[None]:
        try:
            with storage_errors():
                yield
        except unless:
            raise
        except Error as error:
            if not machine.is_ending or not isinstance(error, SandboxGone):
                if self._failures.get(machine.id) != error.message:
                    _log.warning("%s is not stored: %s", machine.manifest.name, error.message)
                self._failures[machine.id] = error.message

    @contextlib.contextmanager
    def _reported(self, what: str) -> Iterator[None]:
        """The next renewal reports a store that is down."""
        try:
            with storage_errors():
                yield
        except (Moved, SandboxGone):
            raise
        except StoreUnavailable:
            pass
        except Error as error:
            _log.warning("something could not be %s: %s", what, error.message)
        except Exception:  # The next sandbox, or the next round, must still have its turn.
            _log.exception("something could not be %s", what)

    async def _every(
        self, seconds: float, job: Callable[[], Awaitable[object]], *, always: bool = False
    ) -> None:
        while True:
            await trio.sleep(seconds)
            if always:
                with contextlib.suppress(Error, OSError):
                    await job()
            elif self._link.id and not self._link.problem:
                with contextlib.suppress(Moved, SandboxGone), self._reported("replicated"):
                    await job()

    async def _read_notices(self) -> None:
        """Give up each sandbox that another host has recovered."""
        link = self._link
        for id, at in (await link.run(hosts.notices, link.host)).items():
            with contextlib.suppress(Moved, SandboxGone):  # Its owner reads the notice too.
                found = await link.run(entries.read, entries.sandbox_key(id))
                manifest, entry = self._home.sandboxes.read(id), found and found.entry
                stored = manifest and manifest.stored
                if stored and stored.store == link.id:
                    if not leases.holds(stored, entry, link.host):
                        await leases.give_up(
                            self._registry, await self._registry.machine(id), entry
                        )
                    if id in self._home.sandboxes and time.time() - at < _NOTICE_SECONDS:
                        continue
                await link.run(hosts.dismiss, link.host, id)

    async def _release(self, release: Release) -> None:
        await blocking(self._home.release, release)
        self._mirror_at = 0

    async def _mirror_if_due(self) -> None:
        if self._mirror_at <= trio.current_time():
            self._mirror_at = trio.current_time() + MIRROR_SECONDS
            try:
                await self._mirror()
            except StoreUnavailable:
                self._mirror_at = min(self._mirror_at, trio.current_time() + hosts.RENEW_SECONDS)
                raise

    async def _mirror(self) -> None:
        """A destroyed sandbox leaves the store after the volumes that it wrote are sent there."""
        link, home = self._link, self._home
        async with home.lock("store"):
            listed = await blocking(lambda: list(home.releases.items()))
            for of_sandboxes in (False, True):
                for folder, release in listed:
                    if release.store == link.id and (release.mirror is None) == of_sandboxes:
                        await mirroring.tell_of_release(link, release)
                        await home.discard(folder)
                if not of_sandboxes:
                    self._unstored = await mirroring.store_all(link)

    async def _collect_if_due(self) -> None:
        await blocking(self._home.page_digests.trim)
        if await self._link.run(collection.is_due):
            await self.collect()

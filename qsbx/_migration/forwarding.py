"""What a host does for sandboxes that have left: directing clients, and relaying connections."""

import contextlib
import functools
import math
import time
import weakref
from collections import OrderedDict
from collections.abc import AsyncIterator, Iterator
from typing import Any

import attrs
import trio

from .._machine.context import Context
from .._machine.machine import Machine, Transition
from .._model import codec
from .._model import migration as m
from .._model.errors import Error, NotFound
from .._model.guest import GuestRequest
from .._model.records import Departure, Leaving, Manifest, Route
from .._model.transport import REQUESTS, Use
from .._remote.remote import Remote, visit
from .._remote.router import Router
from .._remote.wire import Dialler
from .._store.home import blocking
from . import next_hosts

_NOTICE_SECONDS = 2.0  # For connected clients to hear of a move, and follow it.
_RECONNECT_SECONDS = 60.0
_POLL_SECONDS = 0.25
_MAX_QUEUED = 4096  # For each client. One that misses a move follows at its next call.
_MAX_ROUTES = 4096
_MAX_POSTS, _POSTS_AT_ONCE = 65536, 16


class Forwarding:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._home = context.home
        self.outbox = next_hosts.Outbox(context)
        self._recent: dict[str, Departure] = {}  # Under way, or not yet on disk.
        self._routes: OrderedDict[tuple[str, str | None], Route] = OrderedDict()
        self._turns = weakref.WeakValueDictionary[object, trio.Lock]()
        self._posting = trio.Semaphore(_POSTS_AT_ONCE)
        self._watchers: set[trio.MemorySendChannel[m.MoveNotice]] = set()
        self._relaying: set[Machine] = set()
        self._left_at = -math.inf
        self._posts = 0

    def find(self, id: str) -> Departure | None:
        return self._recent.get(id) or self._home.departures.read(id)

    def pending(self) -> m.PendingRelays:
        relayed = sum(len(machine.gate.connection_ids()) for machine in self._relaying)
        telling = trio.current_time() - self._left_at < _NOTICE_SECONDS
        return m.PendingRelays(relayed=relayed, telling=telling)

    @contextlib.asynccontextmanager
    async def watch(self) -> AsyncIterator[AsyncIterator[m.MoveNotice]]:
        sender, receiver = trio.open_memory_channel[m.MoveNotice](_MAX_QUEUED)
        self._watchers.add(sender)
        try:
            yield receiver
        finally:
            self._watchers.remove(sender)

    def announce(self, machine: Machine, leaving: Leaving, *, done: bool = False) -> None:
        self._recent[machine.id] = _departure(machine.manifest, leaving)
        for watcher in self._watchers:
            with contextlib.suppress(trio.WouldBlock):
                watcher.send_nowait(m.MoveNotice(sandbox=machine.id, done=done))

    async def call_off(self, machine: Machine, leaving: Leaving) -> None:
        """Forget a move that has failed, and have its destination do so once it can be told."""
        self._recent.pop(machine.id, None)
        await self.outbox.add([leaving], None)

    def begin(self, t: Transition, leaving: Leaving, relay: str) -> None:
        """Hand a sandbox over, and carry its open connections as the client `relay`."""
        machine, id, spawn = t.machine, t.manifest.id, self._context.spawn
        remote = Remote(Dialler.of(leaving.to), relay, _RECONNECT_SECONDS)
        onward = Router(remote, spawn)
        t.hand_over(leaving.to.url, onward)
        self._left_at = trio.current_time()
        self._relaying.add(machine)
        remote.start(spawn)
        onward.follow_migrations(_RECONNECT_SECONDS, id)
        spawn(functools.partial(self._relay, machine, onward, list(_unsent(machine))))
        self.announce(machine, leaving, done=True)

    async def record(self, manifest: Manifest, leaving: Leaving) -> None:
        departure = _departure(manifest, leaving)
        await blocking(self._home.departures.put, manifest.id, departure)
        if (recent := self._recent.get(manifest.id)) and recent.leaving == leaving:
            del self._recent[manifest.id]

    async def locate(self, request: m.Locate) -> Route:
        if (departure := self.find(request.id)) is None:
            raise NotFound(f"the sandbox {request.id} has not moved from this host")
        leaving, holder = departure.leaving, request.holder
        key = (leaving.move, holder.id if holder else None)
        async with self._turns.setdefault(key, trio.Lock()):
            if key not in self._routes:
                # Store the route first, so that a revocation can follow a move under way.
                with contextlib.suppress(OSError):  # Clients must follow even from a full disk.
                    await blocking(next_hosts.keep, self._home, departure)
                async with visit(leaving.to, self._context.spawn) as remote:
                    token = await remote.call(m.Delegate(move=leaving.move, holder=holder))
                self._routes[key] = attrs.evolve(leaving.to, token=token)
                if len(self._routes) > _MAX_ROUTES:
                    self._routes.popitem(last=False)
            return self._routes[key]

    def pass_on(self, request: GuestRequest[Any]) -> None:
        """Forward a request that has no reply, since its sender cannot be redirected."""

        async def send(to: Route) -> None:
            async with self._posting:
                with trio.move_on_after(_RECONNECT_SECONDS), contextlib.suppress(Error):
                    async with visit(to, self._context.spawn) as remote:
                        await remote.call(request)
            self._posts -= 1

        if self._posts < _MAX_POSTS and (departure := self.find(request.sandbox)) is not None:
            self._posts += 1
            self._context.spawn(functools.partial(send, departure.leaving.to))

    async def withdraw(self, holder: str) -> None:
        """Queue the revocation of the tokens that stand for one of this host's."""
        departures = [*self._recent.values(), *await blocking(next_hosts.list_all, self._home)]
        await self.outbox.add((each.leaving for each in departures), holder)

    async def _relay(
        self,
        machine: Machine,
        onward: Router,
        unsent: list[GuestRequest[Any]],
    ) -> None:
        with contextlib.suppress(Error):
            for request in unsent:
                await onward.call(request)
            await onward.call(m.BindLifetime(sandbox=machine.id, destroy=False))
        while machine.gate.connection_ids():
            await trio.sleep(_POLL_SECONDS)
        self._relaying.remove(machine)
        await onward.aclose()


def _departure(manifest: Manifest, leaving: Leaving) -> Departure:
    return Departure(name=manifest.name, tenant=manifest.tenant, leaving=leaving, at=time.time())


def _unsent(machine: Machine) -> Iterator[GuestRequest[Any]]:
    """Yield the requests that nobody waits for, and that the agent has yet to answer."""
    envelope = {"sandbox": machine.id, "epoch": machine.manifest.epoch}
    for id, op, args in machine.channel.unanswered():
        if op in REQUESTS and REQUESTS[op].use is Use.POSTED:
            kind: Any = REQUESTS[op]
            yield codec.load(kind, {**args, **envelope, "call_id": id})

"""Answering requests: what is recorded, and which part of the host does the work."""

import contextlib
import functools
from collections.abc import AsyncIterator, Iterator
from typing import Any, cast

import trio

from .._audit.reader import Reading
from .._audit.verify import verify
from .._images.catalogue import Catalogue
from .._machine import clients, lifecycle, snapshots, volumes, watching
from .._machine.context import Context
from .._machine.machine import Machine
from .._model import migration
from .._model import requests as r
from .._model.audit import ReadAudit, VerifyAudit
from .._model.errors import InvalidOption, SandboxGone
from .._model.exposure import Expose, ListExposures, Unexpose
from .._model.guest import GuestRequest, Run, Spawn
from .._model.imaging import CommitImage, ImageRequest
from .._model.info import Removal, SandboxInfo, checkpoint_info
from .._model.records import Volume
from .._model.tokens import CreateToken, ListTokens, RevokeToken
from .._model.transport import Done, Migrated, Principal, R, Request, Use
from .._model.watching import ReadConsole, ReadStats, TakePeek
from .._store import folders
from .._store.home import storage_errors
from . import audit_events, checkpoints, collection, exposures, tokens
from .archives import Archives
from .bus import Bus
from .creation import Creator
from .imaging import Imaging
from .moves import Moves
from .registry import Registry, no_sandbox


class Dispatcher:
    def __init__(self, context: Context, bus: Bus) -> None:
        self._home = context.home
        self.context = context
        self.bus = bus
        self._images = Catalogue(context.home, bus.emit)
        self._archives = Archives(context.home, self._images)
        self.registry = Registry(context)
        self._creator = Creator(context, self.registry, self._images)
        self._imaging = Imaging(context, self._images, self._archives, self.registry, self._creator)
        self.moves = Moves(context, self.registry)
        self._calls: set[trio.CancelScope] = set()
        self._drained = trio.Event()
        self.stopping = self._closed = False

    async def call(self, principal: Principal, request: Request[R]) -> R:
        result: object
        await trio.lowlevel.checkpoint_if_cancelled()
        with self._while_open():
            if isinstance(request, r.SandboxRequest):
                result = await self._call_sandbox(principal, request)
            else:
                with audit_events.recorded(self.bus.emit, principal, request), storage_errors():
                    result = await self._call_host(request)
            if isinstance(request, r.Create | r.Fork):
                # A new sandbox's own trail also says who made it.
                for info in result if isinstance(result, tuple) else [result]:
                    self.bus.emit(
                        audit_events.requested(principal, request, cast(SandboxInfo, info).id)
                    )
            return cast(R, Done() if request.reply is Done else result)
        raise SandboxGone("the host has closed")

    @contextlib.asynccontextmanager
    async def open_stream(self, principal: Principal, request: Request[R]) -> AsyncIterator[Any]:
        async with contextlib.AsyncExitStack() as stack:
            with (
                audit_events.recorded(self.bus.emit, principal, request) as asked,
                storage_errors(),
            ):
                items = await stack.enter_async_context(self._stream(request))
            yield (
                items if asked is None else audit_events.RecordedStream(self.bus.emit, asked, items)
            )

    @contextlib.asynccontextmanager
    async def _stream(self, request: Request[Any]) -> AsyncIterator[Any]:
        if isinstance(request, r.Events):
            if id := request.sandbox and self.registry.resolve(request.sandbox):
                with contextlib.suppress(SandboxGone):
                    await self.registry.machine(id)  # Its owner has its events.
            only = id or request.sandbox
            with self.bus.subscribe(lambda event: only in (None, event.sandbox)) as subscription:
                yield subscription
        elif isinstance(request, r.KeepPool):
            async with self._creator.pools.keep(request.id, request.count, request.options):
                yield trio.open_memory_channel[Done](0)[1]
        elif isinstance(request, r.Export):
            async with self._archives.export(request.kind, request.key) as chunks:
                yield chunks
        elif isinstance(request, migration.WatchMoves):
            with self.moves.forwarding.watch() as moves:
                yield moves
        elif isinstance(request, ReadAudit):
            yield await Reading(
                self._home.audit, request.but(key=self._log_key(request.key))
            ).start()
        else:
            raise InvalidOption(f"{request.op} is not a stream")

    def _log_key(self, key: str | None) -> str | None:
        """The log knows no tenants, so `TENANT/NAME` becomes an id."""
        if key is not None and "/" in key:
            if (id := self.registry.resolve(key)) is None:
                raise no_sandbox(key)
            return id
        return key

    async def release(self, principal: Principal) -> None:
        """Let go of all that a client holds open in the guests."""
        if not self.stopping:  # Its client goes on with the next owner.
            for machine in self.registry.owned.values():
                clients.end_session(machine, principal)

    async def close(self) -> None:
        """Refuse further calls, end those in flight, and give up every sandbox."""
        self._closed = True
        for scope in self._calls:
            scope.cancel()
        if self._calls:
            await self._drained.wait()
        await self._creator.pools.aclose()
        await self.moves.arrivals.close()
        await self.registry.close()

    @contextlib.contextmanager
    def _while_open(self) -> Iterator[None]:
        if self._closed:
            raise SandboxGone("the host has closed")
        with trio.CancelScope() as scope:
            self._calls.add(scope)
            try:
                yield
            finally:
                self._calls.remove(scope)
                if self._closed and not self._calls:
                    self._drained.set()

    async def _machine(self, request: r.SandboxRequest[Any]) -> Machine:
        if self._closed:
            raise SandboxGone("the host has closed")
        with storage_errors():
            return await self.registry.machine(request.sandbox)

    async def _call_sandbox(self, principal: Principal, request: r.SandboxRequest[Any]) -> object:
        try:
            machine = await self._machine(request)
        except Migrated:
            if isinstance(request, GuestRequest) and request.use is Use.POSTED:
                self.moves.forwarding.pass_on(request)
                return None
            raise
        except SandboxGone:
            if isinstance(request, r.Destroy):
                return Removal()
            raise
        with audit_events.recorded(self.bus.emit, principal, request):
            if isinstance(request, GuestRequest | migration.BindLifetime):
                machine.clients.add(principal)
                machine.expected.discard(principal.client)
            if isinstance(request, migration.BindLifetime) and request.destroy:
                machine.tied_to = principal.client
            if isinstance(request, GuestRequest):
                return await self._call_guest(machine, request)
            with storage_errors():
                return await self._manage(machine, request)

    async def _call_guest(self, machine: Machine, request: GuestRequest[Any]) -> object:
        send = functools.partial(lifecycle.call, machine, request)
        if not isinstance(request, Run | Spawn):
            return await send()
        id, command = request.spec.id, str(request.spec)[:200]
        try:
            reply = await send()
        except trio.Cancelled:
            clients.follow_command(machine, id, command)
            raise
        clients.follow_command(machine, id, command, reply.exit)
        return reply

    async def _manage(self, machine: Machine, request: r.SandboxRequest[Any]) -> object:
        match request:
            case r.Info():
                await trio.lowlevel.checkpoint()
                return machine.info()
            case ReadStats():
                return await watching.stats(machine)
            case TakePeek():
                return await watching.peek(machine)
            case ReadConsole():
                return watching.console(machine)
            case r.Pause():
                await lifecycle.pause(machine)
            case r.Sleep():
                await lifecycle.sleep(machine)
            case r.Wake():
                await lifecycle.wake(machine)
            case r.Stop():
                await lifecycle.stop(machine)
            case r.Start():
                await lifecycle.start(machine)
            case r.Reboot():
                await lifecycle.reboot(machine)
            case r.Update():
                await lifecycle.update(machine, request.options)
            case r.Destroy():
                if machine.manifest.leaving is not None:  # The copy that counts may not be this.
                    await machine.transition(trio.lowlevel.checkpoint)
                return await self.registry.destroy(machine, request.why)
            case r.TakeCheckpoint():
                return checkpoint_info(await checkpoints.take(self._home, machine, request.name))
            case r.Restore():
                async with self._home.draft() as source:
                    key, tenant = request.checkpoint, machine.manifest.tenant
                    folder = checkpoints.locate_own(self._home, key, tenant)
                    snapshot = checkpoints.borrow(folder, key, source)
                    await snapshots.restore(machine, snapshot, source)
            case migration.Migrate():
                return await self.moves.departures.migrate(machine, request)
            case migration.Reclaim():
                await self.moves.departures.reclaim(machine)
            case migration.BindLifetime():
                pass
            case Expose():
                return await exposures.expose(self.context.gateway, machine, request)
            case ListExposures():
                return tuple(each.exposure for each in exposures.live(machine))
            case Unexpose():
                await exposures.unexpose(self.context.gateway, machine, request.key)
            case CommitImage():
                return await self._imaging.commit(machine, request)
            case r.Fork():
                children = await self._creator.fork(machine, request.count, request.options)
                return tuple(child.info() for child in children)
            case _:
                raise InvalidOption(f"{request.op} is not a call")
        return None

    async def _call_host(self, request: Request[Any]) -> object:
        home, archives = self._home, self._archives
        await trio.lowlevel.checkpoint()
        match request:
            case r.Create():
                return (await self._creator.create(request.options)).info()
            case r.WaitForPool():
                await self._creator.pools.wait_full(request.id)
            case r.Find():
                return await self.registry.find(request.key)
            case r.ListSandboxes():
                return tuple(self.registry.list(request.labels, request.state))
            case r.ListCheckpoints():
                id = request.sandbox and (self.registry.resolve(request.sandbox) or request.sandbox)
                return tuple(map(checkpoint_info, checkpoints.list_all(home, id)))
            case r.RemoveCheckpoint():
                await checkpoints.remove(home, request.key)
            case ImageRequest():
                return await self._imaging.call(request)
            case r.CreateVolume():
                created = await volumes.create(home, request.name, request.size, request.tenant)
                return volumes.describe(home, created)
            case r.ListVolumes():
                found = folders.read_all(Volume, home.volumes)
                return tuple(volumes.describe(home, volume) for _, volume in found)
            case r.RemoveVolume():
                await volumes.remove(home, request.name)
            case r.Upload():
                await archives.upload(request.id, request.offset, request.data)
            case r.ImportCheckpoint():
                return checkpoint_info(
                    await archives.import_checkpoint(request.upload, request.name)
                )
            case r.ImportVolume():
                imported = await archives.import_volume(request.upload, request.name)
                return volumes.describe(home, imported)
            case r.Collect():
                return await collection.collect(
                    home,
                    self.registry,
                    self.moves.retirement,
                    request.template_limit,
                    request.audit_older_than,
                )
            case CreateToken():
                within = request.within and await self.registry.find(request.within)
                return await tokens.create(home, request, within.id if within else None)
            case ListTokens():
                return await self.moves.list_tokens()
            case RevokeToken():
                await tokens.revoke(home, request.key, self.moves.forwarding.withdraw)
            case VerifyAudit():
                return await verify(home.audit, request.but(key=self._log_key(request.key)))
            case _:
                return await self.moves.call(request)
        return None

"""The table of requests: for each, the part of the host that answers it.

A new call is a request in `_model`, a row here, and a method of a handle in `_api`. A request to
the guest needs no row, since the agent's handler of the same name answers it.
"""

import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from typing import Any, TypeVar

import trio

from .._audit.reader import Reading
from .._audit.verify import verify
from .._images.catalogue import Catalogue
from .._machine import lifecycle, stats, volumes
from .._machine.context import Context
from .._machine.machine import Machine
from .._model import audit, exposure, imaging, storing, watching
from .._model import migration as m
from .._model import requests as r
from .._model.errors import InvalidOption, SandboxGone, StorageError
from .._model.info import Removal, checkpoint_info, image_details, image_info
from .._model.tokens import CreateToken, ListTokens, MakeConsoleLink, NewToken, RevokeToken
from .._model.transport import Done, Request
from .._model.units import format_size
from .._store import disk_use
from .._store.home import blocking
from . import checkpoints, collection, exposures, sessions, tokens
from .archives import Archives
from .bus import Bus
from .creation import Creator
from .imaging import Imaging
from .moves import Moves
from .registry import Registry, no_sandbox
from .storing import Storing

T = TypeVar("T")
Q = TypeVar("Q", bound=Request[Any])
S = TypeVar("S", bound=r.SandboxRequest[Any])
Stream = AbstractAsyncContextManager[AsyncIterator[Any]]


class Services:
    """The parts of one host."""

    def __init__(self, context: Context, bus: Bus) -> None:
        self.context, self.home, self.bus = context, context.home, bus
        self.registry = Registry(context, lambda machine: self.moves.before_adopting(machine))
        self.moves: Moves = Moves(context, self.registry)
        self.images = Catalogue(context.home, bus.emit)
        self.archives = Archives(context.home, self.images)
        self.creator = Creator(context, self.registry, self.images)
        self.imaging = Imaging(context, self.images)
        self.store, self.sessions = Storing(), sessions.Sessions(context.home)
        # A server's. It returns the HTTP address, and if given True it may begin to listen at one.
        self.find_console: Callable[[bool], Awaitable[str]] | None = None


# A call's handler returns the reply, or something to await for it.
HOST_CALLS: dict[type, Callable[[Services, Any], object]] = {}
SANDBOX_CALLS: dict[type, Callable[[Services, Machine, Any], object]] = {}
STREAMS: dict[type, Callable[[Services, Any], Stream]] = {}


def _host(kind: type[Q], handler: Callable[[Services, Q], object]) -> None:
    HOST_CALLS[kind] = handler


def _sandbox(kind: type[S], handler: Callable[[Services, Machine, S], object]) -> None:
    """The handler runs in the process that owns the sandbox."""
    SANDBOX_CALLS[kind] = handler


def _stream(kind: type[Q], handler: Callable[[Services, Q], Stream]) -> None:
    STREAMS[kind] = handler


async def _then(result: Awaitable[T], convert: Callable[[T], object]) -> object:
    return convert(await result)


async def _destroy(host: Services, machine: Machine, request: r.Destroy) -> Removal:
    if machine.manifest.leaving is not None:  # The copy that counts may not be this one.
        await machine.wait_for_turn()
    return await host.registry.destroy(machine, request.why)


async def _fork(host: Services, machine: Machine, request: r.Fork) -> object:
    children = await host.creator.fork(machine, request.count, request.options)
    return tuple(child.info() for child in children)


def _list_checkpoints(host: Services, request: r.ListCheckpoints) -> object:
    id = request.sandbox and (host.registry.resolve(request.sandbox) or request.sandbox)
    found = () if id and "/" in id else host.home.checkpoints.of(id)
    return tuple(map(checkpoint_info, found))


async def _create_token(host: Services, request: CreateToken) -> NewToken:
    within = request.within and await host.registry.find(request.within)
    return await tokens.create(host.home, request, within.id if within else None)


async def _make_console_link(host: Services, request: MakeConsoleLink) -> str:
    if host.find_console is None:
        raise InvalidOption("only a server has a console", hint="run `qsbx console`")
    url = await host.find_console(request.token is None)
    token = request.token or await sessions.owners_token(host.home)
    return f"{url}/#/sign-in?link={await host.sessions.begin(token, sessions.LINK)}"


async def _collect(host: Services, request: r.Collect) -> Removal:
    local = await collection.collect(host.home, host.registry, host.moves.retirement, request)
    if host.store.replication is None:
        return local
    try:
        stored = await host.store.replication.collect()
    except StorageError as error:
        stored = Removal(kept=(f"all in the store, since {error.message}",))
    freed = [f"{said}, of {format_size(stored.freed)}" for said in stored.removed]
    return Removal(removed=(*local.removed, *freed), kept=stored.kept, freed=local.freed)


def _log_key(host: Services, key: str | None) -> str | None:
    """The audit log knows no tenants, so `TENANT/NAME` becomes an id."""
    if key is None or "/" not in key:
        return key
    if (id := host.registry.resolve(key)) is None:
        raise no_sandbox(key)
    return id


@contextlib.asynccontextmanager
async def _events(host: Services, request: r.Events) -> AsyncIterator[Any]:
    if id := request.sandbox and host.registry.resolve(request.sandbox):
        with contextlib.suppress(SandboxGone):
            await host.registry.machine(id)  # Its owner has its events.
    only = id or request.sandbox
    with host.bus.subscribe(lambda event: only in (None, event.sandbox)) as subscription:
        yield subscription


@contextlib.asynccontextmanager
async def _keep_pool(host: Services, request: r.KeepPool) -> AsyncIterator[Any]:
    async with host.creator.pools.keep(request.id, request.count, request.options):
        yield trio.open_memory_channel[Done](0)[1]


@contextlib.asynccontextmanager
async def _read_audit(host: Services, request: audit.ReadAudit) -> AsyncIterator[Any]:
    yield await Reading(host.home.audit, request.but(key=_log_key(host, request.key))).start()


# Sandboxes.
_host(r.Create, lambda h, q: _then(h.creator.create(q.options), Machine.info))
_host(r.Find, lambda h, q: h.registry.find(q.key))
_host(r.ListSandboxes, lambda h, q: tuple(h.registry.list(q.labels, q.state)))
_host(r.WaitForPool, lambda h, q: h.creator.pools.wait_full(q.id))
_stream(r.KeepPool, _keep_pool)
_stream(r.Events, _events)
_sandbox(r.Info, lambda h, sb, q: _then(trio.lowlevel.checkpoint(), lambda _: sb.info()))
_sandbox(r.Pause, lambda h, sb, q: lifecycle.pause(sb))
_sandbox(r.Sleep, lambda h, sb, q: lifecycle.sleep(sb))
_sandbox(r.Wake, lambda h, sb, q: lifecycle.wake(sb))
_sandbox(r.Stop, lambda h, sb, q: lifecycle.stop(sb))
_sandbox(r.Start, lambda h, sb, q: lifecycle.start(sb))
_sandbox(r.Reboot, lambda h, sb, q: lifecycle.reboot(sb))
_sandbox(r.Update, lambda h, sb, q: lifecycle.update(sb, q.options))
_sandbox(r.Fork, _fork)
_sandbox(r.Destroy, _destroy)
_sandbox(watching.ReadStats, lambda h, sb, q: stats.stats(sb))
_sandbox(watching.TakePeek, lambda h, sb, q: stats.peek(sb))
_sandbox(watching.ReadConsole, lambda h, sb, q: stats.console(sb))
_sandbox(exposure.Expose, lambda h, sb, q: exposures.expose(sb, q))
_sandbox(exposure.ListExposures, lambda h, sb, q: tuple(e.exposure for e in exposures.live(sb)))
_sandbox(exposure.Unexpose, lambda h, sb, q: exposures.unexpose(sb, q.key))

# Checkpoints, volumes and archives.
_sandbox(r.TakeCheckpoint, lambda h, sb, q: _then(checkpoints.take(sb, q.name), checkpoint_info))
_sandbox(r.Restore, lambda h, sb, q: checkpoints.restore(sb, q.checkpoint))
_host(r.ListCheckpoints, _list_checkpoints)
_host(r.RemoveCheckpoint, lambda h, q: checkpoints.remove(h.home, h.registry.owned, q.key))
_host(r.CreateVolume, lambda h, q: volumes.create(h.home, q.name, q.size, q.tenant))
_host(r.ListVolumes, lambda h, q: tuple(volumes.describe(h.home, v) for v in h.home.volumes.all()))
_host(r.RemoveVolume, lambda h, q: volumes.remove(h.home, q.name))
_stream(r.Export, lambda h, q: h.archives.export(q))
_host(r.Upload, lambda h, q: h.archives.upload(q.id, q.offset, q.data))
_host(r.ImportCheckpoint, lambda h, q: h.archives.import_checkpoint(q.upload, q.name))
_host(r.ImportVolume, lambda h, q: h.archives.import_volume(q.upload, q.name))
_host(r.MeasureDisk, lambda h, q: blocking(disk_use.measure, h.home))
_host(r.Collect, _collect)
_host(watching.InspectHost, lambda h, q: h.context.capacity.describe(h.home))

# Images.
_host(imaging.BuildImage, lambda h, q: _then(h.images.build(q.name, force=q.force), image_info))
_host(imaging.ListImages, lambda h, q: h.imaging.list())
_host(imaging.InspectImage, lambda h, q: _then(h.images.get(q.name, q.tenant), image_details))
_host(imaging.TagImage, lambda h, q: h.imaging.tag(q))
_host(imaging.RemoveImage, lambda h, q: h.imaging.remove(q.name, q.tenant))
_host(imaging.ImportImage, lambda h, q: h.archives.import_image(q.upload, q.name))
_host(imaging.PlanImage, lambda h, q: h.imaging.plan(q))
_host(imaging.AssembleImage, lambda h, q: h.imaging.assemble(q))
_host(imaging.PrepareImage, lambda h, q: h.creator.prepare(q.options))
_sandbox(imaging.CommitImage, lambda h, sb, q: h.imaging.commit(sb, q))

# The replicated store.
_sandbox(storing.Persist, lambda h, sb, q: h.store.required.persist(sb))
_host(storing.Recover, lambda h, q: h.store.required.recovery.recover(q))
_host(storing.InspectStore, lambda h, q: h.store.describe(q.tenant))

# Tokens and the audit log.
_host(CreateToken, _create_token)
_host(MakeConsoleLink, _make_console_link)
_host(ListTokens, lambda h, q: h.moves.list_tokens())
_host(RevokeToken, lambda h, q: tokens.revoke(h.home, q.key, h.moves.forwarding.withdraw))
_stream(audit.ReadAudit, _read_audit)
_host(audit.VerifyAudit, lambda h, q: verify(h.home.audit, q.but(key=_log_key(h, q.key))))

# Migration: what a client asks, and then what a move's source asks of its destination.
_host(m.Invite, lambda h, q: h.moves.invite(q.id))
_sandbox(m.Migrate, lambda h, sb, q: h.moves.departures.migrate(sb, q))
_sandbox(m.Reclaim, lambda h, sb, q: h.moves.departures.reclaim(sb))
_sandbox(m.BindLifetime, lambda h, sb, q: None)  # The dispatcher knows who asks, and notes it.
_stream(m.WatchMoves, lambda h, q: h.moves.forwarding.watch())
_host(m.Locate, lambda h, q: h.moves.locate(q))
_host(m.CountRelays, lambda h, q: h.moves.forwarding.pending())
_host(m.SetDraining, lambda h, q: h.home.set_draining(q.draining))
_host(m.Offer, lambda h, q: h.moves.offer(q))
_host(m.Put, lambda h, q: h.moves.arrivals.put(q))
_host(m.PrepareArrival, lambda h, q: h.moves.arrivals.prepare(q.move))
_host(m.SumMemory, lambda h, q: h.moves.arrivals.sum_memory(q.move, q.blocks))
_host(m.TakeOver, lambda h, q: h.moves.take_over(q))
_host(m.Settle, lambda h, q: h.moves.settle(q.move))
_host(m.IsAlive, lambda h, q: h.moves.retirement.is_alive(q))
_host(m.Delegate, lambda h, q: h.moves.delegate(q))
_host(m.Withdraw, lambda h, q: h.moves.withdraw(q))

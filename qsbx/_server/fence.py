"""The view of a token for one sandbox, or for one tenant. What is not listed here is refused.

Whatever lies outside the view is answered for as if it did not exist.
"""

import contextlib
import functools
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from typing import Any

import attrs

from .._host import checkpoints
from .._host.registry import no_sandbox
from .._machine import volumes
from .._model import exposure, imaging, migration
from .._model import requests as r
from .._model.audit import ReadAudit, VerifyAudit
from .._model.errors import NotFound, PermissionDenied, SandboxGone, StorageError
from .._model.events import Event, EventsLost
from .._model.info import Checkpoint, Removal, SandboxInfo, checkpoint_info
from .._model.names import check_name
from .._model.options import MAX_FORKS, Options, check_range
from .._model.records import Departure, Manifest, Snapshot, Volume
from .._model.seam import Request, Scope, Transport
from .._model.tokens import Quota, TokenInfo
from .._store import folders
from . import tenancy
from .owner import Owner
from .quotas import Quotas
from .tenancy import Usage

_MAX_REMEMBERED = 65536
_TAKE_NO_ROOM = (
    r.Pause,
    r.Sleep,
    r.Stop,
    r.Start,
    r.Reboot,
    r.Destroy,
    exposure.Expose,
    exposure.Unexpose,
    migration.Migrate,
    migration.Reclaim,
)
_UNDER_QUOTA = (r.Update, r.Fork, r.TakeCheckpoint)


class Outside(Exception):
    """The request names something outside the view. `answer` is what its absence would give."""

    def __init__(self, answer: object) -> None:
        self.answer = answer


class Fence:
    def __init__(
        self, transport: Transport, token: TokenInfo, owner: Owner, quotas: Quotas
    ) -> None:
        self._transport = transport
        self._call: Callable[[Request[Any]], Awaitable[Any]] = transport.call
        self._token = token
        self._tenant = token.tenant or ""
        self._quota = token.quota or Quota()
        self._home = owner.context.home
        self._registry = owner.dispatcher.registry
        self._quotas = quotas
        self._seen: dict[str, bool] = {}

    def sees(self, id: str | None) -> bool:
        """Whether the sandbox is in the view. One that was stays so, to say why it has gone."""
        token = self._token
        if id is None or id == token.sandbox:
            return id is not None
        if token.sandbox is not None and Scope.MANAGE not in token.scopes:
            return False
        if id not in self._seen:
            try:
                manifest = folders.read(Manifest, self._home.sandboxes / check_name(id, "sandbox"))
                record = manifest or folders.read(Departure, self._home.departures / id)
            except StorageError:
                return False
            if record is None:
                return False
            if len(self._seen) >= _MAX_REMEMBERED:
                self._seen.clear()
            # A token that came with a migration also has the forks of its sandbox.
            ours = token.migration if token.sandbox else token.tenant
            its = (manifest and manifest.arrived_by) if token.sandbox else record.tenant
            self._seen[id] = ours is not None and its == ours
        return self._seen[id]

    async def call(self, request: Request[Any]) -> object:
        call = self._call
        match request:
            case r.SandboxRequest():
                if not self.sees(request.sandbox):
                    gone = SandboxGone(f"the sandbox {request.sandbox} has been destroyed")
                    raise Outside(Removal() if isinstance(request, r.Destroy) else gone)
                # Those of the narrower scopes stay within the sandbox, and take no more room.
                if request.scope in (Scope.READ, Scope.EXEC):
                    return await call(request)
                return await self._manage(request)
            case migration.Locate():
                if not self.sees(request.id):
                    raise Outside(no_sandbox(request.id))
                return await call(request)
            case migration.MoveRequest() if request.move == self._token.id:
                return await call(request)
            case r.Create() | r.CreateVolume() | r.RemoveVolume() if self._token.sandbox:
                pass
            case r.Create():
                return await self._create(request.options)
            case r.Find():
                return await self._find(request.key)
            case r.ListSandboxes():
                return tuple(info for info in await call(request) if self.sees(info.id))
            case r.ListCheckpoints():
                return tuple(filter(self._has_checkpoint, await call(request)))
            case r.RemoveCheckpoint():
                return await call(r.RemoveCheckpoint(key=self._checkpoint(request.key).id))
            case r.ListVolumes():
                tenant = "" if self._token.sandbox else self._tenant
                return tuple(each for each in await call(request) if each.tenant == tenant)
            case r.CreateVolume():
                async with self._reserve(Usage(disk=request.size)):
                    return await call(request.but(tenant=self._tenant))
            case r.RemoveVolume():
                async with self._own_volume(request.name):
                    return await call(request)
            case imaging.ListImages():
                return await call(request)
            case VerifyAudit():
                return await call(request.but(key=await self._log_of(request.key)))
        raise _refused(request.op)

    @contextlib.asynccontextmanager
    async def open_stream(self, request: Request[Any]) -> AsyncIterator[AsyncIterator[Any]]:
        async with contextlib.AsyncExitStack() as stack:

            async def enter(request: Request[Any]) -> AsyncIterator[Any]:
                return await stack.enter_async_context(self._transport.open_stream(request))

            match request:
                case r.Events():
                    await self.call(r.ListSandboxes(labels={}, state=None))  # To see them go.
                    id = (key := request.sandbox) and (self._registry.resolve(key) or key)
                    own = id if self.sees(id) else self._token.sandbox
                    shown = functools.partial(self._shows, id)
                    items: AsyncIterator[Any] = _Filtered(await enter(r.Events(sandbox=own)), shown)
                case migration.Moves():
                    items = _Filtered(await enter(request), lambda move: self.sees(move.sandbox))
                case ReadAudit():
                    items = await enter(request.but(key=await self._log_of(request.key)))
                case r.Export(kind="checkpoint"):
                    items = await enter(request.but(key=self._checkpoint(request.key).id))
                case r.Export(kind="volume") if not self._token.sandbox:
                    async with self._own_volume(request.key):
                        items = await enter(request)
                case _:
                    raise _refused(request.op)
            yield items

    async def _find(self, key: str) -> SandboxInfo:
        id = self._registry.resolve(key)
        if id is None or not self.sees(id):
            raise Outside(no_sandbox(key))
        return await self._transport.call(r.Find(key=id))

    async def _log_of(self, key: str | None) -> str:
        if (key := key or self._token.sandbox) is None:
            raise PermissionDenied("a tenant's token reads the audit log one sandbox at a time")
        if not self.sees(id := self._registry.resolve(key) or key):
            raise Outside(no_sandbox(key))
        return id

    def _has_checkpoint(self, checkpoint: Checkpoint) -> bool:
        if self._token.sandbox is not None:
            return self.sees(checkpoint.sandbox)
        return checkpoint.tenant == self._tenant

    def _checkpoint(self, key: str) -> Checkpoint:
        """Return one of its own, whose id no other checkpoint can ever come to have."""
        with contextlib.suppress(NotFound):
            snapshot = folders.read(Snapshot, checkpoints.locate(self._home, key))
            if snapshot and self._has_checkpoint(found := checkpoint_info(snapshot)):
                return found
        raise Outside(checkpoints.not_found(key))

    @contextlib.asynccontextmanager
    async def _own_volume(self, name: str) -> AsyncIterator[None]:
        """During the block the tenant cannot remove it, and so free its name for another's."""
        async with self._quotas.turn(f"volumes of {self._tenant}"):
            volume = folders.read(Volume, volumes.folder_of(self._home, name))
            if volume is None or volume.tenant != self._tenant:
                raise Outside(volumes.not_found(name))
            yield

    async def _create(self, options: Options) -> SandboxInfo:
        checkpoint = None if options.checkpoint is None else self._checkpoint(options.checkpoint)
        for mount in (options.volumes or {}).values():
            async with self._own_volume(mount.volume):  # And again as it is attached.
                pass
        options = attrs.evolve(
            tenancy.checked(self._quota, options, new_deadline=True),
            checkpoint=checkpoint.id if checkpoint else None,
            tenant=self._tenant,
        )
        async with self._reserve(tenancy.of_new(options, checkpoint)):
            return await self._transport.call(r.Create(options=options))

    async def _manage(self, request: r.SandboxRequest[Any]) -> object:
        unlimited = self._token.tenant is None and isinstance(request, _UNDER_QUOTA)
        if unlimited or isinstance(request, _TAKE_NO_ROOM):
            return await self._call(request)
        # One at a time, so that the sandbox cannot grow between being measured and being copied.
        async with self._quotas.turn(f"sandbox {request.sandbox}"):
            return await self._within_quota(request)

    async def _within_quota(self, request: r.SandboxRequest[Any]) -> object:
        info = await self._transport.call(r.Info(sandbox=request.sandbox))
        match request:
            case r.Update():
                tenancy.checked(self._quota, request.options, new_deadline=False)
                more = tenancy.of_growth(info, request.options)
            case r.Fork():
                check_range("count", request.count, 1, MAX_FORKS)
                fresh = request.options.persistent not in (None, info.persistent)
                options = tenancy.checked(self._quota, request.options, new_deadline=fresh)
                request = request.but(options=options)
                more = (tenancy.of_copy(info) + tenancy.of_growth(info, options)) * request.count
            case r.TakeCheckpoint():
                more = Usage(disk=tenancy.of_copy(info).disk + info.memory)
            case r.Restore():
                checkpoint = self._checkpoint(request.checkpoint)
                request = request.but(checkpoint=checkpoint.id)
                more = tenancy.of_new(Options(), checkpoint) + tenancy.of_copy(info) * -1
            case _:
                raise _refused(request.op)
        async with self._reserve(more):
            return await self._call(request)

    def _reserve(self, more: Usage) -> AbstractAsyncContextManager[None]:
        return self._quotas.reserve(self._tenant, self._quota, more)

    def _shows(self, only: str | None, event: Event) -> bool:
        wanted = only in (None, event.sandbox) and self.sees(event.sandbox)
        return wanted or isinstance(event, EventsLost)


class _Filtered:
    def __init__(self, items: AsyncIterator[Any], shown: Callable[[Any], bool]) -> None:
        self._items, self._shown = items, shown

    def __aiter__(self) -> "_Filtered":
        return self

    async def __anext__(self) -> Any:
        while not self._shown(item := await anext(self._items)):
            pass
        return item


def _refused(op: str) -> PermissionDenied:
    return PermissionDenied(f"a token for a tenant or for one sandbox may not {op} that")

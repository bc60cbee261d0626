"""The view of a token for one sandbox, or for one tenant. What is not listed here is refused.

Whatever lies outside the view is answered for as if it did not exist.
"""

import contextlib
import functools
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import Any

import attrs

from .._host import checkpoints
from .._host.registry import no_sandbox
from .._machine import volumes
from .._model import exposure, imaging, migration
from .._model import requests as r
from .._model.audit import ReadAudit, VerifyAudit
from .._model.errors import PermissionDenied, SandboxGone, StorageError
from .._model.events import Event, EventsLost
from .._model.info import Checkpoint, Removal, SandboxInfo, checkpoint_info
from .._model.names import check_name, new_id, split_key
from .._model.options import MAX_FORKS, Options, check_range
from .._model.records import Departure, Manifest, Snapshot
from .._model.tokens import Quota, TokenInfo
from .._model.transport import Request, Scope, Transport
from .._store import folders
from .._store.namespaces import Namespaces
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


class TenantFilter:
    def __init__(
        self, transport: Transport, token: TokenInfo, owner: Owner, quotas: Quotas
    ) -> None:
        self._transport = transport
        self._call: Callable[[Request[Any]], Awaitable[Any]] = transport.call
        self._token = token
        self._tenant = token.tenant or ""
        self._quota = token.quota or Quota()
        self._home = owner.context.home
        self._bus = owner.dispatcher.bus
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
                id = request.sandbox and self._id_of(request.sandbox)
                return tuple(filter(self._has_checkpoint, await call(request.but(sandbox=id))))
            case r.RemoveCheckpoint():
                return await call(r.RemoveCheckpoint(key=self._checkpoint(request.key).id))
            case r.ListVolumes():
                tenant = "" if self._token.sandbox else self._tenant
                return tuple(each for each in await call(request) if each.tenant == tenant)
            case r.CreateVolume():
                async with self._reserve(Usage(disk=request.size)):
                    return await call(request.but(tenant=self._tenant))
            case r.RemoveVolume():
                return await call(request.but(name=self._volume(request.name)))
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
                    items: AsyncIterator[Any]
                    id = self._id_of(request.sandbox) if request.sandbox else self._token.sandbox
                    shown = functools.partial(self._shows, id)
                    if self.sees(id):  # Its owner has its events.
                        items = _Filtered(await enter(r.Events(sandbox=id)), shown)
                    else:  # Chosen before they queue, so that others' can push out none of these.
                        items = stack.enter_context(self._bus.subscribe(shown))
                case migration.WatchMoves():
                    items = _Filtered(await enter(request), lambda move: self.sees(move.sandbox))
                case ReadAudit():
                    items = await enter(request.but(key=await self._log_of(request.key)))
                case r.Export(kind="checkpoint"):
                    items = await enter(request.but(key=self._checkpoint(request.key).id))
                case r.Export(kind="volume") if not self._token.sandbox:
                    items = await enter(request.but(key=self._volume(request.key)))
                case _:
                    raise _refused(request.op)
            yield items

    async def _find(self, key: str) -> SandboxInfo:
        if self.sees(id := self._id_of(key)) and (self._home.sandboxes / id).exists():
            info = await self._transport.call(r.Find(key=id))
            if info.id == id:
                return info
        raise Outside(no_sandbox(key))

    def _id_of(self, key: str) -> str:
        """Return the id that `key` stands for in the view, or else an id that nothing has."""
        tenant, name = split_key(key, "sandbox")
        is_own = tenant is None and self.sees(name)
        if is_own and (self._home.sandboxes / name).exists():
            return name
        if (folder := self._named(self._home.sandbox_names, key)) and self.sees(folder.name):
            return folder.name
        return name if is_own else new_id()

    def _named(self, names: Namespaces, key: str) -> Path | None:
        """Look a name up among those of the token's tenant, or of its sandbox's."""
        tenant = self._token.tenant
        if tenant is None and self._token.sandbox is not None:
            manifest = folders.read_if_whole(Manifest, self._home.sandboxes / self._token.sandbox)
            tenant = manifest.tenant if manifest else None
        return names.look_up(key, tenant)

    async def _log_of(self, key: str | None) -> str:
        if (key := key or self._token.sandbox) is None:
            raise PermissionDenied("a tenant's token reads the audit log one sandbox at a time")
        if not self.sees(id := self._id_of(key)) or not (self._home.audit / id).exists():
            raise Outside(no_sandbox(key))  # With no log, the id would be tried as a name.
        return id

    def _has_checkpoint(self, checkpoint: Checkpoint) -> bool:
        if self._token.sandbox is not None:
            return self.sees(checkpoint.sandbox)
        return checkpoint.tenant == self._tenant

    def _checkpoint(self, key: str) -> Checkpoint:
        """Return one of its own, whose id no other checkpoint can ever come to have."""
        named = self._named(self._home.checkpoint_names, key)
        for folder in filter(None, (checkpoints.with_id(self._home, key), named)):
            snapshot = folders.read_if_whole(Snapshot, folder)
            if snapshot and self._has_checkpoint(found := checkpoint_info(snapshot)):
                return found
        raise Outside(checkpoints.not_found(key))

    def _volume(self, key: str) -> str:
        """Return the key of one of its own, which no other tenant's can ever come to have."""
        if self._home.volume_names.look_up(key, self._tenant) is None:
            raise Outside(volumes.not_found(key))
        return f"{self._tenant}/{split_key(key, 'volume')[1]}"

    async def _create(self, options: Options) -> SandboxInfo:
        checkpoint = None if options.checkpoint is None else self._checkpoint(options.checkpoint)
        for mount in (options.volumes or {}).values():
            self._volume(mount.volume)  # And again as it is attached.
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
        with contextlib.suppress(OSError):
            if only in (None, event.sandbox) and self.sees(event.sandbox):
                return True
        return isinstance(event, EventsLost)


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

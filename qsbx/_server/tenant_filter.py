"""The view of a token for one tenant, or for one sandbox.

Each request declares who may make it, which of its fields name something, and what it costs: see
`transport.request`. Whatever lies outside the view is answered for as if it did not exist.
"""

import contextlib
import functools
import hashlib
from collections.abc import AsyncIterator, Callable
from typing import Any

import attrs

from .._host import checkpoints
from .._host.handlers import Services
from .._host.registry import no_sandbox
from .._machine import volumes
from .._model import migration
from .._model import requests as r
from .._model.errors import PermissionDenied, SandboxGone, StorageError
from .._model.events import Event, EventsLost
from .._model.info import (
    Checkpoint,
    DiskUse,
    ImageInfo,
    Removal,
    SandboxInfo,
    VolumeInfo,
    checkpoint_info,
)
from .._model.names import new_id, split_key
from .._model.options import DEFAULT_DISK, DEFAULT_IMAGE, Options
from .._model.records import Manifest, Snapshot
from .._model.storing import Recover
from .._model.tokens import Quota, TokenInfo
from .._model.transport import Access, Items, Key, Request, Scope, Transport
from .._model.usage import Metered
from .._store.folders import Folder
from .._store.home import storage_errors
from .._store.namespaces import Namespaces
from . import tenancy
from .tenancy import Quotas

_MAX_REMEMBERED = 65536


class Outside(Exception):
    """The request names something outside the view. `answer` is what its absence would give."""

    def __init__(self, answer: object) -> None:
        self.answer = answer


@attrs.define
class _Subjects:
    """The sandbox and checkpoint that a request names, which its cost depends on."""

    sandbox: SandboxInfo | None = None
    checkpoint: Checkpoint | None = None


class TenantFilter:
    def __init__(
        self, transport: Transport, token: TokenInfo, host: Services, quotas: Quotas
    ) -> None:
        self._transport = transport
        self._token = token
        self._quota = token.quota or Quota()
        self._home = host.home
        self._bus, self._store = host.bus, host.store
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
                manifest = self._home.sandboxes.read(id)
                record = manifest or self._home.departures.read(id)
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
        self._require_access(request)
        if tenant := self._token.tenant:
            with storage_errors():
                await self._store.bring_named(request, tenant)
            if isinstance(request, Recover) and self._store.replication is not None:
                return await self._recover(tenant, request)
            if isinstance(request, Metered):
                return await self._call_within_quota(tenant, request)
            if isinstance(request, r.Upload):
                return await self._upload(tenant, request)
            if Key.ROOM in request.keys().values():
                request = self._with_own_keys(request, _Subjects())
                async with self._quotas.reserve_the_rest(tenant, self._quota) as room:
                    return await self._transport.call(request.but(room=room))
        result = await self._transport.call(own := self._with_own_keys(request, _Subjects()))
        # If the sandbox has gone meanwhile, its id was tried as a name, which may be another's.
        if isinstance(request, r.Find) and own != r.Find(key=result.id):
            raise Outside(no_sandbox(request.key))
        is_listing = isinstance(result, tuple) and not isinstance(request, r.SandboxRequest)
        return tuple(filter(self._shows, result)) if is_listing else result

    @contextlib.asynccontextmanager
    async def open_stream(self, request: Request[Any]) -> AsyncIterator[AsyncIterator[Any]]:
        self._require_access(request)
        if self._token.tenant:
            with storage_errors():
                await self._store.bring_named(request, self._token.tenant)
        request = self._with_own_keys(request, _Subjects())
        shown: Callable[[Any], bool] = self._shows
        if isinstance(request, r.Events):
            await self.call(r.ListSandboxes(labels={}, state=None))  # So that their ends are seen.
            request = r.Events(sandbox=request.sandbox or self._token.sandbox)
            shown = functools.partial(self._shows_event, request.sandbox)
            if not self.sees(request.sandbox):
                # Filtered before they queue, so that other tenants' events cannot displace them.
                with self._bus.subscribe(shown) as subscription:
                    yield subscription
                return
        async with self._transport.open_stream(request) as items:
            yield Items(functools.partial(_next_shown, items, shown))

    def _require_access(self, request: Request[Any]) -> None:
        if isinstance(request, r.SandboxRequest) and not self.sees(request.sandbox):
            raise as_destroyed(request)
        is_own_move = isinstance(request, migration.MoveRequest) and request.move == self._token.id
        if not (
            request.access is Access.ANY
            or (request.access is Access.TENANT and self._token.sandbox is None)
            or (request.access is Access.INVITATION and is_own_move)
        ):
            raise _refused(request)

    async def _call_within_quota(self, tenant: str, request: Request[Any]) -> object:
        async with contextlib.AsyncExitStack() as stack:
            about = _Subjects()
            if isinstance(request, r.SandboxRequest):
                # One at a time, so that it cannot grow between being measured and being copied.
                await stack.enter_async_context(self._quotas.turn(f"sandbox {request.sandbox}"))
                about.sandbox = await self._transport.call(r.Info(sandbox=request.sandbox))
            request = self._with_own_keys(request, about)
            assert isinstance(request, Metered)
            cost = request.cost(about.sandbox, about.checkpoint)
            await stack.enter_async_context(self._quotas.reserve(tenant, self._quota, cost))
            return await self._transport.call(request)

    async def _recover(self, tenant: str, request: Recover) -> object:
        found, stored = await self._store.required.recovery.find(request.key, tenant)
        tenancy.require_permitted(self._quota, stored)
        cost = tenancy.of_arrival(stored, found.entry.own_checkpoints)
        cost *= stored.id not in self._home.sandboxes
        async with self._quotas.reserve(tenant, self._quota, cost):
            return await self._transport.call(request.but(key=stored.id, tenant=tenant))

    async def _upload(self, tenant: str, request: r.Upload) -> object:
        request = request.but(id=self._upload_id(request.id))
        if request.data is None:
            self._quotas.end_upload(request.id)
        else:
            size = request.offset + len(request.data)
            await self._quotas.grow_upload(tenant, self._quota, request.id, size)
        return await self._transport.call(request)

    def _upload_id(self, id: str) -> str:
        return hashlib.sha256(repr((self._token.tenant, id)).encode()).hexdigest()[:32]

    def _with_own_keys(self, request: Request[Any], about: _Subjects) -> Request[Any]:
        """Replace each key by one that can only ever mean the token's own thing."""
        own = {
            field: self._own(kind, getattr(request, field), request, about)
            for field, kind in request.keys().items()
        }
        return request.but(**own) if own else request

    def _own(self, kind: Key, key: Any, request: Request[Any], about: _Subjects) -> object:
        home = self._home
        match kind:
            case Key.ONLY_SANDBOX:
                return key and self._id_of(key)
            case Key.SANDBOX_ID if self.sees(key):
                return key
            case Key.SANDBOX if self.sees(id := self._id_of(key)) and id in home.sandboxes:
                return id
            case Key.SANDBOX_ID | Key.SANDBOX:
                raise Outside(no_sandbox(key))
            case Key.LOG:
                if (key := key or self._token.sandbox) is None:
                    raise PermissionDenied(
                        "a tenant's token reads the audit log one sandbox at a time"
                    )
                # With no log, the id would be tried as a name.
                if not (self.sees(id := self._id_of(key)) and home.audit_log(id).exists()):
                    raise Outside(no_sandbox(key))
                return id
            case Key.CHECKPOINT:
                about.checkpoint = self._checkpoint(key)
                return about.checkpoint.id
            case Key.VOLUME if self._token.sandbox is None:
                if home.volumes.names.look_up(key, self._token.tenant) is None:
                    raise Outside(volumes.not_found(key))
                return f"{self._token.tenant}/{split_key(key, 'volume')[1]}"
            case Key.TENANT if self._token.tenant and key in (None, self._token.tenant):
                return self._token.tenant
            case Key.UPLOAD:
                return tuple(id and self._upload_id(id) for id in key)
            case Key.ROOM:
                return None
            case Key.OPTIONS:
                return key if self._token.tenant is None else self._limited(key, request, about)
        raise _refused(request)

    def _limited(self, options: Options, request: Request[Any], about: _Subjects) -> Options:
        if (sandbox := about.sandbox) is not None:
            fresh = options.persistent not in (None, sandbox.persistent)
            return tenancy.checked(self._quota, options, new_deadline=fresh)
        if options.checkpoint is not None:
            about.checkpoint = self._checkpoint(options.checkpoint)
            options = attrs.evolve(options, checkpoint=about.checkpoint.id)
        elif options.disk is None:  # So that a large image's disk is counted.
            image = self._home.images.named(options.image or DEFAULT_IMAGE, self._token.tenant)
            if image is not None and image.size > DEFAULT_DISK:
                options = attrs.evolve(options, disk=image.size)
        for mount in (options.volumes or {}).values():
            self._own(Key.VOLUME, mount.volume, request, about)  # And again as it is attached.
        options = tenancy.checked(self._quota, options, new_deadline=True)
        return attrs.evolve(options, tenant=self._token.tenant)

    def _id_of(self, key: str) -> str:
        """Return the id that `key` stands for in the view, or else an id that nothing has."""
        tenant, name = split_key(key, "sandbox")
        is_own = tenant is None and self.sees(name)
        if is_own and name in self._home.sandboxes:
            return name
        if (folder := self._named(self._home.sandboxes.names, key)) and self.sees(folder.name):
            return folder.name
        return name if is_own else new_id()

    def _checkpoint(self, key: str) -> Checkpoint:
        stored = self._home.checkpoints
        for folder in filter(None, (stored.with_id(key), self._named(stored.names, key))):
            snapshot = folder.read_if_whole(Snapshot)
            if snapshot and self._shows(found := checkpoint_info(snapshot)):
                return found
        raise Outside(checkpoints.not_found(key))

    def _named(self, names: Namespaces, key: str) -> Folder | None:
        """Look a name up among those of the token's tenant, or of its sandbox's."""
        tenant = self._token.tenant
        if tenant is None and self._token.sandbox is not None:
            manifest = self._home.sandboxes.folder(self._token.sandbox).read_if_whole(Manifest)
            tenant = manifest.tenant if manifest else None
        return names.look_up(key, tenant)

    def _shows(self, item: object) -> bool:
        """Whether an item of a list or a stream is in the view."""
        match item:
            case SandboxInfo(id=id) | migration.MoveNotice(sandbox=id):
                return self.sees(id)
            case Checkpoint() if self._token.sandbox is not None:
                return self.sees(item.sandbox)
            case ImageInfo():
                return item.tenant in (None, self._token.tenant)
            case Checkpoint() | VolumeInfo() | DiskUse():
                return self._token.sandbox is None and item.tenant == self._token.tenant
        return True

    def _shows_event(self, only: str | None, event: Event) -> bool:
        with contextlib.suppress(OSError):
            if only in (None, event.sandbox) and self.sees(event.sandbox):
                return True
        return isinstance(event, EventsLost)


async def _next_shown(items: AsyncIterator[Any], shown: Callable[[Any], bool]) -> Any:
    while not shown(item := await anext(items)):
        pass
    return item


def as_destroyed(request: r.SandboxRequest[Any]) -> Outside:
    """Return the answer that the request would get if its sandbox had been destroyed."""
    gone = SandboxGone(f"the sandbox {request.sandbox} has been destroyed")
    return Outside(Removal() if isinstance(request, r.Destroy) else gone)


def _refused(request: Request[Any]) -> PermissionDenied:
    return PermissionDenied(f"a token for a tenant or for one sandbox may not {request.op} that")

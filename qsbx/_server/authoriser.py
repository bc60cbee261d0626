"""One client of a server: checking each request against its token, and clearing up after it."""

import contextlib
import functools
import logging
from collections.abc import AsyncIterator, Iterator
from typing import Any, cast

import attrs
import trio

from .. import _tasks
from .._host import audit_events, tokens
from .._host.dispatch import Dispatcher
from .._model import migration, traffic
from .._model import requests as r
from .._model.address import parse_endpoint
from .._model.errors import Error, PermissionDenied, SandboxGone
from .._model.events import RequestDenied
from .._model.info import Removal, SandboxInfo
from .._model.tokens import TokenInfo
from .._model.transport import Migrated, Principal, R, Request, Scope
from .._store.home import blocking
from .metrics import Metrics
from .tenancy import Quotas
from .tenant_filter import Outside, TenantFilter

# The audit log leaves these to the guest that causes them.
_OWNERS_ONLY = (traffic.ConnectPeer, traffic.DisconnectPeer)
# What a move's source must be able to ask even when the sandbox has ended.
_LAST_WORDS = (migration.Settle, migration.Withdraw, migration.IsAlive)

_log = logging.getLogger("qsbx")


@attrs.frozen
class Credentials:
    """What a caller may do: all that the server's own user may, unless it has a `token`."""

    key: str
    name: str
    token: TokenInfo | None
    is_near: bool  # Whether the caller is on this machine.
    host: Dispatcher
    quotas: Quotas
    metrics: Metrics

    def check(self) -> None:
        if self.token is not None:
            tokens.require_valid(self.host.services.home, self.token)

    def check_retired(self, request: Request[Any]) -> None:
        """Raise SandboxGone if the token is retired, and the request could reach anything."""
        home = self.host.services.home
        if self.token is None or not tokens.is_retired(home, self.token):
            return
        if isinstance(request, _LAST_WORDS):
            return
        if isinstance(request, r.SandboxRequest):
            id = request.sandbox
            if id != self.token.sandbox:
                gone = SandboxGone(f"the sandbox {id} has been destroyed")
                raise Outside(Removal() if isinstance(request, r.Destroy) else gone)
            if not home.knows(id):
                return  # The host says why it has gone, and `destroy` succeeds.
        tokens.require_in_force(home, self.token)

    def tunnel(self, move: str, name: str) -> trio.abc.Stream:
        token = self.token
        is_operator = token is None or (Scope.ADMIN in token.scopes and token.sandbox is None)
        if not is_operator and (token is None or token.id != move):
            raise PermissionDenied("the token is not that move's invitation")
        return self.host.services.moves.arrivals.connect(move, name)

    @contextlib.asynccontextmanager
    async def open(self, client: str, name: str | None) -> AsyncIterator["Authoriser"]:
        async with contextlib.aclosing(Authoriser(self, client)) as authoriser:
            yield authoriser


class Authoriser:
    def __init__(self, admitted: Credentials, client: str) -> None:
        self.client = client
        self._credentials = admitted
        self._router = admitted.host.router(admitted.name, client)
        self._scopes = tuple(Scope) if admitted.token is None else admitted.token.scopes
        self._filter = None
        if (token := admitted.token) is not None and (token.sandbox or token.tenant):
            self._filter = TenantFilter(
                self._router, token, admitted.host.services, admitted.quotas
            )
        self._made: set[str] = set()
        self._most_made = 64

    async def call(self, request: Request[R]) -> R:
        try:
            with self._credentials.metrics.timing(request.op), self._admitted(request):
                result = await (self._filter or self._router).call(await self._readied(request))
        except Outside as outside:
            if isinstance(outside.answer, Error):
                raise outside.answer from None
            return cast(R, outside.answer)
        if isinstance(request, migration.BindLifetime) and request.destroy:
            self._made.add(request.sandbox)
        if isinstance(request, r.Create | r.Fork):
            self._note_made(cast(Any, result if isinstance(result, tuple) else (result,)))
        return cast(R, result)

    @contextlib.asynccontextmanager
    async def open_stream(self, request: Request[R]) -> AsyncIterator[AsyncIterator[R]]:
        async with contextlib.AsyncExitStack() as stack:
            try:
                with self._credentials.metrics.timing(request.op), self._admitted(request):
                    opening = (self._filter or self._router).open_stream(request)
                    items = await stack.enter_async_context(opening)
            except Outside as outside:
                raise cast(Error, outside.answer) from None
            yield items

    async def aclose(self) -> None:
        """Destroy the client's sandboxes that are not persistent, and let go of what it holds."""
        with trio.CancelScope(shield=True):
            await _tasks.gather(functools.partial(self._destroy, id) for id in self._made)
            await self._router.aclose()

    async def _readied(self, request: Request[Any]) -> Request[Any]:
        """Do the server's part of a request about migration."""
        match request:
            case migration.Locate():
                return request.but(holder=self._credentials.token)
            case migration.Migrate() if not self._credentials.is_near:
                if parse_endpoint(request.url, "url").scheme == "unix":
                    raise PermissionDenied("a caller on another machine cannot name a socket here")
            case migration.BindLifetime(destroy=False):
                self._made.discard(request.sandbox)
            case migration.BindLifetime() if Scope.MANAGE not in self._scopes:
                raise PermissionDenied("the token may not destroy, which needs the scope manage")
            case migration.Offer() if (tenant := request.manifest.tenant) is not None:
                listed = await blocking(tokens.list_all, self._credentials.host.services.home)
                own = (each for each in listed if each.tenant == tenant and not each.migration)
                await self._credentials.quotas.admit(
                    tenant, [t.quota for t in own if t.quota], request
                )
        return request

    async def _destroy(self, id: str) -> None:
        try:
            await self._router.call(r.Destroy(sandbox=id, why="its client has gone"))
        except Migrated:
            pass
        except Error as error:
            _log.warning("cannot destroy the sandbox %s of a client that has gone: %s", id, error)

    def _note_made(self, made: tuple[SandboxInfo, ...]) -> None:
        for id in (info.id for info in made if not info.persistent):
            self._made.add(id)
            if (machine := self._credentials.host.services.registry.owned.get(id)) is not None:
                machine.clients.bind_to(self.client)
        if len(self._made) > self._most_made:
            sandboxes = self._credentials.host.services.home.sandboxes
            self._made = {id for id in self._made if id in sandboxes}
            self._most_made = 64 + 2 * len(self._made)

    @contextlib.contextmanager
    def _admitted(self, request: Request[Any]) -> Iterator[None]:
        try:
            self._credentials.check()
            self._credentials.check_retired(request)
            if request.scope not in self._scopes:
                message = f"the token may not {request.op}, which needs the scope {request.scope}"
                raise PermissionDenied(message)
            if isinstance(request, _OWNERS_ONLY):
                raise PermissionDenied(f"{request.op} is not for clients")
            yield
        except PermissionDenied as denied:
            self._record_denial(request, denied.message)
            raise
        except Outside:
            self._record_denial(request, "it is not the token's, or does not exist")
            raise

    def _record_denial(self, request: Request[Any], reason: str) -> None:
        # In the host's own chain, so that a stranger can add nothing to a sandbox's.
        asked = audit_events.requested(
            Principal(self._credentials.name, self.client), request, None
        )
        named = {"sandbox": request.sandbox} if isinstance(request, r.SandboxRequest) else {}
        self._credentials.host.services.bus.emit(
            RequestDenied(
                principal=asked.principal,
                operation=request.op,
                details={**named, **asked.details},
                reason=reason,
            )
        )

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
from .._model.errors import CapacityError, Error, InvalidOption, PermissionDenied
from .._model.events import RequestDenied, SignedIn, SignedOut
from .._model.info import SandboxInfo
from .._model.names import check_name
from .._model.tokens import MakeConsoleLink, TokenInfo
from .._model.transport import Access, Migrated, R, Request, Scope
from .._remote.router import Router
from .._store.home import blocking
from .metrics import Metrics
from .tenancy import Quotas
from .tenant_filter import Outside, TenantFilter, as_destroyed

# The audit log leaves these to the guest that causes them.
_OWNERS_ONLY = (traffic.ConnectPeer, traffic.ConnectPeerUdp, traffic.DisconnectPeer)
# What a move's source must be able to ask even when the sandbox has ended.
_EVEN_IF_RETIRED = (migration.Settle, migration.Withdraw, migration.IsAlive)
_MAX_UPLOADS = 4096  # An import has one for each layer.

_log = logging.getLogger("qsbx")


@attrs.frozen
class Credentials:
    """What a caller may do: all that the server's own user may, unless it has a `token`."""

    key: str
    name: str
    token: TokenInfo | None
    is_local: bool  # Whether the caller is on this machine.
    host: Dispatcher
    quotas: Quotas
    metrics: Metrics
    session: str | None = None  # The secret of the browser's session, if it came by one.

    def check(self) -> None:
        if self.token is not None:
            tokens.require_valid(self.host.services.home, self.token)
        if self.session is not None:
            self.host.services.sessions.verify(self.session)

    async def sign_in(self) -> str:
        """Return the secret of a new session that has this token's rights."""
        if self.token is None or self.session is not None:
            raise PermissionDenied("a session is made with a token, not with another session")
        secret = await self.host.services.sessions.begin(self.token.id)
        self.host.services.bus.emit(SignedIn(principal=self.name))
        return secret

    async def sign_out(self) -> None:
        if self.session is None:
            raise InvalidOption("this is a token, not a session", hint="revoke it")
        await self.host.services.sessions.end(self.session)
        self.host.services.bus.emit(SignedOut(principal=self.name))

    def secret_for(self, subject: str) -> str:
        """Return a secret that admits as this token does, but only together with `subject`."""
        assert self.token is not None
        return tokens.secret_for(self.host.services.home, self.token, subject)

    def tunnel(self, move: str, name: str) -> trio.abc.Stream:
        token = self.token
        is_operator = token is None or (Scope.ADMIN in token.scopes and token.sandbox is None)
        if not is_operator and (token is None or token.id != move):
            raise PermissionDenied("the token is not that move's invitation")
        return self.host.services.moves.arrivals.connect(move, name)

    def open(self, client: str, name: str | None) -> "contextlib.aclosing[Authoriser]":
        return contextlib.aclosing(Authoriser(self, client))


class Authoriser:
    def __init__(self, credentials: Credentials, client: str) -> None:
        self.client = client
        self._credentials, self._token = credentials, credentials.token
        self._host = credentials.host.services
        self._router = credentials.host.router(credentials.name, client)
        self._scopes = tuple(Scope) if self._token is None else self._token.scopes
        self._view: Router | TenantFilter = self._router
        if self._token is not None and (self._token.sandbox or self._token.tenant):
            self._view = TenantFilter(self._router, self._token, self._host, credentials.quotas)
        self._bound: set[str] = set()  # The sandboxes that are to end with the client.
        self._prune_above = 64
        self._uploads: set[str] = set()

    async def call(self, request: Request[R]) -> R:
        try:
            with self._admitted(request):
                result = await self._view.call(await self._prepared(request))
        except Outside as outside:
            if isinstance(outside.answer, Error):
                raise outside.answer from None
            return cast(R, outside.answer)
        if isinstance(request, migration.BindLifetime) and request.destroy:
            self._bound.add(request.sandbox)
        if isinstance(request, r.Create | r.Fork):
            self._bind(cast(Any, result if isinstance(result, tuple) else (result,)))
        return cast(R, result)

    @contextlib.asynccontextmanager
    async def open_stream(self, request: Request[R]) -> AsyncIterator[AsyncIterator[R]]:
        async with contextlib.AsyncExitStack() as stack:
            try:
                with self._admitted(request):
                    items = await stack.enter_async_context(self._view.open_stream(request))
            except Outside as outside:
                raise cast(Error, outside.answer) from None
            yield items

    async def aclose(self) -> None:
        """Destroy the client's sandboxes that are not persistent, and let go of what it holds."""
        with trio.CancelScope(shield=True):
            await _tasks.gather(functools.partial(self._destroy, id) for id in self._bound)
            for id in list(self._uploads):
                with contextlib.suppress(Error):
                    await self._view.call(r.Upload(id=id, offset=0, data=None))
            await self._router.aclose()

    async def _prepared(self, request: Request[Any]) -> Request[Any]:
        """Do the server's part of a request about an upload or a migration."""
        match request:
            case r.Upload(data=None):
                self._uploads.discard(request.id)
            case r.Upload() if request.id not in self._uploads:
                if len(self._uploads) >= _MAX_UPLOADS:
                    raise CapacityError(f"a client can have {_MAX_UPLOADS} uploads at once")
                self._uploads.add(check_name(request.id, "upload"))
            case MakeConsoleLink():
                return request.but(token=self._token.id if self._token else None)
            case migration.Locate():
                return request.but(holder=self._token)
            case migration.Migrate() if not self._credentials.is_local:
                if parse_endpoint(request.url, "url").scheme == "unix":
                    raise PermissionDenied("a caller on another machine cannot name a socket here")
            case migration.BindLifetime(destroy=False):
                self._bound.discard(request.sandbox)
            case migration.BindLifetime() if Scope.MANAGE not in self._scopes:
                raise PermissionDenied("the token may not destroy, which needs the scope manage")
            case migration.Offer() if (tenant := request.manifest.tenant) is not None:
                listed = await blocking(tokens.list_all, self._host.home)
                own = (each for each in listed if each.tenant == tenant and not each.migration)
                quotas = [each.quota for each in own if each.quota]
                await self._credentials.quotas.admit(tenant, quotas, request)
        return request

    async def _destroy(self, id: str) -> None:
        try:
            await self._router.call(r.Destroy(sandbox=id, why="its client has gone"))
        except Migrated:
            pass
        except Error as error:
            _log.warning("cannot destroy the sandbox %s of a client that has gone: %s", id, error)

    def _bind(self, made: tuple[SandboxInfo, ...]) -> None:
        for id in (info.id for info in made if not info.persistent):
            self._bound.add(id)
            if (machine := self._host.registry.owned.get(id)) is not None:
                machine.clients.bind_to(self.client)
        if len(self._bound) > self._prune_above:
            sandboxes = self._host.home.sandboxes
            self._bound = {id for id in self._bound if id in sandboxes}
            self._prune_above = 64 + 2 * len(self._bound)

    @contextlib.contextmanager
    def _admitted(self, request: Request[Any]) -> Iterator[None]:
        try:
            with self._credentials.metrics.timing(request.op):
                self._check(request)
                yield
        except PermissionDenied as denied:
            self._record_denial(request, denied.message)
            raise
        except Outside:
            self._record_denial(request, "it is not the token's, or does not exist")
            raise

    def _check(self, request: Request[Any]) -> None:
        self._credentials.check()
        home, token = self._host.home, self._token
        if token and tokens.is_retired(home, token) and not isinstance(request, _EVEN_IF_RETIRED):
            is_about_one = isinstance(request, r.SandboxRequest)
            if isinstance(request, r.SandboxRequest) and request.sandbox != token.sandbox:
                raise as_destroyed(request)
            # If its sandbox has ended, the host says why, and `destroy` succeeds.
            if not is_about_one or home.knows(token.sandbox or ""):
                tokens.require_in_force(home, token)
        is_for_own = token and token.tenant and request.access is Access.TENANT
        needed = Scope.MANAGE if is_for_own and request.scope is Scope.ADMIN else request.scope
        if needed not in self._scopes:
            message = f"the token may not {request.op}, which needs the scope {needed}"
            raise PermissionDenied(message)
        if isinstance(request, _OWNERS_ONLY):
            raise PermissionDenied(f"{request.op} is not for clients")

    def _record_denial(self, request: Request[Any], reason: str) -> None:
        # In the host's own chain, so that a stranger can add nothing to a sandbox's.
        named = {"sandbox": request.sandbox} if isinstance(request, r.SandboxRequest) else {}
        who, details = self._credentials.name, named | audit_events.details(request)
        self._host.bus.emit(
            RequestDenied(principal=who, operation=request.op, details=details, reason=reason)
        )

"""Who may use a server, and its pages."""

import os
from collections.abc import Callable, Collection

from .._host import sessions, tokens
from .._host.dispatch import Dispatcher
from .._http import Refusal
from .._machine import capacity
from .._model.address import Endpoint
from .._model.errors import PermissionDenied
from .._model.events import RequestDenied
from .._model.requests import ListSandboxes
from .._remote.server import Caller
from .._store.home import blocking
from .authoriser import Credentials
from .metrics import Metrics
from .tenancy import Quotas


class Authenticator:
    def __init__(self, host: Dispatcher, count_clients: Callable[[], int]) -> None:
        self._host = host
        self._home = host.services.home
        self._router = host.router("the server")
        self._quotas = Quotas(self._router)
        self._metrics = Metrics()
        self._count_clients = count_clients
        host.services.bus.listeners.append(self._metrics.note)

    def admit(
        self, caller: Caller, subject: str | None = None, *, also: Collection[str] = ()
    ) -> Credentials:
        """`also` has the kinds of `sessions` that are taken in place of a token."""
        is_local = caller.uid is not None or Endpoint("ws", caller.origin).local
        shared = (is_local, self._host, self._quotas, self._metrics)
        try:
            if caller.token is not None:
                if (kind := sessions.kind_of(caller.token)) in also:
                    token = self._host.services.sessions.verify(caller.token)
                else:
                    token = tokens.verify(self._home, caller.token, subject)
                session = caller.token if kind == sessions.SESSION else None
                name = f"token {token.name} ({token.id})" if token.name else f"token {token.id}"
                return Credentials(
                    token.id, f"{name}, from {caller.origin}", token, *shared, session
                )
            if caller.uid in (0, os.geteuid()):
                return Credentials(f"uid {caller.uid}", caller.origin, None, *shared)
            raise PermissionDenied("this server needs a token, which `qsbx token create` makes")
        except PermissionDenied as denied:
            self._host.services.bus.emit(
                RequestDenied(
                    principal=caller.origin, operation="hello", details={}, reason=denied.message
                )
            )
            raise

    async def secrets_of_sandboxes(self, limit: int) -> dict[str, str]:
        """Return the newest sandboxes' ids, by each secret that `secret_for` can give for them."""
        listed = await self._router.call(ListSandboxes(labels={}, state=None))
        sandboxes = [(x.id, x.tenant) for x in sorted(listed, key=lambda x: -x.created_at)]
        return await blocking(tokens.secrets_for, self._home, sandboxes, limit)

    async def page(self, path: str, caller: Caller) -> str:
        if path == "/healthz":
            if self._home.free_space() < capacity.DISK_FLOOR:
                raise Refusal(503, "the host's disk is full")
            if self._home.is_draining:
                raise Refusal(503, "the host is being drained")
            return "ok"
        if path != "/metrics":
            raise Refusal(404, "a qsbx server has /healthz, /metrics, and a WebSocket at /")
        if (token := self.admit(caller).token) is not None and (token.sandbox or token.tenant):
            raise Refusal(403, "the metrics cover the whole host, and this token does not")
        listed = await self._router.call(ListSandboxes(labels={}, state=None))
        return self._metrics.render(list(listed), self._count_clients(), self._home.free_space())

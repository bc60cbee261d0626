"""Hosts for ports: the gateway's subdomains `PORT-SANDBOX`, which `get_host` names.

A request acts as the key that its traffic token was derived from. A public sandbox keeps one for
all visitors in a label, of a kind that counts only there.
"""

import contextlib
import functools
import re
from collections.abc import AsyncIterator
from typing import Any, cast

import attrs

from ... import _http
from ..._api.host import Host
from ..._api.sandbox import Sandbox
from ..._gateway import credential, proxy
from ..._http import Headers, Refusal
from ..._model.address import Endpoint
from ..._model.errors import Error, PermissionDenied
from ..._model.info import SandboxInfo
from ..._model.names import new_id
from ..._net import stream
from ..._remote.server import Caller
from ..._server.authenticator import Authenticator
from ..._server.authoriser import Credentials
from ..options import PREFIX
from . import guest
from .lifetime import Lifetime
from .wire import refusal_of

_PUBLIC = f"{PREFIX}e2b-public"
_HEADER = b"e2b-traffic-access-token"
_NAME = re.compile(rb"([1-9][0-9]{0,4})-([a-z0-9]{1,64})")


@attrs.frozen
class Ports:
    """`site` is the gateway's public address. `may_be_public` is the server's owner's choice."""

    authenticator: Authenticator
    host: Host
    site: Endpoint | None
    may_be_public: bool

    @property
    def domain(self) -> str:
        if self.site is None:
            return "serve-qsbx-with-a-gateway.invalid"
        return self.site.authority

    def is_public(self, info: SandboxInfo) -> bool:
        return self.may_be_public and _PUBLIC in info.labels

    def traffic_token(self, credentials: Credentials, id: str) -> str:
        return credentials.secret_for(f"{id} ports")

    async def publish(
        self, credentials: Credentials, sb: Sandbox, info: SandboxInfo
    ) -> SandboxInfo:
        """Open a new sandbox's ports to all, if it asked for that and may."""
        if not (self.may_be_public and Lifetime.of(info).public):
            return info
        await sb.update(labels={**info.labels, _PUBLIC: credentials.secret_for(f"{sb.id} public")})
        return await sb.info()

    def find(self, subdomain: bytes) -> proxy.Route | None:
        found = _NAME.fullmatch(subdomain)
        if found is None or int(found[1]) > 65535:
            return None
        return _Route(self, found[2].decode(), int(found[1]))

    async def credentials_for(self, id: str, headers: Headers) -> Credentials:
        """A refusal does not say whether the sandbox exists."""
        secret, subject = b"".join(_http.values(headers, _HEADER)).decode("latin-1"), f"{id} ports"
        if not secret and self.may_be_public:
            with contextlib.suppress(Error):
                info = await (await self.host.get(id)).info()
                secret, subject = info.labels.get(_PUBLIC, ""), f"{id} public"
        if secret:
            with contextlib.suppress(PermissionDenied):
                return self.authenticator.admit(Caller(secret, None, "the HTTP gateway"), subject)
        why = "" if self.may_be_public else "; the server was not started with --public-ports"
        raise Refusal(403, f"send the sandbox's traffic token as {_HEADER.decode()}{why}")


@attrs.frozen
class _Route:
    ports: Ports
    sandbox: str
    port: int

    @contextlib.asynccontextmanager
    async def admit(
        self, method: bytes, target: bytes, headers: Headers
    ) -> AsyncIterator[tuple[credential.Admitted, proxy.Connect]]:
        credentials = await self.ports.credentials_for(self.sandbox, headers)
        site = self.ports.site
        assert credentials.token is not None and site is not None
        origin = attrs.evolve(site, host=f"{self.port}-{self.sandbox}.{site.host}")
        headers = credential.forwarded(_http.without(headers, _HEADER), str(origin))
        async with credentials.open(client := new_id(), None) as transport:
            try:
                host = Host(cast(Any, transport))
                _, info = await guest.running(host, self.sandbox, credentials.token)
            except Error as error:
                refused = refusal_of(error)
                raise Refusal(refused.status, refused.message) from None
            if mask := Lifetime.of(info).host_mask:
                name = mask.replace("${PORT}", str(self.port)).encode()
                headers = [(b"Host", name), *_http.without(headers, b"host")]
            id = f"{client}-{new_id()}"
            connect = functools.partial(stream.connect, transport.call, self.sandbox, id, self.port)
            yield credential.Admitted(target, headers, []), connect

"""The handle on a host's tokens."""

import builtins
import os
from collections.abc import Sequence

from .._model.errors import InvalidOption
from .._model.tokens import (
    CreateToken,
    ListTokens,
    NewToken,
    Quota,
    RevokeToken,
    TokenInfo,
    widest_scopes,
)
from .._model.transport import Scope, Transport
from .._model.units import Duration, parse_duration, parse_size
from .options import read_options


class Tokens:
    """The tokens that the home's server accepts. See docs/server.md."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport

    async def create(
        self,
        name: str | None = None,
        *,
        scopes: str | Sequence[str] | None = None,
        sandbox: str | None = None,
        tenant: str | None = None,
        ttl: Duration | None = "30d",
        max_sandboxes: int | None = None,
        max_cpus: int | None = None,
        max_memory: str | None = None,
        max_disk: str | None = None,
        max_ttl: Duration | None = None,
        allow: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] = (),
    ) -> NewToken:
        """Make a token. The limits and `allow` are for a tenant's, and `Quota` describes them.

        To the operator, a bare name means its own thing, or else that of the one tenant which has
        the name. In `create` it means only its own, so that no tenant can supply what it runs.

        Args:
            scopes: Of "read", "exec", "manage" and "admin". Each brings those before it. By
                default "exec" for one sandbox, and otherwise "manage".
            sandbox: The id or name of the only sandbox that it sees.
            tenant: It sees only what tokens of this tenant have made.
            ttl: How long it works, or None for ever.
        """
        quota = Quota(
            sandboxes=max_sandboxes,
            cpus=max_cpus,
            memory=None if max_memory is None else parse_size(max_memory, "max_memory"),
            disk=None if max_disk is None else parse_size(max_disk, "max_disk"),
            ttl=None if max_ttl is None else parse_duration(max_ttl, "max_ttl"),
            allow=read_options({"allow": allow}, ["allow"]).allow or (),
        )
        request = CreateToken(
            name=name,
            scopes=widest_scopes(sandbox, tenant)[:3] if scopes is None else _parse_scopes(scopes),
            within=sandbox,
            tenant=tenant,
            quota=None if tenant is None and quota == Quota() else quota,
            ttl=None if ttl is None else parse_duration(ttl, "ttl"),
        )
        return await self._transport.call(request)

    async def list(self) -> builtins.list[TokenInfo]:
        """List the tokens that work, oldest first."""
        return list(await self._transport.call(ListTokens()))

    async def revoke(self, name_or_id: str) -> None:
        """End a token. Its clients are cut off, and lose their sandboxes unless persistent."""
        await self._transport.call(RevokeToken(key=name_or_id))


def _parse_scopes(given: str | Sequence[str]) -> tuple[Scope, ...]:
    hint, ranks = f"the scopes are {', '.join(Scope)}", [-1]
    if not isinstance(given, str | list | tuple | set | frozenset):
        raise InvalidOption(f"scopes={given!r} is not a list of scopes", hint=hint)
    for word in (given if isinstance(given, str) else ",".join(map(str, given))).split(","):
        if (word := word.strip().lower()) in tuple(Scope):
            ranks.append(tuple(Scope).index(Scope(word)))
        elif word:
            raise InvalidOption(f"{word!r} is not a scope", hint=hint)
    return tuple(Scope)[: max(ranks) + 1]

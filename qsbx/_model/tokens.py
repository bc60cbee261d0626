"""Tokens: what is stored of one, what callers are told, and the requests about them."""

import attrs

from .checks import check_range
from .errors import InvalidOption
from .names import check_name
from .rules import parse_rules
from .transport import Access, Done, Request, Scope, request
from .units import parse_duration

MAX_TOKENS = 100_000


@attrs.frozen(kw_only=True)
class Quota:
    """The most that a tenant's token lets its tenant have in all. None is no limit.

    Attributes:
        cpus: Of all its sandboxes, asleep or not. So is `memory`.
        disk: The full sizes of its disks and volumes, and of each checkpoint's disks and memory.
        ttl: The longest time to live that a sandbox can be given, in seconds.
        allow: The egress rules that its own must stay within.
    """

    sandboxes: int | None = None
    cpus: int | None = None
    memory: int | None = None
    disk: int | None = None
    ttl: float | None = None
    allow: tuple[str, ...] = ()

    def __attrs_post_init__(self) -> None:
        for name in ("sandboxes", "cpus", "memory", "disk"):
            check_range(f"max_{name}", getattr(self, name), 0, 1 << 62)
        if self.ttl is not None:
            parse_duration(self.ttl, "max_ttl")
        if parse_rules(self.allow, "allow") != self.allow:
            raise InvalidOption("allow must have one rule in each entry, in its plain form")


@attrs.frozen(kw_only=True)
class TokenInfo:
    """A token. With `sandbox`, an id, or with `tenant`, it sees nothing else.

    Attributes:
        migration: The move that it was made for, if it was: the id of that move's own token.
        stands_for: The token at the sandbox's earlier host whose client uses this one.
    """

    id: str
    name: str | None
    scopes: tuple[Scope, ...]
    sandbox: str | None
    tenant: str | None
    quota: Quota | None
    created_at: float
    expires_at: float | None
    migration: str | None = None
    stands_for: str | None = None


@attrs.frozen(kw_only=True)
class NewToken(TokenInfo):
    """A token that has just been made. Its `secret` is stored nowhere, and never told again."""

    secret: str = attrs.field(repr=False)


@attrs.frozen(kw_only=True)
class Token:
    """The stored record. `digest` is the SHA-256 of the secret."""

    info: TokenInfo
    digest: str

    def files(self) -> list[str]:
        return []


@request("create_token", Scope.ADMIN, audit="name scopes within tenant quota ttl", repeatable=False)
class CreateToken(Request[NewToken]):
    """`within` is the id or name of the one sandbox that it is for."""

    name: str | None
    scopes: tuple[Scope, ...]
    within: str | None
    tenant: str | None
    quota: Quota | None
    ttl: float | None

    def __attrs_post_init__(self) -> None:
        names = {"token": self.name, "sandbox": self.within, "tenant": self.tenant}
        for what, value in names.items():
            if value is not None:
                check_name(value, what)
        if self.ttl is not None:
            parse_duration(self.ttl, "ttl")
        if self.within is not None and self.tenant is not None:
            raise InvalidOption("a token is for one sandbox or for a tenant, not both")
        if (self.quota is None) != (self.tenant is None):
            raise InvalidOption("quotas and allow are for a tenant's token", hint="name a tenant")
        if not self.scopes:
            raise InvalidOption("a token needs at least one scope")
        if excess := [s for s in self.scopes if s not in widest_scopes(self.within, self.tenant)]:
            whose = "a tenant's token" if self.tenant else "a token for one sandbox"
            raise InvalidOption(f"{whose} cannot have the scope {excess[0]}")


@request("list_tokens", Scope.ADMIN)
class ListTokens(Request[tuple[TokenInfo, ...]]): ...


@request("revoke_token", Scope.ADMIN, audit="key", repeatable=False)
class RevokeToken(Request[Done]):
    key: str


@request("console_link", Scope.READ, audit="", access=Access.ANY, repeatable=False)
class MakeConsoleLink(Request[str]):
    """`token` is the id of the caller's, which the server fills in, or None for its own user."""

    token: str | None = None


def widest_scopes(sandbox: str | None, tenant: str | None) -> tuple[Scope, ...]:
    if sandbox is not None:
        return (Scope.READ, Scope.EXEC)
    return tuple(Scope) if tenant is None else (Scope.READ, Scope.EXEC, Scope.MANAGE)

"""The routes of tokens and sessions."""

from typing import Literal

import attrs
from fastapi import Request, Response
from pydantic import Field

from .._model.tokens import NewToken, TokenInfo
from .._server.authoriser import Credentials
from . import context
from .context import Body, Key, OwnHost, Paged, Size, Time
from .replies import NO_CONTENT, by_age, gives, gives_page, reply

router = context.router("tokens")


class TokenOptions(Body):
    """The limits and `allow` are for a tenant's token. A `ttl` of null is for ever."""

    name: str | None = None
    scopes: list[Literal["read", "exec", "manage", "admin"]] | None = None
    sandbox: str | None = None
    tenant: str | None = None
    ttl: Time | None = "30d"
    max_sandboxes: int | None = None
    max_cpus: int | None = None
    max_memory: Size | None = None
    max_disk: Size | None = None
    max_ttl: Time | None = None
    allow: list[str] = Field(default_factory=list)


@attrs.frozen
class Session:
    """Use `secret` as a token. It has the rights of the one that made it, and ends with that."""

    secret: str


def _credentials(request: Request) -> Credentials:
    credentials: Credentials = request.scope["qsbx.credentials"]
    return credentials


@router.get("/tokens", **gives_page(TokenInfo))
async def list_tokens(host: OwnHost, paging: Paged) -> Response:
    """List the tokens that work, oldest first."""
    return paging.page(await host.tokens.list(), lambda each: by_age(each.created_at, each.id))


@router.post("/tokens", **gives(NewToken, 201))
async def create_token(host: OwnHost, body: TokenOptions) -> Response:
    """Make a token. Its secret is never told again."""
    return reply(await host.tokens.create(**body.given()), 201)


@router.delete("/tokens/{token}", **NO_CONTENT)
async def revoke_token(host: OwnHost, token: Key) -> None:
    """End a token, with its sessions and open requests."""
    await host.tokens.revoke(token)


@router.get("/session", **gives(TokenInfo))
async def get_session(request: Request) -> Response:
    """Describe the caller's own token."""
    return reply(_credentials(request).token)


@router.post("/session", **gives(Session, 201))
async def sign_in(request: Request) -> Response:
    """Trade a token, or the secret of a console's link, for one that a browser can keep."""
    return reply(Session(await _credentials(request).sign_in()), 201)


@router.delete("/session", **NO_CONTENT)
async def sign_out(request: Request) -> None:
    """End the caller's session, with its open requests."""
    await _credentials(request).sign_out()

"""The tokens of a home. Only a digest of each is stored."""

import hashlib
import hmac
import os
import re
import secrets
import time

import attrs

from .._model.errors import AlreadyExists, CapacityError, NotFound, PermissionDenied, StorageError
from .._model.names import check_name, new_id
from .._model.tokens import MAX_TOKENS, CreateToken, NewToken, Token, TokenInfo
from .._store import files, folders
from .._store.home import Home, blocking

_SECRET = re.compile(r"qsbx_([0-9a-f]{16})_[0-9a-f]{48}")


async def create(home: Home, request: CreateToken, sandbox: str | None) -> NewToken:
    id, now = new_id(), time.time()
    secret = f"qsbx_{id}_{secrets.token_hex(24)}"
    info = TokenInfo(
        id=id,
        name=request.name,
        scopes=request.scopes,
        sandbox=sandbox,
        tenant=request.tenant,
        quota=request.quota,
        created_at=now,
        expires_at=request.ttl and now + request.ttl,
    )
    async with home.lock("tokens"), home.draft() as draft:
        if request.name is not None or len(os.listdir(home.tokens)) >= MAX_TOKENS:
            await discard_spent(home)
            if len(others := await blocking(list_all, home)) >= MAX_TOKENS:
                raise CapacityError(f"a home takes {MAX_TOKENS} tokens", hint="revoke some")
            if request.name is not None and any(request.name in (o.name, o.id) for o in others):
                raise AlreadyExists(f"there is a token named {request.name!r} already")
        record = Token(info=info, digest=_digest(secret))
        await blocking(folders.publish, draft, record, home.tokens / id)
    return NewToken(**attrs.asdict(info, recurse=False), secret=secret)


def list_all(home: Home) -> list[TokenInfo]:
    """Return the tokens that have not expired, oldest first. This blocks."""
    found = (token.info for _, token in folders.read_all(Token, home.tokens))
    return sorted((info for info in found if not _expired(info)), key=lambda i: i.created_at)


async def revoke(home: Home, key: str) -> None:
    if not (folder := home.tokens / check_name(key, "token")).exists():
        named = [info.id for info in await blocking(list_all, home) if info.name == key]
        if not named:
            raise NotFound(f"there is no token with the name or id {key!r}")
        folder = home.tokens / named[0]
    await home.discard(folder)
    await blocking(files.sync, home.tokens)


async def discard_spent(home: Home) -> None:
    """Remove the tokens that have expired."""
    for folder, token in await blocking(lambda: list(folders.read_all(Token, home.tokens))):
        if _expired(token.info):
            await home.discard(folder)


def verify(home: Home, secret: str) -> TokenInfo:
    """Return the token that has this secret, or raise PermissionDenied."""
    match, token = _SECRET.fullmatch(secret), None
    if match is not None:
        try:
            token = folders.read(Token, home.tokens / match[1])
        except StorageError:
            raise PermissionDenied("the token's record cannot be read") from None
    if token is None or not hmac.compare_digest(token.digest, _digest(secret)):
        raise PermissionDenied("the token is not valid here: it may have been revoked or expired")
    require_valid(home, token.info)
    return token.info


def require_valid(home: Home, info: TokenInfo) -> None:
    if _expired(info):
        raise PermissionDenied("the token has expired")
    if not os.path.exists(f"{home.tokens}/{info.id}"):
        raise PermissionDenied("the token has been revoked")


def _expired(info: TokenInfo) -> bool:
    return info.expires_at is not None and time.time() >= info.expires_at


def _digest(secret: str) -> str:
    # A secret is 192 random bits, so a slow hash would add nothing.
    return hashlib.sha256(secret.encode()).hexdigest()

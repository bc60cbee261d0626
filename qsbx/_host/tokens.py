"""The tokens of a home. Only a digest of each is stored."""

import hashlib
import hmac
import os
import re
import secrets
import time
from collections.abc import Callable
from pathlib import Path

import attrs

from .._model.errors import AlreadyExists, CapacityError, NotFound, PermissionDenied, StorageError
from .._model.names import check_name, new_id
from .._model.seam import Scope
from .._model.tokens import MAX_TOKENS, CreateToken, NewToken, Token, TokenInfo
from .._store import files, folders
from .._store.home import Home, blocking

_ORPHAN_SECONDS = 30 * 86400
_SECRET = re.compile(r"qsbx_([0-9a-f]{16})_[0-9a-f]{48}")


async def create(home: Home, request: CreateToken, sandbox: str | None) -> NewToken:
    now = time.time()
    info = TokenInfo(
        id=new_id(),
        name=request.name,
        scopes=request.scopes,
        sandbox=sandbox,
        tenant=request.tenant,
        quota=request.quota,
        created_at=now,
        expires_at=request.ttl and now + request.ttl,
    )
    return await _add(home, info)


async def invite(home: Home, sandbox: str) -> NewToken:
    """Make the token with which another host can bring a sandbox here, and ask after it later."""
    id = new_id()
    info = TokenInfo(
        id=id,
        name=None,
        scopes=tuple(Scope),
        sandbox=sandbox,
        tenant=None,
        quota=None,
        created_at=time.time(),
        expires_at=None,
        migration=id,
    )
    return await _add(home, info)


def invitation(home: Home, move: str) -> TokenInfo:
    token = folders.read(Token, home.tokens / check_name(move, "move"))
    if token is None or token.info.migration != move:
        raise NotFound("the destination has no invitation for the move")
    return token.info


async def delegate(home: Home, invited: TokenInfo, holder: TokenInfo | None) -> NewToken:
    """Make a token for a sandbox that migrates here, for a client of its last host."""
    origin = (holder.stands_for or holder.id) if holder else None
    if origin and _tombstone(home, origin).exists():
        raise PermissionDenied("the token has been revoked")
    info = attrs.evolve(
        holder or invited,
        id=new_id(),
        name=None,
        sandbox=invited.sandbox,
        created_at=time.time(),
        migration=invited.id,
        stands_for=origin,
    )
    return await _add(home, info)


async def withdraw(home: Home, chosen: Callable[[TokenInfo], bool]) -> int:
    """Revoke the tokens that are `chosen`, and return how many."""
    ids = [info.id for info in await blocking(list_all, home) if chosen(info)]
    for id in ids:
        await home.discard(home.tokens / id)
    await blocking(files.sync, home.tokens, home.arrivals)
    return len(ids)


async def withdraw_stand_ins(home: Home, origin: str) -> int:
    """Revoke the tokens that stand for one, and make no more, whichever host asks."""
    _tombstone(home, origin).touch(0o600)
    return await withdraw(home, lambda info: info.stands_for == origin)


def _tombstone(home: Home, id: str) -> Path:
    return home.arrivals / f"revoked-{check_name(id, 'token')}"


async def _add(home: Home, info: TokenInfo) -> NewToken:
    secret = f"qsbx_{info.id}_{secrets.token_hex(24)}"
    async with home.lock("tokens"), home.draft() as draft:
        if info.name is not None or len(os.listdir(home.tokens)) >= MAX_TOKENS:
            await discard_spent(home)
            if len(others := await blocking(list_all, home)) >= MAX_TOKENS:
                raise CapacityError(f"a home takes {MAX_TOKENS} tokens", hint="revoke some")
            if info.name is not None and any(info.name in (o.name, o.id) for o in others):
                raise AlreadyExists(f"there is a token named {info.name!r} already")
        record = Token(info=info, digest=_digest(secret))
        await blocking(folders.publish, draft, record, home.tokens / info.id)
    return NewToken(**attrs.asdict(info, recurse=False), secret=secret)


def list_all(home: Home) -> list[TokenInfo]:
    """Return the tokens that have not expired, oldest first. This blocks."""
    found = (token.info for _, token in folders.read_all(Token, home.tokens))
    return sorted((info for info in found if not _expired(info)), key=lambda i: i.created_at)


async def revoke(home: Home, key: str) -> str:
    """Revoke a token with all that derive from it, and return the id that those stand for."""
    check_name(key, "token")
    found = [info for info in await blocking(list_all, home) if key in (info.id, info.name)]
    if not found:
        raise NotFound(f"there is no token with the name or id {key!r}")
    id, origin = found[0].id, found[0].stands_for or found[0].id
    await withdraw(home, lambda info: id in (info.id, info.migration))
    await withdraw_stand_ins(home, origin)
    return origin


async def discard_spent(home: Home) -> None:
    """Remove the tokens that have expired, and old ones of a sandbox that is no longer here."""
    for folder, token in await blocking(lambda: list(folders.read_all(Token, home.tokens))):
        info = token.info
        places = (home.sandboxes, home.departures)
        orphaned = info.sandbox and not any((place / info.sandbox).exists() for place in places)
        if _expired(info) or (orphaned and time.time() - info.created_at > _ORPHAN_SECONDS):
            await home.discard(folder)
            (home.arrivals / info.id).unlink(missing_ok=True)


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

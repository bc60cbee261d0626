"""Browsers' sessions, and the one-time links that begin them. Each stands for a token.

Only a digest of each is stored, in its token's folder, so that revoking the token ends them all.
"""

import contextlib
import hashlib
import re
import secrets
import time

from .._model.errors import AlreadyExists, PermissionDenied, StorageError
from .._model.tokens import CreateToken, TokenInfo
from .._model.transport import Scope
from .._store.home import Home, blocking, storage_errors
from . import tokens

SESSION_SECONDS, LINK_SECONDS = 7 * 86400, 600
MAX_SESSIONS = 256  # Of one token, and as many links. The oldest end first.
OWNERS_TOKEN = "qsbx-console"
SESSION, LINK = "session", "link"

_SECONDS = {SESSION: SESSION_SECONDS, LINK: LINK_SECONDS}
_SECRET = re.compile(r"qsbx_(session|link)_([0-9a-f]{16})_[0-9a-f]{48}")


def kind_of(secret: str | None) -> str | None:
    return found[1] if (found := _SECRET.fullmatch(secret or "")) else None


async def begin(home: Home, token: str, kind: str = SESSION) -> str:
    secret = f"qsbx_{kind}_{token}_{secrets.token_hex(24)}"
    with storage_errors():
        await blocking(home.tokens.add_session, token, kind, _digest(secret), MAX_SESSIONS)
    return secret


async def end(home: Home, secret: str) -> None:
    with storage_errors():
        await blocking(home.tokens.remove_session, *_parts(secret))


def verify(home: Home, secret: str) -> TokenInfo:
    """Return the token that a session or link stands for. A link is used up by this."""
    id, kind, digest = _parts(secret)
    with contextlib.suppress(StorageError, OSError):
        made_at = home.tokens.session_began_at(id, kind, digest)
        if kind == LINK and not home.tokens.remove_session(id, kind, digest):
            made_at = 0
        if time.time() - made_at < _SECONDS[kind] and (token := home.tokens.read(id)):
            tokens.require_valid(home, token.info)
            return token.info
    if kind == LINK:
        raise PermissionDenied(
            "the link has been used, or has expired; `qsbx console` makes another"
        )
    raise PermissionDenied("the session has ended")


async def owners_token(home: Home) -> str:
    """Return the id of the token for the server's own user. No one has its secret."""
    wanted = CreateToken(
        name=OWNERS_TOKEN, scopes=tuple(Scope), within=None, tenant=None, quota=None, ttl=None
    )
    with contextlib.suppress(AlreadyExists):
        return (await tokens.create(home, wanted, None)).id
    for info in await blocking(tokens.list_all, home):
        if info.name == OWNERS_TOKEN and Scope.ADMIN in info.scopes:
            return info.id
    raise AlreadyExists(f"another token has the name {OWNERS_TOKEN}", hint="revoke it")


def _parts(secret: str) -> tuple[str, str, str]:
    _, kind, id, _ = secret.split("_")
    return id, kind, _digest(secret)


def _digest(secret: str) -> str:
    return hashlib.sha256(secret.encode()).hexdigest()

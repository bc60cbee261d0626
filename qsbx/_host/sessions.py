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


class Sessions:
    def __init__(self, home: Home) -> None:
        self._home, self._salt = home, ""

    def bind_to_this_process(self) -> None:
        """Make sessions worthless once this process ends.

        Another user may listen on its port next, and pages that are still open would send theirs.
        """
        self._salt = secrets.token_hex(16)

    async def begin(self, token: str, kind: str = SESSION) -> str:
        secret = f"qsbx_{kind}_{token}_{secrets.token_hex(24)}"
        with storage_errors():
            await blocking(self._home.tokens.add_session, *self._parts(secret), MAX_SESSIONS)
        return secret

    async def end(self, secret: str) -> None:
        with storage_errors():
            await blocking(self._home.tokens.remove_session, *self._parts(secret))

    def verify(self, secret: str) -> TokenInfo:
        """Return the token that a session or link stands for. A link is used up by this."""
        stored, (id, kind, digest) = self._home.tokens, self._parts(secret)
        with contextlib.suppress(StorageError, OSError):
            is_young = time.time() - stored.session_began_at(id, kind, digest) < _SECONDS[kind]
            is_unused = kind != LINK or stored.remove_session(id, kind, digest)
            if is_young and is_unused and (token := stored.read(id)):
                tokens.require_valid(self._home, token.info)
                return token.info
        if kind == LINK:
            raise PermissionDenied("the link has been used, or has expired")
        raise PermissionDenied("the session has ended")

    def _parts(self, secret: str) -> tuple[str, str, str]:
        _, kind, id, _ = secret.split("_")
        return id, kind, hashlib.sha256(f"{self._salt}{secret}".encode()).hexdigest()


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

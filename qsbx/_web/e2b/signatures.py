"""Signed URLs for files. One does not name its sandbox, so each secret in use is tried."""

import base64
import hashlib
import hmac
import time

import trio
from starlette.datastructures import QueryParams

from ..._server.authenticator import Authenticator
from .wire import Refused

MAX_SECRETS = 100_000  # The ones that were given out last. `connect` gives one out again.
_OPERATIONS = {"GET": "read", "POST": "write"}


class Signatures:
    def __init__(self, authenticator: Authenticator) -> None:
        self._authenticator = authenticator
        self._sandboxes: dict[str, str] = {}  # By secret, with the latest last.
        self._has_earlier = False
        self._turn = trio.Lock()  # Anyone can ask, so the searches have one thread between them.

    def note(self, secret: str, sandbox: str) -> None:
        self._sandboxes.pop(secret, None)
        self._sandboxes[secret] = sandbox
        if len(self._sandboxes) > MAX_SECRETS:
            del self._sandboxes[next(iter(self._sandboxes))]

    async def find(self, method: str, query: QueryParams) -> tuple[str, str]:
        """Return the secret that signed a request, and its sandbox."""
        signature = query.get("signature", "").encode(errors="replace")
        if method not in _OPERATIONS or not signature.startswith(b"v1_"):
            raise Refused(401, "the request has no access token, and no signature")
        start = f"{query.get('path', '')}:{_OPERATIONS[method]}:{query.get('username', '')}:"
        end, signed = "", hashlib.sha256(start.encode(errors="replace"))
        if (expires := query.get("signature_expiration")) is not None:
            if not (expires.isascii() and expires.isdecimal() and len(expires) < 20):
                raise Refused(401, "signature_expiration is not a time")
            if int(expires) < time.time():
                raise Refused(401, "signature is already expired")
            end = f":{expires}"

        def search(known: list[tuple[str, str]]) -> tuple[str, str]:
            for secret, sandbox in reversed(known):
                (hash := signed.copy()).update(f"{secret}{end}".encode())
                if hmac.compare_digest(base64.b64encode(hash.digest())[:-1], signature[3:]):
                    return secret, sandbox
            raise Refused(401, "the signature is not valid")

        async with self._turn:
            if not self._has_earlier:  # An earlier run of the server may have given out any.
                earlier = await self._authenticator.secrets_of_sandboxes(MAX_SECRETS)
                self._sandboxes, self._has_earlier = earlier | self._sandboxes, True
            return await trio.to_thread.run_sync(search, list(self._sandboxes.items()))

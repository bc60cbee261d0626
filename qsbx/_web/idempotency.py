"""Making one sandbox for a request, however often it is retried.

A sandbox's labels say which request made it, so a retry finds it even after a restart.
"""

import hashlib
import json
import weakref
from collections.abc import Awaitable, Callable

import pydantic
import trio

from .._api.host import Host
from .._model.errors import InvalidOption
from .._model.info import SandboxInfo
from .._model.tokens import TokenInfo

LABELS = _KEY, _REQUEST = "qsbx.idempotency-key", "qsbx.request"
_creating = weakref.WeakValueDictionary[str, trio.Lock]()


def _digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]


async def create_once(
    host: Host,
    token: TokenInfo,
    given_key: str,
    body: pydantic.BaseModel,
    make: Callable[[dict[str, str]], Awaitable[SandboxInfo]],
) -> SandboxInfo:
    """`make` is given the labels to add."""
    if not given_key:
        return await make({})
    key, asked = _digest(token.tenant, given_key), _digest(body.model_dump(exclude_unset=True))
    async with _creating.setdefault(key, trio.Lock()):
        found = await host.list(labels={_KEY: key})  # An operator sees the tenants' too.
        if not (made := [info for info in found if info.tenant == token.tenant]):
            return await make({_KEY: key, _REQUEST: asked})
        if (first := min(made, key=lambda info: info.created_at)).labels.get(_REQUEST) != asked:
            raise InvalidOption("the Idempotency-Key was first used with other options")
        return first

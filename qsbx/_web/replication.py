"""The routes of the replicated store."""

import attrs
from fastapi import Response

from .._model.events import Persisted
from .._model.info import SandboxInfo
from .._model.storing import StoreInfo
from . import context
from .context import Body, Named, OwnHost
from .replies import gives, reply

router = context.router("replication")


class Recovery(Body):
    """`force` does not wait for its last host's lease, and `boot` gives up its memory."""

    sandbox: str
    force: bool = False
    boot: bool = False


@attrs.frozen
class Store:
    """`store` is null if the host has none."""

    store: StoreInfo | None


@router.post("/sandboxes/{sandbox}/persist", **gives(Persisted))
async def persist_sandbox(sb: Named) -> Response:
    """Return once its memory and disks, as of this request, are in the store."""
    return reply(await sb.persist())


@router.post("/recoveries", **gives(SandboxInfo, 201))
async def recover_sandbox(host: OwnHost, body: Recovery) -> Response:
    """Take a sandbox from the store, by name or id."""
    sb = await host.recover(body.sandbox, force=body.force, boot=body.boot)
    return reply(await sb.info(), 201)


@router.get("/store", **gives(Store))
async def get_store(host: OwnHost) -> Response:
    """Describe the store, and what it holds."""
    return reply(Store(await host.store_info()))

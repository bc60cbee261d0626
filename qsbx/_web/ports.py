"""The routes of a sandbox's ports."""

import attrs
from fastapi import Response
from pydantic import Field

from .._model.records import Exposure
from . import context
from .context import Body, Named, Paged, Time
from .replies import NO_CONTENT, gives, gives_page, reply

router = context.router("ports", "/sandboxes/{sandbox}")


class NewExposure(Body):
    """`embed` has the origins that may show it in a frame."""

    port: int
    ttl: Time | None = None
    embed: list[str] = Field(default_factory=list)


class PortWait(Body):
    timeout: Time | None = 60


@attrs.frozen
class Exposed:
    """The URL has its credential in it, and cannot be shown again."""

    url: str


@router.post("/exposures", **gives(Exposed, 201))
async def expose_port(sb: Named, body: NewExposure) -> Response:
    """Make a URL for an HTTP server in the guest. Anyone who has it can use it."""
    return reply(Exposed(await sb.expose(**body.given())), 201)


@router.get("/exposures", **gives_page(Exposure))
async def list_exposures(sb: Named, paging: Paged) -> Response:
    """List the URLs that still work, without their credentials."""
    return paging.page(await sb.exposures(), lambda each: each.id)


@router.delete("/exposures/{exposure}", **NO_CONTENT)
async def end_exposure(sb: Named, exposure: str) -> None:
    """End one by its id, with the connections that are using it."""
    await sb.unexpose(exposure)


@router.post("/ports/{port}/wait", **NO_CONTENT)
async def wait_for_port(sb: Named, port: int, body: PortWait | None = None) -> None:
    """Return once a server in the guest listens there, or say why none does."""
    await sb.wait_for_port(port, (body or PortWait()).timeout)

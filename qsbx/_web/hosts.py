"""The routes of the host as a whole: its capacity, its disk and its audit log."""

from typing import Annotated, Any

import attrs
from fastapi import Query, Response

from .._model.info import DiskUse, HostInfo
from . import context
from .context import OwnHost, Paged
from .replies import DEFAULT_PAGE, MAX_PAGE, gives, gives_page, reply

router = context.router("host")


@attrs.frozen
class AuditEntry:
    """`chain` is the sandbox's id, and `data` has the fields of the event of that `type`."""

    chain: str
    name: str
    seq: int
    at: float
    type: str
    denied: bool
    data: dict[str, Any]


@attrs.frozen
class AuditEntries:
    items: tuple[AuditEntry, ...]


@router.get("/host", **gives(HostInfo))
async def get_host(host: OwnHost) -> Response:
    """Describe the machine and its limits. A tenant may not."""
    return reply(await host.info())


@router.get("/disk", **gives_page(DiskUse))
async def list_disk_use(host: OwnHost, paging: Paged) -> Response:
    """Measure what each thing takes of the host's disk."""
    return paging.page(await host.disk_usage(), lambda x: f"{x.kind} {x.name} {x.tenant or ''}")


@router.get("/audit", **gives(AuditEntries))
async def read_audit(
    host: OwnHost,
    type: Annotated[list[str], Query(default_factory=list, description="Or an operation.")],
    sandbox: str | None = None,
    since: Annotated[str | None, Query(description='A time, or an age such as "10m".')] = None,
    denied: bool = False,
    last: Annotated[int, Query(ge=1, le=MAX_PAGE)] = DEFAULT_PAGE,
) -> Response:
    """Return the newest entries that match, oldest first."""
    found = await host.audit.read(sandbox, types=type, since=since, denied=denied, last=last)
    entries = (AuditEntry(x.chain, x.name, x.seq, x.at, x.type, x.denied, x.data) for x in found)
    return reply(AuditEntries(tuple(entries)))

"""E2B's routes for sandboxes and snapshots, which take an API key."""

import datetime
import time
import urllib.parse
from collections.abc import Callable, Iterable
from typing import Annotated, Any, Literal, TypeVar

import trio
from fastapi import APIRouter, Depends, Header, Query, Request, Response
from pydantic import Field

from ..._api.sandbox import Sandbox
from ..._model.info import Checkpoint, SandboxInfo
from ..._model.names import new_id
from ..._model.tokens import TokenInfo
from ..._model.units import MiB
from .. import idempotency
from ..context import Key, Named, OwnHost
from ..replies import DEFAULT_PAGE, MAX_PAGE, NO_CONTENT, Paging, by_age, reply
from . import guest, lifetime
from .lifetime import DEFAULT_TIMEOUT, Lifetime
from .options import EVERYWHERE, Egress, NewSandbox, Seconds, refuse, snapshot_name
from .ports import Ports
from .wire import Message, Refused, timestamp, unsupported

T = TypeVar("T")

ENVD_VERSION = "0.6.4"  # The SDKs choose by this what to send.
_CPU_SAMPLE_SECONDS = 0.25

router = APIRouter()


class Timeout(Message):
    timeout: int = Field(ge=0, le=1 << 31)


class Connect(Message):
    timeout: Seconds | None = DEFAULT_TIMEOUT
    memory: bool = True
    memory_mb: Any = Field(None, alias="memoryMB")
    cpu_count: Any = None


class Pause(Message):
    memory: bool = True
    require_healthy_guest: bool = False


class Fork(Message):
    timeout: Seconds = DEFAULT_TIMEOUT
    count: int = 1


class NewSnapshot(Message):
    name: str | None = None
    memory: bool = True


async def _token(request: Request) -> TokenInfo:
    token: TokenInfo = request.scope["qsbx.credentials"].token
    return token


async def _paging(
    limit: Annotated[int, Query(ge=1, le=MAX_PAGE)] = DEFAULT_PAGE,
    cursor: Annotated[str, Query(alias="nextToken")] = "",
) -> Paging:
    return Paging(limit, cursor)


OwnToken = Annotated[TokenInfo, Depends(_token)]
Paged = Annotated[Paging, Depends(_paging)]


def _page(
    paging: Paging,
    items: Iterable[T],
    key: Callable[[T], str],
    describe: Callable[[T], object],
    *,
    reverse: bool = True,
) -> Response:
    shown, next = paging.cut(items, key, reverse=reverse)
    return reply([*map(describe, shown)], headers={"X-Next-Token": next} if next else None)


def _state(info: SandboxInfo) -> str:
    return "paused" if lifetime.is_off(info) or Lifetime.of(info).is_paused else "running"


def _template(info: SandboxInfo) -> str:
    return Lifetime.of(info).template or info.image


def _described(info: SandboxInfo) -> dict[str, Any]:
    kept = Lifetime.of(info)
    expires_at = info.expires_at if kept.pauses_at else None
    return {
        "sandboxID": info.id,
        "templateID": _template(info),
        "alias": _template(info),
        "clientID": "qsbx",
        "envdVersion": ENVD_VERSION,
        "state": _state(info),
        "startedAt": timestamp(info.created_at),
        "endAt": timestamp(lifetime.end_of(info)),
        "expiresAt": expires_at and timestamp(expires_at),
        "pausedRetentionSeconds": kept.retention and int(kept.retention),
        "cpuCount": info.cpus,
        "memoryMB": info.memory // MiB,
        "diskSizeMB": info.disk // MiB,
        "metadata": lifetime.metadata(info),
        "lifecycle": {
            "onTimeout": "pause" if kept.auto_pause else "kill",
            "autoResume": kept.auto_resume,
        },
    }


def _with_access(request: Request, info: SandboxInfo) -> dict[str, Any]:
    credentials, ports = request.scope["qsbx.credentials"], request.app.state.ports
    request.app.state.signatures.note(secret := credentials.secret_for(info.id), info.id)
    mask = Lifetime.of(info).host_mask
    return {
        **_described(info),
        "domain": ports.domain,
        "envdAccessToken": secret,
        "trafficAccessToken": ports.traffic_token(credentials, info.id),
        "network": {
            "allowOut": info.allow,
            "denyOut": [EVERYWHERE],
            "allowPublicTraffic": ports.is_public(info),
            **({"maskRequestHost": mask} if mask else {}),
        },
    }


async def _published(request: Request, sb: Sandbox) -> SandboxInfo:
    ports: Ports = request.app.state.ports
    return await ports.publish(request.scope["qsbx.credentials"], sb, await sb.info())


@router.post("/sandboxes")
@router.post("/v2/sandboxes")
async def create(
    request: Request,
    host: OwnHost,
    token: OwnToken,
    body: NewSandbox,
    idempotency_key: Annotated[str, Header(max_length=256)] = "",
) -> Response:
    async def make(labels: dict[str, str]) -> SandboxInfo:
        options = await body.options(host, token)
        sb = await host.create(**{**options, "labels": options["labels"] | labels})
        try:
            await guest.add_user(sb, info := await _published(request, sb))
        except BaseException:
            with trio.CancelScope(shield=True):
                await sb.destroy()
            raise
        return info

    made = await idempotency.create_once(host, token, idempotency_key, body, make)
    return reply(_with_access(request, made), 201)


@router.get("/sandboxes")
@router.get("/v2/sandboxes")
async def list_sandboxes(
    host: OwnHost,
    paging: Paged,
    state: Annotated[list[str], Query(default_factory=list)],
    metadata: str = "",
    template: str | None = None,
    order: Literal["asc", "desc"] = "desc",
    started_after: Annotated[datetime.datetime | None, Query(alias="startedAfter")] = None,
) -> Response:
    pairs = urllib.parse.parse_qsl(metadata, keep_blank_values=True)  # They are quoted twice.
    labels = {urllib.parse.unquote(key): urllib.parse.unquote(value) for key, value in pairs}
    states = ",".join(state or ["running", "paused"]).split(",")
    found = [
        info
        for info in await host.list(labels=labels)
        if _state(info) in states
        and template in (None, _template(info))
        and (started_after is None or info.created_at >= started_after.timestamp())
    ]
    return _page(
        paging, found, lambda x: by_age(x.created_at, x.id), _described, reverse=order == "desc"
    )


@router.get("/sandboxes/{sandbox}")
async def get(request: Request, sb: Named) -> Response:
    return reply(_with_access(request, await sb.info()))


@router.delete("/sandboxes/{sandbox}", **NO_CONTENT)
async def kill(sb: Named) -> None:
    await sb.destroy()


@router.post("/sandboxes/{sandbox}/timeout", **NO_CONTENT)
async def set_timeout(sb: Named, token: OwnToken, body: Timeout) -> None:
    if not await lifetime.set_timeout(sb, token, body.timeout):
        raise Refused(404, "the sandbox is paused")


@router.post("/sandboxes/{sandbox}/connect")
@router.post("/v2/sandboxes/{sandbox}/connect")
async def connect(request: Request, sb: Named, token: OwnToken, body: Connect) -> Response:
    refuse(body, "memory_mb", "cpu_count")
    await lifetime.resume(sb, token, body.timeout or DEFAULT_TIMEOUT, reboot=not body.memory)
    return reply(_with_access(request, await sb.info()))


@router.post("/sandboxes/{sandbox}/pause", **NO_CONTENT)
async def pause(sb: Named, token: OwnToken, body: Pause | None = None) -> None:
    refuse(body := body or Pause(), "require_healthy_guest")
    if not await lifetime.pause(sb, token, keep_memory=body.memory):
        raise Refused(409, "the sandbox is paused already")


@router.post("/sandboxes/{sandbox}/fork")
async def fork(request: Request, sb: Named, token: OwnToken, body: Fork) -> Response:
    info = await sb.info()
    options = Lifetime.of(info).running_for(body.timeout).options(lifetime.metadata(info), token)
    forks = await sb.fork(body.count, persistent=True, **options)
    made = [await _published(request, each) for each in forks]
    return reply([{"sandbox": _with_access(request, each)} for each in made], 201)


@router.put("/sandboxes/{sandbox}/network", **NO_CONTENT)
async def update_network(sb: Named, token: OwnToken, body: Egress) -> None:
    await sb.update(allow=body.allow(token))


@router.get("/sandboxes/{sandbox}/metrics")
async def metrics(sb: Named, start: int = 0, end: int | None = None) -> Response:
    """No history is kept, so there is one sample: now."""
    if not start <= time.time() < (float("inf") if end is None else end + 2):
        return reply([])
    return reply(await _sample(sb))


async def _sample(sb: Sandbox) -> list[dict[str, Any]]:
    info, before = await sb.info(), await sb.stats()
    await trio.sleep(_CPU_SAMPLE_SECONDS)
    now = await sb.stats()
    if before.cpu_seconds is None or now.cpu_seconds is None or now.memory_used is None:
        return []
    busy = (now.cpu_seconds - before.cpu_seconds) / (now.at - before.at) / info.cpus
    sample = {
        "timestamp": timestamp(now.at),
        "timestampUnix": int(now.at),
        "cpuCount": info.cpus,
        "cpuUsedPct": min(max(100 * busy, 0), 100),
        "memUsed": now.memory_used,
        "memTotal": info.memory,
        "memCache": 0,
        "diskUsed": now.disk_used or 0,
        "diskTotal": info.disk,
    }
    return [sample]


def _snapshot(checkpoint: Checkpoint) -> dict[str, Any]:
    return {"snapshotID": checkpoint.id, "names": [checkpoint.name]}


@router.post("/sandboxes/{sandbox}/snapshots")
async def take_snapshot(sb: Named, body: NewSnapshot) -> Response:
    if not body.memory:
        raise unsupported("a snapshot without memory", "`qsbx commit` makes an image of the disk")
    name = snapshot_name(body.name or f"snapshot-{new_id()}")  # One with no name would not last.
    return reply(_snapshot(await sb.checkpoint(name)), 201)


@router.get("/snapshots")
async def list_snapshots(
    host: OwnHost,
    paging: Paged,
    sandbox: Annotated[str | None, Query(alias="sandboxID")] = None,
    name: str | None = None,
) -> Response:
    found = [
        each
        for each in await host.checkpoints.list()
        if each.name is not None
        and sandbox in (None, each.sandbox)
        and (name is None or snapshot_name(name) in (each.name, each.id))
    ]
    return _page(paging, found, lambda each: by_age(each.created_at, each.id), _snapshot)


@router.delete("/templates/{snapshot}", **NO_CONTENT)
async def remove_snapshot(host: OwnHost, snapshot: Key) -> None:
    await host.checkpoints.remove(snapshot_name(snapshot))

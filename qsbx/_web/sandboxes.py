"""The routes of sandboxes: making, listing, changing, copying and watching them."""

from typing import Annotated, Any, Literal

import attrs
from fastapi import Header, Query, Request, Response

from .._model import codec
from .._model.errors import InvalidOption
from .._model.info import Checkpoint, ImageInfo, SandboxInfo
from .._model.options import DEFAULT_TTL
from .._model.states import State
from .._model.watching import GuestProcess, Stats
from . import context, idempotency
from .context import Body, Named, OwnHost, Paged
from .options import ForkOptions, SandboxOptions, UpdateOptions, labelled
from .replies import NO_CONTENT, Emit, by_age, gives, gives_lines, gives_page, lines, reply

router = context.router("sandboxes")


class CheckpointName(Body):
    name: str | None = None


class Restore(Body):
    checkpoint: str


class Commit(Body):
    image: str


@attrs.frozen
class Forks:
    items: tuple[SandboxInfo, ...]


@attrs.frozen
class GuestProcesses:
    items: tuple[GuestProcess, ...]


@attrs.frozen
class KernelLog:
    text: str


@attrs.frozen
class Event:
    """`data` has the fields of the library's event of that `type`, such as StateChanged."""

    type: str
    sandbox: str | None
    at: float
    data: dict[str, Any]


@router.post("/sandboxes", **gives(SandboxInfo, 201))
async def create_sandbox(
    request: Request,
    host: OwnHost,
    body: SandboxOptions | None = None,
    idempotency_key: Annotated[str, Header(max_length=256)] = "",
) -> Response:
    """Make a running sandbox. A retry with the same `Idempotency-Key` gets the same one."""
    body, token = body or SandboxOptions(), request.scope["qsbx.credentials"].token
    longest = (token.quota and token.quota.ttl) or DEFAULT_TTL
    options = {"persistent": True, "ttl": min(DEFAULT_TTL, longest), **body.options()}

    async def make(labels: dict[str, str]) -> SandboxInfo:
        wanted: dict[str, Any] = {**options, "labels": labelled(options.get("labels", {})) | labels}
        return await (await host.create(**wanted)).info()

    return reply(await idempotency.create_once(host, token, idempotency_key, body, make), 201)


@router.get("/sandboxes", **gives_page(SandboxInfo))
async def list_sandboxes(
    host: OwnHost,
    paging: Paged,
    label: Annotated[
        list[str], Query(default_factory=list, description="KEY=VALUE; all must hold.")
    ],
    state: State | None = None,
) -> Response:
    """List sandboxes, oldest first, and wake none."""
    if wrong := [each for each in label if "=" not in each]:
        raise InvalidOption(f"the label {wrong[0][:200]!r} is not KEY=VALUE")
    found = await host.list(labels=dict(each.split("=", 1) for each in label), state=state)
    return paging.page(found, lambda info: by_age(info.created_at, info.id))


@router.get("/sandboxes/{sandbox}", **gives(SandboxInfo))
async def get_sandbox(sb: Named) -> Response:
    """Describe a sandbox, without waking it."""
    return reply(await sb.info())


@router.patch("/sandboxes/{sandbox}", **gives(SandboxInfo))
async def update_sandbox(sb: Named, body: UpdateOptions) -> Response:
    """Change its settings. `ttl` counts from now, and a list or a map replaces the old one."""
    if "labels" in (options := body.options()):
        options["labels"] = labelled(options["labels"], (await sb.info()).labels)
    await sb.update(**options)
    return reply(await sb.info())


@router.delete("/sandboxes/{sandbox}", **NO_CONTENT)
async def destroy_sandbox(sb: Named) -> None:
    """Remove it for good."""
    await sb.destroy()


@router.post("/sandboxes/{sandbox}/state/{action}", **gives(SandboxInfo))
async def change_state(
    sb: Named, action: Literal["pause", "sleep", "wake", "stop", "start", "reboot"]
) -> Response:
    """Change its state. Any use wakes one that is paused or asleep."""
    await getattr(sb, action)()
    return reply(await sb.info())


@router.post("/sandboxes/{sandbox}/forks", **gives(Forks, 201))
async def fork_sandbox(sb: Named, body: ForkOptions | None = None) -> Response:
    """Make independent copies with its processes running: all of them, or none."""
    labels = (await sb.info()).labels
    inherited = {key: value for key, value in labels.items() if key not in idempotency.LABELS}
    options = {"labels": inherited, "persistent": True, **(body or ForkOptions()).options()}
    options["labels"] = labelled(options["labels"], inherited)
    return reply(Forks(tuple([await fork.info() for fork in await sb.fork(**options)])), 201)


@router.post("/sandboxes/{sandbox}/checkpoints", **gives(Checkpoint, 201))
async def take_checkpoint(sb: Named, body: CheckpointName | None = None) -> Response:
    """Save its memory and disks. One with no name goes with the sandbox."""
    return reply(await sb.checkpoint(body.name if body else None), 201)


@router.post("/sandboxes/{sandbox}/restore", **NO_CONTENT)
async def restore_sandbox(sb: Named, body: Restore) -> None:
    """Roll it back to a checkpoint, by name or id."""
    await sb.restore(body.checkpoint)


@router.post("/sandboxes/{sandbox}/commit", **gives(ImageInfo, 201))
async def commit_sandbox(sb: Named, body: Commit) -> Response:
    """Make an image of its root disk."""
    return reply(await sb.commit(body.image), 201)


@router.get("/sandboxes/{sandbox}/stats", **gives(Stats))
async def get_stats(sb: Named) -> Response:
    """Measure what it uses, without waking it."""
    return reply(await sb.stats())


@router.get("/sandboxes/{sandbox}/top", **gives(GuestProcesses))
async def list_guest_processes(sb: Named) -> Response:
    """List its largest processes, without waking it. There are none unless it runs."""
    return reply(GuestProcesses(peek.processes if (peek := await sb.peek()) else ()))


@router.get("/sandboxes/{sandbox}/kernel-log", **gives(KernelLog))
async def get_kernel_log(sb: Named) -> Response:
    """Return the end of what its kernel has printed since it last woke, without waking it."""
    return reply(KernelLog(await sb.console()))


@router.get("/events", **gives_lines(Event))
async def follow_events(host: OwnHost, sandbox: str | None = None) -> Response:
    """Follow what happens from the reply's head on, in all sandboxes or in one."""

    async def produce(emit: Emit) -> None:
        async with host.events(sandbox=sandbox) as events:
            await emit(None)
            async for event in events:
                data = codec.dump(event)
                await emit(Event(type(event).__name__, data.pop("sandbox"), data.pop("at"), data))

    return lines(produce)

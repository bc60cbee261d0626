"""E2B's routes for watching a folder: as a stream, or by a watcher that is polled."""

import contextlib
import posixpath
from typing import Any, cast

import attrs
import trio
from fastapi import APIRouter, Request, Response

from ..._api.host import Host
from ..._model.errors import Error
from ..._model.names import new_id
from ..._model.syncing import FileChange
from ..._model.units import MiB
from ..._server.authoriser import Credentials
from ..._tasks import Spawn
from ..context import Upload
from ..replies import Emit, reply
from .files import SERVICE
from .guest import Guest, OwnGuest, valid_text
from .wire import Message, Refused, frames, only_message, refusal_of

MAX_WATCHERS, MAX_WAITING = 32, 16 * MiB  # For a sandbox, and for a watcher between polls.
_EVENT_BYTES = 256  # What one takes besides its name.
UNPOLLED_SECONDS = 3600
_GRACE_SECONDS = 0.1  # For the events of a change that the caller has just made.
_KINDS = {
    "created": ("CREATE", "WRITE"),  # A file that is written whole appears with its contents.
    "modified": ("WRITE",),
    "metadata": ("CHMOD",),
    "removed": ("REMOVE",),
    "renamed": ("CREATE",),
}

router = APIRouter(prefix=SERVICE)


class Watch(Message):
    path: str = ""
    recursive: bool = False
    include_entry: bool = False
    allow_network_mounts: bool = False


class WatcherId(Message):
    watcher_id: str


def _events(change: FileChange) -> list[dict[str, str]]:
    if change.kind == "missed":
        raise Refused(500, "changes in the folder were missed", "data_loss")
    kinds = _KINDS[change.kind][: 1 if change.is_dir else None]
    named = [(change.path, kind) for kind in kinds]
    if change.old_path is not None:
        named.insert(0, (change.old_path, "RENAME"))
    return [{"name": valid_text(path), "type": f"EVENT_TYPE_{kind}"} for path, kind in named]


async def _with_entry(guest: Guest, folder: str, event: dict[str, str]) -> dict[str, Any]:
    with contextlib.suppress(OSError):  # It has gone since.
        return {**event, "entry": await guest.stat(posixpath.join(folder, event["name"]))}
    return event


@router.post("/WatchDir")
async def watch(guest: OwnGuest, body: Upload) -> Response:
    async def produce(emit: Emit) -> None:
        asked = await only_message(Watch, body)
        path = await guest.path(asked.path)
        async with guest.sb.files.watch(
            path, recursive=asked.recursive, user=guest.user
        ) as changes:
            await emit({"start": {}})
            async for change in changes:
                for event in _events(change):
                    shown = await _with_entry(guest, path, event) if asked.include_entry else event
                    await emit({"filesystem": shown})

    return frames(produce, {"keepalive": {}})


@attrs.define
class _Watcher:
    asked: Watch
    user: str | None
    events: list[dict[str, str]] = attrs.Factory(list)
    size: int = 0
    failure: Refused | None = None
    scope: trio.CancelScope = attrs.Factory(trio.CancelScope)
    has_begun: trio.Event = attrs.Factory(trio.Event)

    def renew(self) -> None:
        self.scope.deadline = trio.current_time() + UNPOLLED_SECONDS

    async def gather(self, credentials: Credentials, sandbox: str) -> None:
        """It outlives its request, so it is a client of its own."""
        try:
            async with credentials.open(new_id(), None) as transport:
                sb = await Host(cast(Any, transport)).get(sandbox)
                path, recursive = self.asked.path, self.asked.recursive
                async with sb.files.watch(path, recursive=recursive, user=self.user) as changes:
                    self.has_begun.set()
                    async for change in changes:
                        self.events += (new := _events(change))
                        self.size += sum(_EVENT_BYTES + len(each["name"]) for each in new)
                        if self.size > MAX_WAITING:
                            raise Refused(429, "too many events were waiting")
        except (Error, OSError) as error:
            self.failure, self.events = refusal_of(error), []  # Nobody may ever poll it.
        self.has_begun.set()


class Watchers:
    """Those of a server, by sandbox and id."""

    def __init__(self, spawn: Spawn) -> None:
        self._spawn = spawn
        self._all: dict[tuple[str, str], _Watcher] = {}

    async def add(self, credentials: Credentials, sandbox: str, watcher: _Watcher) -> str:
        async def keep() -> None:
            with watcher.scope:
                await watcher.gather(credentials, sandbox)
                await trio.sleep_forever()  # Its failure is yet to be read.
            del self._all[key]

        if sum(owner == sandbox for owner, _ in self._all) >= MAX_WATCHERS:
            raise Refused(429, f"a sandbox takes {MAX_WATCHERS} watchers")
        self._all[key := (sandbox, new_id())] = watcher
        watcher.renew()
        self._spawn(keep)
        try:
            await watcher.has_begun.wait()
            if watcher.failure is not None:
                raise watcher.failure
        except BaseException:
            watcher.scope.cancel()
            raise
        return key[1]

    def get(self, sandbox: str, id: str) -> _Watcher:
        if (watcher := self._all.get((sandbox, id))) is None or watcher.scope.cancel_called:
            raise Refused(404, f"the watcher {id[:200]} was not found")
        return watcher


@router.post("/CreateWatcher")
async def create_watcher(request: Request, guest: OwnGuest, body: Watch) -> Response:
    watcher = _Watcher(body.model_copy(update={"path": await guest.path(body.path)}), guest.user)
    credentials, watchers = request.scope["qsbx.credentials"], request.app.state.watchers
    return reply({"watcherId": await watchers.add(credentials, guest.sb.id, watcher)})


@router.post("/GetWatcherEvents")
async def poll_watcher(request: Request, guest: OwnGuest, body: WatcherId) -> Response:
    watcher = request.app.state.watchers.get(guest.sb.id, body.watcher_id)
    watcher.renew()
    await trio.sleep(_GRACE_SECONDS)
    if watcher.failure is not None:
        raise watcher.failure
    events, watcher.events, watcher.size = watcher.events, [], 0
    if watcher.asked.include_entry:
        events = [await _with_entry(guest, watcher.asked.path, event) for event in events]
    return reply({"events": events})


@router.post("/RemoveWatcher")
async def remove_watcher(request: Request, guest: OwnGuest, body: WatcherId) -> Response:
    request.app.state.watchers.get(guest.sb.id, body.watcher_id).scope.cancel()
    return reply({})

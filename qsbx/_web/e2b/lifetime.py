"""E2B's timeouts and pauses, kept in a sandbox's labels and `ttl`, so that they outlast the server.

A sandbox that idles still counts as running, since any use wakes it. Only one that was told to
pause, by a call or by its timeout, is paused.
"""

import contextlib
import json
import logging
import time
import weakref
from collections.abc import AsyncIterator, Iterator
from typing import Any

import attrs
import trio

from ..._api.host import Host
from ..._api.sandbox import Sandbox
from ..._model import codec
from ..._model.errors import Error, InvalidOption, PermissionDenied
from ..._model.info import SandboxInfo
from ..._model.states import State
from ..._model.tokens import TokenInfo
from ..options import PREFIX

DEFAULT_TIMEOUT = 300
_RECORD, _PAUSES = f"{PREFIX}e2b", f"{PREFIX}e2b-pauses"
_SWEEP_SECONDS, _RETRY_SECONDS = 1, 60
_changing = weakref.WeakValueDictionary[str, trio.Lock]()


@attrs.frozen(kw_only=True)
class Lifetime:
    """What E2B knows of a sandbox and qsbx does not.

    Attributes:
        template: None for a sandbox that was made by other means.
        keep_memory: Whether a timeout's pause is a sleep, and not a stop.
        retention: How long it is kept once paused. None is as long as its token allows.
        pauses_at: When it paused, or will.
        stops: Whether that pause gives up the memory.
        public: Whether it asked that its ports need no token.
        host_mask: The Host header that its servers are to get.
    """

    template: str | None = None
    timeout: float = DEFAULT_TIMEOUT
    auto_pause: bool = False
    keep_memory: bool = True
    auto_resume: bool = False
    retention: float | None = None
    pauses_at: float | None = None
    stops: bool = False
    public: bool = False
    host_mask: str | None = None

    @classmethod
    def of(cls, info: SandboxInfo) -> "Lifetime":
        try:
            return codec.load(cls, json.loads(info.labels.get(_RECORD, "{}")))
        except (ValueError, TypeError, KeyError, RecursionError, InvalidOption):
            return cls()  # Its owner has written over the label.

    @property
    def is_paused(self) -> bool:
        return self.pauses_at is not None and self.pauses_at <= time.time()

    def running_for(self, seconds: float) -> "Lifetime":
        pauses_at = time.time() + seconds if self.auto_pause else None
        return attrs.evolve(
            self, timeout=seconds or self.timeout, pauses_at=pauses_at, stops=not self.keep_memory
        )

    def options(self, labels: dict[str, str], token: TokenInfo) -> dict[str, Any]:
        """Return the `ttl` and `labels` that say this."""
        ttl: float | None = self.timeout
        if self.pauses_at is not None:
            longest = token.quota.ttl if token.quota else None
            left = max(self.pauses_at - time.time(), 0)
            if longest is not None and left >= longest - 1:
                raise PermissionDenied("the token's max_ttl would end the sandbox before it paused")
            ttl = longest if self.retention is None else left + self.retention
        ours = {_RECORD: json.dumps(codec.dump(self)), _PAUSES: str(self.pauses_at is not None)}
        return {"ttl": ttl, "labels": {**labels, **ours}}


def metadata(info: SandboxInfo) -> dict[str, str]:
    return {key: value for key, value in info.labels.items() if not key.startswith(PREFIX)}


def is_off(info: SandboxInfo) -> bool:
    return info.state in (State.STOPPED, State.FAILED)


def end_of(info: SandboxInfo) -> float:
    return Lifetime.of(info).pauses_at or info.expires_at or float("inf")


@contextlib.asynccontextmanager
async def _held(sb: Sandbox) -> AsyncIterator[tuple[SandboxInfo, Lifetime]]:
    async with _changing.setdefault(sb.id, trio.Lock()):
        yield (info := await sb.info()), Lifetime.of(info)


async def set_timeout(sb: Sandbox, token: TokenInfo, seconds: float) -> bool:
    """Return False, with nothing changed, if it is paused."""
    async with _held(sb) as (info, lifetime):
        if lifetime.is_paused:
            return False
        if seconds or lifetime.auto_pause:
            await sb.update(**lifetime.running_for(seconds).options(info.labels, token))
        else:
            await sb.destroy()
        return True


async def resume(sb: Sandbox, token: TokenInfo, seconds: float | None, *, reboot: bool) -> None:
    """Make it run for at least that long, or else for its last timeout."""
    async with _held(sb) as (info, lifetime):
        seconds = seconds or lifetime.timeout
        if lifetime.is_paused or end_of(info) < time.time() + seconds:
            await sb.update(**lifetime.running_for(seconds).options(info.labels, token))
        if is_off(info):
            await sb.start()
        elif lifetime.is_paused:
            is_overdue = info.state is State.RUNNING and lifetime.stops
            await (sb.reboot() if reboot or is_overdue else sb.wake())


async def pause(sb: Sandbox, token: TokenInfo, *, keep_memory: bool) -> bool:
    """Return False if it was paused already."""
    async with _held(sb) as (info, lifetime):
        if lifetime.is_paused:
            return False
        paused = attrs.evolve(lifetime, pauses_at=time.time(), stops=not keep_memory)
        await sb.update(**paused.options(info.labels, token))
        try:
            await (sb.sleep() if keep_memory else sb.stop())
        except Error:
            ttl = info.expires_at and max(info.expires_at - time.time(), 1)
            await sb.update(labels=info.labels, ttl=ttl)
            raise
        return True


@contextlib.contextmanager
def _tried_again() -> Iterator[None]:
    try:
        yield
    except Error as error:
        logging.getLogger("qsbx").warning("a sandbox has yet to pause: %s", error)


async def pause_when_due(host: Host) -> None:
    """Put to sleep, for ever after, each sandbox that is paused and yet runs.

    A call in flight wakes it again at once, so each pause is tried only now and then.
    """
    tried: dict[tuple[str, float | None], float] = {}
    while True:
        await trio.sleep(_SWEEP_SECONDS)
        found, now = [], trio.current_time()
        tried = {key: at for key, at in tried.items() if now - at < _RETRY_SECONDS}
        with _tried_again():
            found = await host.list(labels={_PAUSES: "True"}, state=State.RUNNING)
        for due in found:
            if (kept := Lifetime.of(due)).is_paused and (due.id, kept.pauses_at) not in tried:
                tried[due.id, kept.pauses_at] = now
                with _tried_again():
                    async with _held(sb := await host.get(due.id)) as (info, lifetime):
                        if lifetime.is_paused and info.state is State.RUNNING:
                            await (sb.stop() if lifetime.stops else sb.sleep())

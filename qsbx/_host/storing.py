"""The host's replicated store, if it has one. Its code is imported only then."""

import os
import re
from typing import TYPE_CHECKING, Any

import attrs

from .. import _extras
from .._machine.context import Context
from .._model.checks import check_text
from .._model.errors import InvalidOption, quoted
from .._model.storing import StoreReply
from .._model.transport import Request
from .._model.units import Duration, parse_duration
from .bus import Bus
from .registry import Registry

if TYPE_CHECKING:
    from .._replication.service import Replication

_URL = re.compile(r"s3://[a-z0-9][a-z0-9.-]{1,61}[a-z0-9](/[A-Za-z0-9_][A-Za-z0-9_.-]*)*")


@attrs.frozen
class StoreSettings:
    url: str
    interval: float


def read_store(url: str | None, interval: Duration) -> StoreSettings | None:
    seconds = parse_duration(interval, "store_interval")
    given = check_text(
        "store", os.environ.get("QSBX_STORE", "") if url is None else url, empty=True
    )
    if not (text := re.sub("^[Ss]3:", "s3:", given.strip().rstrip("/"))):
        return None
    if not _URL.fullmatch(text):
        shown = "the store's URL" if "@" in text else f"store={quoted(given)}"
        hint = "write s3://BUCKET/PREFIX; the endpoint and credentials go in the AWS_* variables"
        raise InvalidOption(f"{shown} is not a bucket and a prefix", hint=hint)
    _extras.require("store", "a replicated store")
    return StoreSettings(text, seconds)


class Storing:
    def __init__(self) -> None:
        self.replication: Replication | None = None

    @property
    def required(self) -> "Replication":
        if self.replication is None:
            hint = "open it with store=, or set QSBX_STORE before its server starts"
            raise InvalidOption("this host has no replicated store", hint=hint)
        return self.replication

    async def open(
        self, settings: StoreSettings, context: Context, registry: Registry, bus: Bus
    ) -> None:
        from .._replication.service import Replication

        replication = Replication(context, registry, settings.url, settings.interval)
        bus.listeners.append(replication.note)
        await replication.open()
        self.replication = replication

    async def describe(self, tenant: str | None) -> StoreReply:
        return StoreReply(await self.replication.describe(tenant) if self.replication else None)

    async def bring_named(self, request: Request[Any], tenant: str | None) -> None:
        if self.replication is not None:
            await self.replication.bring_named(request, tenant)

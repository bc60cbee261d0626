"""The handle on a host's audit log."""

import contextlib
import re
import time
from collections.abc import AsyncIterator, Iterable
from datetime import datetime, timedelta

from .._model.audit import AuditEntry, AuditReport, ReadAudit, VerifyAudit
from .._model.errors import InvalidOption
from .._model.names import split_key
from .._model.transport import Transport
from .._model.units import parse_duration

Since = datetime | timedelta | str

_HEAD = re.compile(r"(?:head=)?([1-9][0-9]{0,19}:[0-9a-f]{64})")


class Audit:
    """What every owner of the home has recorded, about sandboxes that live or were destroyed.

    `sandbox` is an id, or a name, which stands for every sandbox that has had it; None is the
    whole home. `TENANT/NAME` stands for a living sandbox.
    One that has no log raises NotFound. No call wakes a sandbox.
    """

    def __init__(self, transport: Transport) -> None:
        self._transport = transport

    async def read(
        self,
        sandbox: str | None = None,
        *,
        types: str | Iterable[str] = (),
        since: Since | None = None,
        denied: bool = False,
        last: int | None = None,
    ) -> list[AuditEntry]:
        """Return the entries that pass all the filters, oldest first.

        Args:
            types: Types of entry, such as "StateChanged", or operations, such as "run".
            since: A time, as a datetime or in ISO 8601, or how long ago, such as "10m".
            denied: Only what was refused.
            last: Only the newest so many.
        """
        request = _request(sandbox, types, since, denied, last, follow=False)
        async with self._transport.open_stream(request) as entries:
            return [entry async for entry in entries]

    @contextlib.asynccontextmanager
    async def follow(
        self,
        sandbox: str | None = None,
        *,
        types: str | Iterable[str] = (),
        since: Since | None = None,
        denied: bool = False,
        last: int | None = None,
    ) -> AsyncIterator[AsyncIterator[AuditEntry]]:
        """Stream what `read` would return, and then each new entry. `last=0` skips the past.

        It polls the files five times a second, and so sees every process that shares the home.
        """
        request = _request(sandbox, types, since, denied, last, follow=True)
        async with self._transport.open_stream(request) as entries:
            yield entries

    async def verify(
        self, sandbox: str | None = None, *, head: str | None = None
    ) -> list[AuditReport]:
        """Check the hash chains, and return a report on each. Damage is reported, not raised.

        Args:
            head: A "SEQ:HASH" that the chain must contain, from syslog or an earlier report.
                Without one, a log that was rewritten with new hashes passes.
        """
        if head is not None:
            match = _HEAD.fullmatch(head.strip().lower()) if isinstance(head, str) else None
            if match is None:
                raise InvalidOption(
                    f"head={head!r} is not the head of a chain",
                    hint="give SEQ:HASH, as it follows head= in a syslog message",
                )
            head = match[1]
        return list(await self._transport.call(VerifyAudit(key=_key(sandbox), head=head)))


def _request(
    sandbox: str | None, types: object, since: object, denied: bool, last: int | None, follow: bool
) -> ReadAudit:
    return ReadAudit(
        key=_key(sandbox),
        types=_types(types),
        since=None if since is None else _moment(since),
        denied=bool(denied),
        last=last,
        follow=follow,
    )


def _key(sandbox: str | None) -> str | None:
    if sandbox is not None:
        split_key(sandbox, "sandbox")
    return sandbox


def _types(types: object) -> tuple[str, ...]:
    names = list(types) if isinstance(types, Iterable) and not isinstance(types, str) else [types]
    if not all(isinstance(name, str) for name in names):
        raise InvalidOption(
            f"types={types!r} does not name types",
            hint='give names, such as ["StateChanged", "run"]',
        )
    return tuple(part.strip() for name in names for part in str(name).split(","))


def _moment(since: object) -> float:
    with contextlib.suppress(ValueError, OverflowError):
        if isinstance(since, datetime):
            return since.timestamp()
        if isinstance(since, str) and "-" in since:
            return datetime.fromisoformat(since.strip()).timestamp()
        # A bare number is refused, since it could be a time or an age.
        if isinstance(since, timedelta) or (
            isinstance(since, str) and since.strip()[-1:].isalpha()
        ):
            return time.time() - parse_duration(since)
    raise InvalidOption(
        f"since={since!r} is neither a time nor an age",
        hint='give an age with a unit, such as "10m", or a time, such as "2030-01-31 14:00"',
    )

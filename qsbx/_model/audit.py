"""Requests about the audit log, and their replies."""

import json
from typing import Any

import attrs

from .checks import check_range
from .transport import Access, Key, Request, Scope, refers_to, request


@attrs.frozen(kw_only=True)
class AuditEntry:
    """One entry of the audit log.

    Attributes:
        chain: The sandbox's id, or "host-" and an owner's id for what concerns no sandbox.
        name: The sandbox's name, or "".
        seq: Its place in the chain, from 1.
        at: When it happened, in seconds since the epoch.
        type: The name of the event's class, or of one of the log's own entries.
        denied: Whether it tells of something that was refused.
        line: The entry as it is stored: one JSON object, in printable ASCII.
    """

    chain: str
    name: str
    seq: int
    at: float
    type: str
    denied: bool
    line: str

    @property
    def data(self) -> dict[str, Any]:
        """The event's fields. A guest may have chosen the text: show it through `printable`."""
        return dict(json.loads(self.line)["data"])


@attrs.frozen(kw_only=True)
class AuditFinding:
    """Something that verification found. `file` is relative to the home; `line` 0 is all of it."""

    file: str
    line: int
    message: str


@attrs.frozen(kw_only=True)
class AuditReport:
    """The verdict on one chain.

    Attributes:
        entries: How many entries are kept.
        head: The last of them, as "SEQ:HASH", or "" if there is none.
        problems: Signs that the log was changed or damaged.
        notes: Gaps that the log accounts for: rotation, a crash, entries that were not written.
    """

    chain: str
    name: str
    entries: int
    head: str
    problems: tuple[AuditFinding, ...]
    notes: tuple[AuditFinding, ...]

    @property
    def ok(self) -> bool:
        return not self.problems


@request("read_audit", Scope.READ, stream=True, access=Access.ANY)
class ReadAudit(Request[AuditEntry]):
    """A stream: the entries that match, or the `last` of them, and with `follow` those to come."""

    key: str | None = refers_to(Key.LOG)
    types: tuple[str, ...]
    since: float | None
    denied: bool
    last: int | None
    follow: bool

    def __attrs_post_init__(self) -> None:
        check_range("last", self.last, 0, 1 << 31)


@request("verify_audit", Scope.READ, access=Access.ANY)
class VerifyAudit(Request[tuple[AuditReport, ...]]):
    key: str | None = refers_to(Key.LOG)
    head: str | None

"""Events and logs to test with."""

import json
from typing import ClassVar

import attrs

import qsbx
from qsbx._audit import verify
from qsbx._audit.chain import Rotation
from qsbx._audit.writer import Writer

ID = "00112233aabbccdd"
SMALL = Rotation(segment_bytes=1200, segments=3)


@attrs.frozen(kw_only=True)
class Dialled(qsbx.Event):
    from_guest: ClassVar[bool] = True

    host: str = "example.test"
    allowed: bool = True


@attrs.frozen(kw_only=True)
class Odd(qsbx.Event):
    value: object


def created(name="web", id=ID):
    return qsbx.StateChanged(sandbox=id, state=qsbx.State.CREATING, name=name)


def ran(command="true", id=ID, **more):
    details = {"spec": str(command)}
    return qsbx.Requested(sandbox=id, principal="me", operation="run", details=details, **more)


def dialled(**fields):
    return Dialled(sandbox=ID, **fields)


def write(root, *events, **options):
    """Record events as a new owner would."""
    writer = Writer(root, "owner", **options)
    for event in events:
        writer.record(event)
    writer.close()


def stored(root, id=ID):
    """Return a chain's entries in order, as read without qsbx."""
    found = [line for file in (root / id).glob("*.jsonl") for line in rows(file)]
    entries = (json.loads(line) for line in found if line.endswith(b"}\n"))
    return sorted(entries, key=lambda entry: entry["seq"])


def rows(file):
    return file.read_bytes().splitlines(keepends=True)


def check(root, head=None):
    return verify.check(root / ID, head)


def places(findings):
    return [(finding.file.rpartition("/")[2], finding.line) for finding in findings]

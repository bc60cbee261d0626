"""Checking that a chain is whole, apart from the gaps that its own entries explain."""

import contextlib
import itertools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import IO, NamedTuple

import trio

from .._model.audit import AuditFinding, AuditReport, VerifyAudit
from .._model.errors import InvalidOption
from .._store.home import storage_errors
from . import folder, lines
from .folder import Head, Tip

MAX_FINDINGS = 100  # Of each kind, for each chain. A file of rubbish has one in every line.

_OTHER = {folder.MAIN: folder.GUEST, folder.GUEST: folder.MAIN}


class _Link(NamedTuple):
    seq: int
    hash: str
    lane: str
    across: str  # The hash that it holds of the other lane.
    file: str
    line: int


class _Findings:
    def __init__(self, path: Path) -> None:
        self._prefix = f"{path.parent.name}/{path.name}/"
        self.all: list[AuditFinding] = []

    def add(self, file: str, line: int, message: str) -> None:
        if len(self.all) < MAX_FINDINGS:
            self.all.append(AuditFinding(file=self._prefix + file, line=line, message=message))


async def verify(root: Path, request: VerifyAudit) -> tuple[AuditReport, ...]:
    """Check each chain that the request names. They may be written to meanwhile."""
    with storage_errors():
        chains = await trio.to_thread.run_sync(folder.find, root, request.key)
        if request.head is not None and len(chains) != 1:
            raise InvalidOption(
                f"a head belongs to one chain, and {len(chains)} match",
                hint="give the id that follows chain= in the syslog message",
            )
        return tuple([await trio.to_thread.run_sync(check, each, request.head) for each in chains])


def check(path: Path, known_head: str | None = None) -> AuditReport:
    """Check the chain in a folder, and that it has the entry `known_head` ("SEQ:HASH"). Blocks."""
    problems, notes = _Findings(path), _Findings(path)
    lanes = [_Lane(path.name, name, problems, notes) for name in folder.LANES]
    with contextlib.ExitStack() as stack:
        opened = []
        with folder.without_writers(path) as stored:
            for lane in lanes:
                for number in folder.segments(path, lane.name):
                    file = stack.enter_context(open(path / lane.file(number), "rb"))
                    opened.append((lane, number, file, os.fstat(file.fileno()).st_size))
        for lane, number, file, size in opened:
            lane.read(number, _lines(file, size))
    try:
        head = folder.parse_head(stored)
    except ValueError:
        head = Head()
        if stored or opened:
            problems.add(folder.HEAD, 0, "the head is missing or damaged")
    for lane in lanes:
        lane.finish(head.tip(lane.name))
    links = sorted(link for lane in lanes for link in lane.links)
    if not problems.all:  # Otherwise this would only repeat them.
        _check_across(links, {lane.name: lane.kept_from for lane in lanes}, problems)
    if known_head is not None:
        _check_known_head(links, known_head, problems)
    return AuditReport(
        chain=path.name,
        name=head.name,
        entries=len(links),
        head=f"{links[-1].seq}:{links[-1].hash}" if links else "",
        problems=tuple(problems.all),
        notes=tuple(notes.all),
    )


class _Lane:
    """Checks one lane, given its segments in order."""

    def __init__(self, chain: str, name: str, problems: _Findings, notes: _Findings) -> None:
        self.name = name
        self.links: list[_Link] = []
        self._chain = chain
        self._problem, self._note = problems.add, notes.add
        self._numbers: list[int] = []
        self._oldest = 1
        self._expected: str | None = None  # What the next entry links to; None after a known gap.
        self._end = (self.file(1), 1)
        self._ends_well = True  # Only the last segment may be empty, or end in half a line.

    @property
    def kept_from(self) -> int:
        """The sequence number from which rotation has taken nothing out of this lane."""
        return self.links[0].seq if self.links and self._numbers[0] > 1 else 1

    def file(self, number: int) -> str:
        return folder.segment_name(self.name, number)

    def read(self, number: int, content: Iterator[bytes]) -> None:
        file = self.file(number)
        if not self._ends_well:
            self._problem(*self._end, "this segment was cut short: the log goes on after it")
        self._end, self._ends_well, torn = (file, 1), False, False
        if number == 1:
            self._expected = lines.NO_HASH
        elif self._numbers[-1:] != [number - 1]:
            self._expected = None
        self._numbers.append(number)
        for row, (line, after) in enumerate(itertools.pairwise(itertools.chain(content, [b""])), 1):
            self._ends_well = line.endswith(b"\n")
            self._end = (file, row + self._ends_well)
            after_torn, torn = torn, _is_torn(line, after)
            if torn:
                self._note(file, row, "this line is unfinished, as a crash leaves one")
                continue
            try:
                entry = lines.parse(line)
            except ValueError as error:
                self._problem(file, row, str(error))
                self._expected = None
                continue
            if row == 1 and number > 1 and not _opens(entry, number):
                self._problem(file, row, "this is not the line that the segment began with")
            elif entry.type == lines.TORN and not after_torn:
                self._problem(file, row, "the torn line that this tells of is gone or changed")
            self._follow(entry, file, row)

    def finish(self, tip: Tip) -> None:
        present = [n for n in self._numbers if n >= self._oldest]
        end = max([*self._numbers[-1:], tip.segment if tip.seq else 0]) + 1
        for before, after in itertools.pairwise([self._oldest - 1, *present, end]):
            if after - before > 1:
                more = f", with the {after - before - 2} after it" if after - before > 2 else ""
                message = f"this segment is missing{more}, and rotation did not remove it"
                self._problem(self.file(before + 1), 0, message)
        if self._oldest > 1 and self._oldest - 1 not in self._numbers:
            self._note(self.file(self._oldest), 0, "rotation has removed the segments before this")
        reached = not tip.seq or any(link[:2] == (tip.seq, tip.hash) for link in self.links)
        if not reached and tip.segment in self._numbers:
            self._problem(*self._end, f"entry {tip.seq} was written, and is gone or changed")

    def _follow(self, entry: lines.Entry, file: str, row: int) -> None:
        if entry.chain != self._chain:
            self._problem(file, row, "this line is from another chain")
        elif self._expected not in (None, entry.prev(self.name)):
            message = "does not follow the line before: one was removed, moved, added or replaced"
            self._problem(file, row, f"entry {entry.seq} {message}")
        self._expected = entry.hash
        across = entry.prev(_OTHER[self.name])
        self.links.append(_Link(entry.seq, entry.hash, self.name, across, file, row))
        data = entry.data
        if entry.type == lines.ROTATED and isinstance(data.get("oldest"), int):
            self._oldest = max(self._oldest, data["oldest"])
        elif entry.type == lines.DAMAGED:
            self._problem(file, row, str(data.get("what")))
        elif entry.type == lines.UNWRITTEN:
            self._note(file, row, f"{data.get('count')} not written: {data.get('error')}")


def _lines(file: IO[bytes], size: int) -> Iterator[bytes]:
    while size and (line := file.readline(size)):
        size -= len(line)
        yield line


def _opens(entry: lines.Entry, segment: int) -> bool:
    return entry.type == lines.ROTATED and entry.data.get("segment") == segment


def _is_torn(line: bytes, after: bytes) -> bool:
    """Whether a line is still unfinished, or is one that the entry after it reports as torn."""
    if not line.endswith(lines.TORN_MARK):
        return not line.endswith(b"\n")
    try:
        entry = lines.parse(after)
    except ValueError:
        return False
    digest = lines.digest(line.removesuffix(lines.TORN_MARK))
    return entry.type == lines.TORN and entry.data.get("sha256") == digest


def _check_across(links: list[_Link], kept_from: dict[str, int], problems: _Findings) -> None:
    """Check that the lanes make one chain, with no gap but what rotation has left."""
    tips = {lane: lines.NO_HASH for lane, first in kept_from.items() if first == 1}
    seq, whole_from = 0, max(kept_from.values())
    for link in links:
        other = _OTHER[link.lane]
        if link.seq != seq + 1 and not seq < link.seq <= whole_from:
            problems.add(link.file, link.line, f"entry {link.seq} comes after entry {seq}")
        elif tips.get(other, link.across) != link.across:
            message = f"entry {link.seq} links to an entry of the {other} lane that is not there"
            problems.add(link.file, link.line, message)
        seq, tips[link.lane] = link.seq, link.hash
        if other in tips:
            tips[other] = link.across  # So that one fault is reported once.


def _check_known_head(links: list[_Link], known_head: str, problems: _Findings) -> None:
    seq, _, hash = known_head.partition(":")
    link = next((link for link in links if str(link.seq) == seq), None)
    if link is None:
        problems.add(folder.HEAD, 0, f"the log has no entry {seq}: it was cut off or rotated out")
    elif link.hash != hash:
        message = f"entry {seq} has another hash: the log was rewritten here or earlier"
        problems.add(link.file, link.line, message)

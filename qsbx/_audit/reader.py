"""Reading and following the audit log. It reads the files, so it sees every owner's entries."""

import contextlib
import heapq
import itertools
import time
from collections import deque
from collections.abc import Iterator
from pathlib import Path

import trio

from .._model.audit import AuditEntry, ReadAudit
from .._model.errors import InvalidOption
from .._model.events import UNAUDITED, Event
from .._model.transport import REQUESTS
from .._store.home import storage_errors
from . import folder, lines

POLL_SECONDS = 0.2
_BATCH = 1000  # Entries read in one call on a thread, which a cancellation must wait for.
_CHUNK = 32 * 1024  # Bytes held for each lane while merging. No descriptor is held.

_Lane = list[tuple[Path, int, int]]  # Each segment, with where to start and stop in it.
_Chain = tuple[str, list[_Lane]]  # With its sandbox's name.


class Reading:
    """The entries that a request asks for: each chain in its order, and the chains by time."""

    def __init__(self, root: Path, request: ReadAudit) -> None:
        self._root = root
        self._request = request
        self._types = _check_types(request.types)
        self._heads: dict[Path, bytes] = {}
        self._sizes: dict[Path, dict[str, int]] = {}
        self._source: Iterator[AuditEntry] | None = None
        self._ready: deque[AuditEntry] = deque()
        self._pause = POLL_SECONDS
        self._to_skip = 0

    async def start(self) -> "Reading":
        """Note where the past entries end. Raise NotFound for a wrong key."""
        with storage_errors():
            found = await trio.to_thread.run_sync(folder.find, self._root, self._request.key)
            past = await trio.to_thread.run_sync(self._added_to, found)
        self._source = None if self._request.last == 0 else _merged(past)
        if self._request.last:
            await self._keep_last(self._request.last, past)
        return self

    async def _keep_last(self, last: int, past: list[_Chain]) -> None:
        """Hold no more than a batch, and read the past a second time if more is wanted."""
        newest: deque[AuditEntry] = deque(maxlen=min(last, _BATCH))
        count = 0
        while self._source is not None:
            await self._fill()
            count += len(self._ready)
            newest += self._ready
            self._ready.clear()
        if len(newest) == min(last, count):
            self._ready.extend(newest)
        else:
            self._source, self._to_skip = _merged(past), max(0, count - last)

    def __aiter__(self) -> "Reading":
        return self

    async def __anext__(self) -> AuditEntry:
        await trio.lowlevel.checkpoint()
        while not self._ready:
            if self._source is None:
                if not self._request.follow:
                    raise StopAsyncIteration
                await trio.sleep(self._pause)
            await self._fill()
        return self._ready.popleft()

    async def _fill(self) -> None:
        with storage_errors():
            await trio.to_thread.run_sync(self._read_batch)

    def _read_batch(self) -> None:
        if self._source is None:
            began = time.monotonic()
            self._source = _merged(self._added_to(folder.matching(self._root, self._request.key)))
            self._to_skip = 0
            # In a home with very many chains, looking takes a tenth of the time at most.
            self._pause = max(POLL_SECONDS, 10 * (time.monotonic() - began))
        batch = list(itertools.islice(self._source, _BATCH))
        matching = list(filter(self._matches, batch))
        self._ready.extend(matching[self._to_skip :])
        self._to_skip = max(0, self._to_skip - len(matching))
        if len(batch) < _BATCH:
            self._source = None

    def _matches(self, entry: AuditEntry) -> bool:
        since, types = self._request.since, self._types
        if (since is not None and entry.at < since) or (self._request.denied and not entry.denied):
            return False
        if not types or entry.type.lower() in types:
            return True
        return entry.type == "Requested" and str(entry.data.get("operation")) in types

    def _added_to(self, chains: list[Path]) -> list[_Chain]:
        """Return what has been added to these chains since the last call, up to now."""
        sources = []
        for path in chains:
            if folder.peek_head(path) != self._heads.get(path):
                with contextlib.suppress(FileNotFoundError):  # Somebody has removed the log.
                    sources.append(self._added_to_one(path))
        return sources

    def _added_to_one(self, path: Path) -> _Chain:
        old, spans = self._sizes.get(path, {}), []
        new: dict[str, int] = {}
        with folder.without_writers(path) as stored:
            for lane in folder.LANES:
                names = [folder.segment_name(lane, n) for n in folder.segments(path, lane)]
                new |= {name: (path / name).stat().st_size for name in names}
                spans.append([(path / name, old.get(name, 0), new[name]) for name in names])
        self._heads[path], self._sizes[path] = stored, new
        return folder.name_in(stored), spans


def _merged(chains: list[_Chain]) -> Iterator[AuditEntry]:
    sources = (
        heapq.merge(*(_entries(lane, name) for lane in lanes), key=lambda entry: entry.seq)
        for name, lanes in chains
    )
    return iter(heapq.merge(*sources, key=lambda entry: entry.at))


def _entries(spans: _Lane, name: str) -> Iterator[AuditEntry]:
    """Yield a lane's entries, with an Unreadable one in the place of each line that is none."""
    seq, at = 0, None
    for path, start, end in spans:
        chain = path.parent.name
        for offset, line in _lines(path, start, end):
            try:
                entry = lines.parse(line)
            except ValueError as error:
                if line == lines.TORN_MARK:  # The end of a torn line, which is reported already.
                    continue
                at = time.time() if at is None else at
                kind, denied = lines.UNREADABLE, False
                data = {"file": path.name, "offset": offset, "why": str(error)}
                text = lines.to_json(
                    {"chain": chain, "seq": seq, "at": at, "type": kind, "data": data}
                )
            else:
                seq, at, kind = entry.seq, entry.at, entry.type
                denied, text = lines.is_denial(entry.data), line.decode().rstrip()
            yield AuditEntry(
                chain=chain, name=name, seq=seq, at=at, type=kind, denied=denied, line=text
            )


def _lines(path: Path, offset: int, end: int) -> Iterator[tuple[int, bytes]]:
    while offset < end:
        try:
            with open(path, "rb") as file:
                file.seek(offset)
                chunk = file.readlines(_CHUNK)
        except FileNotFoundError:  # Rotated away, as a later LogRotated entry says.
            return
        if not chunk:
            return
        for line in chunk:
            if offset < end:
                yield offset, line[: end - offset]
            offset += len(line)


def _check_types(types: tuple[str, ...]) -> frozenset[str]:
    kinds = {*_event_names(Event), *lines.OWN_TYPES} - {kind.__name__ for kind in UNAUDITED}
    operations = {op for op, request in REQUESTS.items() if request.audited is not None}
    known = {kind.lower() for kind in kinds} | operations
    for name in types:
        if name.lower() not in known:
            raise InvalidOption(
                f"{name!r} is not a type of audit entry",
                hint=f"types: {', '.join(sorted(kinds))}; or an operation, such as run or destroy",
            )
    return frozenset(name.lower() for name in types)


def _event_names(base: type) -> Iterator[str]:
    kinds: list[type] = base.__subclasses__()
    for kind in kinds:
        yield kind.__name__
        yield from _event_names(kind)

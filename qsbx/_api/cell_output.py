"""Gathering a cell's result from a kernel's messages, which are the guest's. No I/O."""

import json
import math
import re
from collections.abc import Iterator
from typing import Any

import attrs

from qsbx_agent.zmtp import MAX_MESSAGE

from .._model.errors import ProtocolError
from .._model.results import CellError, CellResult, Display
from .._model.units import MiB
from .running import Capture

MAX_RESULTS, MAX_RESULT_BYTES = 4096, 64 * MiB
_MAX_DEPTH = 100
_STREAMS = ("stdout", "stderr")
_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_SURROGATE = re.compile("[\ud800-\udfff]")


@attrs.frozen
class _Shown:
    display: Display
    id: object
    size: int


def _parse(text: str) -> Any:
    """Return only what can be written as JSON again, in any language."""

    def finite(number: str) -> float | None:
        return value if math.isfinite(value := float(number)) else None

    parsed = json.loads(text, parse_float=finite, parse_constant=finite)
    level: list[Any] = [[parsed]]
    for _ in range(_MAX_DEPTH):
        within = (each.values() if isinstance(each, dict) else each for each in level)
        level = [x for each in within for x in each if isinstance(x, dict | list)]
        if not level:
            return parsed
    raise ValueError("it is nested too deeply")


class Collector:
    def __init__(self, max_output: int) -> None:
        self._line = bytearray()
        self._captures = [Capture(max_output), Capture(max_output)]
        self._shown: list[_Shown] = []
        self._size = 0
        self._error: CellError | None = None
        self._number: int | None = None
        self._clears_at_next = self._is_truncated = False

    def feed(self, data: bytes) -> Iterator[tuple[int, bytes]]:
        """Take more of the output. Yield what it printed, after 0 for stdout or 1 for stderr."""
        *ends, rest = data.split(b"\n")
        for end in ends:
            kind, _, content = (self._line + end).partition(b" ")
            self._line.clear()
            try:
                fields = _parse(content.decode(errors="replace"))
            except (ValueError, RecursionError):
                self._is_truncated = True
            else:
                yield from self._take(bytes(kind), fields, len(content))
        self._line += rest
        if len(self._line) > MAX_MESSAGE:
            raise ProtocolError("the agent sent a cell's message without end")

    def result(self, *, timed_out: bool, truncated: bool) -> CellResult:
        stdout, stderr = (each.value().decode(errors="replace") for each in self._captures)
        return CellResult(
            stdout=stdout,
            stderr=stderr,
            results=tuple(each.display for each in self._shown),
            error=self._error,
            number=self._number,
            timed_out=timed_out,
            truncated=truncated or self._is_truncated or any(c.omitted for c in self._captures),
        )

    def _take(self, kind: bytes, fields: Any, size: int) -> Iterator[tuple[int, bytes]]:
        match kind, fields:
            case b"stream", {"name": "stdout" | "stderr" as name, "text": str(text)}:
                self._captures[index := _STREAMS.index(name)].add(printed := _valid(text).encode())
                yield index, printed
            case b"error", {"ename": str(name), "evalue": str(value), "traceback": [*lines]}:
                traceback = _COLOUR.sub("", "\n".join(x for x in lines if isinstance(x, str)))
                name, value, traceback = map(_valid, (name, value, traceback))
                self._error = CellError(name=name, value=value, traceback=traceback)
            case b"execute_input", {"execution_count": int(number)}:
                self._number = number
            case b"clear_output", {"wait": True}:
                self._clears_at_next = True
            case b"clear_output", _:
                self._shown, self._size = [], 0
            case _, {"data": dict(data)}:
                transient = fields.get("transient")
                id = transient.get("display_id") if isinstance(transient, dict) else None
                forms = {_valid(k): _valid(v) if isinstance(v, str) else v for k, v in data.items()}
                shown = _Shown(Display(data=forms, is_value=kind == b"execute_result"), id, size)
                (self._update if kind == b"update_display_data" else self._show)(shown)

    def _show(self, new: _Shown) -> None:
        if self._clears_at_next:
            self._shown, self._size, self._clears_at_next = [], 0, False
        # The cell's value comes last, and is what a caller would miss the most.
        if self._fits(new.size, len(self._shown) + 1 - new.display.is_value):
            self._shown.append(new)

    def _update(self, new: _Shown) -> None:
        for index, old in enumerate(self._shown):
            if new.id is not None and old.id == new.id and self._fits(new.size - old.size, 0):
                self._shown[index] = new

    def _fits(self, growth: int, count: int) -> bool:
        if self._size + growth > MAX_RESULT_BYTES or count > MAX_RESULTS:
            self._is_truncated = True
            return False
        self._size += growth
        return True


def _valid(text: str) -> str:
    """JSON can spell halves of characters, which could not be printed or stored."""
    return _SURROGATE.sub("\ufffd", text)

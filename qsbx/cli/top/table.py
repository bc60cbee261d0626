"""The table of sandboxes."""

from collections.abc import Callable, Iterable, Sequence
from typing import Literal

import attrs
from rich.text import Text

from . import formats
from .board import Row

STATE_STYLES = {
    "running": "green",
    "creating": "cyan",
    "paused": "yellow",
    "asleep": "bright_blue",
    "failed": "bold red",
}
_MIN_NAME, _MAX_NAME = 12, 32
_MIN_SPARK, _MAX_SPARK = 6, 30
_SOON = 60  # Seconds of a time to live that are worth a warning.


@attrs.frozen
class Column:
    """Of the columns that do not all fit, those of the highest `rank` are dropped first."""

    title: str
    width: int
    rank: int
    cell: Callable[[Row, float], Text]
    align: Literal["left", "right"] = "right"
    history: Callable[[Row], Sequence[float]] | None = None


def _state(row: Row, now: float) -> Text:
    if row.in_progress:
        return Text(row.in_progress[-1], "italic cyan")
    return Text(row.info.state + "?" * bool(row.problem), STATE_STYLES.get(row.info.state, "dim"))


def _ttl(row: Row, now: float) -> Text:
    left = None if row.info.expires_at is None else row.info.expires_at - now
    return Text(formats.span(left), "bold red" if left is not None and left < _SOON else "")


def _stored(row: Row, now: float) -> Text:
    info = row.info
    age = "all" if info.is_stored else formats.span(info.stored_at and now - info.stored_at)
    return Text(f"{age}!", "bold red") if info.store_problem else Text(age)


def _woke(row: Row, now: float) -> Text:
    return Text(formats.span(now - row.stats.woke_at if row.stats and row.stats.woke_at else None))


def _wake(row: Row, now: float) -> Text:
    return Text(formats.latency(row.stats.wake_seconds if row.stats else None))


COLUMNS = (
    Column("NAME", _MIN_NAME, 0, lambda r, _: Text(formats.line(r.info.name)), "left"),
    Column("STATE", 8, 0, _state, "left"),
    Column("IMAGE", 12, 6, lambda r, _: Text(formats.line(r.info.image)), "left"),
    Column("CPU", 5, 0, lambda r, _: Text(formats.percent(r.cpu)), history=lambda r: r.cpu_history),
    Column(
        "MEM", 5, 1, lambda r, _: Text(formats.size(r.memory)), history=lambda r: r.memory_history
    ),
    Column("DISK", 5, 3, lambda r, _: Text(formats.size(r.disk))),
    Column("SENT", 4, 4, lambda r, _: Text(formats.size(r.stats.sent if r.stats else None))),
    Column("RECV", 4, 4, lambda r, _: Text(formats.size(r.stats.received if r.stats else None))),
    Column("TTL", 4, 2, _ttl),
    Column("WOKE", 4, 5, _woke),
    Column("WAKE", 5, 3, _wake),
)
_STORED = Column("STORED", 6, 2, _stored)


def columns_for(rows: Iterable[Row]) -> list[Column]:
    has_store = any(row.info.stored_at or row.info.store_problem for row in rows)
    return [*COLUMNS, *[_STORED] * has_store]


def fit(text: Text, width: int, align: Literal["left", "right"] = "left") -> Text:
    """Make `text` exactly `width` columns wide."""
    if width <= 0:
        return Text()
    text.truncate(width, overflow="ellipsis")
    text.align(align, width)
    return text


class Layout:
    """The columns for a screen's width. Spare room goes to long names, then to sparklines."""

    def __init__(self, width: int, rows: Sequence[Row]) -> None:
        wanted, longest_name = columns_for(rows), max((len(r.info.name) for r in rows), default=0)
        name = min(max(longest_name, _MIN_NAME), _MAX_NAME)
        for rank in range(max(column.rank for column in COLUMNS), -1, -1):
            self._columns = [column for column in wanted if column.rank <= rank]
            sparks = sum(column.history is not None for column in self._columns)
            spare = width - 1 - sum(c.width + 1 for c in self._columns) - sparks * _MIN_SPARK
            # The last two ranks also give way to whole names, and the last to longer sparklines.
            if spare >= (name - _MIN_NAME) * (rank >= 5) + 2 * _MIN_SPARK * (rank >= 6):
                break
        self._name = _MIN_NAME + min(max(spare, 0), name - _MIN_NAME)
        spare -= self._name - _MIN_NAME
        gaps = len(self._columns) - 1
        self._gap = " " * (2 if spare >= gaps + 2 * _MIN_SPARK else 1)
        spare -= gaps * (len(self._gap) - 1)
        self._spark = min(max(_MIN_SPARK + spare // sparks, 0), _MAX_SPARK)
        self._width = width

    def heading(self, order: str) -> Text:
        sorted_by = {"memory": "MEM"}.get(order, order.upper())
        cells = []
        for column in self._columns:
            title = Text.assemble((column.title, "underline" if column.title == sorted_by else ""))
            cells.append(fit(title, self._span(column), column.align))
        return self._line(" ", cells, "bold")

    def line(self, row: Row, now: float, *, selected: bool) -> Text:
        cells = []
        for column in self._columns:
            cell = column.cell(row, now)
            if cell.plain == formats.NOTHING:
                cell.style = "dim"
            if column.history is not None:
                shares = column.history(row) if row.info.state.has_process else ()
                spark = Text(
                    formats.sparkline(shares, self._spark), _sparkline_style(row, column, shares)
                )
                cell = Text.assemble(spark, fit(cell, column.width, "right"))
            cells.append(fit(cell, self._span(column), column.align))
        line = self._line("▸" if selected else " ", cells, "")
        if selected:
            line.stylize("bold not dim on grey27")
            line.stylize_before("bright_white")
        return line

    def _span(self, column: Column) -> int:
        if column.title == "NAME":
            return self._name
        return column.width + (self._spark if column.history else 0)

    def _line(self, mark: str, cells: list[Text], style: str) -> Text:
        line = Text.assemble(mark, " ", Text(self._gap).join(cells), style=style)
        return fit(line, self._width)


def _sparkline_style(row: Row, column: Column, shares: Sequence[float]) -> str:
    if row.cpu is None or not shares:
        return "dim"
    if shares[-1] > 0.7:
        return "red" if shares[-1] > 0.9 else "yellow"
    return "green" if column.title == "CPU" else "cyan"

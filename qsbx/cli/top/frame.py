"""The whole screen, as lines of exactly its size."""

import collections
import functools

from rich.console import Console
from rich.style import StyleType
from rich.text import Span, Text

from . import formats, panes
from .board import Board, Prompt, Tab
from .table import STATE_STYLES, Layout, fit

_MIN_SPLIT = 12  # On fewer lines than this, the tabs show only when opened.
_MIN_TABLE = 4
_MAX_NOTICE = 4  # Lines, which cover the end of the tab until the next key.
_WRAPPER = Console()  # Wrapping asks for one, and prints nothing.

_HELP = (
    ("↑ ↓  j k", "select a sandbox, or scroll an open tab"),
    ("PgUp PgDn  g G", "by a page; to the start or the end"),
    ("← →  Tab  1-6", "change tab"),
    ("Enter", "open the tab on the whole screen; Esc closes it"),
    ("/", "filter by name, id, state, image or label; Esc clears"),
    ("o", "order by age, state, CPU, memory or name"),
    ("", ""),
    ("s  p", "put it to sleep; pause it"),
    ("w", "wake it, or boot it if it has stopped"),
    ("c  f", "checkpoint it; fork it"),
    ("x", "open a shell in it, and come back on exit"),
    ("d", "destroy it, after asking"),
    ("q", "quit"),
    ("", ""),
    ("CPU  MEM  DISK", "as the guest reports them; 100% is one CPU"),
    ("SENT  RECV", "bytes over the connections that it made"),
    ("TTL", "the time until it is destroyed"),
    ("WOKE  WAKE", "how long ago it last woke, and how long that took"),
    ("STORED", "the age of its replicated copy; for a !, see the Info tab"),
    ("running?", "it could not be measured; the Info tab says why"),
)
_ACTIONS = ("s sleep", "w wake", "c checkpoint", "f fork", "x shell", "d destroy")


def draw(board: Board, width: int, height: int, now: float) -> list[Text]:
    room = max(height - 2, 0)
    if board.show_help:
        body = [Text(), *(Text.assemble((f"  {k:<17}", "bold cyan"), what) for k, what in _HELP)]
    else:
        body = _body(board, width, room, now)
    footer = _notice(board, width, now) or [_footer(board, width)]
    lines = [_title(board, width), *_filled(body, max(room + 1 - len(footer), 0)), *footer]
    return [fit(line.copy(), width) for line in lines[-height:]] if height else []


def _filled(lines: list[Text], height: int) -> list[Text]:
    return [*lines, *(Text() for _ in range(height - len(lines)))][:height]


def _sides(left: Text, right: Text, width: int) -> Text:
    gap = width - left.cell_len - right.cell_len
    return Text.assemble(left, " " * gap, right) if gap > 0 else left


def _title(board: Board, width: int) -> Text:
    title = Text.assemble((" qsbx top ", "bold reverse"), " ")
    if board.problem:
        return title.append(formats.line(f"retrying: {board.problem}"), "bold red")
    rows = board.rows.values()
    counts = collections.Counter(row.info.state.value for row in rows)
    title += Text("  ").join(
        Text(f"{counts[state]} {state}", STATE_STYLES.get(state, "dim"))
        for state in dict.fromkeys([*STATE_STYLES, *counts])
        if counts[state]
    )
    cpu, memory = sum(row.cpu or 0 for row in rows), sum(row.memory or 0 for row in rows)
    totals = Text.assemble(
        ("CPU ", "dim"), formats.percent(cpu), ("  MEM ", "dim"), formats.size(memory), " "
    )
    return _sides(title, totals, width)


def _body(board: Board, width: int, room: int, now: float) -> list[Text]:
    layout = Layout(width, board.shown)
    heading = layout.heading(board.order)
    if board.selected is None:
        return [heading, Text(), Text(f"  {formats.line(_why_empty(board))}", "dim")]
    if board.zoomed:
        table = [layout.line(board.selected, now, selected=True)]
    else:
        fitting = min(max(len(board.rows), _MIN_TABLE), (room - 2) // 2)
        rows = fitting if room + 2 >= _MIN_SPLIT else max(room - 1, 0)
        table = [
            layout.line(row, now, selected=row is board.selected) for row in board.window(rows)
        ]
        table = _filled(table, rows)
    left = max(room - len(table) - 2, 0)
    pane = panes.pane(board.tab, board.selected, board.detail, now, None if board.zoomed else left)
    shown = [Text.assemble(" ", line) for line in _view(board, pane, max(width - 1, 4), left)]
    return [heading, *table, _tabs(board, width), *shown]


def _why_empty(board: Board) -> str:
    if board.rows:
        return f"No sandbox matches {board.filter!r}. Esc clears the filter."
    return "No sandboxes yet. Make one with: qsbx create" if board.loaded else "…"


def _tabs(board: Board, width: int) -> Text:
    bar = Text.assemble(("─", "dim"))
    for number, tab in enumerate(Tab, 1):
        if tab is board.tab:
            bar.append(f"[{number} {tab}]", "bold cyan")
        else:
            bar.append(f" {number} ", "dim").append(f"{tab} " * (width >= 70))
    place = f" {board.index + 1}/{len(board.shown)} ─"
    if board.filter:
        filtered = f" /{formats.line(board.filter)}{place}"
        place = filtered if bar.cell_len + len(filtered) < width else f" /…{place}"
    rule = width - bar.cell_len - Text(place).cell_len
    return bar.append("─" * rule + place if rule >= 0 else "─" * (width - bar.cell_len), "dim")


def _view(board: Board, pane: panes.Pane, width: int, height: int) -> list[Text]:
    """Return the part of a tab that is in sight. Only an open tab wraps its lines."""
    heading = [pane.heading] if pane.heading else []
    height = max(height - len(heading), 0)
    if not pane.lines:
        board.scroll_range = (0, 0)
        return [*heading, Text(), *_wrapped(Text(formats.line(pane.empty), "dim"), width)]
    if not board.zoomed:
        if len(pane.lines) <= height or height < 2:
            return heading + pane.lines[-height if pane.tail else 0 :]
        more = Text(f"… {len(pane.lines) - height + 1} more: press Enter", "dim")
        if pane.tail:
            return [*heading, more, *pane.lines[1 - height :]]
        return [*heading, *pane.lines[: height - 1], more]
    lines = [part for line in pane.lines for part in _wrapped(line, width)]
    last = max(len(lines) - height, 0)
    rest = last if pane.tail else 0
    board.scroll_range, board.page = (rest, last), max(height - 1, 1)
    first = rest if board.scroll is None else min(board.scroll, last)
    return heading + lines[first : first + height]


def _wrapped(line: Text, width: int) -> list[Text]:
    if line.cell_len <= width:
        return [line]
    return _wrap(line.plain, line.style, tuple(line.spans), width)


@functools.lru_cache(maxsize=2048)  # More than a tab has long lines, so each is wrapped once.
def _wrap(plain: str, style: StyleType, spans: tuple[Span, ...], width: int) -> list[Text]:
    return list(Text(plain, style, spans=list(spans)).wrap(_WRAPPER, width, overflow="fold"))


def _notice(board: Board, width: int, now: float) -> list[Text]:
    if board.prompt is not None or board.notice is None or now >= board.notice.until:
        return []
    text = Text(
        formats.line(board.notice.text), "bold red" if board.notice.failed else "bold green"
    )
    return [Text.assemble(" ", line) for line in _wrapped(text, max(width - 1, 4))[:_MAX_NOTICE]]


def _footer(board: Board, width: int) -> Text:
    if board.prompt is not None:
        return _question(board.prompt, width)
    if board.show_help:
        return _hints(["Any key goes back"])
    hints = [*_ACTIONS, "Enter open", "/ filter", "o order"] if board.selected else []
    if board.zoomed:
        hints = ["Esc back", "↑↓ scroll", "←→ tab", *_ACTIONS]
    while hints and _hints([*hints, "? help", "q quit"]).cell_len > width:
        hints.pop()
    return _hints([*hints, "? help", "q quit"])


def _hints(hints: list[str]) -> Text:
    pairs = (hint.partition(" ") for hint in hints)
    parts = (Text.assemble((key, "bold cyan"), " ", what) for key, _, what in pairs)
    return Text.assemble(" ", Text("  ").join(parts))


def _question(prompt: Prompt, width: int) -> Text:
    if prompt.action is None:
        label, hint = "Filter:", "Enter keeps it, Esc clears it"
    else:
        name = Text(formats.line(prompt.action.row.info.name))
        name.truncate(max(width // 2 - 8, 4), overflow="ellipsis")
        if prompt.action.verb == "destroy":
            question = f" Destroy {name.plain} and its files for good? y/N "
            return Text(question, "bold bright_white on red")
        label = f"{prompt.action.verb.capitalize()} {name.plain} as:"
        hint = "the name is optional; Esc cancels"
    typed = formats.line(prompt.text)[-max(width - len(label) - 3, 1) :]
    asked = Text.assemble((f" {label} ", "bold cyan"), typed, (" ", "reverse"))
    return _sides(asked, Text(f"{hint} ", "dim"), width)

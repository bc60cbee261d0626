"""What the commands show: tables, JSON and errors. Control characters are escaped."""

import argparse
import json
import re
import sys
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import TYPE_CHECKING

import attrs

import qsbx

if TYPE_CHECKING:
    from rich.text import Text


def add_json_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")


Named = qsbx.SandboxInfo | qsbx.Checkpoint | qsbx.VolumeInfo
_ID = re.compile("[0-9a-f]{16}")


def add_list_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_mutually_exclusive_group()
    group.add_argument("--json", action="store_true", help="print JSON")
    group.add_argument("-q", "--quiet", action="store_true", help="print only the first column")


def complain(level: str, message: str) -> None:
    from rich.console import Console
    from rich.text import Text

    label = Text(f"{level}: ", style="bold red" if level == "error" else "bold yellow")
    Console(stderr=True, soft_wrap=True).print(Text("qsbx: ") + label + qsbx.printable(message))


def note(message: str) -> None:
    print(f"qsbx: {qsbx.printable(message)}", file=sys.stderr, flush=True)


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2, default=attrs.asdict))


def one_line(text: str) -> str:
    return qsbx.printable(text).replace("\n", r"\n").replace("\t", r"\t")


def print_table(headers: Sequence[str], rows: Iterable[Sequence["str | Text"]]) -> None:
    """Print a table. When piped, a row is one line of plain text."""
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    table = Table(*(Column(h, overflow="fold") for h in headers), box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(Text(one_line(cell)) if isinstance(cell, str) else cell for cell in row))
    if sys.stdout.isatty():
        Console().print(table)
        return
    console = Console(width=1_000_000, force_terminal=False)
    for line in console.render_lines(table, pad=False):
        print("".join(segment.text for segment in line).rstrip())


def print_list(
    args: argparse.Namespace, items: object, headers: Sequence[str], rows: Iterable[Sequence[str]]
) -> None:
    """Print `items` or their `rows`, as the flags of `add_list_flags` ask."""
    if args.json:
        print_json(items)
    elif args.quiet:
        for row in rows:
            print(one_line(row[0]))
    else:
        print_table(headers, rows)


def when(moment: float | None) -> str:
    """Return a Unix time as "5m ago" or "in 3h", and None as "never"."""
    if moment is None:
        return "never"
    seconds = abs(ahead := moment - time.time())
    units = ((86400, "d"), (3600, "h"), (60, "m"))
    size, unit = next((each for each in units if seconds >= 2 * each[0]), (1, "s"))
    span = f"{round(seconds / size)}{unit}"
    return f"in {span}" if ahead > 0 else f"{span} ago"


async def for_each(names: Iterable[str], act: Callable[[str], Awaitable[object]]) -> int:
    """Act on each name and print it. A failure is reported, and does not stop the rest."""
    status = 0
    for name in dict.fromkeys(names):
        try:
            await act(name)
        except qsbx.Error as error:
            complain("error", str(error))
            status = 1
        else:
            print(one_line(name), flush=True)
    return status


def namer(everything: Iterable[Named]) -> Callable[[Named], str]:
    """Return a function that gives an item's short name, or its full one if that is ambiguous."""
    counts = Counter(each.name for each in everything)

    def name_of(each: Named) -> str:
        is_unnamed = each.name is None or each.name == getattr(each, "id", None)
        is_plain = counts[each.name] == 1 and not _ID.fullmatch(each.name or "")
        return str(each.name or each.full_name) if is_unnamed or is_plain else each.full_name

    return name_of

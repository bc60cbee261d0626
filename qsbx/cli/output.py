"""What the commands show: tables, JSON, errors and progress. Text from elsewhere stays text."""

import argparse
import contextlib
import json
import sys
import time
from collections.abc import AsyncIterator, Iterable, Sequence
from typing import TypeAlias

import attrs
import trio
from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TaskID, TextColumn, TimeElapsedColumn
from rich.table import Column, Table
from rich.text import Text

import qsbx

Commands: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"

_PLAIN_PROGRESS_SECONDS = 5


def add_json_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")


def complain(level: str, message: str) -> None:
    label = Text(f"{level}: ", style="bold red" if level == "error" else "bold yellow")
    Console(stderr=True, soft_wrap=True).print(Text("qsbx: ") + label + qsbx.printable(message))


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2, default=attrs.asdict))


def print_table(headers: Sequence[str], rows: Iterable[Sequence[str | Text]]) -> None:
    """Print a table. When piped, no row is wrapped."""
    table = Table(*(Column(h, overflow="fold") for h in headers), box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(Text(qsbx.printable(c)) if isinstance(c, str) else c for c in row))
    Console(width=None if sys.stdout.isatty() else 10_000).print(table)


@contextlib.asynccontextmanager
async def open_host(args: argparse.Namespace) -> AsyncIterator[qsbx.Host]:
    """Open the host, and show the progress of its long work on stderr."""
    async with (
        qsbx.open_host(args.home, proxy=args.proxy) as host,
        host.events() as events,
        trio.open_nursery() as nursery,
    ):
        nursery.start_soon(_show_live if sys.stderr.isatty() else _show_plain, events)
        yield host
        nursery.cancel_scope.cancel()


async def _show_plain(events: AsyncIterator[qsbx.Event]) -> None:
    shown: dict[str, float] = {}
    async for event in events:
        if isinstance(event, qsbx.Progress) and not event.done:
            last = shown.get(event.task)
            if last is None or time.monotonic() - last > _PLAIN_PROGRESS_SECONDS:
                shown[event.task] = time.monotonic()
                print(f"qsbx: {event.task}: {qsbx.printable(event.step[:100])}", file=sys.stderr)


async def _show_live(events: AsyncIterator[qsbx.Event]) -> None:
    step = Column(no_wrap=True, overflow="ellipsis", ratio=1)
    display = Progress(
        SpinnerColumn(),
        TextColumn("{task.description}", markup=False),
        TimeElapsedColumn(),
        TextColumn("{task.fields[step]}", style="dim", markup=False, table_column=step),
        console=Console(stderr=True),
        transient=True,
        expand=True,
        redirect_stdout=False,
    )
    tasks: dict[str, TaskID] = {}
    try:
        async for event in events:
            if not isinstance(event, qsbx.Progress):
                continue
            if event.task not in tasks:
                tasks[event.task] = display.add_task(event.task, step="")
                display.start()
            display.update(tasks[event.task], step=qsbx.printable(event.step))
            if event.done:
                display.remove_task(tasks.pop(event.task))
                if not tasks:
                    display.stop()
    finally:
        if tasks:
            display.stop()

"""Showing the live screen, or one table for a pipe or a script."""

import argparse
import time

import attrs
import trio

import qsbx

from ..hosts import open_host
from ..output import print_json, print_table
from . import terminal
from .board import Board, Row
from .feed import MAX_IN_FLIGHT, TICK, Feed
from .session import Session
from .table import columns_for


async def top(args: argparse.Namespace) -> int:
    # Through the server: this process would adopt what it looked at, and put it to sleep on exit.
    async with open_host(args, server=True, progress=False) as host:
        return await show(host, only=args.sandbox, as_json=args.json)


async def show(host: qsbx.Host, *, only: str | None = None, as_json: bool = False) -> int:
    """What fails at the start, such as a token that cannot list, is an error like any other."""
    board = Board()
    wanted = None if only is None else await (await host.get(only)).info()
    if as_json or not terminal.is_usable():
        board.update([wanted] if wanted else await host.list(), time.time())
        await _print_once(host, board, as_json=as_json, only_awake=wanted is None)
        return 0
    board.update(await host.list(), time.time())
    if wanted and wanted.id in board.rows:
        board.select(board.shown.index(board.rows[wanted.id]))
        board.zoomed = True
    return await Session(host, board).run()


async def _print_once(host: qsbx.Host, board: Board, *, as_json: bool, only_awake: bool) -> None:
    feed, limit = Feed(host, board, lambda: None), trio.Semaphore(MAX_IN_FLIGHT)

    async def measure_twice(row: Row) -> None:
        async with limit:
            await feed.measure(row)
        if row.stats is not None and row.stats.cpu_seconds is not None:
            await trio.sleep(TICK / 2)
            async with limit:
                await feed.measure(row)

    async with trio.open_nursery() as nursery:
        for row in board.shown:
            if row.info.state.has_process or not only_awake:
                nursery.start_soon(measure_twice, row)
    if as_json:
        print_json(
            [{**attrs.asdict(row.info), "cpu": row.cpu, "stats": row.stats} for row in board.shown]
        )
    else:
        now, columns = time.time(), columns_for(board.shown)
        cells = ([column.cell(row, now).plain for column in columns] for row in board.shown)
        print_table([column.title for column in columns], cells)

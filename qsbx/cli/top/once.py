"""One measurement of every sandbox, for a pipe or a script."""

import time

import attrs
import trio

import qsbx

from ..output import print_json, print_table
from .board import Board
from .feed import MAX_IN_FLIGHT, TICK, Feed
from .row import Row
from .table import COLUMNS


async def report(host: qsbx.Host, board: Board, *, as_json: bool, only_awake: bool) -> None:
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
        now = time.time()
        cells = ([column.cell(row, now).plain for column in COLUMNS] for row in board.shown)
        print_table([column.title for column in COLUMNS], cells)

"""Choosing between the live screen and one table."""

import argparse
import time

import qsbx

from ..hosts import open_host
from . import once, terminal
from .board import Board
from .session import Session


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
        await once.report(host, board, as_json=as_json, only_awake=wanted is None)
        return 0
    board.update(await host.list(), time.time())
    if wanted and wanted.id in board.rows:
        board.select(board.shown.index(board.rows[wanted.id]))
        board.zoomed = True
    return await Session(host, board).run()

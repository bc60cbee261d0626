"""Choosing between the live screen and one table."""

import argparse
import time

import qsbx

from . import once, terminal
from .board import Board
from .session import OpenShell, Session


async def top(args: argparse.Namespace) -> int:
    async def open_shell(sb: qsbx.Sandbox) -> None:
        raise NotImplementedError

    async with qsbx.open_host(args.home) as host:
        return await show(host, open_shell, only=args.sandbox, as_json=args.json)


async def show(
    host: qsbx.Host, open_shell: OpenShell, *, only: str | None = None, as_json: bool = False
) -> int:
    """What fails at the start, such as a token that cannot list, is an error like any other."""
    board = Board()
    wanted = None if only is None else await (await host.get(only)).info()
    if as_json or not terminal.is_usable():
        board.update([wanted] if wanted else await host.list(), time.time())
        await once.report(host, board, as_json=as_json)
        return 0
    board.update(await host.list(), time.time())
    if wanted and wanted.id in board.rows:
        board.select(board.shown.index(board.rows[wanted.id]))
        board.zoomed = True
    return await Session(host, board, open_shell).run()

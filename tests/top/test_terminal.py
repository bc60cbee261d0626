"""The terminal is left as it was found, however the screen ends."""

import os
import shlex
import signal
import sys
from pathlib import Path

import pytest

from tests.top import tmux

PROGRAM = """
import os, sys, trio
sys.path.insert(0, {root!r})
from qsbx.cli import main
from qsbx.cli.top import command
from tests.top import fakes

async def top(args):
    open({pid!r}, "w").write(str(os.getpid()))
    host = fakes.Host([fakes.info("web")])
    host.faults = {{"sleep": ZeroDivisionError(), "destroy": trio.Event()}}
    return await command.show(host)

command.top = top
sys.exit(main(["top"]))
"""


@pytest.fixture
async def started(scratch):
    program = scratch / "program.py"
    program.write_text(PROGRAM.format(root=str(Path(__file__).parents[2]), pid=f"{scratch}/pid"))
    async with tmux.shell(scratch) as terminal:
        before = terminal.state()
        terminal.press(shlex.join([sys.executable, str(program)]), "Enter")
        await terminal.until("▸ web")
        assert terminal.state() != before
        yield terminal, before, int((scratch / "pid").read_text())


@pytest.mark.parametrize(("ending", "status"), [("q", 0), ("s", 1), (signal.SIGTERM, 143)])
async def test_after_quitting_a_crash_or_a_signal(started, ending, status):
    terminal, before, pid = started
    if isinstance(ending, str):
        terminal.press(ending)
    else:
        os.kill(pid, ending)
    await terminal.until(without="▸ web")
    terminal.press("echo status $?", "Enter")
    await terminal.until(f"status {status}")
    assert terminal.state() == before


async def test_while_suspended_and_while_an_action_hangs(started):
    terminal, before, pid = started
    try:
        terminal.press("C-z")
        await terminal.until("Stopped")
        assert terminal.state() == before
        terminal.press("fg", "Enter")
        await terminal.until("▸ web")
        terminal.press("d", "y", "q")
        await terminal.until("waiting to destroy web")
        assert terminal.state() == before
    finally:
        os.kill(pid, signal.SIGKILL)

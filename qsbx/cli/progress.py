"""Showing long work on stderr: live on a terminal, and otherwise a line now and then."""

import contextlib
import sys
import time
from collections.abc import AsyncIterator, Callable
from typing import TYPE_CHECKING

import trio

import qsbx

from .. import _tasks

if TYPE_CHECKING:
    from rich.progress import Progress, TaskID

_PLAIN_SECONDS = 5
_QUICK_SECONDS = 0.5  # Work that is over sooner shows nothing.
_REFRESH_SECONDS = 0.2


class _Plain:
    def __init__(self) -> None:
        self._shown: dict[str, float] = {}

    def show(self, task: str, step: str, fraction: float | None = None) -> None:
        last = self._shown.get(task)
        if last is None or time.monotonic() - last > _PLAIN_SECONDS:
            self._shown[task] = time.monotonic()
            line = ": ".join(filter(None, ("qsbx", task, step[:100])))
            print(qsbx.printable(line), file=sys.stderr)

    def finish(self, task: str) -> None:
        self._shown.pop(task, None)


class _Live:
    def __init__(self) -> None:
        self._display: Progress | None = None
        self._tasks: dict[str, TaskID] = {}

    def show(self, task: str, step: str, fraction: float | None = None) -> None:
        if self._display is None:
            self._display = _new_display()
            self._display.start()
        if task not in self._tasks:
            self._tasks[task] = self._display.add_task(qsbx.printable(task), total=None, step="")
        total = None if fraction is None else 1
        self._display.update(
            self._tasks[task], total=total, completed=fraction, step=qsbx.printable(step)
        )

    def finish(self, task: str) -> None:
        if self._display is not None and task in self._tasks:
            self._display.remove_task(self._tasks.pop(task))
            if not self._tasks:
                self._display.stop()
                self._display = None


def _new_display() -> "Progress":
    from rich.console import Console
    from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
    from rich.table import Column

    step = Column(no_wrap=True, overflow="ellipsis", ratio=1)
    return Progress(
        SpinnerColumn(),
        TextColumn("{task.description}", markup=False),
        BarColumn(bar_width=12),
        TimeElapsedColumn(),
        TextColumn("{task.fields[step]}", style="dim", markup=False, table_column=step),
        console=Console(stderr=True),
        transient=True,
        expand=True,
        redirect_stdout=False,
    )


_plain, _live = _Plain(), _Live()  # There is one stderr, so all work shares its display.


def _display() -> _Plain | _Live:
    return _live if sys.stderr.isatty() else _plain


async def follow(host: qsbx.Host, task_status: trio.TaskStatus[None]) -> None:
    """Show the host's builds and boots, if this caller may see its events."""
    tasks: set[str] = set()
    started = False
    try:
        with contextlib.suppress(qsbx.Error):
            async with host.events() as events:
                started = True
                task_status.started()
                async for event in events:
                    if isinstance(event, qsbx.Progress) and event.done:
                        tasks.discard(event.task)
                        _display().finish(event.task)
                    elif isinstance(event, qsbx.Progress):
                        tasks.add(event.task)
                        _display().show(event.task, event.step, event.fraction)
    finally:
        for task in tasks:
            _display().finish(task)
    if not started:
        task_status.started()


@contextlib.asynccontextmanager
async def working(task: str, step: Callable[[], str] = str) -> AsyncIterator[None]:
    """Show `task`, and what `step` returns, for as long as the block takes."""

    async def show() -> None:
        await trio.sleep(_QUICK_SECONDS if sys.stderr.isatty() else _PLAIN_SECONDS)
        while True:
            _display().show(task, step())
            await trio.sleep(_REFRESH_SECONDS)

    try:
        async with _tasks.open_nursery() as nursery:
            nursery.start_soon(show)
            yield
            nursery.cancel_scope.cancel()
    finally:
        _display().finish(task)

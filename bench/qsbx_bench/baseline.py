"""Measuring the baseline, another installed qsbx, through a script in its own environment.

It takes a sample after each of ours, with the same pause, shape and accelerator, in a temporary
home. If it cannot use the measured home's image it builds one, which is not timed.
"""

import contextlib
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import qsbx

from . import store
from .script import Script, open_script

_HINT = "give the Python of an environment in which another qsbx is installed"


class Baseline:
    """It has a temporary home, and a host only between `open` and `close`."""

    def __init__(self, script: Script, python: str, home: Path) -> None:
        self._script = script
        self._home = home
        self._shape: dict[str, Any] = {}
        self._is_open = False
        self.name = f"qsbx {script.version} under {python}"

    @property
    def failure(self) -> qsbx.Error | None:
        return self._script.failure

    def prepare(self, measured_home: Path, shape: dict[str, Any]) -> None:
        """Lend it the measured home's images, and set the options of its guests."""
        store.lend(measured_home, self._home, "images", "runtimes")
        store.forget_recipes(self._home)
        self._shape = shape

    async def open(self, *, as_server: bool = False) -> None:
        """Open its host. Any build and template boot happen here."""
        await self._script.take(
            "open", home=str(self._home), shape=self._shape, as_server=as_server
        )
        self._is_open = True

    async def take(self, step: str, **details: object) -> dict[str, float]:
        """Return the figures of one of the script's steps, or nothing."""
        return await self._script.take(step, **details)

    async def close(self) -> None:
        """Close its host if that is open, so that none of its processes is in a later figure."""
        if self._is_open:
            self._is_open = False
            await self._script.take("close")


@contextlib.asynccontextmanager
async def open_baseline(python: str, measured_home: str | None) -> AsyncIterator[Baseline]:
    """Start the script under `python`, or raise InvalidOption if that lacks qsbx."""
    async with (
        contextlib.AsyncExitStack() as outer,  # The home must outlast the script.
        open_script(python, "baseline", hint=_HINT, env={}) as script,
    ):
        home = await outer.enter_async_context(store.temporary_home(measured_home))
        yield Baseline(script, python, home)

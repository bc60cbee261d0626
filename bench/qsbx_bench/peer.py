"""Measuring the peer, quicksand, through a script in its own environment. It is not imported.

Its guest is its own Alpine image, with our CPUs, memory and accelerator, and no network. Its create
is a boot, its wake a `revert`, which keeps its QEMU, and its commands all run through /bin/sh.
"""

import contextlib
import tempfile
from collections.abc import AsyncIterator
from typing import Any

import qsbx

from .script import Script, open_script

_HINT = "give the Python of an environment that has `pip install 'quick-sandbox[alpine]'`"


class Peer:
    """One guest of the peer's, which boots at the first step and is kept for the next ones.

    Attributes:
        shape: The cpus, memory and accel to give it. Set this before the first step.
    """

    def __init__(self, script: Script) -> None:
        self._script = script
        self.name = f"quicksand {script.version}"
        self.shape: dict[str, Any] = {}

    @property
    def failure(self) -> qsbx.Error | None:
        return self._script.failure

    async def take(self, step: str) -> float | None:
        """Return the seconds of one "create", "command", "checkpoint" or "revert", or None."""
        return (await self._script.take(step, shape=self.shape)).get(step)


@contextlib.asynccontextmanager
async def open_peer(python: str) -> AsyncIterator[Peer]:
    """Start the script under `python`, or raise InvalidOption if that lacks the peer."""
    # Not in /tmp, which may be memory, unlike a home.
    with tempfile.TemporaryDirectory(prefix="qsbx-bench-", dir="/var/tmp") as folder:
        env = {"QUICKSAND_AUTO_INSTALL": "0", "TMPDIR": folder}
        async with open_script(python, "peer", hint=_HINT, env=env) as script:
            yield Peer(script)

"""Measuring the peer, quicksand, through a script in its own environment. It is not imported."""

import contextlib
import json
import os
import signal
import subprocess
import tempfile
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import trio

import qsbx

_SCRIPT = Path(__file__).with_name("peer_script.py")
_START_SECONDS, _STEP_SECONDS = 60, 900
_MAX_REPLY = 1024
_EVIDENCE_BYTES = 2000
_HINT = "give the Python of an environment that has `pip install 'quick-sandbox[alpine]'`"


class Peer:
    """One guest of the peer's, which boots at the first step and is kept for the next ones.

    Attributes:
        shape: The cpus, memory and accel to give it. Set this before the first step.
        failure: Why it gives no more samples, if it does not.
    """

    def __init__(self, process: trio.Process, log: Path) -> None:
        self._process = process
        self._log = log
        self.name = ""
        self.shape: dict[str, Any] = {}
        self.failure: qsbx.Error | None = None

    async def take(self, step: str) -> float | None:
        """Return the seconds of one "create", "command", "checkpoint" or "revert".

        After a failure this returns None, so that qsbx's own samples are not lost with it.
        """
        if self.failure is not None:
            return None
        assert self._process.stdin is not None
        with contextlib.suppress(trio.BrokenResourceError):
            order = json.dumps({"step": step, "shape": self.shape})
            await self._process.stdin.send_all(f"{order}\n".encode())
        if isinstance(seconds := await self._reply(_STEP_SECONDS), float):
            return seconds
        self.failure = qsbx.Error(f"its step {step!r} gave no result", stderr=self._stderr())
        await self._kill()
        return None

    async def _reply(self, seconds: float) -> object:
        assert self._process.stdout is not None
        line = b""
        with trio.move_on_after(seconds), contextlib.suppress(ValueError):
            while not line.endswith(b"\n") and len(line) < _MAX_REPLY:
                if not (data := await self._process.stdout.receive_some(_MAX_REPLY)):
                    await self._process.wait()  # Its reason follows.
                    break
                line += data
            return json.loads(line)
        return None

    def _stderr(self) -> str:
        with open(self._log, "rb") as file:
            file.seek(max(0, self._log.stat().st_size - _EVIDENCE_BYTES))
            return file.read(_EVIDENCE_BYTES).decode(errors="replace")

    async def _kill(self) -> None:
        # Once it is reaped its id may be another's. Its QEMU then ends with the pipe from it.
        if self._process.returncode is None:
            os.killpg(self._process.pid, signal.SIGKILL)
        with trio.CancelScope(shield=True):
            await self._process.wait()
            for pipe in (self._process.stdin, self._process.stdout):
                assert pipe is not None
                await pipe.aclose()


@contextlib.asynccontextmanager
async def open_peer(python: str) -> AsyncIterator[Peer]:
    """Start the script under `python`, or raise InvalidOption if that lacks the peer."""
    # Not in /tmp, which may be memory, unlike a home.
    with tempfile.TemporaryDirectory(prefix="qsbx-bench-", dir="/var/tmp") as folder:
        log = Path(folder, "stderr")
        peer = Peer(await _start(python, log), log)
        try:
            if not isinstance(version := await peer._reply(_START_SECONDS), str):
                last = peer._stderr().strip().rpartition("\n")[2]
                raise qsbx.InvalidOption(f"{python} cannot run the peer", stderr=last, hint=_HINT)
            peer.name = f"quicksand {version}"
            yield peer
        finally:
            await peer._kill()


async def _start(python: str, log: Path) -> trio.Process:
    try:
        with open(log, "wb") as stderr:
            return await trio.lowlevel.open_process(
                [python, "-I", _SCRIPT],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=stderr,
                env={**os.environ, "QUICKSAND_AUTO_INSTALL": "0", "TMPDIR": str(log.parent)},
                start_new_session=True,
            )
    except OSError as error:
        raise qsbx.InvalidOption(f"cannot run {python}: {error.strerror}", hint=_HINT) from None

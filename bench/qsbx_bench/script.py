"""A script under another Python, which answers each line of JSON with one of its own."""

import contextlib
import json
import os
import signal
import subprocess
import tempfile
from collections.abc import AsyncIterator, Mapping
from pathlib import Path
from typing import IO

import trio

import qsbx

_START_SECONDS, _STEP_SECONDS = 60, 900
_MAX_REPLY = 1024
_EVIDENCE_BYTES = 2000


class Script:
    """Its first line, unasked, is the version of what it measures.

    Attributes:
        failure: Why it answers no more, if it does not.
    """

    def __init__(self, process: trio.Process, log: IO[bytes]) -> None:
        self._process = process
        self._log = log
        self.version = ""
        self.failure: qsbx.Error | None = None

    async def take(self, step: str, **details: object) -> dict[str, float]:
        """Return the seconds that a step measured, by name.

        After a failure this returns nothing, so that qsbx's own samples are not lost with it.
        """
        if self.failure is not None:
            return {}
        assert self._process.stdin is not None
        with contextlib.suppress(trio.BrokenResourceError):
            order = json.dumps({"step": step, **details})
            await self._process.stdin.send_all(f"{order}\n".encode())
        if isinstance(seconds := await self._reply(_STEP_SECONDS), dict):
            return seconds
        self.failure = qsbx.Error(f"its step {step!r} gave no result", stderr=self._stderr())
        await self._kill()
        return {}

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
        start = max(0, os.fstat(self._log.fileno()).st_size - _EVIDENCE_BYTES)
        return os.pread(self._log.fileno(), _EVIDENCE_BYTES, start).decode(errors="replace")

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
async def open_script(
    python: str, what: str, *, hint: str, env: Mapping[str, str]
) -> AsyncIterator[Script]:
    """Start this package's `WHAT_script.py`, or raise InvalidOption if `python` cannot run it."""
    with tempfile.TemporaryFile() as log:
        try:
            process = await trio.lowlevel.open_process(
                [python, "-I", Path(__file__).with_name(f"{what}_script.py")],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                env={**os.environ, **env},
                start_new_session=True,
            )
        except OSError as error:
            raise qsbx.InvalidOption(f"cannot run {python}: {error.strerror}", hint=hint) from None
        script = Script(process, log)
        try:
            if not isinstance(version := await script._reply(_START_SECONDS), str):
                last = script._stderr().strip().rpartition("\n")[2]
                raise qsbx.InvalidOption(f"{python} cannot run the {what}", stderr=last, hint=hint)
            script.version = version
            yield script
        finally:
            await script._kill()

"""Runs under the peer's Python, and takes one step for each line of JSON on stdin.

It first says which version it has. It answers each step with the seconds that it took, once its
result is checked. Any failure ends it, with the reason on stderr.
"""

import asyncio
import functools
import importlib.metadata
import itertools
import json
import os
import sys
import time
from typing import Any

_BOOT_SECONDS = 600
_TAGS = 16  # Each holds a copy of the guest's memory, and there is no call that removes one.
_MARK = "/tmp/qsbx-bench-mark"


class Steps:
    def __init__(self, quicksand: Any, shape: dict[str, Any]) -> None:
        self._new = functools.partial(
            quicksand.Sandbox,
            image="alpine",
            cpus=shape["cpus"],
            memory=f"{shape['memory'] >> 20}M",
            accel=quicksand.Accelerator(shape["accel"]),
            network_mode=quicksand.NetworkMode.NONE,
            boot_timeout=_BOOT_SECONDS,
        )
        self._numbers = itertools.count()
        self._tag = self._mark = ""
        self.sandbox: Any = None

    async def create(self) -> float:
        await self.close()
        began = time.perf_counter()
        self.sandbox = self._new()
        await self.sandbox.start()
        await self._run("true")
        return time.perf_counter() - began

    async def command(self) -> float:
        began = time.perf_counter()
        await self._run("true")
        return time.perf_counter() - began

    async def checkpoint(self) -> float:
        number = next(self._numbers)
        self._tag, self._mark = f"tag{number % _TAGS}", str(number)
        await self._run(f"echo {self._mark} > {_MARK}")
        began = time.perf_counter()
        await self.sandbox.checkpoint(self._tag)
        seconds = time.perf_counter() - began
        await self.revert()
        return seconds

    async def revert(self) -> float:
        if not self._tag:
            await self.checkpoint()
        await self._run(f"rm {_MARK}")
        began = time.perf_counter()
        await self.sandbox.revert(self._tag)
        await self._run("true")
        seconds = time.perf_counter() - began
        if (await self._run(f"cat {_MARK}")).strip() != self._mark:
            raise RuntimeError("a revert did not bring a file back")
        return seconds

    async def close(self) -> None:
        if self.sandbox is not None:
            await self.sandbox.stop()
        self.sandbox, self._tag = None, ""

    async def _run(self, command: str) -> str:
        result = await self.sandbox.execute(command)
        if result.exit_code:
            raise RuntimeError(f"{command!r} exited with {result.exit_code}: {result.stderr}")
        return str(result.stdout)


async def main() -> None:
    with open(os.dup(1), "w", buffering=1) as replies:
        os.dup2(2, 1)  # Whatever the peer prints must not pass for a reply.
        quicksand, steps = importlib.import_module("quicksand"), None
        print(json.dumps(importlib.metadata.version("quick-sandbox")), file=replies)
        try:
            while line := await asyncio.to_thread(sys.stdin.readline):
                order = json.loads(line)
                steps = steps or Steps(quicksand, order["shape"])
                if steps.sandbox is None and order["step"] != "create":
                    await steps.create()
                seconds = await getattr(steps, order["step"])()
                print(json.dumps({order["step"]: seconds}), file=replies)
        finally:
            if steps is not None:
                await steps.close()


if __name__ == "__main__":
    asyncio.run(main())

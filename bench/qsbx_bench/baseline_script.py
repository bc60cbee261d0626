"""Runs under the baseline's Python, and takes one step for each line of JSON on stdin.

It first says which version it has. It answers each step with its figures, by name, once the
result is checked. Any failure ends it, with the reason on stderr. The qsbx that it
imports may be any release, so it uses only the public API.
"""

import contextlib
import functools
import json
import os
import runpy
import shutil
import sys
import time
from collections.abc import Awaitable, Callable
from typing import Any

import trio

import qsbx

_SHARED = runpy.run_path(os.path.join(os.path.dirname(__file__), "steps.py"))
_WARM_UP_MIB = 2


class Steps:
    """A host and one sleeping sandbox, from `open` until `close`."""

    def __init__(self, stack: contextlib.AsyncExitStack) -> None:
        self._stack = stack

    async def open(
        self, home: str, shape: dict[str, Any], as_server: bool = False
    ) -> dict[str, float]:
        self._home, self._port = home, 0
        self._shape: dict[str, Any] = {**shape, "idle": None}
        if as_server:
            self._host = (await self._stack.enter_async_context(qsbx.open_server(home))).host
        else:
            self._host = await self._stack.enter_async_context(qsbx.open_host(home))
        try:
            self._sleeper = await self._create()
        except qsbx.StorageError:  # It was lent images of a newer format, so it builds its own.
            for part in ("images", "runtimes"):
                for entry in os.scandir(os.path.join(home, part)):
                    shutil.rmtree(entry)
            self._sleeper = await self._create()
        await self._sleeper.run(["true"], check=True)
        await self._sleeper.sleep()
        return {}

    async def close(self) -> dict[str, float]:
        await self._stack.aclose()
        return {}

    async def create(self) -> dict[str, float]:
        return await _sample("create", self._create, "destroy")

    async def wake(self) -> dict[str, float]:
        async def wake() -> qsbx.Sandbox:
            await self._sleeper.wake()
            return self._sleeper

        if (state := (await self._sleeper.info()).state) != "asleep":
            raise RuntimeError(f"the sandbox is {state}, not asleep")
        return await _sample("wake", wake, "sleep")

    async def large_file(self, mib: int) -> Any:
        await _SHARED["large_file"](self._sleeper, _WARM_UP_MIB)
        return await _SHARED["large_file"](self._sleeper, mib)

    async def streams(self, mib: int) -> Any:
        await _SHARED["streams"](self._sleeper, _WARM_UP_MIB)
        return await _SHARED["streams"](self._sleeper, mib)

    async def tree(self, top: str) -> Any:
        return await _SHARED["tree"](self._sleeper, top, again=False)

    async def import_images(self, archives: list[str]) -> Any:
        return await _SHARED["import_images"](self._host, self._shape, archives)

    async def network(self, program: str, number: int, name: str) -> dict[str, float]:
        figures = functools.partial(_SHARED["network_figures"], self._sleeper, program)
        if not self._port:
            server = _SHARED["network_server"](self._sleeper)
            self._port = await self._stack.enter_async_context(server)
            await figures(self._port, 1)
        return {name: (await figures(self._port, number))[-1]}

    async def command_line(self) -> Any:
        await self._sleeper.run(["true"], check=True)
        return await _SHARED["command_line"](self._home, self._sleeper)

    async def _create(self) -> qsbx.Sandbox:
        return await self._host.create(**self._shape)


async def _sample(
    name: str, start: Callable[[], Awaitable[qsbx.Sandbox]], end: str
) -> dict[str, float]:
    began = time.perf_counter()
    sb = await start()
    started = time.perf_counter()
    await sb.run(["true"], check=True)
    ran = time.perf_counter()
    await getattr(sb, end)()
    ended = time.perf_counter()
    return {name: started - began, f"{name} + first command": ran - began, end: ended - ran}


async def main() -> None:
    with open(os.dup(1), "w", buffering=1) as replies:
        os.dup2(2, 1)  # Whatever the baseline prints must not pass for a reply.
        print(json.dumps(qsbx.__version__), file=replies)
        async with contextlib.AsyncExitStack() as stack:
            steps = Steps(stack)
            while line := await trio.to_thread.run_sync(sys.stdin.readline, abandon_on_cancel=True):
                order = json.loads(line)
                print(json.dumps(await getattr(steps, order.pop("step"))(**order)), file=replies)


if __name__ == "__main__":
    trio.run(main)

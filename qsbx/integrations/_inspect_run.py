"""The host that all samples of an Inspect run share, and what becomes of their sandboxes."""

import asyncio
import contextlib
import os
import sys
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import Any

import qsbx
import qsbx.aio

LABEL = "inspect-task"


def open_host() -> AbstractAsyncContextManager[qsbx.aio.Host]:
    """Choose between a server and the home by the same variables as the command line."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        raise qsbx.InvalidOption(
            "the qsbx provider needs Inspect to run on asyncio", hint="unset INSPECT_ASYNC_BACKEND"
        ) from None
    url, token, ca_certs, proxy = (
        os.environ.get(f"QSBX_{name}", "").strip() or None
        for name in ("HOST", "TOKEN", "CA_CERTS", "PROXY")
    )
    if url is None:
        return qsbx.aio.open_host(proxy=proxy)
    return qsbx.aio.connect(url, token, ca_certs=Path(ca_certs) if ca_certs else None)


class Run:
    """Inspect enters once for each configuration, and leaves as often when the run ends."""

    def __init__(self) -> None:
        self._entered = 0
        self._stack = contextlib.AsyncExitStack()
        self._host: qsbx.aio.Host | None = None
        self._sandboxes: dict[str, qsbx.aio.Sandbox] = {}

    async def enter(self) -> None:
        if self._host is None:
            host = await self._stack.enter_async_context(open_host())
            self._host = self._host or host  # Another configuration may have been quicker.
        self._entered += 1

    async def create(self, task: str, options: dict[str, Any]) -> qsbx.aio.Sandbox:
        if self._host is None:
            raise qsbx.InvalidOption("sample_init was called before task_init")
        options = {**options, "labels": {**options.get("labels", {}), LABEL: task}}
        sandbox = await self._host.create(**options)
        self._sandboxes[sandbox.id] = sandbox
        return sandbox

    async def destroy(self, sandbox: qsbx.aio.Sandbox) -> None:
        await sandbox.destroy()
        self._sandboxes.pop(sandbox.id, None)

    async def leave(self, *, keep: bool) -> None:
        """The last to leave closes the host, and so destroys every sandbox that is left."""
        self._entered -= 1
        if self._entered == 0:
            left, self._sandboxes, self._host = self._sandboxes, {}, None
            async with self._stack.pop_all():
                for sandbox in left.values() if keep else ():
                    sys.stderr.write(f"qsbx: {await _keep(sandbox)}\n")


async def _keep(sandbox: qsbx.aio.Sandbox) -> str:
    """Only a persistent sandbox outlives its host, so put a persistent fork in its place."""
    try:
        (kept,) = await sandbox.fork(persistent=True)
        await kept.sleep()
        await sandbox.destroy()
    except qsbx.Error as error:
        return f"cannot keep {sandbox.id}: {error}"
    return f"kept {sandbox.id} as {kept.id}; `inspect sandbox cleanup qsbx` removes it"


async def remove_kept(id: str | None) -> None:
    """Destroy what `leave` kept. The sandboxes of a run in progress are not persistent."""
    async with open_host() as host:
        kept = [info.id for info in await host.list() if LABEL in info.labels and info.persistent]
        if id is not None and id not in kept:
            raise qsbx.NotFound(f"no sandbox that Inspect kept has the id {id!r}")
        for each in kept if id is None else [id]:
            await (await host.get(each)).destroy()
            sys.stderr.write(f"qsbx: removed {each}\n")

"""The Inspect sandbox provider `qsbx`, which Inspect finds by entry point. Needs `inspect-ai`."""

import asyncio
import contextlib
import errno
import os
import shlex
import sys
from collections.abc import Iterator
from contextlib import AbstractAsyncContextManager
from typing import Any, Literal, overload

import qsbx
import qsbx.aio
from qsbx import _extras
from qsbx.cli import description, tilde

from . import _hosts
from ._output import transcript

with _extras.importing("inspect-ai"):
    from inspect_ai.util import (
        ExecResult,
        OutputLimitExceededError,
        SandboxConnection,
        SandboxEnvironment,
        SandboxEnvironmentConfigType,
        SandboxEnvironmentLimits,
        SandboxTimeoutError,
        SandboxUnavailableError,
        SandboxUserUnsupportedError,
        sandboxenv,
    )
    from pydantic import BaseModel

__all__ = ["QsbxConfig", "QsbxSandboxEnvironment"]

_CANNOT_RUN = 126
_UNAVAILABLE = (qsbx.SandboxGone, qsbx.NotRunning, qsbx.OutcomeUnknown, qsbx.HostUnreachable)
_LABEL = "inspect-task"


class QsbxConfig(BaseModel, frozen=True, extra="forbid"):
    """Options of `Host.create`, which Inspect writes in its log. A TOML file can have the rest."""

    image: str | None = None
    checkpoint: str | None = None
    cpus: int | None = None
    memory: str | None = None
    disk: str | None = None
    accel: Literal["auto", "kvm", "tcg"] | None = None
    user: str | None = None
    workdir: str | None = None
    allow: tuple[str, ...] | None = None


@sandboxenv(name="qsbx")
class QsbxSandboxEnvironment(SandboxEnvironment):
    """One sample's VM.

    Attributes:
        sandbox: For a solver or scorer that wants to checkpoint, fork or sleep it.
    """

    def __init__(self, sandbox: qsbx.aio.Sandbox) -> None:
        super().__init__()
        self.sandbox = sandbox

    @classmethod
    def config_files(cls) -> list[str]:
        return ["qsbx.toml"]

    @classmethod
    def config_deserialize(cls, config: dict[str, Any]) -> BaseModel:
        return QsbxConfig(**config)

    @classmethod
    def default_concurrency(cls) -> int:
        return 2 * len(os.sched_getaffinity(0))

    def default_polling_interval(self) -> float:
        return 0.2

    @classmethod
    async def task_init(cls, task_name: str, config: SandboxEnvironmentConfigType | None) -> None:
        _options(config)
        await _shared.enter()

    @classmethod
    async def sample_init(
        cls, task_name: str, config: SandboxEnvironmentConfigType | None, metadata: dict[str, str]
    ) -> dict[str, SandboxEnvironment]:
        return {"default": cls(await _shared.create(task_name, _options(config)))}

    @classmethod
    async def sample_cleanup(
        cls,
        task_name: str,
        config: SandboxEnvironmentConfigType | None,
        environments: dict[str, SandboxEnvironment],
        interrupted: bool,
    ) -> None:
        for environment in environments.values():
            await _shared.destroy(environment.as_type(cls).sandbox)

    @classmethod
    async def task_cleanup(
        cls, task_name: str, config: SandboxEnvironmentConfigType | None, cleanup: bool
    ) -> None:
        await _shared.leave(keep=not cleanup)

    @classmethod
    async def cli_cleanup(cls, id: str | None) -> None:
        """Destroy what earlier runs kept. The sandboxes of a run in progress are not persistent."""
        async with _open_host() as host:
            kept = [i.id for i in await host.list() if _LABEL in i.labels and i.persistent]
            if id is not None and id not in kept:
                raise qsbx.NotFound(f"no sandbox that Inspect kept has the id {id!r}")
            for each in kept if id is None else [id]:
                await (await host.get(each)).destroy()
                sys.stderr.write(f"qsbx: removed {each}\n")

    async def exec(
        self,
        cmd: list[str],
        input: str | bytes | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        user: str | None = None,
        timeout: int | None = None,
        timeout_retry: bool = True,
        concurrency: bool = True,
    ) -> ExecResult[str]:
        """Run a command, and never twice, whatever `timeout_retry` is."""
        limit = f"{SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE} B"
        try:
            with _translating():
                cwd = cwd and await tilde.expand(self.sandbox, cwd, user=user, env=env)
                result = await self.sandbox.run(
                    cmd, stdin=input, cwd=cwd, env=env, user=user, timeout=timeout, max_output=limit
                )
        except qsbx.InvalidOption as error:  # The model's mistake must not end its sample.
            return ExecResult(False, _CANNOT_RUN, "", f"{error}\n")
        if result.timed_out:
            message = f"the command {result.describe()}"
            raise SandboxTimeoutError(message, transcript(result) + result.stderr, reason="command")
        if result.truncated:
            limit = SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE_STR
            raise OutputLimitExceededError(limit, transcript(result) + result.stderr)
        if (result.exit_code, result.stderr) == (_CANNOT_RUN, f"{cmd[0]}: Permission denied\n"):
            raise PermissionError(errno.EACCES, "Permission denied", cmd[0])
        return ExecResult(result.ok, result.exit_code, result.stdout, result.stderr)

    async def write_file(
        self, file: str, contents: str | bytes, *, user: str | None = None
    ) -> None:
        with _translating(file):
            path = await tilde.expand(self.sandbox, file, user=user)
            await self.sandbox.files.write(path, contents, user=user)

    @overload
    async def read_file(
        self, file: str, text: Literal[True] = True, *, user: str | None = None
    ) -> str: ...

    @overload
    async def read_file(
        self, file: str, text: Literal[False], *, user: str | None = None
    ) -> bytes: ...

    async def read_file(
        self, file: str, text: bool = True, *, user: str | None = None
    ) -> str | bytes:
        limit = f"{SandboxEnvironmentLimits.MAX_READ_FILE_SIZE} B"
        with _translating(file):
            path = await tilde.expand(self.sandbox, file, user=user)
            data = await self.sandbox.files.read_bytes(path, max_size=limit, user=user)
        return data.decode() if text else data

    async def connection(self, *, user: str | None = None) -> SandboxConnection:
        words = ["qsbx", "shell", *([f"--user={user}"] if user else []), self.sandbox.id]
        return SandboxConnection(type="qsbx", command=shlex.join(words))


def _options(config: SandboxEnvironmentConfigType | None) -> dict[str, Any]:
    if config is None:
        return {}
    if isinstance(config, QsbxConfig):
        return config.model_dump(exclude_none=True)
    if not (isinstance(config, str) and config.lower().endswith(".toml")):
        raise qsbx.InvalidOption(
            f"qsbx cannot be configured by {config!r}", hint="give a .toml file or a QsbxConfig"
        )
    if "name" in (options := description.read(config)):
        raise qsbx.InvalidOption(f"{config}: samples cannot share a name", hint="use labels")
    return options


@contextlib.contextmanager
def _translating(file: str | None = None) -> Iterator[None]:
    """Raise the errors that Inspect knows how to show to a model."""
    try:
        yield
    except _UNAVAILABLE as error:
        raise SandboxUnavailableError(str(error)) from error
    except qsbx.LimitExceeded as error:
        limit = SandboxEnvironmentLimits.MAX_READ_FILE_SIZE_STR
        raise OutputLimitExceededError(limit, None) from error
    except qsbx.InvalidOption as error:
        if error.message.startswith(("the guest has no user", "the guest has no group")):
            raise SandboxUserUnsupportedError(error.message) from error
        if file is not None and (not file or "\0" in file):
            raise FileNotFoundError(errno.ENOENT, error.message, file) from error
        raise


def _open_host() -> AbstractAsyncContextManager[qsbx.aio.Host]:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        raise qsbx.InvalidOption(
            "the qsbx provider needs Inspect to run on asyncio", hint="unset INSPECT_ASYNC_BACKEND"
        ) from None
    return _hosts.from_environment()


class _SharedHost:
    """The host of all samples. Inspect enters once for each configuration, and leaves as often."""

    def __init__(self) -> None:
        self._entered = 0
        self._stack = contextlib.AsyncExitStack()
        self._host: qsbx.aio.Host | None = None
        self._sandboxes: dict[str, qsbx.aio.Sandbox] = {}

    async def enter(self) -> None:
        if self._host is None:
            host = await self._stack.enter_async_context(_open_host())
            self._host = self._host or host  # Another configuration may have been quicker.
        self._entered += 1

    async def create(self, task: str, options: dict[str, Any]) -> qsbx.aio.Sandbox:
        if self._host is None:
            raise qsbx.InvalidOption("sample_init was called before task_init")
        options = {**options, "labels": {**options.get("labels", {}), _LABEL: task}}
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


_shared = _SharedHost()


async def _keep(sandbox: qsbx.aio.Sandbox) -> str:
    """Only a persistent sandbox outlives its host, so put a persistent fork in its place."""
    try:
        (kept,) = await sandbox.fork(persistent=True)
        await kept.sleep()
        await sandbox.destroy()
    except qsbx.Error as error:
        return f"cannot keep {sandbox.id}: {error}"
    return f"kept {sandbox.id} as {kept.id}; `inspect sandbox cleanup qsbx` removes it"

"""A sandbox as the workspace of a Pydantic AI agent. Needs the extra `pydantic-ai`."""

import asyncio
import contextlib
import errno
import functools
import os
import posixpath
import secrets
from collections.abc import AsyncIterator, Mapping
from pathlib import PurePosixPath
from typing import Any, Unpack

import qsbx
import qsbx.aio
import qsbx.sync
from qsbx import _extras
from qsbx.cli import tilde

with _extras.importing("pydantic-ai"):
    from pydantic_ai import RunContext
    from pydantic_ai.capabilities import AbstractCapability
    from pydantic_ai.workspaces import (
        CommandResult,
        FileEntry,
        WorkspaceCommand,
        WorkspaceOutputLimitError,
        WorkspaceRef,
        WorkspaceTimeoutError,
        WorkspaceUnavailableError,
    )

__all__ = ["QsbxWorkspace", "QsbxWorkspaceBackend"]

_PROVIDER = "qsbx"
_MAX_OUTPUT = 16 << 20  # Of each stream. The contract forbids returning a part of one.
_MAX_LINKS = 40  # As in Linux.


class QsbxWorkspace(AbstractCapability[Any]):
    """Gives each run a new sandbox with `options`, or the one that its history names.

    A ref holds a sandbox's id, never its name. One that is gone, stopped or failed raises
    WorkspaceUnavailableError. `~` is the guest user's home. This runs on asyncio.
    """

    def __init__(
        self, host: qsbx.aio.Host | qsbx.sync.Host, **options: Unpack[qsbx.SandboxOptions]
    ) -> None:
        self._host = qsbx.aio.Host(host)
        self._options = options

    @classmethod
    def get_serialization_name(cls) -> None:
        return None  # An open host cannot be written in an agent's spec.

    def get_workspace(
        self, ctx: RunContext[Any], *, ref: WorkspaceRef | None
    ) -> "QsbxWorkspaceBackend | None":
        if ref is not None and ref.provider != _PROVIDER:
            return None
        return QsbxWorkspaceBackend(self._host, ref=ref, **self._options)


class QsbxWorkspaceBackend:
    """At its first use, makes a sandbox with `options` or finds the one that `ref` names.

    It never destroys the sandbox, which lasts as any other of `host` does. `ref.id` is its id.
    """

    def __init__(
        self,
        host: qsbx.aio.Host | qsbx.sync.Host,
        *,
        ref: WorkspaceRef | None = None,
        **options: Unpack[qsbx.SandboxOptions],
    ) -> None:
        if ref is not None and ref.provider != _PROVIDER:
            raise qsbx.InvalidOption(f"that workspace belongs to {ref.provider!r}, not to qsbx")
        self._host = qsbx.aio.Host(host)
        self._ref = ref
        self._options = options
        self._lock = asyncio.Lock()
        self._sandbox: qsbx.aio.Sandbox | None = None
        self._working_dir: str | None = None

    @property
    def ref(self) -> WorkspaceRef | None:
        return self._ref

    async def get_sandbox(self) -> qsbx.aio.Sandbox:
        """Return the sandbox, to checkpoint, fork or destroy. This counts as a first use."""
        async with self._lock:
            if self._sandbox is None:
                self._sandbox = await self._open()
                self._ref = WorkspaceRef(provider=_PROVIDER, id=self._sandbox.id)
            return self._sandbox

    async def working_dir(self) -> str:
        if self._working_dir is None:
            async with self._using() as sb:
                self._working_dir = await _realpath(sb.files, (await sb.info()).workdir)
        return self._working_dir

    async def run(
        self,
        command: WorkspaceCommand,
        *,
        shell: bool = False,
        env: Mapping[str, str] | None = None,
        timeout: float | None = None,
    ) -> CommandResult:
        return await self.run_in_directory(command, cwd=".", shell=shell, env=env, timeout=timeout)

    async def run_in_directory(
        self,
        command: WorkspaceCommand,
        *,
        cwd: str,
        shell: bool = False,
        env: Mapping[str, str] | None = None,
        timeout: float | None = None,
    ) -> CommandResult:
        if isinstance(command, str) != shell:
            raise TypeError("a string needs shell=True, and a list of arguments shell=False")
        out, err = bytearray(), bytearray()

        def texts() -> dict[str, str]:
            return {"stdout": out.decode(errors="replace"), "stderr": err.decode(errors="replace")}

        def keep(stream: bytearray, data: bytes) -> None:
            stream += data
            if len(stream) > _MAX_OUTPUT:
                del stream[_MAX_OUTPUT:]
                message = f"the command printed more than {qsbx.format_size(_MAX_OUTPUT)}"
                raise WorkspaceOutputLimitError(message, limit=_MAX_OUTPUT, **texts())

        async with self._using() as sb:
            result = await sb.run(
                command,
                cwd=await self._expand(cwd),
                env=env,
                timeout=timeout,
                max_output="1K",
                on_stdout=functools.partial(keep, out),
                on_stderr=functools.partial(keep, err),
            )
        if result.timed_out:
            raise WorkspaceTimeoutError(f"the command {result.describe()}", **texts())
        return CommandResult(exit_code=result.exit_code, **texts())

    async def read_bytes(self, path: str) -> bytes:
        async with self._using() as sb:
            return await sb.files.read_bytes(await self._expand(path))

    async def write_bytes(self, path: str, data: bytes) -> None:
        async with self._using() as sb:
            await sb.files.write(await self._expand(path), data)

    async def stat(self, path: str) -> FileEntry:
        async with self._using() as sb:
            return _entry(path, await sb.files.stat(await self._expand(path)))

    async def list_dir(self, path: str) -> list[FileEntry]:
        entries = []
        async with self._using() as sb:
            folder = await self._expand(path)
            for info in await sb.files.list(folder):
                child = posixpath.join(path, info.name)
                if info.kind == "symlink":
                    with contextlib.suppress(OSError):  # It leads nowhere.
                        info = await sb.files.stat(posixpath.join(folder, info.name))
                entries.append(_entry(child, info))
        return entries

    async def make_dir(self, path: str) -> None:
        async with self._using() as sb:
            await sb.files.mkdir(await self._expand(path))

    async def exists(self, path: str) -> bool:
        async with self._using() as sb:
            return await sb.files.exists(await self._expand(path))

    async def realpath(self, path: str) -> str:
        async with self._using() as sb:
            return await _realpath(sb.files, await self._expand(path))

    async def remove(self, path: str) -> None:
        working_dir = await self.working_dir()
        whole = posixpath.join(working_dir, path)
        parent, name = posixpath.split(whole.rstrip("/"))
        if (parent, name) == (working_dir, "~"):
            raise ValueError(f"cannot remove {path!r}: it is the home directory")
        entry = posixpath.normpath(posixpath.join(await self.realpath(parent), name))
        if PurePosixPath(working_dir).is_relative_to(entry):
            raise ValueError(f"cannot remove {path!r}: it is or holds the working directory")
        async with self._using() as sb:
            await sb.files.remove(entry, recursive=True)

    async def move(self, src: str, dst: str) -> None:
        async with self._using() as sb:
            await sb.files.move(await self._expand(src), await self._expand(dst))

    async def copy(self, src: str, dst: str) -> None:
        """Replace `dst` in one step. A link at either end is not followed."""
        async with self._using() as sb:
            src, dst = await self._expand(src), await self._expand(dst)
            beside = posixpath.join(posixpath.dirname(dst), f".qsbx-{secrets.token_hex(8)}")
            target = (await sb.files.stat(src, follow_symlinks=False)).target
            try:
                await (sb.files.symlink(target, beside) if target else sb.files.copy(src, beside))
                await sb.files.move(beside, dst)
            except BaseException:
                with contextlib.suppress(OSError, qsbx.Error):
                    await asyncio.shield(sb.files.remove(beside, recursive=True, missing_ok=True))
                raise

    async def _expand(self, path: str) -> str:
        """Read `~` as the home, though Pydantic AI has put the working directory before it."""
        if "~" not in path:
            return path
        relative = path.removeprefix((await self.working_dir()).rstrip("/") + "/")
        if not tilde.starts_at_home(relative):
            return path
        return await tilde.expand(await self.get_sandbox(), relative)

    async def _open(self) -> qsbx.aio.Sandbox:
        if self._ref is None:
            return await self._host.create(**self._options)
        # A ref can come from a user's message history, and a name is easier to guess than an id.
        with contextlib.suppress(qsbx.NotFound, qsbx.SandboxGone):
            if (found := await self._host.get(self._ref.id)).id == self._ref.id:
                return found
        raise WorkspaceUnavailableError(f"no sandbox has the id {self._ref.id!r}")

    @contextlib.asynccontextmanager
    async def _using(self) -> AsyncIterator[qsbx.aio.Sandbox]:
        try:
            yield await self.get_sandbox()
        except (qsbx.SandboxGone, qsbx.NotRunning) as error:
            raise WorkspaceUnavailableError(str(error)) from error


def _entry(path: str, info: qsbx.FileInfo) -> FileEntry:
    size = info.size if info.kind == "file" else None
    return FileEntry(name=PurePosixPath(path).name, path=path, is_dir=info.is_dir, size=size)


async def _realpath(files: qsbx.aio.Files, path: str) -> str:
    """Resolve links with no program of the guest's. Missing parts are kept, and a loop raises."""
    resolved, pending, links = "/", path.split("/")[::-1], 0
    while pending:
        name = pending.pop()
        if name == "..":
            resolved = posixpath.dirname(resolved)
        elif name not in ("", "."):
            entry = posixpath.join(resolved, name)
            if (target := await _link_target(files, entry)) is None:
                resolved = entry
            elif (links := links + 1) > _MAX_LINKS:
                raise OSError(errno.ELOOP, os.strerror(errno.ELOOP), path)
            else:
                resolved = "/" if target.startswith("/") else resolved
                pending += target.split("/")[::-1]
    return resolved


async def _link_target(files: qsbx.aio.Files, path: str) -> str | None:
    try:
        return (await files.stat(path, follow_symlinks=False)).target
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return None

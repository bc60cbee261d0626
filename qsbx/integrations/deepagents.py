"""A sandbox as the backend of a LangChain deep agent. Needs the extra `deepagents`."""

import contextlib
from collections.abc import Iterator
from typing import Any

import qsbx
import qsbx.aio
import qsbx.sync
from qsbx import _extras

from ._output import transcript, with_note

with _extras.importing("deepagents"):
    from deepagents.backends.protocol import (
        ExecuteResponse,
        FileDownloadResponse,
        FileUploadResponse,
        WriteResult,
    )
    from deepagents.backends.sandbox import BaseSandbox

__all__ = ["QsbxSandbox"]

_TIMED_OUT = 124  # What Deep Agents' own backend reports.
_CANNOT_RUN = 126
_CODES: dict[type[Exception], str] = {
    FileNotFoundError: "file_not_found",
    PermissionError: "permission_denied",
    IsADirectoryError: "is_directory",
    NotADirectoryError: "invalid_path",
    qsbx.InvalidOption: "invalid_path",
}


class QsbxSandbox(BaseSandbox):
    """Runs an agent's commands and file tools in `sandbox`, which stays the caller's to destroy.

    A handle of either kind serves both `invoke` and `ainvoke`. The image needs `python3`.

    Args:
        timeout: Seconds for a command that names no timeout of its own, or None for no limit.
    """

    def __init__(
        self, sandbox: qsbx.sync.Sandbox | qsbx.aio.Sandbox, *, timeout: float | None = 120
    ) -> None:
        self._sync, self._aio = qsbx.sync.Sandbox(sandbox), qsbx.aio.Sandbox(sandbox)
        if timeout is not None and not (isinstance(timeout, int | float) and timeout > 0):
            raise qsbx.InvalidOption(f"timeout={timeout!r} is not positive seconds, or None")
        self._timeout = timeout

    @property
    def id(self) -> str:
        return self._sync.id

    def execute(self, command: str, *, timeout: int | None = None) -> ExecuteResponse:
        try:
            return _response(self._sync.run(command, **self._run_options(timeout)))
        except qsbx.InvalidOption as error:
            return ExecuteResponse(output=str(error), exit_code=_CANNOT_RUN)

    async def aexecute(self, command: str, *, timeout: int | None = None) -> ExecuteResponse:
        """Like `execute`. Cancelling it kills the command."""
        try:
            return _response(await self._aio.run(command, **self._run_options(timeout)))
        except qsbx.InvalidOption as error:
            return ExecuteResponse(output=str(error), exit_code=_CANNOT_RUN)

    def upload_files(self, files: list[tuple[str, bytes]]) -> list[FileUploadResponse]:
        responses = [FileUploadResponse(path=path) for path, _ in files]
        for response, (path, data) in zip(responses, files, strict=True):
            with _reporting_in(response):
                self._sync.files.write(_absolute(path), data)
        return responses

    async def aupload_files(self, files: list[tuple[str, bytes]]) -> list[FileUploadResponse]:
        responses = [FileUploadResponse(path=path) for path, _ in files]
        for response, (path, data) in zip(responses, files, strict=True):
            with _reporting_in(response):
                await self._aio.files.write(_absolute(path), data)
        return responses

    def download_files(self, paths: list[str]) -> list[FileDownloadResponse]:
        responses = [FileDownloadResponse(path=path) for path in paths]
        for response in responses:
            with _reporting_in(response):
                response.content = self._sync.files.read_bytes(_absolute(response.path))
        return responses

    async def adownload_files(self, paths: list[str]) -> list[FileDownloadResponse]:
        responses = [FileDownloadResponse(path=path) for path in paths]
        for response in responses:
            with _reporting_in(response):
                response.content = await self._aio.files.read_bytes(_absolute(response.path))
        return responses

    # The base class starts a Python to make the parents, which an upload does anyway.

    def write(self, file_path: str, content: str) -> WriteResult:
        return _written(*self.upload_files([(file_path, content.encode())]))

    async def awrite(self, file_path: str, content: str) -> WriteResult:
        return _written(*await self.aupload_files([(file_path, content.encode())]))

    def _run_options(self, timeout: int | None) -> dict[str, Any]:
        """To Deep Agents, a timeout of 0 means none."""
        seconds = self._timeout if timeout is None else timeout or None
        return {"timeout": seconds, "merge_stderr": True}


def _response(result: qsbx.Result) -> ExecuteResponse:
    output = transcript(result)
    if result.timed_out or (result.oom_killed and not result.ok):
        output = with_note(output, f"the command {result.describe()}")
    exit_code = _TIMED_OUT if result.timed_out else result.exit_code
    return ExecuteResponse(output=output, exit_code=exit_code, truncated=result.truncated)


def _written(response: FileUploadResponse) -> WriteResult:
    if response.error:
        return WriteResult(error=f"Cannot write {response.path!r}: {response.error}")
    return WriteResult(path=response.path)


def _absolute(path: str) -> str:
    if not path.startswith("/"):
        raise qsbx.InvalidOption(f"{path!r} is not an absolute path")
    return path


@contextlib.contextmanager
def _reporting_in(response: FileUploadResponse | FileDownloadResponse) -> Iterator[None]:
    """Record one file's error in its response. An error of the whole sandbox is raised."""
    try:
        yield
    except (OSError, qsbx.InvalidOption, qsbx.LimitExceeded) as error:
        response.error = _CODES.get(type(error), str(error))

"""Finding and running the host's programs that a build needs."""

import collections
import contextlib
import getpass
import os
import shlex
import shutil
import signal
import subprocess
import sys
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import trio

from .._model.errors import BuildError

Report = Callable[[str], None]

KEYRING = Path("/usr/share/keyrings/debian-archive-keyring.gpg")
_PACKAGES = {"mmdebstrap": "mmdebstrap", "mke2fs": "e2fsprogs", "fakeroot": "fakeroot"}
_EVIDENCE_LINES = 15
_STOP_SECONDS = 20  # mmdebstrap removes a whole tree when it is told to stop.


def _search_path() -> str:
    return os.pathsep.join([os.environ.get("PATH", os.defpath), "/usr/sbin", "/sbin"])


def missing_packages() -> list[str]:
    """Return the Debian packages that a build needs and this host lacks."""
    needed = _PACKAGES if os.geteuid() == 0 else {**_PACKAGES, "newuidmap": "uidmap"}
    missing = [pkg for tool, pkg in needed.items() if not shutil.which(tool, path=_search_path())]
    return missing if KEYRING.exists() else [*missing, "debian-archive-keyring"]


def install_hint(packages: Sequence[str]) -> str:
    return f"sudo apt-get install {' '.join(packages)}"


def require_tools() -> None:
    if missing := missing_packages():
        raise BuildError(
            f"building an image needs {', '.join(missing)}", hint=install_hint(missing)
        )


async def require_builder(image: str) -> bool:
    """Raise BuildError unless an image can be built. Return whether namespaces are available."""
    require_tools()
    is_root, qsbx = os.geteuid() == 0, f"{shlex.quote(sys.executable)} -m qsbx"
    helper = [] if is_root else ["mmdebstrap", "--unshare-helper"]
    with contextlib.suppress(BuildError):
        await run([*helper, "unshare", "--mount", "true"])  # As mmdebstrap must, to mount.
        return True
    if is_root:
        return False
    raise BuildError(
        f"{getpass.getuser()} may not use user namespaces with subordinate ids here, "
        "which a build without root needs",
        hint=f"build it once with sudo: sudo {qsbx} image export {image} - | {qsbx} image import -",
    )


async def run(
    argv: Sequence[str | Path],
    report: Report = lambda line: None,
    *,
    stdout: IO[bytes] | None = None,
    cwd: Path | None = None,
    env: Mapping[str, str] | None = None,
    hint: str = "run `qsbx doctor`, and check that the Debian mirror can be reached",
) -> None:
    """Run a program to its end, reporting each line that it logs, or raise BuildError.

    Cancellation stops the program and its children before it returns.
    """
    evidence: collections.deque[str] = collections.deque(maxlen=_EVIDENCE_LINES)
    async with _started(
        argv,
        stdin=subprocess.DEVNULL,
        stdout=stdout or subprocess.PIPE,
        stderr=subprocess.PIPE if stdout else subprocess.STDOUT,
        cwd=cwd,
        env={**os.environ, "PATH": _search_path(), "LC_ALL": "C.UTF-8", **(env or {})},
        umask=0o022,
    ) as (process, log):
        rest = b""
        async for data in log:
            *lines, rest = (rest[-4096:] + data).split(b"\n")
            for line in filter(None, (raw.decode(errors="replace").strip() for raw in lines)):
                evidence.append(line)
                report(line)
    if process.returncode:
        raise BuildError(
            f"{Path(argv[0]).name} exited with status {process.returncode}",
            stderr="\n".join(evidence),
            hint=hint,
        )


async def filter_file(argv: Sequence[str], path: Path, take: Callable[[bytes], object]) -> None:
    """Give `take` the output of a program that reads `path`. Raise EOFError if it fails."""
    with open(path, "rb") as file:
        pipes = {"stdin": file, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        async with _started(argv, **pipes) as (process, output):
            async for data in output:
                take(bytes(data))
    if process.returncode:
        raise EOFError(f"{argv[0]} exited with status {process.returncode}")


@contextlib.asynccontextmanager
async def _started(
    argv: Sequence[str | Path], **options: Any
) -> AsyncIterator[tuple[trio.Process, trio.abc.ReceiveStream]]:
    """Yield a program and its one piped output. Then wait for it, or after an error stop it."""
    await trio.lowlevel.checkpoint()
    try:
        with trio.CancelScope(shield=True):
            process = await trio.lowlevel.open_process(argv, start_new_session=True, **options)
    except FileNotFoundError:
        program = Path(argv[0]).name
        hint = install_hint([_PACKAGES.get(program, program)])
        raise BuildError(f"{program} is not installed", hint=hint) from None
    output = process.stderr or process.stdout
    assert output is not None
    try:
        yield process, output
        await process.wait()
    finally:
        with trio.CancelScope(shield=True):
            await _stop(process)
            await output.aclose()


async def _stop(process: trio.Process) -> None:
    for signum in (signal.SIGTERM, signal.SIGKILL):
        if process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signum)
            with trio.move_on_after(_STOP_SECONDS):
                await process.wait()

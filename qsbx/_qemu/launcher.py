"""Starting a QEMU under its watchdog, finding one again, and ending it."""

import contextlib
import json
import math
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import attrs
import msgpack
import trio

import qsbx_agent

from .. import _linux, _sockets
from .._model.errors import StorageError
from . import last_flush, ram, watchdog
from .command import PROCESS_NAME
from .jail import Jail, View

QMP_SOCKET, CHANNEL_SOCKET = last_flush.QMP_SOCKET, last_flush.CHANNEL_SOCKET
BULK_SOCKET = "bulk.sock"
_DEADLINE_FIFO = "deadline"
# An empty folder in a QEMU's own. QEMU runs in it, which identifies even one that is jailed.
_MARKER = "tunnels"
# The marker is first: whoever finds a QEMU's socket in a folder looks for the marker there.
_OWN_FILES = (
    _MARKER,
    *watchdog.LOGS,
    _DEADLINE_FIFO,
    ram.DEPOSIT_SOCKET,
    BULK_SOCKET,
    CHANNEL_SOCKET,
    QMP_SOCKET,
)
_PYTHON = (sys.executable, "-I", "-S")

_EVIDENCE_BYTES = 2000
_FIND_SECONDS = 10


class Process:
    """A QEMU, held by a pidfd so that a signal can never reach another process.

    Attributes:
        pid: Known once `wait_started` has returned, unless it ended first.
        status: As `subprocess` gives it, if this process started it.
    """

    def __init__(
        self, folder: Path, children: list[subprocess.Popen[bytes]], info_fd: int | None = None
    ) -> None:
        self.folder = folder
        self.pid: int | None = None
        self.status: int | None = None
        self._pidfd: int | None = None
        self._children = children
        self._info_fd = info_fd
        self._under_bwrap = info_fd is not None
        self._kill_wanted = self._flushes = False
        self._deadline: float | None = None
        self._starting, self._waiting = trio.Lock(), trio.Lock()

    def hold(self, pid: int) -> None:
        self.pid, self._pidfd = pid, _linux.pidfd_open(pid)

    def move_to(self, folder: Path) -> None:
        """Make it the QEMU of another folder, which has none."""
        (folder / last_flush.FLUSHED).unlink(missing_ok=True)
        shutil.rmtree(folder / _MARKER, ignore_errors=True)
        for name in _OWN_FILES:
            (self.folder / name).rename(folder / name)
        self.folder = folder

    def kill(self) -> None:
        self._kill_wanted = True
        if self._pidfd is not None:
            with contextlib.suppress(ProcessLookupError):
                _linux.pidfd_send_signal(self._pidfd, signal.SIGKILL)

    async def wait_started(self) -> None:
        """Wait for bubblewrap to name the child that is to become QEMU."""
        async with self._starting:
            if (fd := self._info_fd) is None:
                return
            text = b""
            while True:
                await trio.lowlevel.wait_readable(fd)
                if not (data := os.read(fd, 4096)) or (text := text + data).rstrip().endswith(b"}"):
                    break
            self._close_info()
            with contextlib.suppress(ValueError, ProcessLookupError):
                pidfd = _linux.pidfd_open(pid := json.loads(text)["child-pid"])
                if _group_of(pid) == self._children[-1].pid:  # Or else the pid has been reused.
                    self.pid, self._pidfd = pid, pidfd
                else:
                    os.close(pidfd)
            if self._kill_wanted:
                self.kill()

    async def wait(self) -> None:
        """Wait until QEMU and its watchdog are gone and reaped, and its logs complete."""
        await self.wait_started()
        async with self._waiting:
            if self._pidfd is not None:
                await trio.lowlevel.wait_readable(self._pidfd)
                os.close(self._pidfd)
                self._pidfd = None
            while self._children:
                status = await _reap(self._children[0])
                if self.status is None:  # bubblewrap reports a signal as a shell does.
                    self.status = 128 - status if self._under_bwrap and status > 128 else status
                del self._children[0]

    def kill_group(self) -> None:
        """Kill and reap QEMU's whole process group, as a last resort. This blocks."""
        if self._children:
            with contextlib.suppress(ProcessLookupError):  # Until reaped, its pid is not reused.
                os.killpg(self._children[-1].pid, signal.SIGKILL)
        while self._children:
            self._children.pop().wait()

    def let_go(self) -> None:
        """Stop holding a QEMU that is to live on."""
        self._close_info()
        if self._pidfd is not None:
            trio.lowlevel.notify_closing(self._pidfd)
            os.close(self._pidfd)
            self._pidfd = None

    def _close_info(self) -> None:
        if self._info_fd is not None:
            trio.lowlevel.notify_closing(self._info_fd)
            os.close(self._info_fd)
            self._info_fd = None

    def set_deadline(self, deadline: float | None, *, outlive_owner: bool = False) -> None:
        """Tell the watchdog when to end the VM. To `outlive_owner` holds from then on."""
        self._deadline = deadline
        with contextlib.suppress(OSError):  # Only a watchdog that has gone is not listening.
            fd = os.open(self.folder / _DEADLINE_FIFO, os.O_WRONLY | os.O_NONBLOCK)
            with open(fd, "w") as fifo:
                words = f"{watchdog.RELEASE * outlive_owner} {watchdog.FLUSH * self._flushes}"
                fifo.write(f"{words} {deadline or math.inf}\n")

    def set_flush(self, wanted: bool) -> None:
        """Tell the watchdog whether to run the guest for a last flush before it ends the VM."""
        if wanted != self._flushes:
            self._flushes = wanted
            self.set_deadline(self._deadline)

    async def flush_and_kill(self) -> None:
        """Have the watchdog flush and end a QEMU whose owner has died, if it is not doing so."""
        self._flushes = True
        self.set_deadline(time.time())
        with trio.move_on_after(watchdog.FLUSH_SECONDS + _FIND_SECONDS):
            await self.wait()
        self.kill()


def evidence(folder: Path) -> dict[str, str]:
    """Return the ends of the guest's console and of QEMU's stderr, as an error's arguments."""
    found = {}
    for name, log in zip(("console", "stderr"), watchdog.LOGS, strict=True):
        with contextlib.suppress(OSError):
            text = (folder / log).read_bytes()
            if (panic := text.rfind(b"Kernel panic")) >= 0:
                text = text[: panic + _EVIDENCE_BYTES // 4]  # The cause precedes the stack trace.
            found[name] = text[-_EVIDENCE_BYTES:].decode(errors="replace")
    return found


def launch(
    jail: Jail,
    view: View,
    command: Callable[[int, int, int, int], list[str]],
    *,
    base: int | None,
    lifeline: int,
    more_fds: Sequence[int] = (),
    held_fds: Sequence[int] = (),
) -> Process:
    """Start `command(qmp_fd, channel_fd, bulk_fd, console_fd)` in the view's folder.

    Its RAM starts as the file `base`, or else as zeros. Its watchdog holds `held_fds`.

    The watchdog starts first and QEMU joins its process group, so there is no moment at which this
    process could die and leave a QEMU unwatched. Nothing here yields, so nothing can be cancelled.
    """
    folder = view.folder
    view = attrs.evolve(view, readable=[*view.readable, _MARKER], workdir=_MARKER)
    (folder / _MARKER).mkdir(0o700, exist_ok=True)
    with contextlib.ExitStack() as stack, contextlib.ExitStack() as on_error:

        def held(fd: int) -> int:
            stack.callback(os.close, fd)
            return fd

        def fresh(name: str) -> Path:
            (folder / name).unlink(missing_ok=True)
            return folder / name

        listeners = [
            stack.enter_context(_sockets.listen(folder / name)).fileno()
            for name in (QMP_SOCKET, CHANNEL_SOCKET, BULK_SOCKET)
        ]
        info_out = info_in = None
        if jail.bwrap is not None:
            info_out, info_in = os.pipe()
            on_error.callback(os.close, info_out)
            held(info_in)
        deposit = stack.enter_context(_sockets.bind_for_datagrams(folder / ram.DEPOSIT_SOCKET))
        fresh(last_flush.FLUSHED)
        os.mkfifo(fresh(_DEADLINE_FIFO), 0o600)
        updates = held(os.open(folder / _DEADLINE_FIFO, os.O_RDWR))
        console_out, console_in, stderr_out, stderr_in = map(held, (*os.pipe(), *os.pipe()))
        argv = command(listeners[0], listeners[1], listeners[2], console_in)
        flags = os.O_RDWR | os.O_CREAT | os.O_APPEND
        logs = [held(os.open(fresh(name), flags, 0o600)) for name in watchdog.LOGS]
        orders = [lifeline, updates, deposit.fileno()]
        watched = [*orders, console_out, stderr_out, *logs]
        watchdog_process = subprocess.Popen(
            [*_PYTHON, watchdog.__file__, *map(str, watched), *_flush_command()],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            # If nobody held `info_out`, this process's death could kill bubblewrap half way.
            pass_fds=[fd for fd in (*watched, *held_fds, info_out) if fd is not None],
            cwd=folder / _MARKER,
            env={name: os.environ[name] for name in os.environ.keys() & {"LD_LIBRARY_PATH"}},
            process_group=0,
        )
        children = [watchdog_process]
        process = Process(folder, children, info_out)
        on_error.callback(process.kill_group)
        child = jail.start(
            view,
            argv,
            info_fd=info_in,
            pass_fds=[*listeners, console_in, *more_fds],
            stdin=held(os.open("/dev/zero", os.O_RDONLY)) if base is None else base,
            stdout=stderr_in,
            stderr=stderr_in,
            process_group=watchdog_process.pid,
        )
        children.insert(0, child)
        if info_out is None:
            process.hold(child.pid)
        on_error.pop_all()
    return process


def _flush_command() -> list[str]:
    packages = (str(Path(str(package.__file__)).parents[1]) for package in (qsbx_agent, msgpack))
    return [*_PYTHON, last_flush.__file__, *packages]


def was_flushed(folder: Path) -> bool:
    """Whether the guest of the last QEMU in `folder` wrote out its caches just before its end."""
    return (folder / last_flush.FLUSHED).exists()


def note_flushed(folder: Path) -> None:
    with contextlib.suppress(OSError):  # On a full disk, its volumes count as not flushed.
        (folder / last_flush.FLUSHED).touch(0o600)


def is_running(folder: Path) -> bool:
    return _sockets.is_listening(folder / QMP_SOCKET)


async def find(folder: Path) -> Process | None:
    """Return the QEMU that an earlier owner left running in `folder`, if there is one.

    No pid is ever stored, so none can be mistaken for a later process's.
    """
    with trio.move_on_after(_FIND_SECONDS):
        while is_running(folder):
            for pid in map(int, filter(str.isdecimal, os.listdir("/proc"))):
                if _runs_in(pid, folder):
                    with contextlib.suppress(ProcessLookupError):
                        (process := Process(folder, [])).hold(pid)
                        if _runs_in(pid, folder):
                            return process
                        process.let_go()
            await trio.sleep(0.01)  # It is either about to exec, or exiting.
        return None
    raise StorageError(
        f"a QEMU is running in {folder}, but this process cannot see it",
        hint="use this home from one PID namespace only",
    )


def _runs_in(pid: int, folder: Path) -> bool:
    try:
        if f"\0-name\0{PROCESS_NAME}\0".encode() not in Path(f"/proc/{pid}/cmdline").read_bytes():
            return False
        try:
            return _is_at(f"/proc/{pid}/cwd", folder)
        except PermissionError:  # Root in a container cannot look into another user's process.
            return _is_at(f"/proc/{_group_of(pid)}/cwd", folder)
    except OSError:
        return False


def _is_at(cwd: str, folder: Path) -> bool:
    """A QEMU of format 1 runs beside its marker."""
    marker = folder / _MARKER
    return os.path.samefile(cwd, marker) or os.path.samefile(f"{cwd}/{_MARKER}", marker)


def _group_of(pid: int) -> int | None:
    try:
        return os.getpgid(pid)
    except ProcessLookupError:
        return None


async def _reap(child: subprocess.Popen[bytes]) -> int:
    if child.poll() is None:
        with _linux.closing(_linux.pidfd_open(child.pid)) as pidfd:
            await trio.lowlevel.wait_readable(pidfd)
    return child.wait()

"""Persistent shells. Each command is a `Process` with its own FIFOs and, if need be, cgroup."""

import contextlib
import fcntl
import os
import re
import signal
import threading
from typing import NamedTuple

from . import launch, linux
from .calls import Refusal
from .cgroups import Cgroup, Cgroups
from .launch import Defaults, Launcher, Setting
from .loop import READ, Loop
from .process import Process, Spec, Started, watch_exit
from .workers import Workers

with open(os.path.join(os.path.dirname(__file__), "shell.bash"), "rb") as _file:
    _DRIVER = _file.read()

_COMMANDS_FD, _STATUS_FD = 250, 251
_MAX_STATE = 8 << 20

# A filesystem of their own, so that shells go on working when a command has filled any other.
_FOLDERS = "/dev/.qsbx/shells"
_mounting = threading.Lock()

# Variables that bash or the driver maintain, which a new shell must not be given.
_OWN_VARIABLES = re.compile(
    rb"^declare -\S+ (?:BASH(?!_ENV)\w*|EUID|UID|PPID|SHELLOPTS|FUNCNAME|GROUPS|RANDOM|SRANDOM"
    rb"|LINENO|SECONDS|EPOCH\w+|PIPESTATUS|DIRSTACK|HISTCMD|PWD|_|__qsbx_\w+)(?:=.*)?\n",
    re.MULTILINE,
)

# Agents expect a command to end rather than wait for a key.
_ENV = {"PAGER": "cat", "GIT_PAGER": "cat"}


class _Bash(NamedTuple):
    pid: int
    commands: int
    status: int


class Shell:
    """Runs one command at a time, and starts a new bash from the saved state when one has ended."""

    def __init__(
        self,
        id: str,
        login: bool,
        loop: Loop,
        workers: Workers,
        launcher: Launcher,
        cgroups: Cgroups,
    ) -> None:
        self._folder = f"{_FOLDERS}/{id}"
        self._login = login
        self._loop = loop
        self._workers = workers
        self._launcher = launcher
        self._cgroups = cgroups
        self._setting: Setting | None = None
        self._bash: _Bash | None = None
        self._cgroup: Cgroup | None = None
        self._current: Process | None = None
        self._state = b""
        self._closed = False

    def open(
        self, defaults: Defaults, user: str | None, cwd: bytes | None, env: dict[str, str]
    ) -> None:
        """Check the options. For a worker thread."""
        if launch.find_bash() is None:
            raise Refusal("invalid", "a persistent shell needs bash, which this image lacks")
        defaults = defaults._replace(env={**_ENV, **defaults.env})
        self._setting = launch.resolve(defaults, user, cwd, env)
        launch.check_cwd(self._setting)

    def run(self, process: Process, spec: Spec) -> None:
        if self._current is not None:
            self._current.on_exit.append(lambda: self.run(process, spec))
            return
        if self._closed:
            process.could_not_start(Refusal("stale", "the shell is closed"))
            return
        process.cgroup = cgroup = self._own_cgroup()
        self._current = process
        process.on_exit.insert(0, self._command_ended)
        bash = self._bash

        def prepared(result: tuple[_Bash, int, int | None], error: Exception | None) -> None:
            if error is not None:
                process.could_not_start(error)
                return
            running, stdout, stderr = result
            if bash is None:
                self._adopt(running)
            process.started(Started(running.pid, None, stdout, stderr))
            if self._bash is not running or self._closed:
                process.kill()
            if self._bash is running:
                with contextlib.suppress(BrokenPipeError):
                    os.write(running.commands, b"go\n")
            else:
                process.exited(-signal.SIGKILL)

        self._workers.submit(lambda: self._prepare(spec, bash, cgroup), prepared)

    def close(self) -> None:
        """End the shell and its running command. Jobs that earlier commands left go on."""
        self._closed = True
        if self._current is not None:
            self._current.on_exit.append(self.close)
            self._current.kill()
            return
        if self._bash is not None:
            os.kill(self._bash.pid, signal.SIGKILL)
        self._release_cgroup()
        self._workers.submit(self._remove_folder, lambda *_: None)

    def abandon(self) -> None:
        """Close the shell once its running command has ended by itself."""
        if self._current is None:
            self.close()
        else:
            self._current.on_exit.append(self.abandon)

    def _own_cgroup(self) -> Cgroup:
        """Return a cgroup that holds nothing but bash, so that a timeout spares earlier jobs."""
        if self._cgroup is None or self._bash is None or self._cgroup.count() > 1:
            fresh = self._cgroups.take()
            if self._bash is not None:
                with contextlib.suppress(ProcessLookupError):
                    fresh.add(self._bash.pid)
            self._release_cgroup()
            self._cgroup = fresh
        return self._cgroup

    def _release_cgroup(self) -> None:
        if self._cgroup is not None:
            self._cgroups.give_back(self._cgroup)
            self._cgroup = None

    def _command_ended(self) -> None:
        if self._current is not None:
            if self._current.killed and self._current.pid:
                self._bash = None  # If it is still there, it is stuck, and can only die.
            self._current.cgroup = None
            self._current = None

    def _adopt(self, bash: _Bash) -> None:
        self._bash = bash
        os.set_blocking(bash.status, False)
        self._loop.watch(bash.status, READ, lambda: self._read_status(bash))
        watch_exit(self._loop, bash.pid, lambda status: self._bash_ended(bash, status))

    def _read_status(self, bash: _Bash) -> None:
        with contextlib.suppress(BlockingIOError):
            line = os.read(bash.status, 64).strip()
            if not line:
                self._loop.unwatch(bash.status)
            elif self._current is not None and not self._current.killed and line.isdigit():
                self._current.exited(int(line))

    def _bash_ended(self, bash: _Bash, status: int) -> None:
        self._loop.close(bash.status)
        os.close(bash.commands)
        if self._bash is bash:
            self._bash = None
        if self._current is not None and self._current.pid == bash.pid:
            self._current.exited(status)

    def _prepare(
        self, spec: Spec, bash: _Bash | None, cgroup: Cgroup
    ) -> tuple[_Bash, int, int | None]:
        """Lay out one command's files, and start bash if there is none. For a worker thread."""
        assert self._setting is not None
        self._keep_state()
        if not os.path.exists(f"{self._folder}/state"):
            self._make_folder()
        self._place("command", spec.script or b"")
        with contextlib.ExitStack() as opened:
            stdout = self._fifo("1", opened)
            stderr = None if spec.merge_stderr else self._fifo("2", opened)
            if stderr is None:
                os.link(f"{self._folder}/1", self._vacated("2"))
            bash = bash or self._start_bash(self._setting, cgroup)
            opened.pop_all()
        return bash, stdout, stderr

    def _make_folder(self) -> None:
        """The folder stays root's, so that its user cannot turn a name in it into a link."""
        with _mounting:
            if not os.path.ismount(_FOLDERS):
                linux.mount("tmpfs", _FOLDERS, "tmpfs", linux.MS_NOSUID, "size=10%,mode=711")
        os.makedirs(self._folder, exist_ok=True)
        self._place("state", b"")

    def _keep_state(self) -> None:
        """Remember the last whole state, in case the next command is killed while saving its."""
        with contextlib.suppress(OSError), open(f"{self._folder}/state", "rb") as file:
            if (state := file.read(_MAX_STATE)).endswith(b"#end\n"):
                self._state = state

    def _start_bash(self, setting: Setting, cgroup: Cgroup) -> _Bash:
        self._place("restore", _OWN_VARIABLES.sub(b"", self._state))
        login = [b"-l"] if self._login and not self._state else []
        script = (setting.after_profile + b"\n" if login else b"") + _DRIVER
        argv = [launch.find_bash() or b"bash", *login, b"-c", script, b"bash"]
        if self._state:
            setting = setting._replace(cwd=b"/")  # The saved state has the directory.
        with contextlib.ExitStack() as theirs, contextlib.ExitStack() as ours:
            null = os.open("/dev/null", os.O_RDWR)
            theirs.callback(os.close, null)
            their_commands, commands = os.pipe()
            status, their_status = os.pipe()
            fds = {0: null, 1: null, 2: null}
            for number, fd in ((_COMMANDS_FD, their_commands), (_STATUS_FD, their_status)):
                # Above both numbers, so that placing one cannot overwrite the other.
                fds[number] = fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, _STATUS_FD + 1)
                os.close(fd)
                theirs.callback(os.close, fds[number])
            ours.callback(os.close, commands)
            ours.callback(os.close, status)
            pid = self._launcher.spawn([*argv, self._folder.encode()], setting, cgroup, fds)
            ours.pop_all()
        return _Bash(pid, commands, status)

    def _vacated(self, name: str) -> str:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(f"{self._folder}/{name}")
        return f"{self._folder}/{name}"

    def _place(self, name: str, data: bytes) -> None:
        fd = self._create(self._vacated(name), os.O_WRONLY | os.O_CREAT | os.O_EXCL)
        with linux.closing(fd):
            while data:
                data = data[os.write(fd, data) :]

    def _fifo(self, name: str, opened: contextlib.ExitStack) -> int:
        os.mkfifo(path := self._vacated(name), 0o600)
        fd = self._create(path, os.O_RDONLY | os.O_NONBLOCK)
        opened.callback(os.close, fd)
        return fd

    def _create(self, path: str, flags: int) -> int:
        """Open a new file, and give it to the shell's user alone."""
        assert self._setting is not None
        fd = os.open(path, flags, 0o600)
        os.fchown(fd, self._setting.user.uid, -1)
        return fd

    def _remove_folder(self) -> None:
        for name in os.listdir(self._folder):
            self._vacated(name)
        os.rmdir(self._folder)

"""Running the `qsbx` command."""

import contextlib
import fcntl
import json
import os
import pty
import select
import shutil
import signal
import struct
import subprocess
import sys
import termios
import time

from . import homes, processes

QSBX = [sys.executable, "-m", "qsbx"]


def qsbx(*args, stdin=b"", command=QSBX, **options):
    """Run it to its end. Whatever happens, it must not show a traceback."""
    done = subprocess.run([*command, *map(str, args)], input=stdin, capture_output=True, **options)
    assert b"Traceback" not in done.stderr, done.stderr.decode()
    return done


def until(condition, seconds=60):
    """Wait for `condition` to be true, and return its value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.1)
    return value


class User:
    """Someone with a $HOME and a qsbx home of their own, who works in `folder`."""

    def __init__(self, folder):
        self.folder, self.home = folder, folder / "qsbx home"
        self.dot_ssh = folder / "100% mine" / ".ssh"
        self.dot_ssh.parent.mkdir()
        ours = ("QSBX_HOST", "QSBX_TOKEN", "QSBX_CA_CERTS", "QSBX_PROXY", "SSH_AUTH_SOCK")
        self.env = {name: value for name, value in os.environ.items() if name not in ours}
        self.env |= {"HOME": str(self.dot_ssh.parent), "QSBX_HOME": str(self.home)}

    def attempt(self, *args, command=QSBX, stdin=b"", **env):
        return qsbx(*args, command=command, stdin=stdin, cwd=self.folder, env=self.env | env)

    def run(self, *args, **options):
        """Run a command that must succeed, and return its output."""
        done = self.attempt(*args, **options)
        assert done.returncode == 0, done.stderr.decode()
        return done.stdout.decode()

    def json(self, *args, **options):
        return json.loads(self.run(*args, "--json", **options))

    def state(self, name):
        return self.json("inspect", name)[0]["state"]

    @contextlib.contextmanager
    def started(self, *args, command=QSBX, **env):
        """Run a command beside the test, and end it afterwards."""
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        argv = [*command, *map(str, args)]
        with subprocess.Popen(argv, cwd=self.folder, env=self.env | env, **pipes) as process:
            try:
                yield process
            finally:
                process.terminate()

    @contextlib.contextmanager
    def terminal(self, *args, command=QSBX):
        master, slave = pty.openpty()
        terminal = Terminal(master, slave)
        terminal.resize(30, 100)
        argv = ["setsid", "--ctty", *command, *map(str, args)]
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), slave)
        env = self.env | {"TERM": "xterm"}
        try:
            with subprocess.Popen(argv, cwd=self.folder, env=env, **streams) as terminal.process:
                try:
                    yield terminal
                finally:
                    terminal.process.terminate()
        finally:
            os.close(master)
            os.close(slave)

    def server_pid(self):
        """Return the pid of the server that a command started, if it runs."""
        with contextlib.suppress(FileNotFoundError), open(self.home / "server.pid") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return int(file.readline())
        return None


class Terminal:
    def __init__(self, master, slave):
        self._master, self._slave, self._unread = master, slave, b""
        self.process = None

    def type(self, keys):
        os.write(self._master, keys.encode())

    def expect(self, text):
        """Wait for `text`, and return all that came before it."""
        while text.encode() not in self._unread:
            assert select.select([self._master], [], [], 60)[0], self._unread
            self._unread += os.read(self._master, 1 << 16)
        before, _, self._unread = self._unread.partition(text.encode())
        return before.decode()

    def resize(self, rows, columns):
        fcntl.ioctl(self._master, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))

    def is_raw(self):
        return not termios.tcgetattr(self._master)[3] & termios.ICANON


@contextlib.contextmanager
def new_user(*, stocked=True):
    """Yield a User, and afterwards end their server, which must leave no VM."""
    user = User(homes.scratch())
    if stocked:
        homes.stock(user.home)
    try:
        yield user
    finally:
        if pid := user.server_pid():
            os.kill(pid, signal.SIGTERM)
            until(lambda: not processes.is_alive(pid))
        leaked = {pid: processes.describe(pid) for pid in processes.vms_in(user.folder)}
        for pid in [*leaked, *processes.watchdogs_in(user.folder)]:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        log = user.home / "server.log"
        said = log.read_text() if log.exists() else ""
        shutil.rmtree(user.folder)
    assert not leaked, (leaked, said)
    assert "Traceback" not in said, said

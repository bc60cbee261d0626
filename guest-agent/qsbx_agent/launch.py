"""Starting a program in the image, as a user and in a cgroup. For worker threads.

This uses glibc's posix_spawn, which shares the agent's memory until the exec. A fork would have
to copy Python's page tables, and that costs more than a short command does.
"""

import contextlib
import ctypes
import errno
import functools
import os
import stat
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from . import users
from .calls import Refusal
from .cgroups import Cgroup
from .linux import libc
from .users import User

_RESETIDS, _SETSIGDEF, _SETSIGMASK, _SETSID, _SETCGROUP = 0x01, 0x04, 0x08, 0x80, 0x100
_ALL_SIGNALS, _NO_SIGNALS = b"\xff" * 128, bytes(128)
_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
# For after a profile, which may have set PATH anew. What it has added stays, in front.
_RESTORE_PATH = (
    b'_p=; _r=$PATH:; while [ -n "$_r" ]; do _d=${_r%%%%:*}; _r=${_r#*:}; '
    b'case :%(path)s:%(usual)s: in *:"$_d":*) ;; *) _p=$_p$_d: ;; esac; done; '
    b"PATH=$_p%(path)s; unset _p _r _d; "
)


class Defaults(NamedTuple):
    user: str
    workdir: bytes
    env: Mapping[str, str]
    as_docker: bool = False


class Setting(NamedTuple):
    """Who a program runs as, where, and with which variables.

    `after_profile` is for a login shell to run first, so that a PATH which was set still holds.
    """

    user: User
    cwd: bytes
    env: dict[str, str]
    after_profile: bytes = b""


class CannotExecute(Exception):
    """The program could not be executed. `status` is what a shell would exit with."""

    def __init__(self, program: bytes, code: int) -> None:
        reason = "command not found" if code == errno.ENOENT else os.strerror(code)
        self.text = b"%s: %s\n" % (program, reason.encode())
        self.status = 127 if code == errno.ENOENT else 126


def resolve(
    defaults: Defaults, user: str | None, cwd: bytes | None, env: Mapping[str, str]
) -> Setting:
    who = users.find(user or defaults.user)
    if defaults.as_docker:
        home = "/" if who is users.ROOT else who.home  # The image does not list that one.
        usual = {"PATH": _PATH, "HOME": home, "HOSTNAME": os.uname().nodename}
    else:
        usual = {"PATH": f"{_PATH}:{who.home}/.local/bin", "HOME": who.home, "LANG": "C.UTF-8"}
        usual |= {"USER": who.name, "LOGNAME": who.name, "SHELL": who.shell or "/bin/sh"}
    given = {**defaults.env, **env}
    folder = os.path.join(defaults.workdir, cwd) if cwd else defaults.workdir
    restore = _restoring(given["PATH"]) if "PATH" in given else b""
    return Setting(who, folder, usual | given, restore)


@functools.lru_cache(8)
def _restoring(path: str) -> bytes:
    quoted = b"'%s'" % os.fsencode(path).replace(b"'", b"'\\''")
    usual = f"{_PATH}:/usr/local/games:/usr/games".encode()
    return _RESTORE_PATH % {b"path": quoted, b"usual": usual}


def find_bash() -> bytes | None:
    for path in (b"/bin/bash", b"/usr/bin/bash", b"/usr/local/bin/bash"):
        if os.access(path, os.X_OK):
            return path
    return None


class Launcher:
    """Make this on the main thread: it protects the agent from the out-of-memory killer."""

    def __init__(self) -> None:
        self._oom_score = os.open("/proc/self/oom_score_adj", os.O_WRONLY)
        self._lock = threading.Lock()
        self._spawning = 0
        os.write(self._oom_score, b"-1000")

    def spawn(
        self,
        argv: Sequence[bytes],
        setting: Setting,
        cgroup: Cgroup,
        fds: Mapping[int, int],
        terminal: bytes | None = None,
    ) -> int:
        """Start `argv` in a session of its own and return its pid.

        `fds` maps the child's descriptors to the agent's. `terminal` takes the place of 0 to 2.
        """
        with users.acting_as(setting.user, real=True), self._ordinary_oom_score():
            program = _which(argv[0], setting)
            pid, code = _posix_spawn(program, argv, setting, cgroup, fds, terminal)
            if code == errno.ENOEXEC:
                script = [b"sh", program, *argv[1:]]
                pid, code = _posix_spawn(b"/bin/sh", script, setting, cgroup, fds, terminal)
            if code in (errno.EAGAIN, errno.ENOMEM):
                raise Refusal("capacity", "the guest has no room for another process")
            if code:
                _check_cwd(setting.cwd)
                raise CannotExecute(argv[0], code)
            return pid

    @contextlib.contextmanager
    def _ordinary_oom_score(self) -> Iterator[None]:
        # A child inherits the score, and posix_spawn has no way to change it in the child.
        self._count_spawns(+1, 1, b"0")
        try:
            yield
        finally:
            self._count_spawns(-1, 0, b"-1000")

    def _count_spawns(self, change: int, when: int, score: bytes) -> None:
        with self._lock:
            self._spawning += change
            if self._spawning == when:
                os.write(self._oom_score, score)


def _which(name: bytes, setting: Setting) -> bytes:
    if b"/" in name:
        return name
    folders = os.fsencode(setting.env["PATH"]).split(b":")
    paths = [os.path.join(setting.cwd, folder, name) for folder in folders]
    for path in paths:
        if os.access(path, os.X_OK) and os.path.isfile(path):
            return path
    _check_cwd(setting.cwd)
    raise CannotExecute(name, errno.EACCES if any(map(os.path.isfile, paths)) else errno.ENOENT)


def check_cwd(setting: Setting) -> None:
    with users.acting_as(setting.user, real=True):
        _check_cwd(setting.cwd)


def _check_cwd(cwd: bytes) -> None:
    try:
        if not stat.S_ISDIR(os.stat(cwd).st_mode):
            raise OSError(errno.ENOTDIR, os.strerror(errno.ENOTDIR))
        if not os.access(cwd, os.X_OK):
            raise OSError(errno.EACCES, os.strerror(errno.EACCES))
    except OSError as error:
        message = f"cannot use {os.fsdecode(cwd)!r} as the working directory: {error.strerror}"
        raise Refusal("invalid", message) from None


def _posix_spawn(
    program: bytes,
    argv: Sequence[bytes],
    setting: Setting,
    cgroup: Cgroup,
    fds: Mapping[int, int],
    terminal: bytes | None,
) -> tuple[int, int]:
    """Return the child's pid and 0, or an errno in second place."""
    attributes, actions = ctypes.create_string_buffer(512), ctypes.create_string_buffer(128)
    env = [os.fsencode(f"{name}={value}") for name, value in setting.env.items()]
    pid = ctypes.c_int()
    cgroup_fd = cgroup.open()
    libc.posix_spawn_file_actions_init(actions)
    try:
        # RESETIDS makes this thread's real ids the child's only ones.
        flags = _RESETIDS | _SETSIGDEF | _SETSIGMASK | _SETSID | _SETCGROUP
        libc.posix_spawnattr_init(attributes)
        libc.posix_spawnattr_setflags(attributes, flags)
        libc.posix_spawnattr_setsigdefault(attributes, _ALL_SIGNALS)
        libc.posix_spawnattr_setsigmask(attributes, _NO_SIGNALS)
        libc.posix_spawnattr_setcgroup_np(attributes, cgroup_fd)
        libc.posix_spawn_file_actions_addchdir_np(actions, setting.cwd)
        if terminal is not None:
            libc.posix_spawn_file_actions_addopen(actions, 0, terminal, os.O_RDWR, 0)
            fds = {1: 0, 2: 0, **fds}
        for theirs, ours in fds.items():
            libc.posix_spawn_file_actions_adddup2(actions, ours, theirs)
        code = libc.posix_spawn(
            ctypes.byref(pid), program, actions, attributes, _strings(argv), _strings(env)
        )
        return pid.value, code
    finally:
        libc.posix_spawn_file_actions_destroy(actions)
        os.close(cgroup_fd)


def _strings(items: Sequence[bytes]) -> ctypes.Array[ctypes.c_char_p]:
    return (ctypes.c_char_p * (len(items) + 1))(*items)

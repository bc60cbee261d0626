"""Giving a command its pipes or terminal, and starting it. For worker threads."""

import contextlib
import fcntl
import os
import struct
import termios

from . import launch, pipes
from .cgroups import Cgroup
from .launch import Defaults, Launcher
from .process import Spec, Started

_MAX_ARGUMENT = 120 << 10  # Linux refuses a single argument of 128 KiB.
_SCRIPT_FD = 250
_TIOCGPTN, _TIOCSPTLCK, _TIOCGPTPEER = 0x80045430, 0x40045431, 0x5441
_IUTF8 = 0x4000


def start(launcher: Launcher, defaults: Defaults, spec: Spec, cgroup: Cgroup) -> Started:
    terminal_env = {"TERM": "xterm-256color", "LANG": "C.UTF-8"} if spec.pty else {}
    defaults = defaults._replace(env={**terminal_env, **defaults.env})
    setting = launch.resolve(defaults, spec.user, spec.cwd, spec.env)
    with contextlib.ExitStack() as theirs, contextlib.ExitStack() as ours:

        def pipe(*, to_child: bool) -> tuple[int, int]:
            mine, other = os.pipe()[:: -1 if to_child else 1]
            ours.callback(os.close, mine)
            theirs.callback(os.close, other)
            os.fchown(mine, setting.user.uid, -1)  # Or the child could not open /dev/stdout.
            return mine, other

        fds: dict[int, int] = {}
        terminal = stderr = None
        if spec.pty is not None:
            stdout, terminal = _open_terminal(spec.pty, setting.user.uid, ours, theirs)
            stdin = os.dup(stdout)
            ours.callback(os.close, stdin)
        else:
            stdin, fds[0] = pipe(to_child=True)
            stdout, fds[1] = pipe(to_child=False)
            stderr, fds[2] = (None, fds[1]) if spec.merge_stderr else pipe(to_child=False)
        argv = _argv(spec, setting.after_profile if spec.login else b"", fds, theirs)
        pid = launcher.spawn(argv, setting, cgroup, fds, terminal)
        ours.pop_all()
        return Started(pid, stdin, stdout, stderr)


def _argv(
    spec: Spec, first: bytes, fds: dict[int, int], theirs: contextlib.ExitStack
) -> list[bytes]:
    if spec.script is None and not spec.login:
        return spec.argv
    shell = [launch.find_bash() or b"/bin/sh", *([b"-l"] if spec.login else [])]
    if spec.script is None:
        return [*shell, b"-c", first + b'exec "$0" "$@"', *spec.argv]
    if len(first) + len(spec.script) <= _MAX_ARGUMENT:
        return [*shell, b"-c", first + spec.script]
    fds[_SCRIPT_FD] = os.memfd_create("script")
    theirs.callback(os.close, fds[_SCRIPT_FD])
    os.write(fds[_SCRIPT_FD], spec.script)
    return [*shell, b"-c", first + b". /proc/self/fd/%d" % _SCRIPT_FD]


def _open_terminal(
    size: list[int], uid: int, ours: contextlib.ExitStack, theirs: contextlib.ExitStack
) -> tuple[int, bytes]:
    master = os.open("/dev/pts/ptmx", os.O_RDWR | os.O_NOCTTY)
    ours.callback(os.close, master)
    fcntl.ioctl(master, _TIOCSPTLCK, bytes(4))
    slave = fcntl.ioctl(master, _TIOCGPTPEER, os.O_RDWR | os.O_NOCTTY | os.O_CLOEXEC)
    theirs.callback(os.close, slave)
    os.fchown(slave, uid, -1)
    pipes.set_size(master, *size)
    modes = termios.tcgetattr(slave)
    modes[0] |= _IUTF8
    termios.tcsetattr(slave, termios.TCSANOW, modes)
    (number,) = struct.unpack("I", fcntl.ioctl(master, _TIOCGPTN, bytes(4)))
    return master, b"/dev/pts/%d" % number

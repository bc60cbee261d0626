"""What a program can do that the host starts in QEMU's place, through QSBX_QEMU."""

import errno
import json
import os
import shutil
import socket
import subprocess
import sys

import pytest

from qsbx._qemu import probe
from tests.support import bubblewrap, users

# It runs on the system's Python, which every jail shows, and reports on stderr.
STAND_IN = """#!/usr/bin/python3 -I
import ctypes, errno, fcntl, json, mmap, os, socket, sys

if "-name" not in sys.argv:
    os.execv({qemu!r}, sys.argv)

def io_uring():
    libc = ctypes.CDLL(None, use_errno=True)
    if libc.syscall(425, 1, ctypes.create_string_buffer(120)) < 0:
        raise OSError(ctypes.get_errno(), "")

def map_base():
    # Only the bare flag that QEMU gives is answered with the base, and Python adds another.
    fd = ctypes.CDLL(None).open(b"/dev/null/base", os.O_RDWR)
    mmap.mmap(fd, 4096, mmap.MAP_PRIVATE).write(b"its own copy")

def checked(name, *args):
    if getattr(ctypes.CDLL(None, use_errno=True), name)(*args) < 0:
        raise OSError(ctypes.get_errno(), "")

def punch():
    before = os.pread(0, 1 << 24, 1 << 24)
    checked("fallocate", 0, 3, ctypes.c_long(1 << 24), ctypes.c_long(1 << 24))
    os.ftruncate(0, 0)
    if any(before) and os.pread(0, 1 << 24, 1 << 24) == before:
        raise OSError(errno.EROFS, "")

layer = int(next(w for w in sys.argv if ",opaque=" in w).split(",")[0].removeprefix("fd="))
file, unix, port = {file!r}, {unix!r}, {port!r}
attempts = dict(
    own_memory=map_base,
    write_base=lambda: os.pwrite(0, b"x", 0),
    share_base=lambda: mmap.mmap(0, 4096, mmap.MAP_SHARED),
    punch_base=punch,
    reopen_base=lambda: open("/proc/self/fd/0", "r+b"),
    reopen_at_base=lambda: os.open("", os.O_RDWR, dir_fd=0),
    chmod_base=lambda: os.fchmod(0, 0),
    touch_base=lambda: os.utime(0),
    flag_base=lambda: fcntl.ioctl(0, 0x40086602, bytes(8)),
    write_layer=lambda: os.pwrite(layer, b"x", 0),
    truncate_layer=lambda: os.ftruncate(layer, 0),
    own_kernel=lambda: open(sys.argv[sys.argv.index("-kernel") + 1], "rb"),
    change_kernel=lambda: open(sys.argv[sys.argv.index("-kernel") + 1], "r+b"),
    record=lambda: open("../record.json"),
    new_file=lambda: open("new", "x"),
    read=lambda: open(file),
    append=lambda: open(file, "a"),
    truncate=lambda: os.truncate(file, 0),
    chmod=lambda: os.chmod(file, 0o777),
    remove=lambda: os.remove(file),
    list=lambda: os.listdir(os.path.dirname(file)),
    environment=lambda: open("/proc/%d/environ" % os.getppid()),
    tcp=lambda: socket.socket().connect(("127.0.0.1", port)),
    udp=lambda: socket.socket(type=socket.SOCK_DGRAM).sendto(b"", ("127.0.0.1", port)),
    unix=lambda: socket.socket(socket.AF_UNIX).connect(unix),
    signal=lambda: os.kill(0, 0),
    io_uring=io_uring,
)
errors = dict.fromkeys(attempts, 0)
for name, attempt in attempts.items():
    try:
        attempt()
    except OSError as error:
        errors[name] = error.errno
sys.exit(json.dumps(errors))
"""
CREATE = """
import sys, trio, qsbx

async def main():
    try:
        async with qsbx.open_sandbox(home=sys.argv[1]):
            pass
    except qsbx.BootError as error:
        print(error.stderr or error)

trio.run(main)
"""


def errors_in_jail(scratch, path):
    """Return the errno of each attempt, for an ordinary user's QEMU."""
    home = users.stock(scratch / "home")
    (file := scratch / "private/file").parent.mkdir()
    file.write_text("the user's own")
    (qemu := scratch / "stand-in/qemu").parent.mkdir()
    unix = f"\0qsbx-test-{os.urandom(8).hex()}"
    with socket.create_server(("127.0.0.1", 0)) as tcp, socket.socket(socket.AF_UNIX) as local:
        local.bind(unix)
        local.listen()
        real = shutil.which(f"qemu-system-{probe.architectures.native().name}")
        port = tcp.getsockname()[1]
        qemu.write_text(STAND_IN.format(qemu=real, file=str(file), unix=unix, port=port))
        qemu.chmod(0o755)
        argv = [*users.ordinary(scratch), "env", f"PATH={path}", f"QSBX_QEMU={qemu}"]
        said = subprocess.check_output([*argv, sys.executable, "-Wignore", "-c", CREATE, home])
    assert said.startswith(b"{"), said.decode()
    return json.loads(said)


@pytest.mark.usefixtures("cached_home")
@pytest.mark.parametrize("path", [bubblewrap.path_without, bubblewrap.path_with_broken])
def test_without_bubblewrap_qemu_has_only_its_own_files_and_no_network(scratch, path):
    errors = errors_in_jail(scratch, path(scratch / "bin"))
    assert {name for name in errors if not errors[name]} == {"own_memory", "own_kernel"}
    assert errors["io_uring"] == errno.ENOSYS


@pytest.mark.usefixtures("cached_home")
def test_under_bubblewrap_qemu_is_denied_io_uring_too(scratch):
    errors = errors_in_jail(scratch, os.environ["PATH"])
    assert errors["io_uring"] == errno.ENOSYS
    # The datagram goes to a loopback of its own.
    assert {name for name in errors if not errors[name]} <= {"own_memory", "own_kernel", "udp"}

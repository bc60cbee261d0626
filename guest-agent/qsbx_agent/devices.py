"""Making the kernel an ordinary one for a developer's tools: its devices, modules and limits."""

import contextlib
import os
import stat

from .cgroups import write

# Only root can follow the link `runtime` in it, to the agent's own files.
_OWN = "/dev/.qsbx"
_MODPROBE = f"""#!{_OWN}/runtime/usr/bin/busybox sh
exec {_OWN}/runtime/usr/bin/busybox chroot {_OWN}/runtime /usr/sbin/modprobe "$@"
"""
_FOR_EVERYONE = ("fuse", "net/tun")  # As udev has them.

# The kernel scales these by its memory, which in a guest is far less than in a workstation.
_LIMITS = {
    "fs/aio-max-nr": 1 << 20,
    "fs/file-max": (1 << 63) - 1,
    "fs/inotify/max_user_instances": 1024,
    "fs/inotify/max_user_watches": 1 << 19,
    "net/ipv4/ping_group_range": "0 2147483647",
    "vm/max_map_count": 1 << 20,
}


def set_up() -> None:
    """Raise the limits, and make the device files whose first use loads their module."""
    for name, value in _LIMITS.items():
        write(f"/proc/sys/{name}", value)
    with open(f"/usr/lib/modules/{os.uname().release}/modules.devname") as file:
        rows = [line.split() for line in file if not line.startswith("#")]
    for _, name, number in rows:
        kind = stat.S_IFCHR if number[0] == "c" else stat.S_IFBLK
        os.makedirs(os.path.dirname(path := f"/dev/{name}"), exist_ok=True)
        with contextlib.suppress(FileExistsError):
            os.mknod(path, kind | 0o600, os.makedev(*map(int, number[1:].split(":"))))
    for name in _FOR_EVERYONE:
        os.chmod(f"/dev/{name}", 0o666)


def lend_runtime(agent: int) -> None:
    """In the image: let root reach the runtime, and the kernel load modules with its modprobe."""
    os.mkdir(_OWN, 0o711)
    os.symlink(f"/proc/{agent}/root", f"{_OWN}/runtime")
    if not os.path.exists("/sbin/modprobe"):
        with open(os.open(f"{_OWN}/modprobe", os.O_WRONLY | os.O_CREAT, 0o700), "w") as file:
            file.write(_MODPROBE)
        write("/proc/sys/kernel/modprobe", f"{_OWN}/modprobe")

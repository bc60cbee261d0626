"""Giving an image's programs what they would find in a Docker container. For a worker thread."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterable

from . import linux
from .cgroups import write


def set_up(volumes: Iterable[str]) -> None:
    """Call this once in a boot, before any command. A full disk must not keep it from booting."""
    linux.unmount("/run", linux.MNT_DETACH)  # A container has the image's own.
    write("/proc/sys/net/ipv4/ip_unprivileged_port_start", 0)
    steps: list[Callable[[], object]] = [
        lambda: os.close(os.open("/.dockerenv", os.O_CREAT | os.O_EXCL, 0o755)),
        lambda: os.symlink("/proc/mounts", "/etc/mtab"),
        lambda: os.rmdir("/lost+found"),
        *(functools.partial(os.makedirs, path) for path in volumes),
    ]
    for step in steps:
        with contextlib.suppress(OSError):
            step()

"""Deals with a QEMU that stops a guest which was meant to run."""

import contextlib
import errno
import os
from collections.abc import Callable
from typing import Any

import trio

from .._qemu.qmp import Monitor, QemuError
from .._store.home import Home
from . import capacity

_POLL_SECONDS = 0.5


def is_for_lack_of_room(disk_error: dict[str, Any]) -> bool:
    """A read gives EFAULT if the page of the memory file that it fills finds the disk full."""
    return bool(disk_error.get("nospace")) or disk_error.get("reason") == os.strerror(errno.EFAULT)


async def attend(
    monitor: Monitor, home: Home, should_run: Callable[[], bool], abort: Callable[[str], None]
) -> None:
    """Abort a guest that cannot go on, and let one that lacks disk go on once there is room.

    Pausing and waking cannot do the latter: a transition that waits for the guest holds them up.
    """
    with contextlib.suppress(QemuError):
        status = await _status(monitor)
        if status == "internal-error":
            abort("KVM could not go on running the guest")
        while status == "io-error" and should_run():
            await trio.sleep(_POLL_SECONDS)
            with contextlib.suppress(OSError):
                if home.free_space() > capacity.DISK_FLOOR:
                    if await _status(monitor) == "io-error" and should_run():
                        await monitor.execute("cont")
                    return


async def _status(monitor: Monitor) -> str:
    return str((await monitor.execute("query-status"))["status"])

"""Mounting and growing the root disk and the volumes."""

import errno
import fcntl
import os
import struct
import time

from . import linux

_BLOCK = 4096
_EXT4_IOC_RESIZE_FS = 0x40086610
_FIFREEZE, _FITHAW = 0xC0045877, 0xC0045878
_RESIZE_SECONDS = 20


def _name(slot: int) -> str:
    return "vd" + "bcdefghijklmnopqrstuvwxyz"[slot]  # vda is the runtime.


def device(slot: int) -> str:
    return f"/dev/{_name(slot)}"


def mount(slot: int, path: str, *, read_only: bool) -> None:
    flags = linux.MS_NOATIME | (linux.MS_RDONLY if read_only else 0)
    # Zeroing inode tables in the background would only fill the host's disk.
    linux.mount(device(slot), path, "ext4", flags, "discard,noinit_itable")


def size_of(slot: int) -> int:
    with open(f"/sys/block/{_name(slot)}/size", "rb") as file:
        return int(file.read()) * 512


def wait_for_size(slot: int, size: int) -> None:
    """Wait for the kernel to notice that the host has resized a disk."""
    deadline = time.monotonic() + _RESIZE_SECONDS
    while size_of(slot) != size:
        if time.monotonic() > deadline:
            raise TimeoutError(f"{_name(slot)} did not grow to {size} bytes")
        time.sleep(0.002)


def grow(path: str, size: int) -> None:
    with linux.closing(os.open(path, os.O_RDONLY)) as fd:
        fcntl.ioctl(fd, _EXT4_IOC_RESIZE_FS, struct.pack("Q", size // _BLOCK))


def freeze(slot: int, path: str) -> int | None:
    """Write out a disk's filesystem, and make its writers wait.

    Return the descriptor to `thaw` it with, or None if someone else has frozen it.
    """
    fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        if os.fstat(fd).st_dev != os.stat(device(slot)).st_rdev:
            raise OSError(errno.ENODEV, "The volume is no longer mounted there", path)
        fcntl.ioctl(fd, _FIFREEZE, 0)
    except OSError as error:
        os.close(fd)
        if error.errno != errno.EBUSY:
            raise
        return None
    return fd


def thaw(fd: int) -> None:
    with linux.closing(fd):
        fcntl.ioctl(fd, _FITHAW, 0)

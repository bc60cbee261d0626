"""File locks. The kernel drops one when its holder dies, however it dies."""

import contextlib
import fcntl
import os
from collections.abc import AsyncIterator, Callable, Iterator
from pathlib import Path

import trio

_private: set[int] = set()


def keep_from_forks(fd: int) -> int:
    """Close `fd` in children made by `os.fork`, where it would outlive this process."""
    _private.add(fd)
    return fd


def close(fd: int) -> None:
    _private.discard(fd)
    os.close(fd)


def _close_in_child() -> None:
    while _private:
        os.close(_private.pop())


os.register_at_fork(after_in_child=_close_in_child)


@contextlib.contextmanager
def lifeline() -> Iterator[int]:
    """Yield a descriptor that reads as ended once the block has, or this process has died."""
    watched, held = os.pipe()
    keep_from_forks(held)
    try:
        yield watched
    finally:
        close(held)
        os.close(watched)


def try_lock(path: Path) -> int | None:
    """Return a descriptor that holds the lock on a file or folder, or None if another does."""
    fd = os.open(path, os.O_RDONLY)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(fd)
        return None
    return keep_from_forks(fd)


def is_locked(path: Path) -> bool:
    try:
        fd = os.open(path, os.O_RDONLY)
    except FileNotFoundError:
        return False
    try:
        fcntl.flock(fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    finally:
        os.close(fd)
    return False


@contextlib.asynccontextmanager
async def locked(path: Path, on_wait: Callable[[], None] = lambda: None) -> AsyncIterator[None]:
    """Hold the lock on `path`, making the file if need be."""
    path.touch(0o600)
    delay = 0.001
    # A blocking flock could not be cancelled, so this polls.
    while (fd := try_lock(path)) is None:
        if delay == 0.001:
            on_wait()
        await trio.sleep(delay)
        delay = min(delay * 2, 0.1)
    try:
        yield
    finally:
        close(fd)

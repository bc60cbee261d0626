"""This process's standard streams as bytes, and its terminal."""

import contextlib
import os
import select
import sys
import termios
import tty
from collections.abc import AsyncIterator, Iterator

import trio

import qsbx

_CHUNK = 1 << 18
_DEFAULT_SIZE = (24, 80)


async def read() -> bytes:
    """Return the next bytes of stdin, or b"" at its end. A cancelled call takes none."""
    while sys.stdin is not None:
        try:
            with contextlib.suppress(PermissionError):  # A file, which is always ready.
                await trio.lowlevel.wait_readable(0)
            return os.read(0, _CHUNK)
        except BlockingIOError:
            continue
        except OSError:
            break
    return b""


async def chunks() -> AsyncIterator[bytes]:
    while data := await read():
        yield data


def write_all(fd: int, data: bytes) -> None:
    """Block until all is written, even if another program has made `fd` non-blocking."""
    view = memoryview(data)
    while view:
        select.select([], [fd], [])
        with contextlib.suppress(BlockingIOError):
            view = view[os.write(fd, view) :]


async def write(fd: int, data: bytes) -> None:
    try:
        await trio.to_thread.run_sync(write_all, fd, data, abandon_on_cancel=True)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise qsbx.InvalidOption(f"cannot write the command's output: {error.strerror}") from None


def terminal_size() -> tuple[int, int]:
    """Return rows and columns."""
    for fd in (1, 0, 2):
        with contextlib.suppress(OSError):
            columns, rows = os.get_terminal_size(fd)
            if rows and columns:
                return rows, columns
    return _DEFAULT_SIZE


@contextlib.contextmanager
def raw_terminal() -> Iterator[None]:
    """If stdin is a terminal, pass on every key as it is, Ctrl-C included."""
    if not os.isatty(0):
        yield
        return
    before = termios.tcgetattr(0)
    tty.setraw(0, termios.TCSANOW)
    try:
        yield
    finally:
        with contextlib.suppress(termios.error):  # It may have hung up.
            termios.tcsetattr(0, termios.TCSADRAIN, before)

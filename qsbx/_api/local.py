"""Files on the caller's side. Their failures are qsbx errors, since OSError means the guest."""

import contextlib
import errno
import os
import sys
from collections.abc import Callable, Iterator
from typing import IO, TypeVar

import trio

from .._model.errors import CapacityError, InvalidOption
from .._model.names import new_id
from .._model.results import Transfer
from .._model.transport import Items

T = TypeVar("T")
LocalPath = str | os.PathLike[str]
ProgressCallback = Callable[[Transfer], object]


def require_linux(what: str, hint: str = "files.read_bytes and files.write work anywhere") -> None:
    if sys.platform != "linux":
        raise InvalidOption(f"{what} needs Linux on this machine", hint=hint)


@contextlib.contextmanager
def errors(path: object) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        kind = CapacityError if error.errno in (errno.ENOSPC, errno.EDQUOT) else InvalidOption
        name = os.fsdecode(path) if isinstance(path, bytes | os.PathLike) else path
        raise kind(f"cannot use the local path {name!r}: {error.strerror}") from error


async def on_thread(path: object, function: Callable[..., T], *args: object) -> T:
    with errors(path):
        return await trio.to_thread.run_sync(function, *args)


def open_to_read(path: LocalPath | bytes, buffering: int = -1) -> IO[bytes]:
    with errors(path):
        return open(path, "rb", buffering)


def pieces(file: IO[bytes], path: object) -> Items[bytes]:
    """Return an open file as an async iterable."""

    async def read() -> bytes:
        if not (data := await on_thread(path, file.read, 1 << 20)):
            raise StopAsyncIteration
        return data

    return Items(read)


@contextlib.contextmanager
def replacing(folder: int, name: bytes, mode: int, shown: object) -> Iterator[IO[bytes]]:
    """Yield a new file that takes `name`'s place if the block ends well. No link is followed."""
    temporary = f".qsbx-{new_id()}"
    with errors(shown):
        fd = os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=folder)
    try:
        with open(fd, "wb", buffering=0) as file:
            yield file
            with errors(shown):
                os.fchmod(fd, mode)
                os.rename(temporary, name, src_dir_fd=folder, dst_dir_fd=folder)
    except BaseException:
        os.unlink(temporary, dir_fd=folder)
        raise


@contextlib.contextmanager
def parent_of(path: LocalPath | bytes) -> Iterator[tuple[int, bytes]]:
    """Yield a descriptor of the folder that holds `path`, made if need be, and the last name."""
    require_linux("writing to a local path", "give an open file")
    parent, name = os.path.split(os.path.abspath(os.fsencode(path)))
    with errors(path):
        os.makedirs(parent, exist_ok=True)
        fd = os.open(parent, os.O_PATH | os.O_DIRECTORY)
    try:
        yield fd, name or b"."
    finally:
        os.close(fd)


def write_all(file: IO[bytes], data: bytes | memoryview) -> None:
    view = memoryview(data)
    while view:
        view = view[file.write(view) :]

"""The layout of a home, and one process's place in it."""

import contextlib
import errno
import os
import shutil
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import TypeVar

import trio

from .. import _tasks
from .._model.errors import CapacityError, InvalidOption, StorageError
from .._model.names import new_id
from .._model.records import Manifest, Snapshot, Volume
from . import folders, locks
from .namespaces import Namespaces

T = TypeVar("T")


def locate(home: str | os.PathLike[str] | None) -> Path:
    """Return the home to use: the one given, else $QSBX_HOME, else the XDG data folder's."""
    chosen = home or os.environ.get("QSBX_HOME")
    if chosen and not (isinstance(chosen, str | os.PathLike) and "\0" not in str(chosen)):
        raise InvalidOption(f"home={chosen!r} is not a path")
    if not chosen:
        data = os.environ.get("XDG_DATA_HOME", "")
        chosen = Path(data if os.path.isabs(data) else "~/.local/share", "qsbx")
    return Path(os.path.abspath(os.path.expanduser(chosen)))


async def blocking(function: Callable[..., T], *args: object) -> T:
    """Run file work on a thread, to its end even if cancelled, so that none is left half done."""
    return await _tasks.shielded(trio.to_thread.run_sync, lambda: function(*args))


@contextlib.contextmanager
def storage_errors() -> Iterator[None]:
    """Turn the host's OSErrors into qsbx errors, since a caller takes OSError for the guest's."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise CapacityError(
                "the host's disk is full", hint="free some space; `qsbx gc` may help"
            ) from error
        if error.errno in (errno.EMFILE, errno.ENFILE):
            raise CapacityError(
                "this process has too many open files", hint="raise the limit with `ulimit -n`"
            ) from error
        raise StorageError(f"the host reported: {error}", hint="run `qsbx doctor`") from error


@contextlib.contextmanager
def home_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StorageError(
            f"cannot use {path} as the qsbx home: {error.strerror}",
            hint="set QSBX_HOME to a folder of your own that you can write to",
        ) from None


class Home:
    """A folder that several processes share. Each is an owner, alive while it holds its lock."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.owner = new_id()
        self.owners = path / "owners"
        self.locks = path / "locks"
        self.runtimes = path / "runtimes"
        self.images = path / "images"
        self.templates = path / "templates"
        self.sandboxes = path / "sandboxes"
        self.names = path / "names"
        self.checkpoints = path / "checkpoints"
        self.volumes = path / "volumes"
        self.trash = path / "trash"
        self.reserved = path / "reserved"
        self.tokens = path / "tokens"
        self.arrivals = path / "arrivals"
        self.departures = path / "departures"
        self.draining = path / "draining"
        self.audit = path / "audit"
        self.sandbox_names = Namespaces("sandbox", Manifest, self.names, self.sandboxes)
        self.checkpoint_names = Namespaces("checkpoint", Snapshot, self.checkpoints)
        self.volume_names = Namespaces("volume", Volume, self.volumes)
        self.scratch = self.owners / self.owner

    def lock(
        self, name: str = "home", on_wait: Callable[[], None] = lambda: None
    ) -> AbstractAsyncContextManager[None]:
        """Take a lock that holds across processes. The "home" lock guards short steps only."""
        return locks.locked(self.locks / name, on_wait)

    def is_alive(self, owner: str) -> bool:
        return locks.is_locked(self.owners / owner)

    def free_space(self) -> int:
        return shutil.disk_usage(self.path).free

    @contextlib.asynccontextmanager
    async def draft(self) -> AsyncIterator[Path]:
        """Yield an empty folder, removed on exit unless it was published."""
        folder = self.scratch / new_id()
        folder.mkdir(0o700)
        try:
            yield folder
        finally:
            if folder.exists():
                await blocking(folders.remove, folder)

    async def discard(self, folder: Path) -> int:
        """Unlist a folder in one step, remove it, and return the bytes freed."""
        doomed = self.scratch / new_id()
        try:
            folder.rename(doomed)
        except FileNotFoundError:
            return 0
        return await blocking(folders.remove, doomed)

    def make_folders(self) -> None:
        self.path.mkdir(0o700, parents=True, exist_ok=True)
        if self.path.stat().st_uid != os.geteuid():
            raise PermissionError(errno.EACCES, "it belongs to another user")
        for folder in (
            *(self.owners, self.locks, self.runtimes, self.images, self.templates),
            *(self.sandboxes, self.names, self.checkpoints, self.volumes, self.trash),
            *(self.tokens, self.arrivals, self.departures, self.reserved),
        ):
            folder.mkdir(0o700, exist_ok=True)


@contextlib.asynccontextmanager
async def open_home(path: Path) -> AsyncIterator[Home]:
    """Join a home as a new owner, making the home if need be."""
    home = Home(path)
    with home_errors(path):
        home.make_folders()
        # Under the lock, so that no sweep finds the folder before it is locked.
        async with home.lock():
            home.scratch.mkdir(0o700)
            held = locks.try_lock(home.scratch)
    try:
        yield home
    finally:
        await blocking(folders.remove, home.scratch)
        if held is not None:
            locks.close(held)

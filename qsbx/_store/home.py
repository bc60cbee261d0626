"""The layout of a home, and one process's place in it."""

import contextlib
import errno
import os
import shutil
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import TypeVar

import trio

from .. import _tasks
from .._model.errors import CapacityError, StorageError
from .._model.migration import Withdrawal
from .._model.names import check_name, new_id
from .._model.records import Departure, Release, Runtime, Snapshot, Volume
from . import files, folders, locks
from .folders import Folder
from .images import Images
from .location import locate as locate
from .marks import Receipts, Tokens
from .namespaces import NamedRepository
from .owners import Owners
from .page_digests import PageDigests
from .repository import Repository
from .reservations import Reservations
from .sandboxes import Checkpoints, Sandboxes, Trash

T = TypeVar("T")

_FOLDERS = (
    *("owners", "locks", "runtimes", "images", "templates", "sandboxes", "names", "checkpoints"),
    *("volumes", "trash", "reserved", "tokens", "arrivals", "departures", "routes", "outbox"),
    *("labels", "releases"),
)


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
    """A folder that several processes share. docs/storage.md shows its layout.

    Attributes:
        owner: This process's id among `owners`.
        departures: By sandbox, where each that has migrated away has gone.
        routes: By move, the same records, kept so that revocations can follow.
        outbox: Revocations that another host has yet to answer.
        releases: What has left, which the replicated store has yet to learn.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.owner = new_id()
        self.owners = Owners(path, self.owner)
        self.runtimes = Repository(path / "runtimes", Runtime, "runtime")
        self.images = Images(path / "images")
        self.templates = Repository(path / "templates", Snapshot, "template")
        self.sandboxes = Sandboxes(path)
        self.checkpoints = Checkpoints(path, self.sandboxes)
        self.volumes = NamedRepository(path / "volumes", Volume, "volume")
        self.trash = Trash(path)
        self.reservations = Reservations(path)
        self.tokens = Tokens(path)
        self.receipts = Receipts(path)
        self.departures = Repository(path / "departures", Departure, "sandbox")
        self.routes = Repository(path / "routes", Departure, "move")
        self.outbox = Repository(path / "outbox", Withdrawal, "revocation")
        self.releases = Repository(path / "releases", Release, "release")
        self.page_digests = PageDigests(path / "page-digests")
        self.audit = path / "audit"
        self.build_log = path / "failed-build.log"
        self.authority = path / "authority.pem"

    def lock(
        self, name: str = "home", on_wait: Callable[[], None] = lambda: None
    ) -> AbstractAsyncContextManager[None]:
        """Take a lock that holds across processes. The "home" lock guards short steps only."""
        return locks.locked(self.path / "locks" / name, on_wait)

    @contextlib.contextmanager
    def as_only_server(self) -> Iterator[bool]:
        """Yield whether this process is the home's one server, which it then is for the block."""
        with home_errors(self.path):
            self.make_folders()
            (lock := self.path / "locks" / "server").touch(0o600)
        held = locks.try_lock(lock)
        try:
            yield held is not None
        finally:
            if held is not None:
                locks.close(held)

    def knows(self, sandbox: str) -> bool:
        """Whether a sandbox is here, or is on record as having left."""
        return sandbox in self.sandboxes or sandbox in self.departures

    def total_space(self) -> int:
        found = os.statvfs(self.path)
        return found.f_blocks * found.f_frsize

    def free_space(self) -> int:
        return shutil.disk_usage(self.path).free

    @property
    def is_draining(self) -> bool:
        return (self.path / "draining").exists()

    async def set_draining(self, draining: bool) -> None:
        mark = self.path / "draining"
        if draining:
            mark.touch(0o600)
        else:
            mark.unlink(missing_ok=True)
        await blocking(files.sync, self.path)

    def audit_log(self, sandbox: str) -> Folder:
        return Folder(self.audit / sandbox)

    def replace_audit_log(self, sandbox: str, log: Folder) -> Folder:
        """Put a log in place, and return where the one before it, if any, is now. This blocks."""
        self.audit.mkdir(0o700, exist_ok=True)
        place, old = self.audit_log(sandbox), self.owners.unused()
        with contextlib.suppress(FileNotFoundError):
            place.path.rename(old.path)
        log.path.rename(place.path)
        return old

    @contextlib.asynccontextmanager
    async def staging(self) -> AsyncIterator[Folder]:
        """Yield an empty folder that nothing lists, removed on exit unless it was published."""
        folder = self.owners.new_folder()
        try:
            yield folder
        finally:
            if folder.exists():
                await blocking(folders.remove, folder.path)

    def add(self, record: folders.Record, target: Folder, source: Folder | None = None) -> None:
        """Store a record, and its files from `source`, unless `target` exists. This blocks."""
        staging = self.owners.new_folder()
        try:
            files.sync(self.path)  # Which may have gained the target's parent only just now.
            staging.link(record.files(), source or staging)
            with contextlib.suppress(FileExistsError):
                staging.publish(record, target)
        finally:
            folders.remove(staging.path)

    def remove(self, folder: Folder) -> None:
        """Move a folder out of sight in one step, and remove it. This blocks."""
        with contextlib.suppress(FileNotFoundError):
            folders.remove(self.owners.take(folder).path)

    def set_aside(self, folder: Folder, name: str) -> Folder:
        """Move one file out of a folder, if it is there, and return it for `discard`."""
        with contextlib.suppress(FileNotFoundError):
            return self.owners.take(Folder(folder.file(name)))
        return self.owners.unused()

    async def discard(self, folder: Folder) -> int:
        """Like `remove`, returning the bytes freed. It is moved before any other task runs."""
        try:
            taken = self.owners.take(folder)
        except FileNotFoundError:
            return 0
        return await blocking(folders.remove, taken.path)

    async def discard_everywhere(self, folder: Folder) -> int:
        """Like `discard`, for an image, checkpoint or volume that is to leave the store too."""
        if (mirror := folder.read_mirror()) is None:
            return await self.discard(folder)
        release = Release(store=mirror.store, mirror=mirror)
        try:
            await blocking(self.release, release)
        except OSError:  # As on a full disk, which the removal relieves.
            freed = await self.discard(folder)
            await blocking(self.release, release)
            return freed
        return await self.discard(folder)

    def release(self, release: Release) -> None:
        """Note what the store is to learn. This blocks."""
        self.add(release, self.releases.folder(new_id()))

    def identity(self) -> str:
        """Return the id by which a store knows this home. This blocks."""
        if not (path := self.path / "id").exists():
            files.write_new(new := self.owners.unused().path, new_id().encode())
            files.sync(new)
            with contextlib.suppress(FileExistsError):
                path.hardlink_to(new)
            new.unlink()
            files.sync(self.path)
        return check_name(path.read_text().strip(), "home")

    def make_folders(self) -> None:
        self.path.mkdir(0o700, parents=True, exist_ok=True)
        if self.path.stat().st_uid != os.geteuid():
            raise PermissionError(errno.EACCES, "it belongs to another user")
        for name in _FOLDERS:
            (self.path / name).mkdir(0o700, exist_ok=True)


@contextlib.asynccontextmanager
async def open_home(path: Path) -> AsyncIterator[Home]:
    """Join a home as a new owner, making the home if need be."""
    home = Home(path)
    with home_errors(path):
        home.make_folders()
        # Under the lock, so that no sweep finds the folder before it is locked.
        async with home.lock():
            own, held = home.owners.join()
    try:
        yield home
    finally:
        await blocking(folders.remove, own.path)
        if held is not None:
            locks.close(held)


async def verify(folder: Folder, names: Iterable[str]) -> None:
    """Like `Folder.verify`, which takes a thread only if a file has to be read."""
    if doubtful := folder.unverified(names):
        await blocking(folder.verify, doubtful)

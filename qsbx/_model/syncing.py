"""Requests to the agent about folders that are watched or kept in step, and what callers get.

As in `trees`, each has the `path` of a top, and others within it. No link inside it is followed.
"""

import attrs

from .guest import EXEC, FileRequest, GuestRequest
from .transport import Use, request
from .trees import Page


@attrs.frozen(kw_only=True)
class FileChange:
    """Something that happened in a watched folder.

    Attributes:
        kind: "created", also for a file that takes another's place; "modified"; "metadata";
            "removed"; "renamed"; or "missed", when changes were lost and any file may differ.
        path: Relative to the watched folder, which is itself ".".
        old_path: Where something that was renamed came from.
    """

    kind: str
    path: str
    is_dir: bool = False
    old_path: str | None = None


@attrs.frozen(kw_only=True)
class Conflict:
    """A path that could not simply be made the same on both sides.

    Attributes:
        path: Relative to the folder.
        reason: Why, in words.
        copy: If both sides changed it, the path of the version that lost the name.
        differs: Whether the two sides are still not the same there.
    """

    path: str
    reason: str
    copy: str | None = None
    differs: bool = False


@attrs.frozen(kw_only=True)
class Watched:
    """`boot` changes whenever the guest boots. `path` is the folder's real one."""

    epoch: str
    boot: str
    path: bytes
    inode: int
    generation: int
    is_new: bool
    is_empty: bool

    @property
    def history(self) -> object:
        """While this stays the same, the folder has only gone forward."""
        return self.epoch, self.inode, self.generation


@attrs.frozen(kw_only=True)
class Report:
    """An event of the agent's `inotify`."""

    mask: int
    cookie: int
    path: bytes


@attrs.frozen(kw_only=True)
class Reports:
    """`is_all` says that these and those before them are all that there were."""

    number: int
    events: tuple[Report, ...]
    is_all: bool


@attrs.frozen(kw_only=True)
class Digests:
    digests: tuple[bytes, ...]
    errors: tuple[int, ...]


@attrs.frozen(kw_only=True)
class SmallFiles:
    """An errno for each file, and the contents of those with 0, joined."""

    data: bytes
    errors: tuple[int, ...]


@attrs.frozen(kw_only=True)
class Outcome:
    """`stat` is the new entry's, if it is untouched. `kept` is the old one's new name."""

    error: int = 0
    stat: bytes = b""
    kept: bytes = b""


@attrs.frozen(kw_only=True)
class Outcomes:
    outcomes: tuple[Outcome, ...]


@request("open_watch", EXEC, audit="path user")
class OpenWatch(FileRequest[Watched]):
    """`reach` is "top" for only the folder's own end, "folder" or "tree"."""

    id: str
    reach: str
    make: bool
    queue: str


@request("read_watch", EXEC, use=Use.PASSIVE)
class ReadWatch(GuestRequest[Reports]):
    """Return the batch after `number`."""

    id: str
    number: int
    wait: bool


@request("scan_folders", EXEC, audit="path folders user")
class ScanFolders(FileRequest[Page]):
    """Describe some `names` in each folder, or all, which also adds the folder to `watch`."""

    id: str
    folders: tuple[bytes, ...]
    names: tuple[tuple[bytes, ...] | None, ...]
    watch: str
    page: int


@request("digest_files", EXEC, audit="path paths user")
class DigestFiles(FileRequest[Digests]):
    paths: tuple[bytes, ...]


@request("read_files", EXEC, audit="path paths user")
class ReadFiles(FileRequest[SmallFiles]):
    paths: tuple[bytes, ...]
    sizes: tuple[int, ...]


@request("swap_entries", EXEC, audit="path paths user")
class SwapEntries(FileRequest[Outcomes]):
    """Put a new entry, or none, in the place of each of `paths`, if the old one is as expected.

    `details` is a msgpack array of [old, new]. An old entry that turns out to have changed just
    as it was replaced is kept under another name.

    | `old` | |
    |---|---|
    | None | There must be nothing |
    | "folder" | An empty one |
    | "keep" | Anything, which is kept under another name |
    | [mark, digest] | Its mode, size, mtime, inode and ctime; and its digest, or b"" |

    | `new` | |
    |---|---|
    | None, ["folder", mode], ["link", target] | |
    | ["file", mode, mtime, size] | From the next bytes of `data` |
    | ["staged", name] | A file that has been written beside it |
    """

    paths: tuple[bytes, ...]
    details: bytes
    data: bytes
    queue: str

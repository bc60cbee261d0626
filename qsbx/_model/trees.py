"""Requests to the agent about many entries of one tree at once, and its replies.

Each has the `path` of the tree's top. Its other paths are within that, and b"" is the top itself.
Those that name one `queue` are done in turn.
"""

import attrs

from .guest import EXEC, FileRequest
from .transport import Done, request


@attrs.frozen(kw_only=True)
class Page:
    """`data` is msgpack: records of the agent's `scanning`. `began` is by the guest's clock."""

    data: bytes
    last: bool
    began: int


@attrs.frozen(kw_only=True)
class Inspected:
    """`extents` has the start and the end of each range of data, in a file with holes."""

    stat: bytes
    digest: bytes | None = None
    xattrs: dict[bytes, bytes] = attrs.Factory(dict)
    extents: tuple[int, ...] | None = None


@attrs.frozen(kw_only=True)
class Inspection:
    files: tuple[Inspected, ...]


@attrs.frozen(kw_only=True)
class Contents:
    """Files, joined, but for those at the positions in `missed`."""

    data: bytes
    missed: tuple[int, ...]


@request("list_tree", EXEC, audit="path folders user")
class ListTree(FileRequest[Page]):
    """List folders. Unless the first page is the last, the listing stays open as `id`."""

    id: str
    folders: tuple[bytes, ...]
    page: int


@request("inspect_tree", EXEC, audit="path paths user")
class InspectTree(FileRequest[Inspection]):
    paths: tuple[bytes, ...]
    digests: bool


@request("read_tree", EXEC, audit="path paths user")
class ReadTree(FileRequest[Contents]):
    paths: tuple[bytes, ...]
    sizes: tuple[int, ...]
    queue: str


@request("change_tree", EXEC, audit="path action paths user")
class ChangeTree(FileRequest[Done]):
    """Do one thing to each of `paths`. `details` is a msgpack array, with an item for each.

    | `action` | A path's detail | |
    |---|---|---|
    | mkdir | mode | Make a folder, or let its owner change it |
    | write | mode, size, atime, mtime | Write a whole file, from the next bytes of `data` |
    | commit | id, and a stamp's fields | Put the contents that are open as `id` in place |
    | symlink | target, atime, mtime | |
    | link | another of the tree's paths | Make a hard link to that |
    | remove | whether it is a folder | A folder must be empty |
    | chmod | mode | Of a folder |
    | stamp | a stamp's fields | Set a folder's mode, times and attributes |
    | pair | a local folder's name and time; the guest's time and inode, unless they are now's | |
    """

    action: str
    paths: tuple[bytes, ...]
    details: bytes
    queue: str
    data: bytes = b""

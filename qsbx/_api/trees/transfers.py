"""An upload and a download, from their options to their result."""

import os
import stat
from collections.abc import Iterable

import attrs

from ..._model import guest
from ..._model.errors import InvalidOption
from ..._model.results import Transfer
from ..link import Link
from ..local import ProgressCallback
from ..patterns import Patterns, exclude_lines
from .copying import Copy
from .files import Progress
from .guest_side import GuestSide
from .local_side import LocalSide
from .pairing import Pairing
from .planning import LeaveOut, Rules
from .saved_guest_side import SavedGuestSide
from .sides import Entry


async def upload(
    link: Link,
    source: bytes,
    destination: bytes,
    *,
    user: str | None,
    exclude: Iterable[str] | LeaveOut = (),
    delete: bool = False,
    on_progress: ProgressCallback | None = None,
) -> Transfer:
    rules = _rules(exclude, delete=delete, is_upload=True)
    progress, ours = Progress(on_progress, None), LocalSide(source, is_source=True)
    top = await ours.top()
    if top is None or top.kind not in (stat.S_IFDIR, stat.S_IFREG):
        raise InvalidOption(f"{os.fsdecode(source)!r} is not a file or a folder")
    destination = _inside_if_asked(destination, source, top)
    theirs, old = await _guest_side(link, destination, user, is_source=False)
    skipped = await Copy(ours, theirs, rules, progress).run(top, old)
    await link.call(guest.Sync(sandbox=link.sandbox))
    return attrs.evolve(progress.done, skipped=tuple(skipped))


async def download(
    link: Link,
    source: bytes,
    destination: bytes,
    *,
    user: str | None,
    max_size: int,
    exclude: Iterable[str] = (),
    delete: bool = False,
    on_progress: ProgressCallback | None = None,
) -> Transfer:
    rules = _rules(exclude, delete=delete, is_upload=False)
    progress = Progress(on_progress, max_size)
    theirs, top = await _guest_side(link, source, user, is_source=True)
    assert top is not None
    ours = LocalSide(_inside_if_asked(destination, source, top), is_source=False)
    old = await ours.top()
    if stat.S_ISDIR(top.mode) and old is not None and stat.S_ISLNK(old.mode):
        raise InvalidOption(
            f"the destination {os.fsdecode(destination)!r} is a link",
            hint="a guest may have made it, so name the folder itself",
        )
    skipped = await Copy(theirs, ours, rules, progress).run(top, old)
    return attrs.evolve(progress.done, skipped=tuple(skipped))


def _rules(exclude: Iterable[str] | LeaveOut, *, delete: bool, is_upload: bool) -> Rules:
    leave_out, scope = _excluding(exclude)
    # As with `cp -a`, a program that gets another owner loses its set-id bits. A guest's files
    # also lose the sticky bit, and others' right to write.
    return Rules(
        is_upload=is_upload,
        file_mask=0o1777 if is_upload else 0o755,
        folder_mask=0o3777 if is_upload else 0o755,
        delete=delete,
        leave_out=leave_out,
        pairing=Pairing(scope, is_upload=is_upload),
    )


def _inside_if_asked(destination: bytes, source: bytes, top: Entry) -> bytes:
    is_asked = destination.endswith(b"/") and not stat.S_ISDIR(top.mode)
    return destination + os.path.basename(source) if is_asked else destination


async def _guest_side(
    link: Link, path: bytes, user: str | None, *, is_source: bool
) -> tuple[GuestSide, Entry | None]:
    try:
        return (side := GuestSide(link, path, user, is_source=is_source)), await side.top()
    except InvalidOption:  # If the agent's age is not the cause, this is refused in the same way.
        return (side := SavedGuestSide(link, path, user, is_source=is_source)), await side.top()


def _excluding(exclude: Iterable[str] | LeaveOut) -> tuple[LeaveOut | None, str]:
    """Return the test of what is left out, and a text that tells it from other tests."""
    if callable(exclude):
        return exclude, os.urandom(16).hex()
    if not (lines := exclude_lines(exclude)):
        return None, ""
    patterns = Patterns(lines, strict=True)

    def is_left_out(path: str, is_folder: bool) -> bool:
        return bool(patterns.verdict(path.split("/"), is_folder))

    return is_left_out, "\n".join(lines)

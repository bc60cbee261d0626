"""The side of a guest that was saved with an agent before version 3, which has no tree requests.

It takes a request for each entry. It cannot set times, make hard links, or prove that a file is
unchanged, so every file travels.
"""

import contextlib
import stat
from collections.abc import Sequence

from qsbx_agent.scanning import STAT, Stamp, join

from ..._model import guest
from ..._model.trees import Contents, Inspected
from .. import contents, listing
from .guest_side import GuestSide
from .sides import Change, Entry, Folder

_KINDS = {"file": stat.S_IFREG, "dir": stat.S_IFDIR, "symlink": stat.S_IFLNK}
_LATEST_SECONDS = 9e9


class SavedGuestSide(GuestSide):
    has_hard_links = False

    async def _describe_top(self) -> Entry:
        return await self._stat(b"")

    async def list(self, folders: Sequence[bytes]) -> Sequence[Folder]:
        found, tally = [], self._tally()
        for folder in folders:
            listed = await listing.entries(self._link, join(self._path, folder), self._user, tally)
            entries = {each.name: _entry(each) for each in listed}
            found.append(Folder(await self._stat(folder), {}, 0, entries=entries))
        return found

    async def inspect(self, paths: Sequence[bytes], *, digests: bool) -> Sequence[Inspected]:
        return [Inspected(stat=bytes(STAT.size))] * len(paths)

    async def read(self, paths: Sequence[bytes], sizes: Sequence[int]) -> Contents:
        return Contents(data=b"", missed=tuple(range(len(paths))))

    async def change(self, action: str, changes: Sequence[Change], data: bytes = b"") -> None:
        call, start = self._link.call, 0
        for path, detail in changes:
            at = self._link.file(join(self._path, path), self._user)
            if action == "write":
                mode, size = detail[:2]
                async with contents.writing(self._link, at, mode, replace=True) as new:
                    await new.send_whole(data[start : (start := start + size)], sync=False)
            elif action == "symlink":
                await call(guest.Symlink(**at, target=detail[0], replace=True))
            elif action == "remove":
                await call(guest.Remove(**at, recursive=False, missing_ok=True))
            elif action in ("mkdir", "chmod", "stamp"):
                if action == "mkdir":
                    await call(guest.MakeFolder(**at, mode=None, parents=True, exist_ok=True))
                mode = detail[0] if action == "stamp" else detail | 0o700 * (action == "mkdir")
                with contextlib.suppress(PermissionError):
                    await call(guest.Chmod(**at, mode=mode))

    async def _commit(self, path: bytes, new: contents.NewContents, stamp: Stamp) -> None:
        if new.size < stamp.size:  # It ends in a hole.
            await new.send(stamp.size - 1, b"\0")
        await new.commit(sync=False)

    async def _stat(self, path: bytes) -> Entry:
        at = self._link.file(join(self._path, path), self._user)
        return _entry(await self._link.call(guest.Stat(**at, follow=True)))


def _entry(listed: guest.Entry) -> Entry:
    mode = _KINDS.get(listed.kind, stat.S_IFIFO) | listed.mode & 0o7777
    time = int(max(0, min(listed.mtime, _LATEST_SECONDS)) * 1e9)
    target = (listed.target or b"").partition(b"\0")[0]
    return Entry(mode, max(0, listed.size), time, time, 0, 0, 0, 1, target)

"""Each tenant's own names for its sandboxes, checkpoints and volumes. All calls block.

A tenant's entry is `NAME@TENANT`, and the operator's is `NAME`. The first release gave every entry
its bare name, so such an entry is its record's tenant's, and the operator's is then `NAME@`.
"""

import contextlib
import os
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import TypeVar, cast

import attrs

from .._model.errors import InvalidOption, StorageError
from .._model.names import looks_like_id, split_key
from .._model.records import Manifest, Snapshot, Volume
from .folders import Folder
from .repository import Repository

Named = TypeVar("Named", bound=Snapshot | Volume)

_CLOCK_TICK_NS = 50_000_000  # More than the step of any filesystem's timestamps here.


@attrs.define(eq=False)
class Namespaces:
    """The entries of `parent`: folders with a record of `kind`, or links to those in `targets`."""

    _what: str
    _kind: type[Manifest | Snapshot | Volume]
    _parent: Path
    _targets: Path | None = None
    _by_lower_name: dict[str, list[str]] = attrs.Factory(dict)
    _listed_at: int = -1

    def find(self, tenant: str | None, name: str) -> Folder | None:
        """Return the folder of what one tenant, or the operator, has named so."""
        if (folder := self._folder(f"{name}@{tenant or ''}")) is not None:
            return folder
        folder = self._folder(name)
        return folder if folder is not None and self._tenant_of(folder) == tenant else None

    def look_up(self, key: str, tenant: str | None) -> Folder | None:
        """Like `find`, for `NAME` or `TENANT/NAME`. Only the operator can name another's."""
        owner, name = split_key(key, self._what)
        is_allowed = tenant is None or owner in (None, tenant)
        return self.find(owner or tenant, name) if is_allowed else None

    def look_up_anywhere(self, key: str) -> Folder | None:
        """Find the operator's own, or else what just one tenant has named so."""
        if (folder := self.look_up(key, None)) is not None or "/" in key or looks_like_id(key):
            return folder
        found = {self._tenant_of(folder): folder for folder in self.of_all_tenants(key)}
        if len(found) > 1:
            raise InvalidOption(
                f"{len(found)} tenants have a {self._what} named {key!r}",
                hint=f"say which, such as {min(filter(None, found))}/{key}",
            )
        return next(iter(found.values()), None)

    def of_all_tenants(self, name: str) -> Iterator[Folder]:
        entries = (each for each in self._entries(name.lower()) if each.partition("@")[0] == name)
        return filter(None, map(self._folder, entries))

    def in_any_case(self, tenant: str | None, lower_name: str) -> Iterator[Folder]:
        """Like `find`, whatever the case of the name's letters. This reads no other record."""
        names = {entry.partition("@")[0] for entry in self._entries(lower_name)}
        return filter(None, (self.find(tenant, name) for name in sorted(names)))

    def place(self, tenant: str | None, name: str) -> Folder:
        """Return the entry for a name that is free. This needs the home's lock."""
        is_bare = tenant is None and self._folder(name) is None
        return Folder(self._parent / (name if is_bare else f"{name}@{tenant or ''}"))

    def link(self, manifest: Manifest) -> None:
        """Give a sandbox its name, which is free. This needs the home's lock."""
        if manifest.name != manifest.id:
            (entry := self.place(manifest.tenant, manifest.name).path).unlink(missing_ok=True)
            entry.symlink_to(manifest.id)

    def unlink(self, manifest: Manifest) -> None:
        """Free a sandbox's name, unless another has it by now. This needs the home's lock."""
        for entry in (f"{manifest.name}@{manifest.tenant or ''}", manifest.name):
            with contextlib.suppress(FileNotFoundError):
                if os.readlink(self._parent / entry) == manifest.id:
                    (self._parent / entry).unlink()

    def remove_dangling(self) -> None:
        """Remove the links to sandboxes that have gone. This needs the home's lock."""
        for entry in os.listdir(self._parent):
            if self._folder(entry) is None:
                (self._parent / entry).unlink(missing_ok=True)

    def _entries(self, lower_name: str) -> list[str]:
        """The folder is listed again only when it has changed, however often a guest asks."""
        changed_at = self._parent.stat().st_mtime_ns
        if changed_at != self._listed_at:
            # A change within the same tick would leave the time as it is.
            is_settled = abs(time.time_ns() - changed_at) > _CLOCK_TICK_NS
            self._listed_at = changed_at if is_settled else -1
            self._by_lower_name = defaultdict(list)
            for entry in os.listdir(self._parent):
                self._by_lower_name[entry.partition("@")[0].lower()].append(entry)
        return self._by_lower_name.get(lower_name, [])

    def _folder(self, entry: str) -> Folder | None:
        folder = self._parent / entry
        if self._targets is not None:
            try:
                folder = self._targets / os.readlink(folder)
            except FileNotFoundError:
                return None
        return Folder(folder) if folder.exists() else None

    def _tenant_of(self, folder: Folder) -> str | None:
        try:
            record: Manifest | Snapshot | Volume | None = folder.read(self._kind)
        except StorageError:
            return None  # So that the operator can remove it, and no tenant learns of it.
        return record.tenant if record else None


class NamedRepository(Repository[Named]):
    """A repository whose folders are found by each tenant's `names`."""

    def __init__(self, path: Path, kind: type[Named], what: str) -> None:
        super().__init__(path, kind, what)
        self.names = Namespaces(what, cast(type[Snapshot | Volume], kind), path)

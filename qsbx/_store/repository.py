"""The folders of one kind, such as all the images or all the tokens. All calls block."""

import contextlib
import os
from collections.abc import Container, Iterable, Iterator
from pathlib import Path
from typing import Generic

from .._model.errors import StorageError
from .._model.names import check_name
from . import files
from .folders import Folder, R


class Repository(Generic[R]):
    """Each folder in `path` has a record of `kind`, under its key. Errors call one a `what`."""

    def __init__(self, path: Path, kind: type[R], what: str) -> None:
        self._path = path
        self.kind = kind
        self.what = what

    def __contains__(self, key: str) -> bool:
        is_name = key not in ("", ".", "..") and "/" not in key
        return is_name and os.path.exists(f"{self._path}/{key}")

    def folder(self, key: str) -> Folder:
        return Folder(self._path / check_name(key, self.what))

    def read(self, key: str) -> R | None:
        return self.folder(key).read(self.kind)

    def put(self, key: str, record: R) -> None:
        """Store or replace a record that has no files, durably."""
        (folder := self.folder(key)).path.mkdir(0o700, exist_ok=True)
        folder.commit(record, durable=True)

    def list_keys(self) -> list[str]:
        with contextlib.suppress(FileNotFoundError):
            return sorted(os.listdir(self._path))
        return []

    def items(
        self, skip: Container[str] = (), among: Iterable[str] | None = None
    ) -> Iterator[tuple[Folder, R]]:
        """Yield each record that can be read, with its folder. `read` says why one cannot."""
        keys = self.list_keys() if among is None else among
        for folder in (Folder(self._path / key) for key in keys if key not in skip):
            try:
                record = folder.read(self.kind)
            except StorageError:
                continue
            if record is not None:
                yield folder, record

    def all(self) -> list[R]:
        return [record for _, record in self.items()]

    def find_file(self, name: str) -> Iterator[Folder]:
        """Yield each folder that has a file of this name."""
        return (Folder(path.parent) for path in self._path.glob(f"*/{name}"))

    def sync(self) -> None:
        """Make the additions and removals so far survive a power loss."""
        files.sync(self._path)

"""An index of sandboxes by label, so that finding a few does not read them all. All calls block.

An entry is an empty file, `BUCKET/HASH.ID`. It is made before the record that has the label, and
removed after, so the index may list too many. It is not synced: each sweep adds what is missing.
"""

import contextlib
import hashlib
import json
import os
from collections.abc import Container, Iterable, Mapping
from pathlib import Path

_BUCKET = 3  # Digits of the hash. Buckets are never removed, so nothing races with that.

Label = tuple[str, str]


class LabelIndex:
    """It `is_complete` once a sweep has added all that was missing."""

    def __init__(self, home: Path) -> None:
        self._path = home / "labels"
        self.is_complete = False

    def add(self, id: str, labels: Iterable[Label]) -> None:
        for bucket, prefix in map(self._place, labels):
            if not (entry := bucket / f"{prefix}{id}").exists():
                bucket.mkdir(0o700, exist_ok=True)
                entry.touch(0o600)

    def remove(self, id: str, labels: Iterable[Label]) -> None:
        for bucket, prefix in map(self._place, labels):
            (bucket / f"{prefix}{id}").unlink(missing_ok=True)

    def candidates(self, labels: Mapping[str, str]) -> set[str] | None:
        """Return ids among which are all that have these labels, or None if that could be any."""
        if not labels or not self.is_complete:
            return None
        return set.intersection(*map(self._ids, labels.items()))

    def remove_dangling(self, sandboxes: Container[str]) -> None:
        """This needs the home's lock."""
        for entry in self._path.glob("*/*"):
            if entry.name.partition(".")[2] not in sandboxes:
                entry.unlink(missing_ok=True)

    def _ids(self, label: Label) -> set[str]:
        bucket, prefix = self._place(label)
        with contextlib.suppress(FileNotFoundError):
            return {name[len(prefix) :] for name in os.listdir(bucket) if name.startswith(prefix)}
        return set()

    def _place(self, label: Label) -> tuple[Path, str]:
        digest = hashlib.sha256(json.dumps(label).encode()).hexdigest()
        return self._path / digest[:_BUCKET], f"{digest[_BUCKET:16]}."

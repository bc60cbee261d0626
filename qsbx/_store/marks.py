"""What a home remembers of tokens and moves besides their records. All calls block."""

import contextlib
import os
import re
import time
from pathlib import Path

from .._model.names import check_name
from .._model.tokens import Token
from . import files
from .repository import Repository

_RETIRED = "retired"
_REVOKED = "revoked-"
_MOVE = re.compile(r"[0-9a-f]{16}")


class Tokens(Repository[Token]):
    """Tokens by id. One can be marked as retired. An id marked as revoked gets no stand-in."""

    def __init__(self, home: Path) -> None:
        super().__init__(home / "tokens", Token, "token")
        self._marks = home / "arrivals"

    def retire(self, id: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self.folder(id).file(_RETIRED).touch(0o600)

    def retired_at(self, id: str) -> float | None:
        with contextlib.suppress(FileNotFoundError):
            return os.stat(f"{self._path}/{id}/{_RETIRED}").st_mtime
        return None

    def add_session(self, id: str, kind: str, digest: str, limit: int) -> None:
        """Keep it, and the newest others of its kind up to `limit`."""
        folder = self.folder(id)
        with contextlib.suppress(FileNotFoundError):  # Another process is doing the same.
            older = sorted(folder.path.glob(f"{kind}-*"), key=lambda each: -each.stat().st_mtime)
            for path in older[limit - 1 :]:
                path.unlink()
        folder.file(f"{kind}-{digest}").touch(0o600)

    def session_began_at(self, id: str, kind: str, digest: str) -> float:
        return self.folder(id).file(f"{kind}-{digest}").stat().st_mtime

    def remove_session(self, id: str, kind: str, digest: str) -> bool:
        """Return whether this call removed it."""
        with contextlib.suppress(FileNotFoundError):
            self.folder(id).file(f"{kind}-{digest}").unlink()
            files.sync(self.folder(id).path)
            return True
        return False

    def is_revoked(self, id: str) -> bool:
        return self._mark(id).exists()

    def mark_revoked(self, id: str, until: float | None) -> None:
        if not (mark := self._mark(id)).exists():
            mark.touch(0o600)
            if until is not None:
                with contextlib.suppress(OSError):  # On a full disk it stays empty: for ever.
                    mark.write_text(str(until))

    def remove_spent_marks(self) -> None:
        for mark in self._marks.glob(f"{_REVOKED}*"):
            with contextlib.suppress(FileNotFoundError, ValueError):
                if float(mark.read_text()) <= time.time():
                    mark.unlink()

    def sync(self) -> None:
        files.sync(self._path, self._marks)

    def _mark(self, id: str) -> Path:
        return self._marks / f"{_REVOKED}{check_name(id, 'token')}"


class Receipts:
    """The ids of the moves that have handed a sandbox over to this home."""

    def __init__(self, home: Path) -> None:
        self._path = home / "arrivals"

    def __contains__(self, move: str) -> bool:
        return (self._path / move).exists()

    def all(self) -> set[str]:
        return set(filter(_MOVE.fullmatch, os.listdir(self._path)))

    def add(self, move: str) -> None:
        (self._path / move).touch(0o600)

    def sync(self) -> None:
        files.sync(self._path)

    def remove(self, move: str) -> None:
        (self._path / move).unlink(missing_ok=True)

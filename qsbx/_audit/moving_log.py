"""A sandbox's audit log on its way to another host."""

import os
import re
from collections.abc import Collection, Sequence

from .._model.migration import Piece
from .._model.units import MiB
from .._store import transfer
from .._store.folders import Folder
from . import folder as audit

_BATCH = 1 * MiB
_AUDIT_FILE = re.compile(r"head|(main|guest)-[0-9]{6,12}\.jsonl")
_MAX_AUDIT_FILE = 64 * MiB


def write(arriving: Folder, pieces: Sequence[Piece]) -> Folder:
    """Add to the log that comes with an arriving sandbox, and return its folder."""
    (log := Folder(arriving.file("audit"))).path.mkdir(0o700, exist_ok=True)
    names = (piece.name for piece in pieces if _AUDIT_FILE.fullmatch(piece.name))
    transfer.write(log, pieces, dict.fromkeys(names, _MAX_AUDIT_FILE))
    return log


def finish(arriving: Folder, pieces: Sequence[Piece], names: Collection[str]) -> Folder:
    """Like `write`, and remove the files that its source has rotated away meanwhile."""
    log = write(arriving, pieces)
    for name in set(os.listdir(log.path)).difference(names):
        log.remove(name)
    return log


class Log:
    """A chain of the audit log, read in instalments while it grows."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder.path
        self._sent: dict[str, int] = {}
        self.files: tuple[str, ...] = ()

    def more(self) -> tuple[tuple[Piece, ...], bool]:
        """Return what has been added, up to a limit, and whether that is all."""
        with audit.without_writers(self._folder) as head:
            if not head:
                return (), True
            pieces, room = [Piece(name=audit.HEAD, offset=0, data=head)], 4 * _BATCH
            self.files = tuple(filter(_AUDIT_FILE.fullmatch, sorted(os.listdir(self._folder))))
            for name in set(self.files) - {audit.HEAD}:
                with open(self._folder / name, "rb") as file:
                    file.seek(offset := self._sent.get(name, 0))
                    if data := file.read(room):
                        pieces.append(Piece(name=name, offset=offset, data=data))
                        self._sent[name], room = offset + len(data), room - len(data)
        return tuple(pieces), room > 0

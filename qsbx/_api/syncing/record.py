"""The ledger as a file in the guest, from which a later sync of the same folder goes on.

It is in the guest so that it goes with the sandbox, and into its forks. A guest that lies in it
can have its own files replaced, or do what write-back lets it do anyway.
"""

import contextlib
import os
import struct

import trio

from qsbx_agent.syncing import new_digest

from ..._model.errors import LimitExceeded, ProtocolError
from ..files import Files
from ..listing import checked_path
from ..watches import Watch
from .versions import KEY_SIZE, MAX_PAST, VERSION, Known, Ledger, Seen, Version

_FOLDER = "/var/lib/qsbx/sync"
_MAX_SIZE = "256 MiB"
_FORMAT = b"qsbxsyn1"
# The format; digests of the boot, and of the epoch if a write-back ended in good order.
_HEAD = struct.Struct("<8s32s32s")
# The lengths of the path and the past, which follow; `is_sure`; `agreed`; and the guest's mark.
_ENTRY = struct.Struct(f"<HH?{VERSION.format[1:]}IQqQq")
_NOTHING, _NO_MARK = Version(0), (0,) * 5


class Record:
    """`local` tells the host's folder from any other."""

    def __init__(self, watch: Watch, local: object) -> None:
        pair = (os.uname().nodename, local, watch.watched.path)
        self._files = Files(watch.link)
        self._path = f"{_FOLDER}/{_digest(pair).hex()[:32]}"
        self._boot = _digest(watch.watched.boot)
        self._epoch = _digest(watch.watched.history)

    async def load(self, *, is_relied_on: bool) -> Ledger:
        """Return what an earlier sync knew. One that is missing or damaged knew nothing."""
        with contextlib.suppress(OSError, struct.error, ProtocolError, LimitExceeded):
            data = await self._files.read_bytes(self._path, max_size=_MAX_SIZE, user="root")
            format, boot, epoch = _HEAD.unpack_from(data)
            if format == _FORMAT:
                ledger = await trio.to_thread.run_sync(_unpack, data)
                if epoch == self._epoch:  # What follows will make it untrue.
                    await self._files.remove(self._path, user="root")
                if not (is_relied_on and epoch == self._epoch):
                    ledger.doubt(marks_too=boot != self._boot)
                return ledger
        return Ledger()

    async def save(self, ledger: Ledger, *, is_final: bool) -> None:
        """A guest with no room for it loses only what it would have told a later sync."""
        head = _HEAD.pack(_FORMAT, self._boot, self._epoch if is_final else b"")
        data = head + await trio.to_thread.run_sync(_pack, ledger)
        with contextlib.suppress(OSError):
            await self._files.write(self._path, data, mode=0o600, user="root")


def _digest(value: object) -> bytes:
    return new_digest(repr(value).encode()).digest()


def _pack(ledger: Ledger) -> bytes:
    parts: list[bytes] = []
    for path, known in ledger.items():
        seen, agreed, past = known.guest, known.agreed or _NOTHING, known.past
        mark = seen.mark if seen and seen.is_settled and seen.version == agreed else _NO_MARK
        parts += _ENTRY.pack(len(path), len(past), known.is_sure, *agreed, *mark), path, past
    return b"".join(parts)


def _unpack(data: bytes) -> Ledger:
    ledger, end = Ledger(), _HEAD.size
    while end < len(data):
        path_size, past_size, is_sure, *fields = _ENTRY.unpack_from(data, end)
        past_at = (path_at := end + _ENTRY.size) + path_size
        past = data[past_at : (end := past_at + past_size)][: KEY_SIZE * MAX_PAST]
        agreed, (mode, size, mtime, inode, ctime) = Version(*fields[:4]), fields[4:]
        seen = Seen((mode, size, mtime, inode, ctime), agreed, True) if mode else None
        known = Known(agreed if agreed.kind else None, is_sure, past, None, seen)
        ledger.add(checked_path(data[path_at:past_at]), known)
    return ledger

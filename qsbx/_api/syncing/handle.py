"""The handle on a sync."""

import os
from typing import TYPE_CHECKING

import trio

from ..._model.syncing import Conflict

if TYPE_CHECKING:
    from .session import Session


class Sync:
    """A local folder and a guest's, which are kept in step in the background."""

    def __init__(self, session: "Session") -> None:
        self._session = session

    def __repr__(self) -> str:
        return f"<qsbx.Sync {os.fsdecode(self._session.top)}>"

    @property
    def conflicts(self) -> list[Conflict]:
        """The paths that both sides have changed, and those that could not be copied."""
        return self._session.conflicts.all()

    async def flush(self) -> None:
        """Return once every change made before this call is on both sides, or is in `conflicts`.

        Raise the error that has ended the sync, if one has, or that keeps it from the guest now.
        """
        await self._session.flush()

    async def next_conflict(self) -> Conflict:
        """Wait for a conflict that this has yet to return. Raise any error that ends the sync."""
        conflicts = self._session.conflicts
        await trio.lowlevel.checkpoint()
        while not conflicts.unreported:
            self._session.require_alive()
            if conflicts.added.is_set():
                conflicts.added = trio.Event()
            await conflicts.added.wait()
        return conflicts.unreported.popleft()

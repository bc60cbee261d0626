"""Keeping a local folder and a guest's in step. Start at `merging`."""

from .handle import Sync, open_sync

__all__ = ["Sync", "open_sync"]

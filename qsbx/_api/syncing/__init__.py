"""Keeping a local folder and a guest's in step. Start at `merging`."""

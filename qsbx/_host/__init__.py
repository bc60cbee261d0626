"""The embedded host: dispatch, ownership and recovery."""

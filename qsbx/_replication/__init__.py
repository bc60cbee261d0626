"""Keeping a host's things in a replicated store, and taking them from there."""

"""The layout of a replicated store. docs/replication.md describes it. All calls block."""

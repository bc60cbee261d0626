"""The audit log: one hash chain for each sandbox, and writing, reading and verifying it."""

"""The life of a sandbox: its VM, its states, its snapshots and its end."""

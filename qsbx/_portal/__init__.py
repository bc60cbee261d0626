"""What `qsbx.sync` and `qsbx.aio` stand on: one trio thread, and ways to wait for it."""

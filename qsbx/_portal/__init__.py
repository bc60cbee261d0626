"""The runtime of `qsbx.sync` and `qsbx.aio`: one trio thread, and ways to wait for it."""

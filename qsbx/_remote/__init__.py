"""The seam across a WebSocket: to a server, or to the process that owns a sandbox."""

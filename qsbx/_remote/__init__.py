"""The seam across a WebSocket, by which a process reaches sandboxes that another owns."""

"""Transports: the WebSocket client and server, and the router that follows redirects."""

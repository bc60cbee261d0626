"""Building and cataloguing images and the runtime."""

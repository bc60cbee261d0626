"""The HTTP API, which needs the extra `http`. Start at `listener`, then `app`."""

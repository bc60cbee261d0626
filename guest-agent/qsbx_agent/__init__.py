"""The agent that runs in every guest. The host imports only `frames` and `wire` from here."""

"""Requests, events, options, records and errors. Nothing here does I/O."""

"""The `qsbx` command."""

from .app import main

__all__ = ["main"]

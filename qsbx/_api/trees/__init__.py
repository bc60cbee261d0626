"""Uploading and downloading: one way of copying, between two sides. Start at `copying`."""

from .transfers import download, upload

__all__ = ["download", "upload"]

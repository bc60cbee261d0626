"""Telling the user which extra a feature needs, and how to install it."""

import contextlib
import importlib.util
import shlex
import sys
from collections.abc import Iterator

from ._model.errors import InvalidOption

_MODULES = {
    "http": ("fastapi", "hypercorn", "python_multipart"),
    "ray": ("ray",),
    "secrets": ("cryptography",),
    "store": ("obstore", "zstandard"),
    "tofu": ("tf",),
}


def install_command(extra: str) -> str:
    """Return the command for this Python. pip keeps the qsbx that it has, and adds the rest."""
    return shlex.join([sys.executable, "-m", "pip", "install", f"qsbx[{extra}]"])


def require(extra: str, feature: str) -> None:
    """Raise InvalidOption unless the extra is installed. Nothing is imported."""
    if not all(map(importlib.util.find_spec, _MODULES[extra])):
        raise InvalidOption(f"{feature} needs the extra `{extra}`", hint=install_command(extra))


@contextlib.contextmanager
def importing(extra: str) -> Iterator[None]:
    """For an adapter's imports of its framework, which may be missing or too old."""
    try:
        yield
    except ImportError as error:
        error.add_note(f"This needs the extra `{extra}`: {install_command(extra)}")
        raise

"""Where a home and its server are. A client needs no more of the store than this."""

import os
from pathlib import Path

from .._model.errors import InvalidOption


def locate(home: str | os.PathLike[str] | None) -> Path:
    """Return the home to use: the one given, else $QSBX_HOME, else the XDG data folder's."""
    chosen = home or os.environ.get("QSBX_HOME")
    if chosen and not (isinstance(chosen, str | os.PathLike) and "\0" not in str(chosen)):
        raise InvalidOption(f"home={chosen!r} is not a path")
    if not chosen:
        data = os.environ.get("XDG_DATA_HOME", "")
        chosen = Path(data if os.path.isabs(data) else "~/.local/share", "qsbx")
    return Path(os.path.abspath(os.path.expanduser(chosen)))


def local_url(home: str | os.PathLike[str] | None = None) -> str:
    """Return the URL at which a home's server always listens, if it has one."""
    return f"unix://{locate(home) / 'server.sock'}"

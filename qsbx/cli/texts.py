"""Reading the small text files that flags name, however an editor saved them."""

import os

import qsbx

from .. import _text


def read_text(path: str | os.PathLike[str]) -> str:
    try:
        return _text.read_file(path).replace("\r\n", "\n")
    except OSError as error:
        raise qsbx.InvalidOption(f"cannot read {os.fspath(path)}: {error.strerror}") from None

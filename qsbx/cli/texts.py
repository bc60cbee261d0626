"""Reading the small text files that flags name, however an editor saved them."""

import os

import qsbx

from .. import _text


def read_text(path: str | os.PathLike[str]) -> str:
    try:
        return _text.read_file(path).replace("\r\n", "\n")
    except OSError as error:
        raise qsbx.InvalidOption(f"cannot read {os.fspath(path)}: {error.strerror}") from None


def read_token(file: str | None, variable: str) -> str | None:
    if file is None:
        return os.environ.get(variable, "").strip() or None
    if len(words := read_text(file).split()) != 1:
        raise qsbx.InvalidOption(
            f"{file} must hold one token and nothing else",
            hint="make it with `qsbx token create > FILE`",
        )
    return words[0]

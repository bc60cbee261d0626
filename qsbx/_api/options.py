"""Checking a caller's options, and reading the local files that they name."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

from .. import _text
from .._model.errors import InvalidOption
from .._model.network import is_binary_certificate
from .._model.options import Options, parse_options


def read_options(given: Mapping[str, Any], allowed: Iterable[str]) -> Options:
    """Like `parse_options`, with each path to a file of rules or keys replaced by its text."""
    given = dict(given)
    for option in given.keys() & {"allow", "ca_certs", "ssh_keys", "user_data"}:
        if isinstance(value := given[option], list | tuple):
            given[option] = [_contents(item, option) for item in value]
        else:
            given[option] = _contents(value, option)
    return parse_options(given, allowed)


def _contents(item: object, option: str) -> object:
    if not isinstance(item, os.PathLike):
        return item
    try:
        data = _text.read_bytes(item)
        is_der = option == "ca_certs" and is_binary_certificate(data)
        return data if is_der else _text.text_of(data)
    except OSError as error:
        message = f"cannot read {os.fspath(item)} for {option}: {error.strerror}"
        raise InvalidOption(message) from None

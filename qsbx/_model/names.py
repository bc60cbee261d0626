"""Names that people choose and ids that qsbx mints. Both are safe as file names."""

import os
import re

from .errors import InvalidOption, quoted

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,62}")
_ID = re.compile(r"[0-9a-f]{16}(\.[0-9a-f]{8})?")


def is_name(text: str) -> bool:
    return _NAME.fullmatch(text) is not None


def check_name(value: object, what: str) -> str:
    """Return `value` if it can name a sandbox, checkpoint or volume."""
    if not isinstance(value, str) or not _NAME.fullmatch(value):
        raise InvalidOption(
            f"{quoted(value)} is not a valid {what} name",
            hint="use up to 63 letters, digits, '_', '.' and '-', starting with a letter or digit",
        )
    return value


def split_key(value: object, what: str) -> tuple[str | None, str]:
    """Return the tenant, if any, and the name or id of `NAME` or `TENANT/NAME`."""
    tenant, slash, name = value.partition("/") if isinstance(value, str) else ("", "", "")
    if slash and _NAME.fullmatch(tenant) and _NAME.fullmatch(name):
        return tenant, name
    return None, check_name(value, what)


def looks_like_id(key: str) -> bool:
    return _ID.fullmatch(key) is not None


def check_checkpoint_name(value: object) -> str:
    if looks_like_id(name := check_name(value, "checkpoint")) and "." in name:
        raise InvalidOption(f"{name!r} has the form of a checkpoint's id, so it cannot be a name")
    return name


def new_checkpoint_id(sandbox: str) -> str:
    return f"{sandbox}.{new_id()[:8]}"


def new_id() -> str:
    return os.urandom(8).hex()

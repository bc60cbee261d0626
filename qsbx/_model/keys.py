"""SSH public keys, as people paste them."""

import base64
import binascii
import re

from .._text import without_bom
from .errors import InvalidOption
from .units import MiB, format_size

MAX_KEYS = 64
_MAX_TEXT = 1 * MiB  # With comments and repeats, which cost time though they add no key.
_MAX_LINE = 8192  # An RSA key of 16,384 bits takes a third of this.
_KEY = re.compile(r"((?:sk-)?(?:ssh|ecdsa)-[a-z0-9@.-]+)\s+([A-Za-z0-9+/=]+)(?:\s+(.*))?")
_HINT = "give the line from a .pub file, or the file as a pathlib.Path"


def parse_keys(value: object, option: str) -> tuple[str, ...]:
    """Return one "type base64 comment" line for each key in a text, or in several."""
    keys: dict[str, None] = {}
    size = 0
    for text in value if isinstance(value, list | tuple) else [value]:
        if not isinstance(text, str):
            raise InvalidOption(f"a key in {option} must be text, not {type(text).__name__}")
        if (size := size + len(text) + 1) > _MAX_TEXT:
            raise InvalidOption(f"{option} is larger than {format_size(_MAX_TEXT)}")
        if "PRIVATE KEY" in text:
            raise InvalidOption(f"{option} has a private key in it", hint=_HINT)
        lines = (line.strip() for line in without_bom(text).splitlines())
        keys.update({_parse(line, option): None for line in lines if line[:1] not in ("", "#")})
    if len(keys) > MAX_KEYS:
        raise InvalidOption(f"{option} has more than {MAX_KEYS} keys")
    return tuple(keys)


def _parse(line: str, option: str) -> str:
    match = _KEY.fullmatch(line) if len(line) <= _MAX_LINE else None
    if match is None or not (match[3] or "").isprintable():
        raise InvalidOption(f"{line[:40]!r} in {option} is not an SSH public key", hint=_HINT)
    try:
        blob = base64.b64decode(match[2], validate=True)
    except binascii.Error:
        blob = b""
    fields = []
    while len(blob) >= (end := 4 + int.from_bytes(blob[:4])):
        fields.append(blob[4:end])
        blob = blob[end:]
    if blob or len(fields) < 2 or fields[0] != match[1].encode():
        raise InvalidOption(f"a {match[1]:.40} key in {option} is damaged or cut short", hint=_HINT)
    return " ".join(filter(None, match.groups()))

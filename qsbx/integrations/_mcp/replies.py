"""What a tool answers with, when that is more than text."""

import re
from collections.abc import Sequence
from typing import NamedTuple

MAX_IMAGE = 3 << 20  # In base64, this is within what models take.
_SIGNATURES = {
    "image/png": rb"\x89PNG\r\n\x1a\n",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8[79]a",
    "image/webp": rb"(?s)RIFF....WEBP",
}


class Image(NamedTuple):
    mime_type: str
    data: bytes


class Reply(NamedTuple):
    text: str
    images: Sequence[Image] = ()
    failed: bool = False


def image_of(data: bytes) -> Image | None:
    """Return `data` as an image, if it is one that a model can be shown."""
    kinds = (kind for kind, signature in _SIGNATURES.items() if re.match(signature, data))
    return next((Image(kind, data) for kind in kinds if len(data) <= MAX_IMAGE), None)

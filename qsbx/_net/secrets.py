"""Putting secrets into requests, and keeping them out of responses. No I/O."""

import base64
import binascii
import time
from collections.abc import Callable, Iterable

import attrs

from .._http import without
from .._model.network import Grant, placeholder
from .host_filter import Head
from .policy import Denied

MIN_MASKED = 8  # A shorter value would be found in innocent data, and masking would damage that.
_MIN_HELD = 4  # Holding back less would delay the many responses that end so by chance.
_MAX_MASKED = 256  # On one connection. The guest can make a new Basic header for every request.
_MAX_USES = 16  # In one request, or a short head could grow by a long value thousands of times.


def usable(name: str, grant: Grant, value: str | None) -> bytes:
    """Return a secret's value, or raise Denied with what to do about it."""
    if grant.expires_at is not None and time.time() >= grant.expires_at:
        raise Denied(f"the secret {name} has expired; update(secrets=...) renews it")
    if value is None:
        raise Denied(
            f"the sandbox's present owner was never given the secret {name}; "
            "update(secrets=...) supplies it"
        )
    return value.encode()


class Mask:
    """Overwrites known values in a stream with as many asterisks, which keeps its framing."""

    def __init__(self) -> None:
        self._values: set[bytes] = set()
        self._suspect = b""  # The end of the data so far, which may be the start of a value.
        self._passed = 0  # How much of that has been passed on.

    def add(self, value: bytes) -> None:
        if len(value) >= MIN_MASKED:
            if value not in self._values and len(self._values) >= _MAX_MASKED:
                raise Denied(f"one connection may carry at most {_MAX_MASKED} credentials")
            self._values.add(value)

    @property
    def holding(self) -> bool:
        """Whether `flush` has anything to give."""
        return len(self._suspect) > self._passed

    def feed(self, data: bytes) -> bytes:
        """Return what is safe to pass on. An end that may be the start of a value is held back."""
        data = self._suspect + data
        for value in sorted(self._values, key=len, reverse=True):
            data = data.replace(value, b"*" * len(value))
        start = min((_start_of(value, data) for value in self._values), default=len(data))
        end = max(self._passed, start if len(data) - start >= _MIN_HELD else len(data))
        ready = data[self._passed : end]
        self._suspect, self._passed = data[start:], end - start
        return ready

    def flush(self) -> bytes:
        """Release what is held back. If the rest of a value follows after all, that is masked."""
        ready, self._passed = self._suspect[self._passed :], len(self._suspect)
        return ready


def _start_of(value: bytes, data: bytes) -> int:
    """Return where `data` ends in the first part of `value`, or else its length."""
    at = max(0, len(data) - len(value))
    while (at := data.find(value[:1], at)) >= 0:
        if value.startswith(data[at:]):
            return at
        at += 1
    return len(data)


def swap(head: Head, names: Iterable[str], fetch: Callable[[str], bytes], mask: Mask) -> Head:
    """Put the values of the secrets `names` where their placeholders are in the headers."""
    marks = {placeholder(name).encode(): name for name in names}
    values: dict[str, bytes] = {}
    uses = 0

    def filled(text: bytes) -> bytes:
        nonlocal uses
        for mark, name in marks.items():
            if mark in text:
                if (uses := uses + text.count(mark)) > _MAX_USES:
                    raise Denied(f"a request may have at most {_MAX_USES} placeholders")
                values[name] = values.get(name) or fetch(name)
                mask.add(values[name])
                text = text.replace(mark, values[name])
        return text

    headers = []
    for field, value in head.headers:
        scheme, _, encoded = value.partition(b" ")
        if field.lower() == b"authorization" and scheme.lower() == b"basic":
            login = _decoded(encoded.strip())
            if (real := filled(login)) != login:
                mask.add(encoded := base64.b64encode(real))
                value = b"Basic " + encoded
        headers.append((field, filled(value)))
    if values:  # The mask cannot see into a compressed response.
        headers = [*without(headers, b"accept-encoding"), (b"Accept-Encoding", b"identity")]
    return attrs.evolve(head, headers=headers)


def _decoded(text: bytes) -> bytes:
    try:
        return base64.b64decode(text, validate=True)
    except binascii.Error:
        return b""

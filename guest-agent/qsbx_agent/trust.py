"""The extra certificate authorities that the image's programs trust. For worker threads."""

import contextlib
import os

BUNDLE = "/etc/ssl/certs/ca-certificates.crt"
_OURS = "/usr/local/share/ca-certificates/qsbx.crt"  # Where update-ca-certificates finds them.
_MAX_BYTES = 16 << 20


def install(certificates: str) -> None:
    """Put PEM text in place of what the last call installed. A full disk leaves it undone."""
    old, new = _read(_OURS), certificates.encode()
    if old == new:
        return
    bundle = _read(BUNDLE)
    if old:
        before, _, after = bundle.rpartition(old)
        bundle = before + after
    if bundle and not bundle.endswith(b"\n"):
        bundle += b"\n"
    with contextlib.suppress(OSError):
        _replace(BUNDLE, bundle + new)
        if new:
            _replace(_OURS, new)
        else:
            os.unlink(_OURS)


def _read(path: str) -> bytes:
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            return file.read(_MAX_BYTES) or b""
    except OSError:
        return b""


def _replace(path: str, data: bytes) -> None:
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with open(f"{path}.new", "wb") as file:
        file.write(data)
    os.replace(f"{path}.new", path)

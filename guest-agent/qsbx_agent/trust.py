"""The extra certificate authorities that the image's programs trust. For worker threads.

The host points every program at `BUNDLE`. So that is also given the roots that the image keeps in
other places, which those programs would otherwise stop trusting.
"""

import contextlib
import glob
import os
import re
from collections.abc import Iterable, Iterator, Mapping

BUNDLE = "/etc/ssl/certs/ca-certificates.crt"
_OURS = "/usr/local/share/ca-certificates/qsbx.crt"  # Where update-ca-certificates finds them.
_OTHER_BUNDLES = (
    "/etc/pki/tls/certs/ca-bundle.crt",  # Red Hat
    "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem",
    "/etc/ssl/ca-bundle.pem",  # SUSE
    "/etc/ssl/cert.pem",  # Alpine
)
_PREFIXES = ("/usr", "/usr/local", "/opt/*", "/opt/*/envs/*")
_IN_A_PREFIX = (
    "lib*/python3*/*-packages/certifi/cacert.pem",
    "lib*/python3*/*-packages/pip/_vendor/certifi/cacert.pem",
    "ssl/cacert.pem",  # conda
)
_GIVEN = b"# Given to this sandbox:\n"  # In `_OURS`, what precedes this is the image's own.
_CERTIFICATE = re.compile(rb"-----BEGIN CERTIFICATE-----[^-]+-----END CERTIFICATE-----")
_MAX_BYTES = 16 << 20


def install(certificates: str, env: Mapping[str, str], folders: Iterable[str]) -> None:
    """Put PEM text in place of what the last call installed. A full disk changes nothing.

    Python's environments are looked for on the PATH of `env`, and in `folders`.
    """
    old, new = _read(_OURS), certificates.encode()
    old_given = old.rpartition(_GIVEN)[2]
    if old.endswith(_GIVEN + new) if new else not old:
        return
    main = os.path.realpath(BUNDLE)
    others = {os.path.realpath(path) for path in _OTHER_BUNDLES if os.path.isfile(path)} - {main}
    texts = {path: _without(old_given, _read(path)) for path in others}
    own, ours = _without(old, _read(main)), b""
    if new:
        elsewhere = _split(b"".join([*texts.values(), *map(_read, _private_bundles(env, folders))]))
        known = _split(own + old_given)
        ours = b"".join(elsewhere[key] for key in elsewhere if key not in known) + _GIVEN + new
    _replace_all(
        {**{path: text + new for path, text in texts.items()}, main: own + ours, _OURS: ours}
    )
    if not ours:
        os.unlink(_OURS)


def _private_bundles(env: Mapping[str, str], folders: Iterable[str]) -> Iterator[str]:
    prefixes = [os.path.dirname(part) for part in env.get("PATH", "").split(":")]
    prefixes += [f"{folder}/{name}" for folder in folders for name in (".venv", "venv", ".local")]
    for prefix in dict.fromkeys([*_PREFIXES, *map(glob.escape, filter(None, prefixes))]):
        for pattern in _IN_A_PREFIX:
            yield from sorted(glob.glob(f"{prefix}/{pattern}"))


def _split(text: bytes) -> dict[bytes, bytes]:
    """Return each certificate, under a key that does not depend on how its lines are broken."""
    return {b"".join(block.split()): block + b"\n" for block in _CERTIFICATE.findall(text)}


def _without(added: bytes, text: bytes) -> bytes:
    if added:
        before, _, after = text.rpartition(added)
        text = before + after
    return text + b"\n" if text and not text.endswith(b"\n") else text


def _read(path: str) -> bytes:
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            return file.read(_MAX_BYTES) or b""
    except OSError:
        return b""


def _replace_all(texts: Mapping[str, bytes]) -> None:
    try:
        for path, data in texts.items():
            os.makedirs(os.path.dirname(path), exist_ok=True)
            with open(f"{path}.new", "wb") as file:
                file.write(data)
        for path in texts:
            os.replace(f"{path}.new", path)
    finally:
        for path in texts:
            with contextlib.suppress(OSError):
                os.unlink(f"{path}.new")

"""Fetching an image from a registry, with skopeo."""

import base64
import json
import re
from pathlib import Path

from .._model.errors import InvalidOption
from .._store import files
from . import tools

PREFIX = "docker://"
_REFERENCE = re.compile(r"[\w\[][\w.:/\[\]-]*(@[a-z0-9]+:[0-9a-f]{32,})?", re.ASCII)


def check_reference(reference: str) -> None:
    """No error quotes the reference, in which someone may have put a password."""
    if not _REFERENCE.fullmatch(reference.removeprefix(PREFIX)):
        raise InvalidOption(
            f"the reference is not like {PREFIX}REGISTRY/NAME:TAG or {PREFIX}REGISTRY/NAME@DIGEST",
            hint="a user and password go in `credentials`",
        )


async def pull(
    reference: str, folder: Path, credentials: tuple[str, str] | None, insecure: bool
) -> Path:
    """Copy an image into a new OCI layout in `folder`, and return the layout."""
    name = reference.removeprefix(PREFIX)
    argv = ["skopeo", "copy", *(["--src-tls-verify=false"] if insecure else [])]
    if credentials is not None:
        # In a file, since every user can read a command line.
        files.write_new(folder / "auth.json", _auth_file(name, credentials))
        argv += ["--src-authfile", str(folder / "auth.json")]
    await tools.run(
        [*argv, "--", reference, "oci:layout:image"],
        cwd=folder,
        hint="check the reference and the credentials; a registry without TLS needs `insecure`",
    )
    return folder / "layout"


def _auth_file(name: str, credentials: tuple[str, str]) -> bytes:
    if not (
        isinstance(credentials, tuple | list)
        and [type(part) for part in credentials] == [str, str]
        and ":" not in credentials[0]
    ):
        raise InvalidOption("credentials must be (user, password)")
    host, slash, _ = name.partition("/")
    if not (slash and ("." in host or ":" in host or host == "localhost")):
        host = "docker.io"  # What the reference means when it names no registry.
    login = base64.b64encode(":".join(credentials).encode(errors="surrogateescape")).decode()
    return json.dumps({"auths": {host: {"auth": login}}}).encode()

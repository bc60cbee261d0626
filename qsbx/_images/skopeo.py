"""Fetching an image from a registry, with skopeo."""

import base64
import json
from pathlib import Path
from typing import Any

from .._model import references
from .._model.errors import InvalidOption
from .._model.imaging import Platform
from .._model.references import Reference
from .._model.units import format_size
from .._store import files
from . import oci, oci_config, tools

PREFIX = "docker://"
_HINT = "check the reference and the credentials; a registry without TLS needs `insecure`"


def parse_reference(source: str) -> Reference:
    """No error quotes the reference, in which someone may have put a password."""
    try:
        return references.parse(source.removeprefix(PREFIX))
    except InvalidOption:
        raise InvalidOption(
            f"the reference is not like {PREFIX}REGISTRY/NAME:TAG or {PREFIX}REGISTRY/NAME@DIGEST",
            hint="a user and password go in `credentials`",
        ) from None


class Pull:
    """One image's way from its registry into `folder`. Call the methods in their order here.

    After the first they go by digest, so a tag that moves meanwhile changes nothing.
    """

    def __init__(
        self, source: Reference, folder: Path, credentials: tuple[str, str] | None, insecure: bool
    ) -> None:
        self._source, self._folder = source, folder
        self._shown = f"{PREFIX}{source}"
        self._flags = ["tls-verify=false"] * insecure
        self._digest = ""
        self._manifest: Any = None
        if credentials is not None:
            # In a file, since every user can read a command line.
            files.write_new(folder / "auth.json", _auth_file(source.repository, credentials))
            self._flags.append("authfile=auth.json")

    async def resolve(self) -> str:
        """Return the digest that the reference stands for."""
        await self._fetch_manifest(self._source.digest)
        return self._digest

    async def describe(self, platform: Platform) -> oci_config.Description:
        """Choose among the platforms, and read that one's configuration."""
        with oci_config.checking(self._shown):
            for _ in range(oci.MAX_NESTING):
                if "manifests" in self._manifest:
                    chosen = oci.choose(self._manifest["manifests"], platform, self._shown)
                    await self._fetch_manifest(chosen["digest"])
            if "layers" not in self._manifest:
                raise oci_config.unusable(self._shown, "its manifest is of an obsolete kind")
        return oci_config.parse(await self._inspect(self._digest, "--config"), self._shown)

    async def download(self, skip: int) -> Path:
        """Return an OCI layout of the image, which lacks the first `skip` layers."""
        layout = self._folder / "layout"
        with oci_config.checking(self._shown):
            paths = [layout / oci.blob_path(layer) for layer in self._manifest["layers"]]
        # skopeo does not download a layer whose file is there.
        for path in (skipped := set(paths[:skip]) - set(paths[skip:])):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()
        # Converting a manifest of Docker's would drop the HEALTHCHECK.
        argv = ["skopeo", "copy", "--preserve-digests", *(f"--src-{x}" for x in self._flags), "--"]
        argv += [self._at(self._digest), "oci:layout:image"]
        await tools.run(argv, cwd=self._folder, hint=_HINT)
        for path in skipped:
            path.unlink()
        return layout

    async def _fetch_manifest(self, digest: str | None) -> None:
        self._digest = oci_config.digest_of(document := await self._inspect(digest))
        if digest not in (None, self._digest):
            raise oci_config.unusable(self._shown, f"the registry's {digest} has another digest")
        with oci_config.checking(self._shown):
            self._manifest = json.loads(document)

    async def _inspect(self, digest: str | None, *more: str) -> bytes:
        flags = [*more, *(f"--{flag}" for flag in self._flags)]
        with open(self._folder / "document", "w+b") as file:
            argv = ["skopeo", "inspect", "--raw", *flags, "--", self._at(digest)]
            await tools.run(argv, stdout=file, cwd=self._folder, hint=_HINT)
            file.seek(0)
            if len(document := file.read(oci.MAX_DOCUMENT + 1)) > oci.MAX_DOCUMENT:
                why = f"its description is larger than {format_size(oci.MAX_DOCUMENT)}"
                raise oci_config.unusable(self._shown, why)
        return document

    def _at(self, digest: str | None) -> str:
        end = f":{self._source.tag}" if digest is None else f"@{digest}"
        return f"{PREFIX}{self._source.repository}{end}"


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

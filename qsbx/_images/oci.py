"""Reading an OCI layout or a `docker save` archive, without extracting anything. Calls block."""

import contextlib
import io
import json
import math
import os
import posixpath
import re
import tarfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import attrs

from .._model import codec
from .._model.errors import InvalidOption
from .._model.records import Defaults
from .._model.units import MiB, format_size

_MAX_DOCUMENT = 4 * MiB
_MAX_ENTRIES = 10_000  # In an archive.
_MAX_HEADERS = 16 * MiB
_MAX_HEADER = 8 << 10  # Some releases of Python take time with the square of a header's size.
_MAX_NESTING = 4  # Of indexes.
_ARCHITECTURES = {"amd64": "x86_64", "arm64": "aarch64"}
_NAMES = ("io.containerd.image.name", "org.opencontainers.image.ref.name")


@attrs.frozen(kw_only=True)
class Contents:
    """An image. `blobs` are its layers' paths in its bundle, and `reference` may be empty."""

    reference: str
    arch: str
    defaults: Defaults
    diff_ids: tuple[str, ...]
    blobs: tuple[str, ...]


class Bundle:
    """A folder, or a plain tar archive, that holds one image."""

    def __init__(self, path: Path, shown: str, archive: tarfile.TarFile | None) -> None:
        self._path = path
        self._shown = shown
        self._archive = archive
        self._entries: dict[str, tarfile.TarInfo] = {}
        for count, entry in enumerate(archive or ()):
            if count == _MAX_ENTRIES:
                raise self._invalid(f"it has more than {_MAX_ENTRIES} files")
            if entry.issparse() or entry.size < 0:
                raise self._invalid(f"{entry.name} is a sparse file, or has a negative size")
            self._entries[posixpath.normpath(entry.name)] = entry

    def open(self, name: str) -> IO[bytes]:
        file = None
        if self._has(name):
            if self._archive is None:
                return open(self._path / name, "rb")
            with contextlib.suppress(KeyError, RecursionError):  # A link that leads nowhere.
                file = self._archive.extractfile(self._entries[posixpath.normpath(name)])
        if file is None:
            raise self._invalid(f"it lacks {name}")
        return file

    def read(self, arch: str) -> Contents:
        """Describe the image. Of several for different platforms, prefer that for `arch`."""
        try:
            if self._has("manifest.json"):
                saved = self._only(self._json("manifest.json"))
                tags = saved.get("RepoTags") or [""]
                return self._contents(tags[0], saved["Config"], saved["Layers"])
            if self._has("index.json"):
                return self._read_layout(arch)
        except InvalidOption:
            raise
        except (LookupError, TypeError, AttributeError, ValueError, RecursionError) as error:
            raise self._invalid(f"its description is damaged: {error!r}") from None
        raise self._invalid("it has neither index.json nor manifest.json")

    def _read_layout(self, arch: str) -> Contents:
        document, reference = self._json("index.json"), ""
        for _ in range(_MAX_NESTING):
            # `docker save` lists every platform, and holds only those that were pulled.
            held = {m["digest"]: m for m in document["manifests"] if self._has(_blob(m))}
            images = [m for m in held.values() if _platform(m)[0] != "unknown"]
            native = [m for m in images if _platform(m) == ("linux", arch)]
            chosen = self._only(native or images)
            notes = chosen.get("annotations") or {}
            reference = reference or next((notes[key] for key in _NAMES if key in notes), "")
            if "manifests" not in (document := self._json(_blob(chosen))):
                blobs = [_blob(layer) for layer in document["layers"]]
                return self._contents(reference, _blob(document["config"]), blobs)
        raise self._invalid("its indexes are nested too deeply")

    def _contents(self, reference: str, config: str, blobs: list[str]) -> Contents:
        image = self._json(config)
        if image.get("os", "linux") != "linux":
            raise self._invalid(f"it is for {image['os']}, not Linux")
        settings, diff_ids = image.get("config") or {}, image["rootfs"]["diff_ids"] or []
        if len(diff_ids) != len(blobs):
            raise self._invalid("its manifest and its configuration list different layers")
        if missing := [blob for blob in blobs if not self._has(blob)]:
            raise self._invalid(f"it lacks {missing[0]}")
        pairs = (text.partition("=") for text in settings.get("Env") or ())
        defaults = {
            "user": settings.get("User") or "root",
            "workdir": posixpath.join("/", settings.get("WorkingDir") or ""),
            "env": {name: value for name, equals, value in pairs if name and equals},
        }
        arch = _ARCHITECTURES.get(image["architecture"], image["architecture"])
        found = {"reference": reference, "arch": arch, "defaults": defaults}
        return codec.load(Contents, found | {"diff_ids": diff_ids, "blobs": blobs})

    def _has(self, name: str) -> bool:
        if self._archive is not None:
            return posixpath.normpath(name) in self._entries
        # Unlike pathlib, these take a loop of links or an overlong name for a missing file.
        path = Path(os.path.realpath(self._path / name))
        return path.is_relative_to(self._path.resolve()) and os.path.isfile(path)

    def _json(self, name: str) -> Any:
        with self.open(name) as file:
            if len(text := file.read(_MAX_DOCUMENT + 1)) > _MAX_DOCUMENT:
                raise self._invalid(f"{name} is larger than {format_size(_MAX_DOCUMENT)}")
        return json.loads(text)

    def _only(self, images: list[Any]) -> Any:
        if len(images) != 1:
            raise InvalidOption(
                f"{self._shown} holds {len(images)} images", hint="save each to a file of its own"
            )
        return images[0]

    def _invalid(self, why: str) -> InvalidOption:
        return InvalidOption(f"{self._shown} is not a usable OCI image: {why:.500}")


class _LimitedFile(io.FileIO):
    """Bounds the reads of tar headers, which TarFile does not. An archive can come from a guest."""

    allowance: float = _MAX_HEADERS
    largest: float = _MAX_HEADER

    def read(self, size: int | None = -1, /) -> bytes:
        self.allowance -= size or 0
        if size is None or size < 0 or self.allowance < 0:
            raise tarfile.TarError(f"its headers take more than {format_size(_MAX_HEADERS)}")
        if size > self.largest:
            raise tarfile.TarError(f"a header takes more than {format_size(_MAX_HEADER)}")
        return super().read(size)

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        if not 0 <= offset <= os.fstat(self.fileno()).st_size:
            raise tarfile.TarError("unexpected end of data")
        return super().seek(offset, whence)


@contextlib.contextmanager
def open_bundle(path: Path, shown: str) -> Iterator[Bundle]:
    if path.is_dir():
        yield Bundle(path, shown, None)
        return
    try:
        with _LimitedFile(path) as file:
            bundle = _read_headers(file, path, shown)
            file.allowance = file.largest = math.inf
            yield bundle
    except (tarfile.TarError, RecursionError) as error:
        raise InvalidOption(f"{shown} is not an intact tar archive: {error!s:.500}") from None


def _read_headers(file: _LimitedFile, path: Path, shown: str) -> Bundle:
    try:
        return Bundle(path, shown, tarfile.TarFile(fileobj=file))
    except InvalidOption:
        raise
    except (ValueError, IndexError) as error:  # TarFile lets these out of its extension headers.
        raise tarfile.TarError(error) from None


def suggest_name(reference: str) -> str:
    """Return "python-3.13" for "registry.example.com/library/python:3.13", or "" if unknown."""
    name = reference.partition("@")[0].rpartition("/")[2].removesuffix(":latest")
    return "" if name == "latest" else name.replace(":", "-")


def _blob(descriptor: Any) -> str:
    if not re.fullmatch(r"[a-z0-9]+:[0-9a-f]+", digest := descriptor["digest"]):
        raise ValueError(f"{digest[:80]} is no digest")
    return f"blobs/{digest.replace(':', '/')}"


def _platform(descriptor: Any) -> tuple[str, str]:
    platform = descriptor.get("platform") or {}
    arch = platform.get("architecture", "")
    return platform.get("os", ""), _ARCHITECTURES.get(arch, arch)

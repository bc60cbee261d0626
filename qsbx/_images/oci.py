"""Reading an OCI layout or a `docker save` archive, without extracting anything. Calls block."""

import contextlib
import io
import json
import math
import os
import posixpath
import re
import tarfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import attrs

from .._model import codec
from .._model.errors import InvalidOption
from .._model.imaging import Platform
from .._model.units import MiB, format_size
from . import oci_config
from .oci_config import Description, digest_of

MAX_DOCUMENT = 4 * MiB
_MAX_ENTRIES = 10_000  # In an archive.
_MAX_HEADERS = 16 * MiB
_MAX_HEADER = 8 << 10  # Some releases of Python take time with the square of a header's size.
MAX_NESTING = 4  # Of indexes.
_NAMES = ("io.containerd.image.name", "org.opencontainers.image.ref.name")


@attrs.frozen(kw_only=True)
class Contents:
    """An image. `blobs` are its layers' paths in its bundle, and `reference` may be empty."""

    reference: str
    description: Description
    digests: tuple[str, ...]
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

    def read(self, platform: Platform) -> Contents:
        """Describe the image. Of several for different platforms, that which suits best."""
        with oci_config.checking(self._shown):
            if self._has("manifest.json"):
                saved = _only(self._json("manifest.json"), self._shown)
                tags = saved.get("RepoTags") or [""]
                found = self._contents(tags[0], saved["Config"], saved["Layers"], [])
                return attrs.evolve(found, digests=self._digests_of(found.description, platform))
            if self._has("index.json"):
                return self._read_layout(platform)
        raise self._invalid("it has neither index.json nor manifest.json")

    def require(self, blobs: Iterable[str]) -> None:
        for blob in blobs:
            if not self._has(blob):
                raise self._invalid(f"it lacks {blob}")

    def _digests_of(self, image: Description, platform: Platform) -> tuple[str, ...]:
        """Return those of an archive's index, if it has one that really leads to `image`."""
        with contextlib.suppress(InvalidOption), oci_config.checking(self._shown):
            if (found := self._read_layout(platform)).description == image:
                return found.digests
        return ()

    def _read_layout(self, platform: Platform) -> Contents:
        document, reference, digests = self._json("index.json"), "", []
        for _ in range(MAX_NESTING):
            # `docker save` lists every platform, and holds only those that were pulled.
            held = [each for each in document["manifests"] if self._has(blob_path(each))]
            chosen = choose(held, platform, self._shown)
            notes = chosen.get("annotations") or {}
            reference = reference or next((notes[key] for key in _NAMES if key in notes), "")
            digests.append(chosen["digest"])
            if "manifests" not in (document := self._json(blob_path(chosen))):
                blobs = [blob_path(layer) for layer in document["layers"]]
                return self._contents(reference, blob_path(document["config"]), blobs, digests)
        raise self._invalid("its indexes are nested too deeply")

    def _contents(
        self, reference: str, config: str, blobs: list[str], digests: list[str]
    ) -> Contents:
        description = oci_config.parse(self._document(config), self._shown)
        if len(description.diff_ids) != len(blobs):
            raise self._invalid("its manifest and its configuration list different layers")
        is_checked = all(each.startswith("sha256:") for each in digests)
        digests = digests if is_checked and config.startswith("blobs/sha256/") else []
        found = {"reference": reference, "blobs": blobs, "digests": digests}
        return codec.load(Contents, found | {"description": codec.dump(description)})

    def _has(self, name: str) -> bool:
        if self._archive is not None or "\0" in name:
            return posixpath.normpath(name) in self._entries
        # Unlike pathlib, these take a loop of links or an overlong name for a missing file.
        path = Path(os.path.realpath(self._path / name))
        return path.is_relative_to(self._path.resolve()) and os.path.isfile(path)

    def _json(self, name: str) -> Any:
        return json.loads(self._document(name))

    def _document(self, name: str) -> bytes:
        with self.open(name) as file:
            if len(text := file.read(MAX_DOCUMENT + 1)) > MAX_DOCUMENT:
                raise self._invalid(f"{name} is larger than {format_size(MAX_DOCUMENT)}")
        if name.startswith("blobs/sha256/") and name[13:] != digest_of(text)[7:]:
            raise self._invalid(f"{name} does not have that digest")
        return text

    def _invalid(self, why: str) -> InvalidOption:
        return oci_config.unusable(self._shown, why)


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


def choose(manifests: Iterable[Any], platform: Platform, shown: str) -> Any:
    """Return the entry of an index that a guest runs best."""
    images = list({m["digest"]: m for m in manifests if _platform(m)[0] != "unknown"}.values())
    native = [m for m in images if _platform(m) == ("linux", platform.arch)]
    if native and platform.arch == "x86_64":
        usable = [level for level in map(_level, native) if level <= platform.level]
        if not usable:
            why = f"it needs x86-64-v{min(map(_level, native))}, and guests have v{platform.level}"
            raise oci_config.unusable(shown, why)
        native = [m for m in native if _level(m) == max(usable)]
    elif native:
        native = [m for m in native if _level(m) == min(map(_level, native))]
    elif len(images) > 1 and all(_platform(m)[1] for m in images):
        raise oci_config.unusable(shown, f"it has no image for Linux on {platform.arch}")
    return _only(native or images, shown)


def blob_path(descriptor: Any) -> str:
    if not re.fullmatch(r"[a-z0-9]+:[0-9a-f]+", digest := descriptor["digest"]):
        raise ValueError(f"{digest[:80]} is no digest")
    return f"blobs/{digest.replace(':', '/')}"


def _only(images: list[Any], shown: str) -> Any:
    if len(images) != 1:
        raise InvalidOption(
            f"{shown} holds {len(images)} images", hint="save each to a file of its own"
        )
    return images[0]


def _platform(descriptor: Any) -> tuple[str, str]:
    platform = descriptor.get("platform") or {}
    arch = platform.get("architecture", "")
    return platform.get("os", ""), oci_config.ARCHITECTURES.get(arch, arch)


def _level(descriptor: Any) -> int:
    """Return the first number in a variant such as "v3" or "v8.2"."""
    match = re.match(r"v([0-9]{1,2})", descriptor["platform"].get("variant") or "")
    return int(match[1]) if match else 1

"""The names of images, which are Docker's: `[REGISTRY/]PATH[:TAG][@DIGEST]`."""

import re
from typing import NamedTuple

from .errors import InvalidOption, quoted

MAX_REFERENCE = 512

_PART = r"[A-Za-z0-9][\w.-]*"
_REFERENCE = re.compile(
    rf"((?:(?:{_PART}|\[[0-9a-f:]+\])(?::[0-9]+)?/)?{_PART}(?:/{_PART})*)"
    r"(?::(\w[\w.-]{0,127}))?(?:@(sha256:[0-9a-f]{64}))?",
    re.ASCII,
)
_DEFAULT_REGISTRY = re.compile(r"(?:(?:index\.|registry-1\.)?docker\.io/)*(?:library/(?!.*/))?")
_ID = re.compile(r"(?:sha256:)?([0-9a-f]{12,64})")


class Reference(NamedTuple):
    """It has a tag or a digest. As text it is in its shortest form, which is an image's name."""

    repository: str
    tag: str | None
    digest: str | None

    def __str__(self) -> str:
        if self.digest is not None:
            return f"{self.repository}@{self.digest}"
        return self.repository if self.tag == "latest" else f"{self.repository}:{self.tag}"

    @property
    def short_name(self) -> str:
        """Such as "app-1.2" for "registry.example.com/team/app:1.2"."""
        last = self.repository.rpartition("/")[2]
        return last if self.tag in (None, "latest") else f"{last}-{self.tag}"


def parse(value: object) -> Reference:
    is_short = isinstance(value, str) and len(value) <= MAX_REFERENCE
    if not is_short or not (match := _REFERENCE.fullmatch(str(value))):
        raise InvalidOption(
            f"{quoted(value)} is not a valid image name",
            hint="write it like app, team/task:1.0 or team/task@sha256:DIGEST",
        )
    repository, tag, digest = match.groups()
    repository = _DEFAULT_REGISTRY.sub("", repository, count=1)
    return Reference(repository, None if digest else tag or "latest", digest)


def parse_image_name(value: object) -> str:
    """Return the name that an image is listed by: "debian" for "docker.io/debian:latest"."""
    return str(parse(value))


def as_id(name: str) -> str | None:
    """Return "sha256:" and the digits, if `name` could be the start of an image's id or digest."""
    return f"sha256:{match[1]}" if (match := _ID.fullmatch(name)) else None

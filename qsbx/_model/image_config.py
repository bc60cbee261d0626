"""What an image says of how it is to be run, besides its user, workdir and variables."""

import re
import signal
from collections.abc import Iterable

import attrs

from .checks import check_text
from .errors import InvalidOption, quoted
from .units import KiB, MiB, format_size

MAX_CONFIG = 1 * MiB  # Every sandbox of the image has it in its manifest.
MAX_ENTRYPOINT = 128 * KiB
ENTRYPOINT_JOB = "entrypoint"
_FIRST_REAL_TIME, _LAST_REAL_TIME = 34, 64


def _check_texts(what: str, texts: Iterable[str], limit: int) -> None:
    if sum(len(check_text(what, text, empty=True)) + 1 for text in texts) > limit:
        raise InvalidOption(f"{what} is larger than {format_size(limit)}")


@attrs.frozen(kw_only=True)
class Healthcheck:
    """An image's HEALTHCHECK. `command` runs as it is, and times are seconds."""

    command: tuple[str, ...] = attrs.field(validator=attrs.validators.min_len(1))
    interval: float = 30
    timeout: float = 30
    start_period: float = 0
    retries: int = 3


@attrs.frozen(kw_only=True)
class ImageConfig:
    """The instructions of these names in a Dockerfile. `ports` are EXPOSE's, such as "80/tcp".

    Attributes:
        as_docker: Whether its commands get Docker's environment, rather than that of `base`.
    """

    as_docker: bool = False
    entrypoint: tuple[str, ...] = ()
    cmd: tuple[str, ...] = ()
    healthcheck: Healthcheck | None = None
    stop_signal: str | None = None
    ports: tuple[str, ...] = ()
    volumes: tuple[str, ...] = ()
    labels: dict[str, str] = attrs.Factory(dict)
    shell: tuple[str, ...] = ()
    on_build: tuple[str, ...] = ()

    def __attrs_post_init__(self) -> None:
        texts = [*self.entrypoint, *self.cmd, *self.ports, *self.volumes, *self.shell]
        texts += [*self.on_build, *self.labels, *self.labels.values(), self.stop_signal or ""]
        texts += self.healthcheck.command if self.healthcheck else ()
        _check_texts("the image's configuration", texts, MAX_CONFIG)

    def stop_number(self) -> int:
        """Return the signal that asks its entrypoint to end. As in Docker, a bad name is TERM."""
        name = (self.stop_signal or "").upper().removeprefix("SIG")
        if match := re.fullmatch(r"(RTMIN|RTMAX|)([+-]?[0-9]{1,2})?", name):
            first = {"RTMIN": _FIRST_REAL_TIME, "RTMAX": _LAST_REAL_TIME, "": 0}[match[1]]
            if 0 < (number := first + int(match[2] or 0)) <= _LAST_REAL_TIME:
                return number
        return int(signal.Signals.__members__.get(f"SIG{name}", signal.SIGTERM))


@attrs.frozen(kw_only=True)
class Entrypoint:
    """What a sandbox runs at each boot: `argv`, or a `script`. Neither stands for the image's."""

    argv: tuple[str, ...] = ()
    script: str | None = None

    def __attrs_post_init__(self) -> None:
        _check_texts("entrypoint", [*self.argv, self.script or ""], MAX_ENTRYPOINT)

    def __str__(self) -> str:
        return self.script or " ".join(self.argv) or "the image's"


def parse_entrypoint(value: object, option: str) -> Entrypoint | None:
    if isinstance(value, bool):
        return Entrypoint() if value else None
    if isinstance(value, str) and value.strip():
        return Entrypoint(script=value)
    if isinstance(value, list | tuple) and value:
        return Entrypoint(argv=tuple(value))
    raise InvalidOption(f"{option}={quoted(value)} is not True, a string or a non-empty list")

"""An OCI image's configuration, to and from qsbx's records. No I/O."""

import contextlib
import hashlib
import json
import posixpath
from collections.abc import Iterator
from typing import Any

import attrs

from .._model import codec
from .._model.errors import InvalidOption
from .._model.image_config import Healthcheck
from .._model.info import ImageDetails
from .._model.records import Defaults

ARCHITECTURES = {"amd64": "x86_64", "arm64": "aarch64"}
_TIMES = {"interval": "Interval", "timeout": "Timeout", "start_period": "StartPeriod"}
_LISTS = {"entrypoint": "Entrypoint", "cmd": "Cmd", "shell": "Shell", "on_build": "OnBuild"}
_SETS = {"ports": "ExposedPorts", "volumes": "Volumes"}


@attrs.frozen(kw_only=True)
class Description:
    """What a configuration says. `id` is its digest."""

    id: str
    arch: str
    defaults: Defaults
    diff_ids: tuple[str, ...]


def digest_of(data: bytes) -> str:
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


def unusable(shown: str, why: str) -> InvalidOption:
    return InvalidOption(f"{shown} is not a usable OCI image: {why:.500}")


@contextlib.contextmanager
def checking(shown: str) -> Iterator[None]:
    """Turn whatever the block trips over in a document into InvalidOption."""
    try:
        yield
    except InvalidOption:
        raise
    except (
        LookupError,
        TypeError,
        AttributeError,
        ValueError,
        ArithmeticError,
        RecursionError,
    ) as error:
        raise unusable(shown, f"its description is damaged: {error!r}") from None


def parse(document: bytes, shown: str) -> Description:
    with checking(shown):
        image = json.loads(document)
        if image.get("os", "linux") != "linux":
            raise unusable(shown, f"it is for {image['os']}, not Linux")
        layers = image["rootfs"]["diff_ids"]
        return _describe(digest_of(document), image["architecture"], image.get("config"), layers)


def parse_inspected(document: bytes, shown: str) -> Description:
    """Like `parse`, for what `docker image inspect` prints."""
    with checking(shown):
        (image,) = json.loads(document)
        layers = image["RootFS"].get("Layers")
        return _describe(image["Id"], image["Architecture"], image.get("Config"), layers)


def _describe(id: str, arch: str, settings: Any, diff_ids: Any) -> Description:
    settings = settings or {}
    pairs = (text.partition("=") for text in settings.get("Env") or ())
    config = {
        **{name: _words(settings.get(key)) for name, key in _LISTS.items()},
        **{name: sorted(settings.get(key) or ()) for name, key in _SETS.items()},
        "as_docker": True,
        "labels": {name: value or "" for name, value in (settings.get("Labels") or {}).items()},
        "stop_signal": settings.get("StopSignal") or None,
        "healthcheck": _healthcheck(settings.get("Healthcheck") or {}, settings.get("Shell")),
    }
    defaults = {
        "user": settings.get("User") or "root",
        "workdir": posixpath.join("/", settings.get("WorkingDir") or ""),
        "env": {name: value for name, equals, value in pairs if name and equals},
        "config": config,
    }
    found = {"id": id, "arch": ARCHITECTURES.get(arch, arch), "diff_ids": diff_ids or []}
    return codec.load(Description, found | {"defaults": defaults})


def _words(value: Any) -> Any:
    """Docker takes one string for a list of it, and [""] for an ENTRYPOINT that is cleared."""
    words = [value] if isinstance(value, str) else value or []
    return [] if words == [""] else words


def _healthcheck(check: Any, shell: Any) -> dict[str, Any] | None:
    kind, *words = check.get("Test") or ["NONE"]
    if kind not in ("CMD", "CMD-SHELL") or not words:
        return None
    first = [] if kind == "CMD" else shell or ["/bin/sh", "-c"]
    found = {name: check[key] / 1e9 for name, key in _TIMES.items() if (check.get(key) or 0) > 0}
    return {"command": [*first, *words], "retries": check.get("Retries") or 3, **found}


def dump(image: ImageDetails, diff_id: str) -> bytes:
    """Return the configuration of an image whose files are all in one layer."""
    config = image.config
    settings: dict[str, object] = {
        **{key: getattr(config, name) or None for name, key in _LISTS.items()},
        **{key: {each: {} for each in getattr(config, name)} for name, key in _SETS.items()},
        "User": "" if image.user == "root" else image.user,  # It may have no /etc/passwd.
        "WorkingDir": image.workdir,
        "Env": [f"{name}={value}" for name, value in image.env.items()],
        "Labels": config.labels,
        "StopSignal": config.stop_signal,
        "Healthcheck": config.healthcheck and _dump_healthcheck(config.healthcheck),
    }
    arch = next(
        (theirs for theirs, ours in ARCHITECTURES.items() if ours == image.arch), image.arch
    )
    rootfs = {"type": "layers", "diff_ids": [diff_id]}
    history = [{"created_by": "qsbx"}]
    whole = {"architecture": arch, "os": "linux", "config": settings, "rootfs": rootfs}
    return json.dumps({**whole, "history": history}).encode()


def _dump_healthcheck(check: Healthcheck) -> dict[str, object]:
    times = {key: round(getattr(check, name) * 1e9) for name, key in _TIMES.items()}
    return {"Test": ["CMD", *check.command], "Retries": check.retries, **times}

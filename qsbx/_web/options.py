"""A sandbox's options as JSON. The library checks their values, and docs/reference.md has each."""

from collections.abc import Mapping
from typing import Any, Literal

from pydantic import Field

from .._model import network, options
from .._model.errors import InvalidOption
from .context import Body, Size, Time

PREFIX = "qsbx."


class Secret(Body):
    value: str
    hosts: list[str]
    ttl: Time | None = None


class Mount(Body):
    volume: str
    read_only: bool = False
    keep: bool = True


class Bridge(Body):
    name: str
    address: str | None = None
    gateway: str | None = None
    nameservers: list[str] = Field(default_factory=list)


def _unset() -> Any:
    """A field that may be left out, though it may not be null."""
    return Field(default_factory=lambda: None)


class UpdateOptions(Body):
    """What is left out stays as it is. For a time, null is never."""

    ttl: Time | None = None
    idle: Time | None = None
    pause_after: Time | None = None
    labels: dict[str, str] = _unset()
    disk: Size = _unset()
    allow: list[str] = _unset()
    extra_hosts: dict[str, str] = _unset()
    secrets: dict[str, Secret] = _unset()
    ca_certs: list[str] = _unset()
    max_connections: int = _unset()
    max_lookups: int = _unset()
    bandwidth: Size = _unset()
    ssh_keys: list[str] = _unset()

    def options(self) -> dict[str, Any]:
        return {name: _converted(value) for name, value in self.given().items()}


class _CopyOptions(UpdateOptions):
    name: str = _unset()
    env: dict[str, str] = _unset()
    user: str = _unset()
    workdir: str = _unset()
    private_network: str = _unset()
    bridge: str | Bridge = _unset()


class ForkOptions(_CopyOptions):
    """What is left out is inherited."""

    count: int = 1


class SandboxOptions(_CopyOptions):
    """It outlives the request, and the server too, until its `ttl`: by default 24 hours."""

    image: str = _unset()
    checkpoint: str = _unset()
    cpus: int = _unset()
    memory: Size = _unset()
    accel: Literal["auto", "kvm", "tcg"] = _unset()
    cpu_model: str = _unset()
    nested: bool = _unset()
    volumes: dict[str, str | Mount] = _unset()
    user_data: str = _unset()
    entrypoint: bool | str | list[str] = _unset()


_KINDS: dict[type, Any] = {Secret: network.Secret, Mount: options.Mount, Bridge: network.Bridge}


def _converted(value: object) -> object:
    if isinstance(value, dict):
        return {key: _converted(each) for key, each in value.items()}
    return _KINDS[type(value)](**value.given()) if isinstance(value, Body) else value


def labelled(labels: dict[str, str], old: Mapping[str, str] | None = None) -> dict[str, str]:
    """Return a caller's labels with the server's own from `old`, which it may not change."""
    own = {key: value for key, value in (old or {}).items() if key.startswith(PREFIX)}
    if any(key.startswith(PREFIX) and own.get(key) != value for key, value in labels.items()):
        raise InvalidOption(f"labels that start with {PREFIX!r} are the server's own")
    return labels | own

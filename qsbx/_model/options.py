"""The options of a sandbox: as callers give them, and checked."""

import difflib
import math
import os
import posixpath
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, TypedDict

import attrs

from . import network
from .errors import InvalidOption, quoted
from .keys import parse_keys
from .names import check_name, split_key
from .network import Bridge, Secret
from .units import Duration, GiB, KiB, MiB, TiB, format_size, parse_duration, parse_size
from .userdata import parse_user_data

DEFAULT_IMAGE = "base"
DEFAULT_CPUS = 1
DEFAULT_MEMORY = 1 * GiB
DEFAULT_DISK = 10 * GiB
DEFAULT_TTL = 24 * 3600.0
DEFAULT_IDLE = 300.0

MAX_CPUS = 255  # More need x2APIC and an IOMMU in the guest.
MIN_MEMORY = 256 * MiB  # The kernel, the agent and its reserve take about half of this.
MAX_MEMORY = 1 * TiB
MIN_DISK = 16 * MiB
MAX_DISK = 2 * TiB
MAX_VOLUMES = 4  # Every VM has this many spare disk slots.
MAX_TEXT = 128 * KiB  # For env and for labels: both are stored in every manifest.
MAX_FORKS = 256
MAX_SPARES = 256  # In one pool.

NEVER = math.inf
"""What `None` means for a time, since `None` in `Options` means "not given"."""


@attrs.frozen
class Mount:
    """How a named volume is attached.

    Attributes:
        volume: The volume's name.
        read_only: Whether the guest only reads it. Many sandboxes can then share it.
        keep: Whether the volume outlives the sandbox.
    """

    volume: str = attrs.field(validator=lambda _, __, value: split_key(value, "volume"))
    read_only: bool = attrs.field(default=False, kw_only=True)
    keep: bool = attrs.field(default=True, kw_only=True)

    def __attrs_post_init__(self) -> None:
        if self.read_only and not self.keep:
            raise InvalidOption(
                f"volume {self.volume!r} is read-only, so it cannot go with the sandbox",
                hint="drop keep=False",
            )


class UpdateOptions(TypedDict, total=False):
    """What `Sandbox.update` can change."""

    ttl: Duration | None
    idle: Duration | None
    pause_after: Duration | None
    labels: Mapping[str, str]
    disk: str
    allow: str | os.PathLike[str] | Sequence[str | os.PathLike[str]]
    extra_hosts: Mapping[str, str]
    secrets: Mapping[str, Secret]
    ca_certs: str | bytes | os.PathLike[str] | Sequence[str | bytes | os.PathLike[str]]
    max_connections: int
    max_lookups: int
    bandwidth: str
    ssh_keys: str | os.PathLike[str] | Sequence[str | os.PathLike[str]]


class ForkOptions(UpdateOptions, total=False):
    """What a fork can have that differs from its parent."""

    name: str
    env: Mapping[str, str]
    user: str
    workdir: str
    persistent: bool
    private_network: str
    bridge: str | Bridge


class ShapeOptions(TypedDict, total=False):
    """What, besides the image, decides which template a sandbox starts from."""

    cpus: int
    memory: str
    disk: str
    accel: Literal["auto", "kvm", "tcg"]
    cpu_model: str
    nested: bool


class PoolOptions(ShapeOptions, total=False):
    """What a create must agree in with a pool, to take one of its spares."""

    image: str
    persistent: bool


class SandboxOptions(ForkOptions, total=False):
    """The options of `Host.create`. docs/sandboxes.md describes each."""

    image: str
    cpus: int
    memory: str
    accel: Literal["auto", "kvm", "tcg"]
    cpu_model: str
    nested: bool
    checkpoint: Any
    volumes: Mapping[str, str | Mount]
    user_data: str | bytes | os.PathLike[str]


@attrs.frozen(kw_only=True)
class Options:
    """Checked options, in bytes and seconds. `None` is "not given"."""

    image: str | None = None
    checkpoint: str | None = None
    name: str | None = None
    cpus: int | None = None
    memory: int | None = None
    disk: int | None = None
    accel: str | None = None
    env: dict[str, str] | None = None
    user: str | None = None
    workdir: str | None = None
    labels: dict[str, str] | None = None
    persistent: bool | None = None
    ttl: float | None = None
    idle: float | None = None
    pause_after: float | None = None
    volumes: dict[str, Mount] | None = None
    allow: tuple[str, ...] | None = None
    extra_hosts: dict[str, str] | None = None
    secrets: dict[str, Secret] | None = None
    ca_certs: str | None = None
    private_network: str | None = None
    max_connections: int | None = None
    max_lookups: int | None = None
    bandwidth: int | None = None
    ssh_keys: tuple[str, ...] | None = None
    bridge: Bridge | None = None
    cpu_model: str | None = None
    nested: bool | None = None
    tenant: str | None = None
    user_data: str | None = attrs.field(default=None, repr=False)

    def __attrs_post_init__(self) -> None:
        if isinstance(self.image, str) and not set(self.image).isdisjoint(":/"):
            raise InvalidOption(
                f"{quoted(self.image)} is not a valid image name",
                hint="images are local: `qsbx image import` adds one from a file or a registry",
            )
        if self.checkpoint is not None:
            split_key(self.checkpoint, "checkpoint")
        for what in ("image", "name", "private_network", "cpu_model", "tenant"):
            if (value := getattr(self, what)) is not None:
                check_name(value, "sandbox" if what == "name" else what)
        check_range("cpus", self.cpus, 1, MAX_CPUS)
        check_size("memory", self.memory, MIN_MEMORY, MAX_MEMORY)
        check_size("disk", self.disk, MIN_DISK, MAX_DISK)
        if self.accel not in (None, "auto", "kvm", "tcg"):
            raise InvalidOption(
                f"accel={quoted(self.accel)} is unknown", hint="use auto, kvm or tcg"
            )
        for what in ("persistent", "nested"):
            if not isinstance(value := getattr(self, what), bool | None):
                raise InvalidOption(f"{what}={quoted(value)} is not True or False")
        if self.nested and self.cpu_model is not None:
            raise InvalidOption(
                "nested cannot be combined with cpu_model",
                hint="a guest's own VMs depend on the host's CPU; leave one of the two out",
            )
        for what in ("ttl", "idle", "pause_after"):
            if (value := getattr(self, what)) not in (None, NEVER):
                parse_duration(value, what)
        check_env(self.env or {})
        _check_text_map("labels", self.labels or {})
        if self.user is not None:
            check_text("user", self.user)
        if self.workdir is not None:
            _check_absolute("workdir", self.workdir)
        _check_volumes(self.volumes or {})
        check_range("max_connections", self.max_connections, 1, network.MAX_CONNECTIONS)
        check_range("max_lookups", self.max_lookups, 1, network.MAX_LOOKUPS)
        check_range("bandwidth", self.bandwidth, 0, TiB)
        for option in ("allow", "extra_hosts", "secrets"):  # A peer's were never parsed here.
            if value := getattr(self, option):
                network.PARSERS[option](value, option)
        if self.user_data is not None:
            parse_user_data(self.user_data, "user_data")
        if self.ssh_keys and parse_keys(self.ssh_keys, "ssh_keys") != self.ssh_keys:
            raise InvalidOption("ssh_keys must have one key in each entry")

    def require_only(self, allowed: Iterable[str]) -> None:
        for name in attrs.fields_dict(Options).keys() - allowed:
            if getattr(self, name) is not None:
                raise InvalidOption(f"{name} is not an option here")


def parse_options(given: Mapping[str, Any], allowed: Iterable[str]) -> Options:
    """Check keyword arguments, of which only those in `allowed` are known."""
    known = sorted(allowed)
    values: dict[str, Any] = {}
    for key, value in given.items():
        if key not in known:
            close = difflib.get_close_matches(key, known, n=1)
            hint = f"did you mean {close[0]}?" if close else f"the options are {', '.join(known)}"
            raise InvalidOption(f"{key} is not an option here", hint=hint)
        if key in ("ttl", "idle", "pause_after"):
            values[key] = NEVER if value is None else parse_duration(value, key)
        elif value is not None:
            values[key] = _PARSERS[key](value, key) if key in _PARSERS else value
    return Options(**values)


def check_range(option: str, value: object, low: int, high: int) -> None:
    if value is not None and not (type(value) is int and low <= value <= high):
        raise InvalidOption(
            f"{option}={quoted(value)} is out of range",
            hint=f"give a whole number from {low} to {high}",
        )


def check_size(option: str, size: int | None, low: int, high: int) -> None:
    if size is not None and not (low <= size <= high and size % MiB == 0):
        raise InvalidOption(
            f"{option} cannot be {format_size(size)}",
            hint=f"give whole MiB, from {format_size(low)} to {format_size(high)}",
        )


def check_text(option: str, value: object, *, empty: bool = False) -> str:
    """Return `value` if it is text that can be stored and passed to a program."""
    if not isinstance(value, str) or not (value or empty):
        raise InvalidOption(
            f"{option} must be {'' if empty else 'non-empty '}text, not {quoted(value)}"
        )
    if "\0" in value or value.encode(errors="replace").decode() != value:
        raise InvalidOption(f"{option} has a NUL or is not valid Unicode: {value[:80]!r}")
    return value


def check_env(env: Mapping[str, str]) -> None:
    _check_text_map("env", env)
    for key in env:
        if "=" in key:
            raise InvalidOption(f"the env name {quoted(key)} contains '='")


def as_dict(value: object, option: str) -> dict[Any, Any]:
    if not isinstance(value, Mapping):
        raise InvalidOption(f"{option} must be a mapping, not {type(value).__name__}")
    return dict(value)


def _check_text_map(option: str, items: Mapping[str, str]) -> None:
    size = 0
    for key, value in items.items():
        size += len(check_text(f"a name in {option}", key).encode())
        size += len(check_text(f"{option}[{key[:80]!r}]", value, empty=True).encode())
    if size > MAX_TEXT:
        raise InvalidOption(f"{option} is larger than {format_size(MAX_TEXT)}")


def _check_absolute(option: str, path: object) -> None:
    if not check_text(option, path).startswith("/"):
        raise InvalidOption(f"{option} {quoted(path)} is not absolute", hint="start it with /")


def _check_volumes(volumes: Mapping[str, Mount]) -> None:
    if len(volumes) > MAX_VOLUMES:
        raise InvalidOption(f"a sandbox takes at most {MAX_VOLUMES} volumes")
    for path in volumes:
        _check_absolute("the volume path", path)
        if not posixpath.normpath(path).strip("/"):
            raise InvalidOption("a volume cannot be attached at /")
    if len({posixpath.normpath(path) for path in volumes}) < len(volumes):
        raise InvalidOption("two volumes have the same path")
    if len({mount.volume for mount in volumes.values()}) < len(volumes):
        raise InvalidOption("a volume can be attached to a sandbox only once")


def parse_whole_mib(value: object, option: str) -> int:
    """Like `parse_size`, rounded up to whole MiB."""
    return -(-parse_size(value, option) // MiB) * MiB


def _parse_volumes(value: object, option: str) -> dict[str, Mount]:
    return {
        path: mount if isinstance(mount, Mount) else Mount(mount)
        for path, mount in as_dict(value, option).items()
    }


_PARSERS: dict[str, Callable[[Any, str], Any]] = {
    "memory": parse_whole_mib,
    "disk": parse_whole_mib,
    "env": as_dict,
    "labels": as_dict,
    "volumes": _parse_volumes,
    "checkpoint": lambda value, _: getattr(value, "id", value),
    "ssh_keys": parse_keys,
    "user_data": parse_user_data,
    **network.PARSERS,
}

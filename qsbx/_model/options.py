"""The options of a sandbox, in one table: `Options`.

Parsing, checking, auditing, the command line's flags and the keys of its TOML file all follow from
an option's row. The typed dictionaries say which calls take it, and `KeptOptions` whether it is
stored, shown by `info` and inherited by forks.
"""

import copy
import difflib
import math
import os
import posixpath
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, TypedDict

import attrs

from . import network, references
from .checks import (
    as_dict,
    check_absolute,
    check_env,
    check_range,
    check_size,
    check_text,
    check_text_map,
    parse_whole_mib,
)
from .errors import InvalidOption, quoted
from .image_config import Entrypoint, parse_entrypoint
from .keys import parse_keys
from .names import check_name, split_key
from .network import Bridge, Secret
from .rules import parse_rules
from .units import Duration, GiB, MiB, TiB, parse_duration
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


class SandboxOptions(ForkOptions, PoolOptions, total=False):
    """The options of `Host.create`.

    Sizes are texts with a binary unit, such as "512M". Times are seconds, a `timedelta`, a text
    such as "1h30m", or None for never.

    Attributes:
        image: By default "base".
        checkpoint: Start from this, which fixes the image, the hardware and any entrypoint.
        name: Its hostname, of letters, digits and `_.-`. By default its id.
        cpus: By default 1.
        memory: By default "1G". Only changed pages take room.
        disk: By default "10G", or the image's size. Only what is written takes room.
        accel: "auto"; "kvm", which refuses to emulate; or "tcg", which always does.
        cpu_model: One of `qemu-system-x86_64 -cpu help`, in place of the host's.
        nested: Let the guest run KVM itself.
        user: For commands and files. By default the image's.
        workdir: Likewise. A missing one is made.
        env: Added to the image's.
        entrypoint: True for the image's, or a command, to run at each boot.
        user_data: For cloud-init, as text or a path.
        labels: Texts to list it by.
        persistent: Outlive the process that made it.
        ttl: Destroy it after this long. By default 24 hours, or never if persistent.
        idle: Sleep after this long unused. By default 5 minutes.
        pause_after: Pause after this long unused.
        volumes: By path, a volume's name or a `Mount`.
        allow: Network rules, as a list, a text or a file's path. By default none.
        extra_hosts: Names to pin to addresses.
        secrets: By variable, a `Secret`.
        ca_certs: More authorities to trust, as PEM text or paths.
        private_network: Its members reach each other by name.
        bridge: A name or a `Bridge`, for an unfiltered network card.
        max_connections: Open outgoing ones. At the default, those at rest do not count.
        max_lookups: In a second.
        bandwidth: Of outgoing connections in a second, such as "5M".
        ssh_keys: More public keys to admit, as texts or paths.
    """

    checkpoint: Any
    volumes: Mapping[str, str | Mount]
    user_data: str | bytes | os.PathLike[str]
    entrypoint: bool | str | Sequence[str]


Check = Callable[[Any, str], object]
"""A parser or a check, called with a value and the option's name."""


@attrs.frozen
class Flag:
    """An option on the command line, as --its-name. One that is True or False has no `metavar`."""

    metavar: str | None
    help: str
    short: str | None = None
    type: Callable[[str], object] = str


@attrs.frozen(kw_only=True)
class Row:
    """How one option is treated.

    Attributes:
        parse: Turns what a caller gives into what `Options` holds.
        check: Raises InvalidOption for a value that `Options` must not hold, even from a peer.
        is_time: Whether it is a duration, for which a caller's None means never.
        audited: Whether its value goes in the audit log. None that can hold a secret may.
        flag: None if the command line has its own way to take it.
    """

    parse: Check = lambda value, _: value
    check: Check = lambda value, _: None
    is_time: bool = False
    audited: bool = False
    flag: Flag | None = None


def _row(*, shown: bool = True, **row: Any) -> Any:
    return attrs.field(default=None, repr=shown, metadata={Row: Row(**row)})


def _logged(**row: Any) -> Any:
    return _row(audited=True, **row)


def _time(help: str) -> Any:
    def check(value: float, option: str) -> object:
        return value == NEVER or parse_duration(value, option)

    return _logged(is_time=True, parse=parse_duration, check=check, flag=Flag("TIME", help))


def _size(low: int, high: int, flag: Flag) -> Any:
    return _logged(parse=parse_whole_mib, check=lambda v, o: check_size(o, v, low, high), flag=flag)


def _count(high: int, help: str) -> Any:
    return _logged(check=lambda v, o: check_range(o, v, 1, high), flag=Flag("N", help, type=int))


def _parsed(parse: Check, **row: Any) -> Any:
    """A row whose parser accepts its own result, and so also serves as the check."""
    return _row(parse=parse, check=lambda value, option: value and parse(value, option), **row)


def _check_image(value: object, _: str) -> None:
    if (name := references.parse_image_name(value)) != value:
        raise InvalidOption(f"the image {quoted(value)} must be spelled {name!r}")


def _check_accel(value: object, _: str) -> None:
    if value not in ("auto", "kvm", "tcg"):
        raise InvalidOption(f"accel={quoted(value)} is unknown", hint="use auto, kvm or tcg")


def _check_bool(value: object, option: str) -> None:
    if not isinstance(value, bool):
        raise InvalidOption(f"{option}={quoted(value)} is not True or False")


def _check_keys(keys: tuple[str, ...], option: str) -> None:
    if keys and parse_keys(keys, option) != keys:
        raise InvalidOption("ssh_keys must have one key in each entry")


def _check_volumes(volumes: Mapping[str, Mount], _: str) -> None:
    if len(volumes) > MAX_VOLUMES:
        raise InvalidOption(f"a sandbox takes at most {MAX_VOLUMES} volumes")
    for path in volumes:
        check_absolute("the volume path", path)
        if not posixpath.normpath(path).strip("/"):
            raise InvalidOption("a volume cannot be attached at /")
    if len({posixpath.normpath(path) for path in volumes}) < len(volumes):
        raise InvalidOption("two volumes have the same path")
    if len({mount.volume for mount in volumes.values()}) < len(volumes):
        raise InvalidOption("a volume can be attached to a sandbox only once")


def _parse_volumes(value: object, option: str) -> dict[str, Mount]:
    return {
        path: mount if isinstance(mount, Mount) else Mount(mount)
        for path, mount in as_dict(value, option).items()
    }


@attrs.frozen(kw_only=True)
class Options:
    """Checked options, in bytes and seconds. `None` is "not given"."""

    image: str | None = _logged(
        parse=lambda value, _: references.parse_image_name(value),
        check=_check_image,
        flag=Flag("IMAGE", "default: base"),
    )
    checkpoint: str | None = _logged(
        parse=lambda value, _: getattr(value, "id", value),
        check=split_key,
        flag=Flag("NAME", "start from this checkpoint"),
    )
    name: str | None = _logged(
        check=lambda value, _: check_name(value, "sandbox"),
        flag=Flag("NAME", "the sandbox's name, and its hostname"),
    )
    cpus: int | None = _count(MAX_CPUS, "default: 1")
    memory: int | None = _size(
        MIN_MEMORY, MAX_MEMORY, Flag("SIZE", "such as 512M; default: 1G", "-m")
    )
    disk: int | None = _size(MIN_DISK, MAX_DISK, Flag("SIZE", "default: 10G"))
    accel: str | None = _logged(check=_check_accel, flag=Flag("{auto,kvm,tcg}", "default: auto"))
    env: dict[str, str] | None = _row(parse=as_dict, check=lambda value, _: check_env(value))
    user: str | None = _logged(check=lambda value, option: check_text(option, value))
    workdir: str | None = _logged(check=lambda value, option: check_absolute(option, value))
    labels: dict[str, str] | None = _logged(parse=as_dict, check=lambda v, o: check_text_map(o, v))
    persistent: bool | None = _logged(check=_check_bool)
    ttl: float | None = _time("destroy it after this long, or never")
    idle: float | None = _time("sleep after this long unused, or never; at first 5m")
    pause_after: float | None = _time("pause after this long unused, or never")
    volumes: dict[str, Mount] | None = _logged(parse=_parse_volumes, check=_check_volumes)
    allow: tuple[str, ...] | None = _parsed(parse_rules, audited=True)
    extra_hosts: dict[str, str] | None = _parsed(network.parse_extra_hosts, audited=True)
    secrets: dict[str, Secret] | None = _parsed(network.parse_secrets)
    ca_certs: str | None = _row(parse=network.parse_ca_certs)
    private_network: str | None = _logged(
        check=check_name, flag=Flag("NAME", "reach its sandboxes by name")
    )
    max_connections: int | None = _count(network.MAX_CONNECTIONS, "default: 128")
    max_lookups: int | None = _count(network.MAX_LOOKUPS, "each second; default: 100")
    bandwidth: int | None = _logged(
        parse=network.parse_bandwidth,
        check=lambda value, option: check_range(option, value, 0, TiB),
        flag=Flag("SIZE", "each second, such as 5M"),
    )
    ssh_keys: tuple[str, ...] | None = _logged(parse=parse_keys, check=_check_keys)
    bridge: Bridge | None = _logged(parse=lambda v, _: v if isinstance(v, Bridge) else Bridge(v))
    cpu_model: str | None = _logged(
        check=check_name, flag=Flag("MODEL", "one that all your hosts can offer")
    )
    nested: bool | None = _logged(check=_check_bool, flag=Flag(None, "let it run KVM itself"))
    tenant: str | None = _logged(check=check_name)
    user_data: str | None = _row(parse=parse_user_data, check=parse_user_data, shown=False)
    entrypoint: Entrypoint | None = _logged(parse=parse_entrypoint)

    def __attrs_post_init__(self) -> None:
        for name, value in self.given().items():
            TABLE[name].check(value, name)
        if self.nested and self.cpu_model is not None:
            raise InvalidOption(
                "nested cannot be combined with cpu_model",
                hint="a guest's own VMs depend on the host's CPU; leave one of the two out",
            )

    def given(self) -> dict[str, Any]:
        return {name: value for name in TABLE if (value := getattr(self, name)) is not None}

    def require_only(self, allowed: Iterable[str]) -> None:
        for name in self.given().keys() - allowed:
            raise InvalidOption(f"{name} is not an option here")


TABLE: dict[str, Row] = {field.name: field.metadata[Row] for field in attrs.fields(Options)}


@attrs.frozen(kw_only=True)
class KeptOptions:
    """The options that a sandbox keeps as they were given. A new one needs a default here."""

    persistent: bool
    idle: float | None
    pause_after: float | None = None
    labels: dict[str, str] = attrs.Factory(dict)
    ssh_keys: tuple[str, ...] = ()
    tenant: str | None = attrs.field(
        default=None, validator=lambda _, __, value: value is None or check_name(value, "tenant")
    )


def kept(holder: KeptOptions) -> dict[str, Any]:
    return {name: copy.copy(getattr(holder, name)) for name in attrs.fields_dict(KeptOptions)}


def parse_options(given: Mapping[str, Any], allowed: Iterable[str]) -> Options:
    """Check keyword arguments, of which only those in `allowed` are known."""
    known = sorted(allowed)
    values: dict[str, Any] = {}
    for key, value in given.items():
        if key not in known:
            close = difflib.get_close_matches(key, known, n=1)
            hint = f"did you mean {close[0]}?" if close else f"the options are {', '.join(known)}"
            raise InvalidOption(f"{key} is not an option here", hint=hint)
        if value is not None:
            values[key] = TABLE[key].parse(value, key)
        elif TABLE[key].is_time:
            values[key] = NEVER
    return Options(**values)
